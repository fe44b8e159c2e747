"""The `export` command, for an experiment or a classifier."""

import argparse

from cl_jax.api import load
from cl_jax.cli.arguments import refuse_flags, task_number
from cl_jax.export.writing import check_export, export_onnx
from cl_jax.runtime.process import tune_process
from cl_jax.storage.folder import open_folder


def export(options: argparse.Namespace) -> None:
    """Write the folder's model as an ONNX file, and print its inputs and outputs."""
    refuse_flags(options, "an ONNX file", "rank", "refit", "merged")
    check_export(options.file)
    if open_folder(options.run).product == "classifier":
        refuse_flags(options, "a classifier", "task", "seed", "method", "model")
    tune_process()
    predictor = load(
        options.run, model=options.model, method=options.method, seed=options.seed, settings=options.settings
    )
    for line in export_onnx(predictor, options.file, task_number(options), not options.no_novelty):
        print(line)
    print(f"Model: {options.file}")
