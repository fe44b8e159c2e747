"""One labelled data set, however it was stored."""

import dataclasses
import hashlib
import re
from collections.abc import Sequence

import numpy as np

from cl_jax.data.disk import Rows, chunks, selected
from cl_jax.data.spellings import nearest_spellings
from cl_jax.errors import InputError
from cl_jax.settings.setting import Settings

MAX_CLASSES = 10_000
MAX_EXAMPLES = 20_000_000

Split = tuple[Rows, np.ndarray]  # inputs, labels


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    classes: tuple[str, ...]
    x_train: Rows
    y_train: np.ndarray  # indices into `classes`; or, for other objectives, a column of targets for each
    x_test: Rows
    y_test: np.ndarray
    # Once the original files are gone: the training examples that `x_train` still holds, for validation.
    kept_rows: np.ndarray | None = None
    notes: tuple[str, ...] = ()  # what the user should know of how it was read
    content: str = ""  # where the inputs are a backbone's features: a fingerprint of the images or texts
    shown: Rows | None = None  # the test examples to look at, where `x_test` is not that: texts, files or images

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
    name: str, train: Split, test: Split | None, settings: Settings, notes: Sequence[str] = ()
) -> Source:
    """From labels that are numbers or names, or columns of targets. Without a test split, a stratified one is made."""
    if test is None:
        share, seed = settings["data.test_share"], settings["data.split_seed"]
        held = held_out(train[1], share, np.random.RandomState(seed).permutation(len(train[1])))
        train, test = ((selected(train[0], rows), train[1][rows]) for rows in map(np.flatnonzero, (~held, held)))
        kind = "stratified" if train[1].ndim == 1 else "random"
        notes = [*notes, f"{name} has no test split: holding out a {kind} {share:.0%} (data.split_seed={seed})"]
    if train[1].ndim == 2:
        return Source(name, tuple(map(str, range(train[1].shape[1]))), *train, *test, notes=tuple(notes))
    (known, y_train), (tested, y_test) = (np.unique(labels, return_inverse=True) for _, labels in (train, test))
    if len(known) > MAX_CLASSES:
        raise InputError(f"{name} has {len(known):,} classes; the limit is {MAX_CLASSES:,}")
    classes = sorted(map(str, known), key=natural_key)
    index = {label: i for i, label in enumerate(classes)}
    for label, usual in nearest_spellings(list(map(str, tested)), classes).items():
        if usual not in index:
            raise InputError(f"{name}: class '{label}' occurs in the test data, but never in the training data")
        if label != usual:
            index[label], notes = index[usual], [*notes, f"the test class '{label}' is taken as '{usual}'"]

    def indices(labels: np.ndarray) -> np.ndarray:
        return np.array([index[str(label)] for label in labels], np.int32)

    splits = (train[0], indices(known)[y_train], test[0], indices(tested)[y_test])
    return Source(name, tuple(classes), *splits, notes=tuple(notes))


def held_out(labels: np.ndarray, share: float, order: np.ndarray) -> np.ndarray:
    """Marks the first `share` of each class in `order`: one example or more, but never a whole class."""
    if not share:
        return np.zeros(len(labels), bool)
    labels = labels if labels.ndim == 1 else np.zeros(len(labels))
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    by_class = order[np.argsort(classes[order], kind="stable")]
    rank = np.empty(len(labels), int)
    rank[by_class] = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    return rank < np.minimum(np.maximum(np.round(share * counts), 1), counts - 1)[classes]


def natural_key(name: str) -> list[tuple[int, str]]:
    """Sorts `class2` before `class10`, and ignores letter case."""
    pieces = re.split(r"(^-\d+$|\d+)", name.casefold())
    return [(int(piece), "") if i % 2 else (0, piece) for i, piece in enumerate(pieces)] + [(0, name)]


def stays_on_disk(name: str, examples: int, size: int, settings: Settings) -> bool:
    """Whether a source that need not be held in memory is too large for that."""
    on_disk = size > settings["data.resident_gb"] * 1e9
    check_size(name, examples, 0 if on_disk else size, settings)
    return on_disk


def check_size(name: str, examples: int, size: int, settings: Settings) -> None:
    """Call it before allocating."""
    if examples > MAX_EXAMPLES:
        raise InputError(f"{name} has {examples:,} examples; the limit is {MAX_EXAMPLES:,}")
    if size > (limit := settings["data.max_gb"]) * 1e9:
        raise InputError(
            f"{name} needs {size / 1e9:,.3g} GB of memory; the limit is {limit:g} GB (data.max_gb). "
            "Uncompressed and memory-mapped arrays beyond data.resident_gb stay on disk"
        )
