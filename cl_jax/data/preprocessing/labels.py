"""Reading labels as users give them, with one rule for tables, folders and arrays."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from cl_jax.data.names import class_names, natural_key
from cl_jax.errors import InputError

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
