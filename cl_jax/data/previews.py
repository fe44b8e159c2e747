"""Test examples as a person would look at them, for the report: small pictures, or the beginnings of texts."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.readers.images import Decoder
from cl_jax.data.tasks.source import Source
from cl_jax.storage.disk import Rows

SIDE, TEXT_LENGTH = 48, 200


def previews(shown: Rows, rows: range | list[int], decoder: Decoder) -> np.ndarray:
    """Return previews of texts, files, or arrays of images. A preview of a preview is unchanged."""
    small = []
    for example in (shown[row] for row in rows):
        if isinstance(example, str):
            small.append(np.array(example[:TEXT_LENGTH]))
        elif isinstance(example, Path):
            small.append(np.asarray(Image.fromarray(decoder.read(example)).resize((SIDE, SIDE), reducing_gap=2)))
        else:
            size = [min(side, SIDE) for side in example.shape[1::-1]]
            small.append(np.asarray(_picture(example).resize((size[0], size[1]))))
    return np.stack(small)


def preview(source: Source, row: int, spec: InputSpec, is_shown: bool) -> dict[str, str]:
    """Return a `text`, or a `png` in Base64."""
    if not is_shown or (source.shown is None and spec.kind != "images"):
        return {"text": f"test example {row} of {Path(source.name).name}"}
    return example_preview((source.x_test if source.shown is None else source.shown)[row], spec.decoder)


def example_preview(example: Any, decoder: Decoder = Decoder()) -> dict[str, str]:
    (small,) = previews([example], [0], decoder)
    if isinstance(small, str):
        return {"text": str(small)}
    Image.fromarray(small).save(file := io.BytesIO(), "PNG")
    return {"png": base64.b64encode(file.getvalue()).decode()}


def _picture(x: np.ndarray) -> Image.Image:
    x = x.reshape(*x.shape[:2], -1)
    if x.shape[2] != 3 or x.dtype != np.uint8:  # Such values may have any range, so they are stretched.
        x = x if x.shape[2] == 3 else x.mean(axis=2, keepdims=True).repeat(3, axis=2)
        x = (255.0 * (x - x.min()) / (np.ptp(x) or 1)).astype(np.uint8)
    return Image.fromarray(x)
