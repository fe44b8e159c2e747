"""A source is one labelled data set with its test split, however it was stored."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cl_jax.config.schema import Config
from cl_jax.data.preprocessing.labels import encode_labels
from cl_jax.data.tasks.holdout import held_out
from cl_jax.errors import InputError
from cl_jax.storage.disk import Rows, chunks, selected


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
