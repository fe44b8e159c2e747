"""Putting examples into batches, in few shapes, since each shape is compiled."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cl_jax.core.values import Batch
from cl_jax.pretrained.blocks import PADDING
from cl_jax.pretrained.language_model import Tokens
from cl_jax.pretrained.tokenizer import Example

MOST_SHAPES = 6
WORTH_A_SHAPE = 1600  # Compiling a shape takes about as long as training on so many tokens.


class Shape(NamedTuple):
    """What a batch is padded to."""

    length: int  # This many tokens of an example go into the model.
    scored: int  # This many of an example are scored.
    tokens: int  # This many of all its examples together go into the model.


class Group(NamedTuple):
    """The examples of one batch."""

    examples: Sequence[Example]
    shape: Shape

    @property
    def scored_tokens(self) -> int:
        return sum(int(example.scored.sum()) for example in self.examples)

    def padded(self, rows: int, task: int = 0, packs: bool = False) -> Batch:
        """Return the arrays. If it `packs`, the model's linear layers skip the padding."""
        ids = np.full((rows, self.shape.length), PADDING, np.int32)
        places = np.zeros((rows, self.shape.scored), np.int32)
        targets = np.full((rows, self.shape.scored), PADDING, np.int32)
        for row, example in enumerate(self.examples):
            before_scored = np.flatnonzero(example.scored) - 1
            length = before_scored[-1] + 1
            ids[row, :length] = example.ids[:length]
            places[row, : len(before_scored)] = before_scored
            targets[row, : len(before_scored)] = example.ids[before_scored + 1]
        packed = None
        if packs and self.shape.tokens < ids.size:
            # The real tokens come first, and some of the padding fills the rest.
            packed = np.argsort(ids.ravel() == PADDING, kind="stable")[: self.shape.tokens].astype(np.int32)
        weights = (np.arange(rows) < len(self.examples)).astype(np.float32)
        return Batch(Tokens(ids, places, packed), targets, np.int32(task), weights)  # type: ignore[arg-type]


def scoring_groups(
    examples: Sequence[Example], adapters: np.ndarray, batch_size: int
) -> tuple[list[Group], list[np.ndarray]]:
    """Group examples that have the same of the `adapters` and are of like length. Also return each group's places."""
    by_length = np.argsort([_input_length(example) for example in examples], kind="stable")
    places = []
    for adapter in np.unique(adapters):
        rows = by_length[adapters[by_length] == adapter]
        places += [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
    return _with_shapes([[examples[row] for row in rows] for rows in places]), places


def training_groups(
    epochs: Sequence[Sequence[Example]], batch_size: int, accumulate: int, seed: Sequence[int]
) -> list[Group]:
    """Return the batches of all epochs' examples. Every `accumulate` of them make one step.

    Each step takes one random example from each range of lengths, and so resembles the whole task. Steps of only short
    or only long answers would pull the model to and fro, and clipping would favour the short ones.
    """
    batches = []
    for epoch, examples in enumerate(epochs):
        steps = steps_per_epoch(len(examples), batch_size * accumulate)
        lengths = np.array([_input_length(example) for example in examples])
        random = np.random.RandomState([*seed, epoch])
        by_length = np.lexsort((random.permutation(len(examples)), lengths))
        ranges = [random.permutation(by_length[start : start + steps]) for start in range(0, len(examples), steps)]
        for step in random.permutation(steps):
            step_rows = random.permutation([rows[step] for rows in ranges if step < len(rows)])
            for batch_rows in np.array_split(step_rows, accumulate):
                batches.append([examples[row] for row in batch_rows])
    return _with_shapes(batches)


def steps_per_epoch(examples: int, step_size: int) -> int:
    return math.ceil(examples / step_size)


def _input_length(example: Example) -> int:
    """Return how many tokens go into the model: all before the last one that is scored."""
    return int(np.flatnonzero(example.scored)[-1])


def _with_shapes(batches: list[list[Example]]) -> list[Group]:
    """Give batches with about as many tokens one shape, which holds each of them."""
    needs = np.ones((len(batches), 3), int)
    for number, batch in enumerate(batches):
        if batch:
            lengths = [_input_length(example) for example in batch]
            most_scored = max(int(example.scored.sum()) for example in batch)
            needs[number] = Shape(max(lengths), most_scored, sum(lengths))
    tokens = needs[:, -1]
    order = np.argsort(tokens, kind="stable")
    shapes: dict[int, Shape] = {}
    for members in np.split(order, _cuts(tokens[order])):
        shape = Shape(*needs[members].max(axis=0).tolist())
        shapes |= dict.fromkeys(members.tolist(), shape)
    return [Group(batch, shapes[number]) for number, batch in enumerate(batches)]


def _cuts(sizes: np.ndarray) -> list[int]:
    """Return where to cut the sorted `sizes`, if each part is padded to its largest, to save the most padding."""
    places = np.arange(len(sizes))
    lasts = [len(sizes) - 1]  # These are the places at which the parts end.
    while len(lasts) < MOST_SHAPES:
        # A cut after a place would pad its part, up to there, only to that place's size.
        part = np.searchsorted(lasts, places)
        largest = sizes[np.array(lasts)[part]]
        count_so_far = places - np.array([-1, *lasts])[part]
        saved = (largest - sizes) * count_so_far
        if saved.max() < WORTH_A_SHAPE:
            break
        lasts = sorted([*lasts, int(saved.argmax())])
    return [last + 1 for last in lasts[:-1]]
