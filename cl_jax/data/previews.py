"""Test examples as a person would look at them, for the report: small pictures, or the beginnings of texts."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.readers.images import Decoder
from cl_jax.data.tasks.corpus import Source
from cl_jax.storage.disk import Rows

SIDE = 48
TEXT_LENGTH = 200


def previews(examples: Rows, decoder: Decoder) -> np.ndarray:
    """Return previews of texts, files, or arrays of images. A preview of a preview is unchanged."""
    return np.stack([_shrunk(examples[row], decoder) for row in range(len(examples))])


def preview(source: Source, row: int, spec: InputSpec, is_shown: bool) -> dict[str, str]:
    """Return the `example_preview` of a test example, or only its number if it cannot or may not be shown."""
    if not is_shown or (source.shown is None and spec.kind != "images"):
        return {"text": f"test example {row} of {Path(source.name).name}"}
    examples = source.x_test if source.shown is None else source.shown
    return example_preview(examples[row], spec.decoder)


def example_preview(example: Any, decoder: Decoder = Decoder()) -> dict[str, str]:
    """Return a `text`, or a `png` in Base64."""
    small = _shrunk(example, decoder)
    if isinstance(example, str):
        return {"text": str(small)}
    file = io.BytesIO()
    Image.fromarray(small).save(file, "PNG")
    return {"png": base64.b64encode(file.getvalue()).decode()}


def _shrunk(example: Any, decoder: Decoder) -> np.ndarray:
    if isinstance(example, str):
        return np.array(example[:TEXT_LENGTH])
    if isinstance(example, Path):
        return np.asarray(Image.fromarray(decoder.read(example)).resize((SIDE, SIDE), reducing_gap=2))
    height, width = example.shape[:2]
    return np.asarray(_as_picture(example).resize((min(width, SIDE), min(height, SIDE))))


def _as_picture(x: np.ndarray) -> Image.Image:
    """Return an RGB picture. Anything but RGB bytes may have any range, and so is stretched from black to white."""
    x = x.reshape(*x.shape[:2], -1)
    if x.shape[2] == 3 and x.dtype == np.uint8:
        return Image.fromarray(x)
    if x.shape[2] != 3:
        x = x.mean(axis=2, keepdims=True).repeat(3, axis=2)
    stretched = 255.0 * (x - x.min()) / (np.ptp(x) or 1)
    return Image.fromarray(stretched.astype(np.uint8))
