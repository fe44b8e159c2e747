"""This module reads labels as users give them, with one rule for tables, folders and arrays."""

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
    texts = [own.decode(errors="backslashreplace") if isinstance(own, bytes) else str(own) for own in distinct]
    commonest = sorted(zip(-np.bincount(codes), texts, strict=True))
    names = class_names([text for _, text in commonest], known, merge, as_given)
    if blank := [code for code, text in enumerate(texts) if not text.strip()]:
        raise InputError(f"{name}: example {np.argmax(codes == blank[0])} has an empty label")
    notes += [f"the class '{text}' is taken as '{taken}'" for text, taken in names.items() if text != taken]
    classes = (*known, *sorted({*names.values()} - {*known}, key=natural_key))
    places = {own: place for place, own in enumerate(classes)}
    return classes, np.array([places[names[text]] for text in texts], np.int32)[codes]
