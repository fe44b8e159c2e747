"""A source is one labelled data set with its test split, however it was stored."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from cl_jax.config.schema import Config
from cl_jax.data.preprocessing.labels import encode_labels
from cl_jax.errors import InputError
from cl_jax.storage.disk import Rows, chunks, selected

MIN_GROUPS = 50


def equal_groups(x: Rows | dict[str, Any]) -> np.ndarray | None:
    """Return `groups_of` arrays, texts, files, or a table's values."""
    if isinstance(x, dict):
        keys = pd.util.hash_pandas_object(pd.DataFrame(x, copy=False), index=False).to_numpy()
    elif x.dtype == object:
        keys = np.array([hash(own if isinstance(own, str) else own.read_bytes()) for own in x])
    else:
        keys = np.array([hash(row.tobytes()) for part in chunks(x) for row in part])
    return groups_of(keys)


def groups_of(keys: np.ndarray) -> np.ndarray | None:
    """Number the examples so that equal keys share a number, or return None if there is nothing to keep together.

    A few distinct rows that each come many times are not copies but all that can occur, as in a table of two
    yes-or-no columns. Holding them out whole would leave them unlearned.
    """
    groups, distinct = pd.factorize(keys)
    return None if len(distinct) == len(keys) or len(distinct) < min(MIN_GROUPS, len(keys) / 5) else groups


def held_out(labels: np.ndarray, share: float, order: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """Mark the first `share` of each class in `order`: one example or more, but never a whole class."""
    if not share:
        return np.zeros(len(labels), bool)
    labels = labels if labels.ndim == 1 else np.zeros(len(labels), int)
    if groups is not None:
        _, firsts, groups = np.unique(groups, return_index=True, return_inverse=True)
        held = held_out(labels[firsts], share, groups[order[np.isin(order, firsts)]])
        held[groups[~np.isin(labels, labels[~held[groups]])]] = False  # Equal inputs may have different labels.
        return held[groups]
    counts, by_class = np.bincount(labels), order[np.argsort(labels[order], kind="stable")]
    rank = np.empty(len(labels), int)
    rank[by_class] = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    return rank < np.minimum(np.maximum(np.round(share * counts), 1), counts - 1)[labels]


@dataclasses.dataclass(frozen=True)
class Source:
    """A source holds the examples that tasks are cut from.

    Attributes:
        y_train: indices into `classes`, or a column of targets for each class if the objective is another.
        kept_rows: the training examples that `x_train` still holds, once the source's files are gone.
        groups: a number for each training example, which equal examples share.
        notes: what the user should know of how the source was read.
        content: a fingerprint of the images or texts, if the inputs are a backbone's features.
        shown: the test examples as texts, files or images, if `x_test` holds their features.
    """

    name: str
    classes: tuple[str, ...]
    x_train: Rows
    y_train: np.ndarray
    x_test: Rows
    y_test: np.ndarray
    kept_rows: np.ndarray | None = None
    groups: np.ndarray | None = None
    notes: tuple[str, ...] = ()
    content: str = ""
    shown: Rows | None = None

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self.classes, self.x_train.shape, self.x_test.shape)).encode())
        labels = "<i4" if self.y_train.ndim == 1 else "<f4"
        arrays = (self.x_train, self.y_train.astype(labels), self.x_test, self.y_test.astype(labels))
        digest.update(self.content.encode())
        for array in arrays[1::2] if self.content else arrays:
            for part in chunks(array):
                digest.update(np.ascontiguousarray(part).data)
        return digest.hexdigest()


def labelled_source(
    name: str,
    arrays: Mapping[str, Any],
    config: Config,
    groups: np.ndarray | None = None,
    notes: Sequence[str] = (),
) -> Source:
    """Make a source from checked arrays. Without a test split, one is held out that keeps the `groups` whole."""
    x, y, x_test, y_test = arrays["x_train"], arrays["y_train"], arrays.get("x_test"), arrays.get("y_test")
    notes, merge = list(notes), config.data.merge_names
    if y.ndim == 2:
        classes = tuple(map(str, range(y.shape[1])))
    else:
        classes, y = encode_labels(name, y, (), merge, notes)
    if y_test is None:
        share, seed = config.data.test_share, config.data.split_seed
        held = held_out(y, share, np.random.RandomState(seed).permutation(len(y)), groups)
        train, test = np.flatnonzero(~held), np.flatnonzero(held)
        x, y, x_test, y_test = selected(x, train), y[train], selected(x, test), y[test]
        groups, kind = None if groups is None else groups[train], "stratified" if y.ndim == 1 else "random"
        holding = f"holding out a {kind} {share:.0%} (data.split_seed={seed})"
        notes.append(f"{name} has no test split: {holding if len(test) else 'the figures are of its validation data'}")
    elif y.ndim == 1:
        tested, y_test = encode_labels(name, y_test, classes, True, notes)
        if unknown := tested[len(classes) :]:
            raise InputError(f"{name}: class '{unknown[0]}' occurs in the test data, but never in the training data")
    return Source(name, classes, x, y, x_test, y_test, groups=groups, notes=tuple(notes))
