"""How format 1 read arrays. Its runs recognise their sources by the fingerprint of exactly this reading."""

import dataclasses
from typing import Any

import numpy as np

from cl_jax.data.contract import Contract
from cl_jax.data.disk import chunks
from cl_jax.data.images import conform
from cl_jax.data.pixels import BYTE, whites
from cl_jax.files import from_stored


def contract_of(stored: dict[str, Any], kept: np.ndarray | None) -> Contract:
    """Format 1 did not store whether it had scaled its images, so the examples that the run `kept` must tell."""
    shape, (low, high) = tuple(stored["shape"]), stored["span"]
    images = len(shape) == 3
    contract = from_stored(Contract, stored | {"kind": "images" if images else "features", "format_1": True})
    white, dark = BYTE if images and low >= 0 and 2 <= high <= 2 * BYTE else 0, False
    if white and kept is not None:
        lit = kept[kept.reshape(len(kept), -1).any(axis=1)]
        dark = bool(len(lit)) and bool(np.any(whites(lit.astype(np.float32), BYTE, dark=False) == 1))
        white = 0 if dark and kept.dtype != np.uint8 else 1 if np.isin(kept, (0, BYTE)).all() else BYTE
    return dataclasses.replace(contract, resizes=images, pixel_range=white, either_range=bool(white), dark=dark)


def read(contract: Contract, name: str, x: np.ndarray, channels: str) -> np.ndarray:
    """A whole split was scaled by its largest value."""
    x = dataclasses.replace(contract, channels_first=channels == "first").arrange(name, x, resizing=True)
    low, high, scale = float(x.min()), float(x.max()), 1.0
    if x.ndim == 4 and low >= 0:
        scale = 255.0 if high <= 1 else 1 / 257 if high > 255 and x.dtype.str[1:] == "u2" else 1.0
    tolerance = 0.0 if scale == 1 else 0.13 if x.dtype == np.float16 else 1e-4

    def scaled() -> Any:
        return (part.astype(np.float64) * scale for part in chunks(x))

    in_range = low >= 0 and high * scale <= 255 + tolerance
    whole = in_range and all(np.abs(part - part.round()).max() <= tolerance for part in scaled())
    x = np.concatenate([part.round().astype(np.uint8) if whole else part.astype(np.float32) for part in scaled()])
    return np.ascontiguousarray(conform(x, contract.shape))
