"""Users' arrays, from files or from Python: checked, but with their values as given."""

import math
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np

from cl_jax.data.disk import Rows, chunks, is_on_disk, left_on_disk, mapped_file
from cl_jax.data.npz import KEYS
from cl_jax.data.source import MAX_CLASSES, Source, check_size, labelled_source
from cl_jax.errors import InputError
from cl_jax.settings.setting import Settings


def array_source(name: str, given: Mapping[str, Any], settings: Settings) -> Source:
    arrays = {
        key.lower(): dense(f"{name}: {key}", value, settings) for key, value in given.items() if key.lower() in KEYS
    }
    splits = ["train", "test"] if arrays.keys() & {"x_test", "y_test"} else ["train"]
    for split in splits:
        if missing := [key for key in (f"x_{split}", f"y_{split}") if key not in arrays]:
            raise InputError(f"{name} has no {missing[0]}; it needs x_train and y_train, and may add x_test and y_test")
        x, y = arrays[f"x_{split}"], np.atleast_1d(arrays[f"y_{split}"])
        if x.shape[:1] != y.shape[:1] or not x.size:
            raise InputError(f"{name}: x_{split} has shape {x.shape}, but y_{split} has {len(y)} labels")
    large = sum(x.nbytes for x in arrays.values()) > 1e9 * min(settings["data.resident_gb"], settings["data.max_gb"])
    mapped = [key for key in arrays if large and key.startswith("x_") and mapped_file(arrays[key])]
    held = sum(x.nbytes for key, x in arrays.items() if key not in mapped and not is_on_disk(x))
    check_size(name, len(arrays["x_train"]), held, settings)
    arrays |= {key: left_on_disk(name, arrays[key]) for key in mapped}
    inputs = [checked_numbers(f"{name}: x_{split}", arrays[f"x_{split}"]) for split in splits]
    if settings["objective"] == "classification":
        labels = [_canonical_labels(f"{name}: y_{split}", arrays[f"y_{split}"], split == "train") for split in splits]
    else:
        labels = [_targets(f"{name}: y_{split}", arrays[f"y_{split}"], settings["objective"]) for split in splits]
        if labels[0].shape[1] != labels[-1].shape[1]:
            raise InputError(f"{name}: y_train has {labels[0].shape[1]} columns, y_test {labels[-1].shape[1]}")
    if len({tuple(sorted(side for side in x.shape[1:] if side > 1)) for x in inputs}) > 1:
        raise InputError(f"{name}: x_train has examples of shape {inputs[0].shape[1:]}, x_test {inputs[-1].shape[1:]}")
    test = (inputs[1], labels[1]) if len(splits) == 2 else None
    return labelled_source(name, (inputs[0], labels[0]), test, settings)


def dense(name: str, value: Any, settings: Settings) -> Rows:
    """An array, nested lists, or a SciPy sparse matrix."""
    if is_on_disk(value):
        return value
    if hasattr(value, "toarray"):
        check_size(name, value.shape[0], math.prod(value.shape) * value.dtype.itemsize, settings)
        return value.toarray()
    try:
        return np.asarray(value)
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


def _targets(name: str, y: np.ndarray, objective: str) -> np.ndarray:
    y = checked_numbers(name, y.reshape(len(y), -1))
    if not 0 < y.shape[1] <= MAX_CLASSES:
        raise InputError(f"{name} has {y.shape[1]:,} columns; it needs from 1 to {MAX_CLASSES:,}")
    if objective == "multilabel" and not np.isin(y, (0, 1)).all():
        raise InputError(f"{name} must hold a column of 0 and 1 for each label")
    return y.astype(np.float32)


def _canonical_labels(name: str, y: np.ndarray, training: bool) -> np.ndarray:
    """Whole numbers or names, one per example."""
    y = y.reshape(len(y), -1)
    if y.shape[1] != 1:
        if y.dtype.kind not in "biuf" or not (np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all()):
            raise InputError(
                f"{name} has {y.shape[1]} columns, but is not one-hot: give one class per example, or set --objective"
            )
        if training and not y.any(axis=0).all():
            raise InputError(f"{name}: class {y.any(axis=0).argmin()} is empty; its one-hot column is all 0")
        return y.argmax(axis=1)
    y = y[:, 0]
    if y.dtype.kind in "biuf":
        if (bad := np.flatnonzero(~np.isfinite(y) | (y.dtype.kind == "f" and y != np.floor(y)))).size:
            raise InputError(
                f"{name}: example {bad[0]} has the label {y[bad[0]]}; labels are whole numbers or names, "
                "unless --objective is regression"
            )
        return y.astype(np.int64)
    if y.dtype.kind == "O" and not all(isinstance(label, str | int) for label in y):
        raise InputError(f"{name} has a label that is missing, or neither a name nor a whole number")
    text = np.char.decode(y, "utf-8", "backslashreplace") if y.dtype.kind == "S" else y.astype(str)
    names, indices = np.unique(text, return_inverse=True)
    cleaned = np.array([unicodedata.normalize("NFC", label.strip()) for label in names])[indices]
    if (blank := np.flatnonzero(cleaned == "")).size:
        raise InputError(f"{name}: example {blank[0]} has an empty label")
    return cleaned
