"""The `export` command."""

import argparse

from cl_jax.cli.arguments import refuse_flags
from cl_jax.errors import InputError, RunError
from cl_jax.experiment.custom import Custom
from cl_jax.experiment.predictor import load_predictor
from cl_jax.runtime.process import tune_process
from cl_jax.storage.files import replacing
from cl_jax.storage.folder import open_folder


def export(options: argparse.Namespace) -> None:
    if options.file.suffix.lower() != ".onnx":
        raise InputError(f"export writes ONNX, so the file's name must end in .onnx, unlike {options.file}")
    try:
        from onnx import TensorProto

        from cl_jax.export.model import onnx_model
    except ModuleNotFoundError as error:
        raise InputError("export needs cl_jax's extra: pip install '.[onnx]'") from error
    if open_folder(options.run).product == "classifier":
        refuse_flags(options, "a classifier", "task", "seed", "method", "model")
    tune_process()
    predictor = load_predictor(options.run, Custom(), options.seed, options.settings, options.method, options.model)
    model = onnx_model(predictor, options.task)
    try:
        with replacing(options.file) as file:
            file.write(model.SerializeToString())
    except OSError as error:
        raise RunError(f"cannot write {options.file}: {error.strerror}") from error
    for kind, values in {"Input": model.graph.input, "Output": model.graph.output}.items():
        for value in values:
            sides = (str(side.dim_param or side.dim_value) for side in value.type.tensor_type.shape.dim)
            dtype = TensorProto.DataType.Name(value.type.tensor_type.elem_type).lower()
            print(f"{kind}: {value.name} [{', '.join(sides)}], {dtype}")
    print(f"Model: {options.file}")
