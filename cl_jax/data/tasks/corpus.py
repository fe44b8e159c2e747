"""A run's labelled sources with their test splits, and the corpus that pools their rows. Tasks only point into it."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from cl_jax.config.schema import Config
from cl_jax.data.preprocessing.checks import encode_labels
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.errors import InputError
from cl_jax.storage.disk import Joined, Rows, chunks, is_on_disk, selected

MIN_GROUPS = 50


def equal_groups(x: Rows | dict[str, Any]) -> np.ndarray | None:
    """Number equal examples alike, as `groups_of` does. They may be arrays, texts, files, or a table's values."""
    if isinstance(x, dict):
        keys = pd.util.hash_pandas_object(pd.DataFrame(x, copy=False), index=False).to_numpy()
    elif x.dtype == object:
        keys = np.array([hash(example if isinstance(example, str) else example.read_bytes()) for example in x])
    else:
        keys = np.array([hash(row.tobytes()) for part in chunks(x) for row in part])
    return groups_of(keys)


def groups_of(keys: np.ndarray) -> np.ndarray | None:
    """Number the examples so that equal keys share a number, or return None if there is nothing to keep together.

    A few distinct rows that each come many times are not copies but all that can occur, as in a table of two
    yes-or-no columns. Holding them out whole would leave them unlearned.
    """
    groups, distinct = pd.factorize(keys)
    has_copies = len(distinct) < len(keys)
    are_few = len(distinct) < min(MIN_GROUPS, len(keys) / 5)
    return groups if has_copies and not are_few else None


def held_out(labels: np.ndarray, share: float, order: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """Mark the first `share` of each class in `order`: one example or more, but never a whole class."""
    if not share:
        return np.zeros(len(labels), bool)
    if labels.ndim > 1:  # Targets have no classes to stratify by.
        labels = np.zeros(len(labels), int)
    if groups is not None:
        return _held_out_groups(labels, share, order, groups)
    counts = np.bincount(labels)
    by_class = order[np.argsort(labels[order], kind="stable")]
    class_starts = np.cumsum(counts) - counts
    rank_in_class = np.empty(len(labels), int)
    rank_in_class[by_class] = np.arange(len(labels)) - np.repeat(class_starts, counts)
    quotas = np.minimum(np.maximum(np.round(share * counts), 1), counts - 1)
    return rank_in_class < quotas[labels]


def _held_out_groups(labels: np.ndarray, share: float, order: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Hold out whole groups, each of which counts as its first example."""
    _, firsts, groups = np.unique(groups, return_index=True, return_inverse=True)
    group_order = groups[order[np.isin(order, firsts)]]
    is_held = held_out(labels[firsts], share, group_order)
    # Equal inputs may have different labels, so a class may have lost all its examples. It gets them back.
    trained_labels = labels[~is_held[groups]]
    is_held[groups[~np.isin(labels, trained_labels)]] = False
    return is_held[groups]


@dataclasses.dataclass(frozen=True)
class Source:
    """The examples that tasks are cut from.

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
        """Return a hash of the classes and the examples. A backbone's features count by their `content`."""
        digest = hashlib.sha256(repr((self.classes, self.x_train.shape, self.x_test.shape)).encode())
        digest.update(self.content.encode())
        label_dtype = "<i4" if self.y_train.ndim == 1 else "<f4"
        y_train = self.y_train.astype(label_dtype)
        y_test = self.y_test.astype(label_dtype)
        arrays = [y_train, y_test] if self.content else [self.x_train, y_train, self.x_test, y_test]
        for array in arrays:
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
    x = arrays["x_train"]
    y = arrays["y_train"]
    notes = list(notes)
    if y.ndim == 2:
        classes = tuple(str(column) for column in range(y.shape[1]))
    else:
        classes, y = encode_labels(name, y, (), config.data.merge_names, notes)

    if "y_test" in arrays:
        y_test = arrays["y_test"]
        if y.ndim == 1:
            tested, y_test = encode_labels(name, y_test, classes, True, notes)
            if unknown := tested[len(classes) :]:
                raise InputError(
                    f"{name}: class '{unknown[0]}' occurs in the test data, but never in the training data"
                )
        return Source(name, classes, x, y, arrays["x_test"], y_test, groups=groups, notes=tuple(notes))

    share = config.data.test_share
    seed = config.data.split_seed
    is_held = held_out(y, share, np.random.RandomState(seed).permutation(len(y)), groups)
    train = np.flatnonzero(~is_held)
    test = np.flatnonzero(is_held)
    if len(test):
        kind = "stratified" if y.ndim == 1 else "random"
        notes.append(f"{name} has no test split: holding out a {kind} {share:.0%} (data.split_seed={seed})")
    else:
        notes.append(f"{name} has no test split: the figures are of its validation data")
    return Source(
        name,
        classes,
        x_train=selected(x, train),
        y_train=y[train],
        x_test=selected(x, test),
        y_test=y[test],
        groups=None if groups is None else groups[train],
        notes=tuple(notes),
    )


@dataclasses.dataclass(frozen=True)
class Corpus:
    """All of a run's sources.

    Attributes:
        pool: the inputs of every example.
        sources: the sources, whose inputs are parts of the pool.
        starts: for each source, the rows at which its training and its test examples begin.
        fingerprints: a hash of each source's content.
        spec: what the inputs mean.
    """

    pool: np.ndarray | Joined
    sources: list[Source]
    starts: list[tuple[int, int]]
    fingerprints: list[str]
    spec: InputSpec

    @classmethod
    def of(cls, sources: list[Source], fingerprints: list[str], spec: InputSpec) -> "Corpus":
        """Pool the sources. If all are in memory, they are padded and copied into one array."""
        parts = [x for source in sources for x in (source.x_train, source.x_test)]
        edges = np.cumsum([0, *map(len, parts)]).tolist()
        starts = list(zip(edges[::2], edges[1::2], strict=False))
        if any(map(is_on_disk, parts)):
            return cls(Joined(parts), sources, starts, fingerprints, spec)

        pool = np.empty((edges[-1], *spec.padded_shape), np.result_type(*parts))
        views = [pool[start:end] for start, end in pairwise(edges)]
        for view, part in zip(views, parts, strict=True):
            view[:] = spec.pad(part)
        pooled = [
            dataclasses.replace(source, x_train=x_train, x_test=x_test)
            for source, x_train, x_test in zip(sources, views[::2], views[1::2], strict=True)
        ]
        return cls(pool, pooled, starts, fingerprints, spec)

    def targets(self) -> np.ndarray | None:
        """Return a row of targets for each of the pool's, unless the examples have classes."""
        if self.sources[0].y_train.ndim == 1:
            return None
        parts = []
        for source in self.sources:
            parts.append(source.y_train if source.kept_rows is None else source.y_train[source.kept_rows])
            parts.append(source.y_test)
        return np.concatenate(parts)
