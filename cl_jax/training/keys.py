"""Random keys that follow from the seed and the place in the run alone, so that resuming changes nothing.

The keys are those of NumPy's `SeedSequence(seed, spawn_key=path)`. Its hash is written out here because a train step
needs it on traced values: that is how a user's loop meets the same weights and dropout masks as `run`.
"""

from typing import Any

import numpy as np

Words = Any  # uint32, of NumPy or JAX

POOL = 4


def _hash(words: Words, first: int, start: int = 0x43B0D7E5, factor: int = 0x931E8875) -> Words:
    """Each use of the hash takes the next of a series of constants; these words begin at number `first`."""
    constants = np.array([start * factor ** (first + i) % 2**32 for i in range(len(words) + 1)], np.uint32)
    return _spread((words ^ constants[:-1]) * constants[1:])


def _mix(pool: Words, hashed: Words) -> Words:
    return _spread(np.uint32(0xCA01F9DD) * pool - np.uint32(0x4973F715) * hashed)


def _spread(words: Words) -> Words:
    return words ^ (words >> 16)


def seed_pool(low: Any, high: Any = 0, xp: Any = np) -> Words:
    """From the two halves of a seed."""
    pool = _hash(xp.asarray([low, high, 0, 0], np.uint32), 0)
    for source in range(POOL):
        others = np.delete(np.arange(POOL), source)
        mixed = _mix(pool[others], _hash(xp.full(POOL - 1, pool[source]), POOL + source * (POOL - 1)))
        pool = xp.concatenate([mixed[:source], pool[source : source + 1], mixed[source:]])
    return pool


def key_at(pool: Words, *path: Any, xp: Any = np) -> Words:
    """A key's two words."""
    for depth, word in enumerate(path):
        pool = _mix(pool, _hash(xp.full(POOL, word, np.uint32), POOL * (POOL + depth)))
    return _hash(pool[:2], 0, 0x8B51F9DD, 0x58F38DED)
