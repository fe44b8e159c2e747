"""Grouping examples by their length, so that little is padding and few shapes are compiled."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cl_jax.language.sources import Example
from cl_jax.models.language.model import PADDING, Tokens

MOST_SHAPES = 6
WORTH_A_SHAPE = 200  # Compiling a shape takes about as long as so many tokens in each row of a batch.


class TextBatch(NamedTuple):
    """It is a batch as the trainer takes one."""

    inputs: Tokens
    targets: np.ndarray
    weights: np.ndarray


class Group(NamedTuple):
    """The examples of one batch, and the shape that they are padded to."""

    examples: Sequence[Example]
    length: int
    scored: int

    def padded(self, rows: int) -> TextBatch:
        ids, (places, targets) = (
            np.full((rows, self.length), PADDING, np.int32),
            np.zeros((2, rows, self.scored), np.int32),
        )
        targets[:] = PADDING
        for row, example in enumerate(self.examples):
            before = np.flatnonzero(example.scored) - 1
            ids[row, : before[-1] + 1] = example.ids[: before[-1] + 1]
            places[row, : len(before)], targets[row, : len(before)] = before, example.ids[before + 1]
        return TextBatch(Tokens(ids, places), targets, (np.arange(rows) < len(self.examples)).astype(np.float32))


def grouped(examples: Sequence[Example], size: int, shuffle: Sequence[int] = ()) -> list[Group]:
    """Every epoch has the same shapes. A `shuffle` seed mixes the examples of each shape, and then the batches."""
    order = sorted(range(len(examples)), key=lambda row: len(examples[row].ids))
    starts = np.arange(0, len(order), size)
    lengths = np.array([len(examples[order[min(int(start) + size, len(order)) - 1]].ids) - 1 for start in starts])
    random, groups, first = np.random.RandomState(list(shuffle) or 0), list[Group](), 0
    for last in _last_of_each_shape(lengths):
        rows = order[first * size : (last + 1) * size]
        own = [examples[row] for row in (random.permutation(rows) if shuffle else rows)]
        shape = int(lengths[last]), max(int(example.scored.sum()) for example in own)
        groups += [Group(own[start : start + size], *shape) for start in range(0, len(own), size)]
        first = last + 1
    return [groups[index] for index in random.permutation(len(groups))] if shuffle else groups


def _last_of_each_shape(lengths: np.ndarray) -> list[int]:
    """Cut the batches, which are sorted by length, wherever that saves the most padding."""

    lasts = [len(lengths) - 1]
    while len(lasts) < MOST_SHAPES:
        places = np.arange(len(lengths))
        shape = np.searchsorted(lasts, places)
        saved = (lengths[np.array(lasts)[shape]] - lengths) * (places - np.array([-1, *lasts])[shape])
        if saved.max() < WORTH_A_SHAPE:
            break
        lasts = sorted([*lasts, int(saved.argmax())])
    return lasts
