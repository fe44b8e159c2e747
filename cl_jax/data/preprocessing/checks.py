"""Checking the arrays and the labels that users give, with one rule for tables, folders and arrays."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from cl_jax.data.names import class_names, natural_key
from cl_jax.data.readers.arrays import KEYS
from cl_jax.data.readers.images import as_array
from cl_jax.data.readers.limits import Limits
from cl_jax.errors import InputError
from cl_jax.storage.disk import Rows, chunks, is_on_disk, left_on_disk, mapped_file

MAX_CLASSES = 10_000


def checked_labels(name: str, y: np.ndarray, training: bool = True) -> np.ndarray:
    """Return a whole number or a name for each example. `y` may be a column, or one-hot rows."""
    y = y.reshape(len(y), -1)
    if y.shape[1] != 1:
        return _one_hot_labels(name, y, training)
    y = y[:, 0]
    if y.dtype.kind in "biuf":
        return _whole_labels(name, y)
    if y.dtype.kind == "O" and not all(isinstance(label, str | bytes | numbers.Integral) for label in y):
        raise InputError(f"{name} has a label that is missing, or neither a name nor a whole number")
    return y


def encode_labels(
    name: str, labels: Any, known: Sequence[str], merge: bool, notes: list[str], as_given: bool = False
) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the `known` classes followed by the new ones, and each label's place among them.

    A new class takes its commonest spelling, which is tidied unless it is to stay `as_given`. `notes` gets a line for
    each other spelling.
    """
    codes, distinct = pd.factorize(labels)
    if len(distinct) > MAX_CLASSES:
        raise InputError(f"{name} has {len(distinct):,} classes; the limit is {MAX_CLASSES:,}")
    texts = [_as_text(label) for label in distinct]
    for code, text in enumerate(texts):
        if not text.strip():
            raise InputError(f"{name}: example {np.argmax(codes == code)} has an empty label")

    commonest_first = [text for _, text in sorted(zip(-np.bincount(codes), texts, strict=True))]
    names = class_names(commonest_first, known, merge, as_given)
    notes += [f"the class '{text}' is taken as '{taken}'" for text, taken in names.items() if text != taken]
    classes = (*known, *sorted(set(names.values()) - set(known), key=natural_key))
    places = {label: place for place, label in enumerate(classes)}
    return classes, np.array([places[names[text]] for text in texts], np.int32)[codes]


def _one_hot_labels(name: str, y: np.ndarray, training: bool) -> np.ndarray:
    is_one_hot = y.dtype.kind in "biuf" and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all()
    if not is_one_hot:
        raise InputError(
            f"{name} has {y.shape[1]} columns, but is not one-hot: give one class per example, or set --objective"
        )
    has_examples = y.any(axis=0)
    if training and not has_examples.all():
        raise InputError(f"{name}: class {has_examples.argmin()} is empty; its one-hot column is all 0")
    return y.argmax(axis=1)


def _whole_labels(name: str, y: np.ndarray) -> np.ndarray:
    if y.dtype.kind == "f":
        wrong = np.flatnonzero(~np.isfinite(y) | (y != np.floor(y)))
        if wrong.size:
            raise InputError(
                f"{name}: example {wrong[0]} has the label {y[wrong[0]]}; labels are whole numbers or names, "
                "unless --objective is regression"
            )
    return y.astype(np.int64)


def _as_text(label: Any) -> str:
    return label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)


LARGEST_VALUE = 1e30


def checked_arrays(name: str, given: Mapping[str, Any], objective: str, limits: Limits) -> dict[str, Rows]:
    """Return `x_train` and `y_train`, and `x_test` and `y_test` if they are given."""
    arrays = {}
    for key, value in given.items():
        if key.lower() in KEYS:
            arrays[key.lower()] = dense(f"{name}: {key}", value, limits)
    has_test = "x_test" in arrays or "y_test" in arrays
    splits = ["train", "test"] if has_test else ["train"]
    for split in splits:
        _check_split(name, arrays, split)
    arrays = _within_limits(name, arrays, limits)

    for split in splits:
        checked_numbers(f"{name}: x_{split}", arrays[f"x_{split}"])
    for split in splits:
        key = f"y_{split}"
        arrays[key] = checked_targets(f"{name}: {key}", arrays[key], objective, training=split == "train")
    if has_test:
        _check_splits_agree(name, arrays)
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
    """Return `x` if it holds only finite numbers of a usable size."""
    if x.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold numbers, not {x.dtype}")
    if x.dtype.kind != "f":
        return x
    start = 0
    for part in chunks(x):
        if not -LARGEST_VALUE < float(part.min()) <= float(part.max()) < LARGEST_VALUE:
            is_usable = np.abs(part.reshape(len(part), -1).astype(float)) < LARGEST_VALUE
            row = start + is_usable.all(axis=1).argmin()
            raise InputError(f"{name} holds NaN, infinity or a value beyond 1e30, first in example {row}")
        start += len(part)
    return x


def checked_targets(name: str, y: np.ndarray, objective: str, training: bool = True) -> np.ndarray:
    """Return a label for each example, or for another objective than classification a row of float32."""
    if objective == "classification":
        return checked_labels(name, y, training)
    y = checked_numbers(name, y.reshape(len(y), -1))
    if not 0 < y.shape[1] <= MAX_CLASSES:
        raise InputError(f"{name} has {y.shape[1]:,} columns; it needs from 1 to {MAX_CLASSES:,}")
    if objective == "multilabel" and not np.isin(y, (0, 1)).all():
        raise InputError(f"{name} must hold a column of 0 and 1 for each label")
    return y.astype(np.float32)


def _check_split(name: str, arrays: dict[str, Rows], split: str) -> None:
    for key in (f"x_{split}", f"y_{split}"):
        if key not in arrays:
            raise InputError(f"{name} has no {key}; it needs x_train and y_train, and may add x_test and y_test")
    x = arrays[f"x_{split}"]
    y = np.atleast_1d(arrays[f"y_{split}"])
    if x.shape[:1] != y.shape[:1] or not x.size:
        raise InputError(f"{name}: x_{split} has shape {x.shape}, but y_{split} has {len(y)} labels")


def _within_limits(name: str, arrays: dict[str, Rows], limits: Limits) -> dict[str, Rows]:
    """Leave the memory-mapped inputs of a large source on disk, and refuse the rest if it is too much to hold."""
    is_large = sum(x.nbytes for x in arrays.values()) > 1e9 * min(limits.max_gb, limits.resident_gb)
    mapped = [key for key in arrays if is_large and key.startswith("x_") and mapped_file(arrays[key])]
    held = sum(x.nbytes for key, x in arrays.items() if key not in mapped and not is_on_disk(x))
    limits.check(name, len(arrays["x_train"]), held)
    return arrays | {key: left_on_disk(name, arrays[key]) for key in mapped}


def _check_splits_agree(name: str, arrays: dict[str, Rows]) -> None:
    """Refuse a test split of another shape. The order of the axes, and axes of length 1, may differ."""
    train_columns = arrays["y_train"].shape[1:]
    test_columns = arrays["y_test"].shape[1:]
    if train_columns != test_columns:
        raise InputError(f"{name}: y_train has {train_columns[0]} columns, y_test {test_columns[0]}")
    train_shape = arrays["x_train"].shape[1:]
    test_shape = arrays["x_test"].shape[1:]
    if sorted(side for side in train_shape if side > 1) != sorted(side for side in test_shape if side > 1):
        raise InputError(f"{name}: x_train has examples of shape {train_shape}, x_test {test_shape}")
