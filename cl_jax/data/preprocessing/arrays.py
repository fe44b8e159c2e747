"""Checking users' arrays, and deciding the range of their pixels.

The functions that take an `Array` work on NumPy and on traced JAX arrays alike, so training and predicting share them.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from cl_jax.data.preprocessing.labels import MAX_CLASSES, checked_labels
from cl_jax.data.readers.arrays import KEYS
from cl_jax.data.readers.images import as_array
from cl_jax.data.readers.limits import Limits
from cl_jax.errors import InputError
from cl_jax.storage.disk import Rows, chunks, is_on_disk, left_on_disk, mapped_file

Array = Any

BYTE, DEEP = 255, 65535
ABOVE_ONE = 1.5  # Bicubic resizing overshoots by up to a quarter.
FAR_ABOVE_ONE = 32


def infer_range(images: np.ndarray) -> int:
    """Return the value of white in a run's first images, or 0 if they are not pixels."""
    x = images.reshape(len(images), -1).astype(np.float32)
    if _is_16_bit(images) and np.mean(x > BYTE) > 0.001:
        return DEEP
    white, fractions = BYTE if _many(x > ABOVE_ONE, x) else 1, x != x.round()
    # Dim floats could be taken for the range 0 to 1 when they come alone, so they are never rescaled.
    if white == BYTE and np.any(fractions.any(axis=1) & (x.max(axis=1) <= ABOVE_ONE)):
        return 0
    near = x.clip(-white, 2 * white)
    is_faint = white == BYTE and _many(fractions, x) and not _many(x > FAR_ABOVE_ONE, x)
    is_centred = -near.clip(max=0).sum() > 0.1 * near.clip(min=0).sum()
    return 0 if is_faint or is_centred or np.sum(np.abs(near / white - 0.5) > 0.75) > 1 + 0.01 * x.size else white


def source_range(images: Array, stored: int, binary: bool) -> Array:
    """Return the `stored` value of white, unless these images as a whole are plainly in another range.

    Floats that are all 0 or 1 are nearly black, unless the run's own images were `binary`.
    """
    xp = images.__array_namespace__()
    x = images.astype(xp.float32)
    fractional, bright = _many(x != x.round(), x), _many(x > FAR_ABOVE_ONE, x)
    if stored == 1:
        unit = ~bright & (fractional | ~_many(x > ABOVE_ONE, x))
    else:
        unit = ~bright & ~_many(x > ABOVE_ONE, x, 0.1) & (fractional | (binary and images.dtype.kind not in "iu"))
    beyond = _many(x > BYTE, x)
    deep = (beyond | (stored == DEEP)) if _is_16_bit(images) else beyond & (stored == DEEP)
    return xp.where(deep, DEEP, xp.where(unit, 1, BYTE))


def as_bytes(x: Array, white: Array) -> Array:
    """Return float32 on the scale of bytes. What was a byte before it was divided by 255 is that byte again."""
    xp = x.__array_namespace__()
    scaled = x.astype(xp.float32) * (BYTE / xp.asarray(white, xp.float32)).astype(xp.float32)
    rounding = 1e-3 if x.dtype.kind == "f" and x.dtype.itemsize == 2 else 4e-7
    return xp.where(abs(scaled - scaled.round()) <= rounding * abs(scaled), scaled.round(), scaled)


def _many(marked: Array, x: Array, share: float = 0.01) -> Array:
    """Return whether many values are marked. A black background does not count, so sparse images are judged fairly."""
    count, shown = marked.sum(dtype="float32"), (x != 0).sum(dtype="float32")
    return (count > 1 + share * shown) | (2 * count > shown)


def _is_16_bit(x: Array) -> bool:
    return x.dtype.kind == "u" and x.dtype.itemsize == 2


def checked_arrays(name: str, given: Mapping[str, Any], objective: str, limits: Limits) -> dict[str, Rows]:
    """Return `x_train` and `y_train`, and `x_test` and `y_test` if they are given."""
    arrays = {key.lower(): dense(f"{name}: {key}", own, limits) for key, own in given.items() if key.lower() in KEYS}
    splits = ["train", "test"] if arrays.keys() & {"x_test", "y_test"} else ["train"]
    for split in splits:
        if missing := [key for key in (f"x_{split}", f"y_{split}") if key not in arrays]:
            raise InputError(f"{name} has no {missing[0]}; it needs x_train and y_train, and may add x_test and y_test")
        x, y = arrays[f"x_{split}"], np.atleast_1d(arrays[f"y_{split}"])
        if x.shape[:1] != y.shape[:1] or not x.size:
            raise InputError(f"{name}: x_{split} has shape {x.shape}, but y_{split} has {len(y)} labels")
    large = sum(x.nbytes for x in arrays.values()) > 1e9 * min(limits)
    mapped = [key for key in arrays if large and key.startswith("x_") and mapped_file(arrays[key])]
    held = sum(x.nbytes for key, x in arrays.items() if key not in mapped and not is_on_disk(x))
    limits.check(name, len(arrays["x_train"]), held)
    arrays |= {key: left_on_disk(name, arrays[key]) for key in mapped}
    inputs = [checked_numbers(f"{name}: x_{split}", arrays[f"x_{split}"]) for split in splits]
    for key in (f"y_{split}" for split in splits):
        arrays[key] = checked_targets(f"{name}: {key}", arrays[key], objective, key == "y_train")
    if (first := arrays["y_train"].shape[1:]) != (last := arrays[key].shape[1:]):
        raise InputError(f"{name}: y_train has {first[0]} columns, y_test {last[0]}")
    if len({tuple(sorted(side for side in x.shape[1:] if side > 1)) for x in inputs}) > 1:
        raise InputError(f"{name}: x_train has examples of shape {inputs[0].shape[1:]}, x_test {inputs[-1].shape[1:]}")
    return arrays


def dense(name: str, value: Any, limits: Limits) -> Rows:
    """Take an array, nested lists, a list of Pillow images, or a SciPy sparse matrix."""
    if is_on_disk(value):
        return value
    if hasattr(value, "toarray"):
        limits.check(name, value.shape[0], math.prod(value.shape) * value.dtype.itemsize)
        return value.toarray()
    try:
        return as_array(value)
    except ValueError as error:
        raise InputError(f"{name}: the examples differ in shape ({error})") from error


def checked_numbers(name: str, x: Rows) -> Rows:
    if x.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold numbers, not {x.dtype}")
    start = 0
    for part in chunks(x) if x.dtype.kind == "f" else ():
        if not -1e30 < float(part.min()) <= float(part.max()) < 1e30:
            row = start + np.all(np.abs(part.reshape(len(part), -1).astype(float)) < 1e30, axis=1).argmin()
            raise InputError(f"{name} holds NaN, infinity or a value beyond 1e30, first in example {row}")
        start += len(part)
    return x


def checked_targets(name: str, y: np.ndarray, objective: str, training: bool = True) -> np.ndarray:
    if objective == "classification":
        return checked_labels(name, y, training)
    y = checked_numbers(name, y.reshape(len(y), -1))
    if not 0 < y.shape[1] <= MAX_CLASSES:
        raise InputError(f"{name} has {y.shape[1]:,} columns; it needs from 1 to {MAX_CLASSES:,}")
    if objective == "multilabel" and not np.isin(y, (0, 1)).all():
        raise InputError(f"{name} must hold a column of 0 and 1 for each label")
    return y.astype(np.float32)
