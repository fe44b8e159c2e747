"""Writing a predictor to an ONNX file. Importing this module does not need the `onnx` extra."""

from pathlib import Path

from cl_jax.errors import InputError, RunError
from cl_jax.serving.predictor import Predictor
from cl_jax.storage.files import replacing


def check_export(path: Path) -> None:
    """Refuse a file name or an installation that `export_onnx` would refuse, before any model is loaded."""
    if path.suffix.lower() != ".onnx":
        raise InputError(f"export writes ONNX, so the file's name must end in .onnx, unlike {path}")
    try:
        import onnx  # noqa: F401
    except ModuleNotFoundError as error:
        raise InputError("export needs cl_jax's extra: pip install '.[onnx]'") from error


def export_onnx(predictor: Predictor, path: Path, task: int | None = None, with_novelty: bool = True) -> list[str]:
    """Write the predictor as one ONNX file, and return a line that describes each of its inputs and outputs.

    The file gives novelty only if the predictor has a threshold for it.
    """
    check_export(path)
    from cl_jax.export.model import describe_model, onnx_model

    model = onnx_model(predictor, task, with_novelty and predictor.has_threshold)
    try:
        with replacing(path) as file:
            file.write(model.SerializeToString())
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from error
    return describe_model(model)
