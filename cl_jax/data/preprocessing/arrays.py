"""This module checks users' arrays, from files or from Python, and leaves their values as they are."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from cl_jax.data.preprocessing.labels import MAX_CLASSES, checked_labels
from cl_jax.data.readers.images import as_array
from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.npz import KEYS
from cl_jax.errors import InputError
from cl_jax.storage.disk import Rows, chunks, is_on_disk, left_on_disk, mapped_file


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
