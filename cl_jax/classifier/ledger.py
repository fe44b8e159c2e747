"""Which examples a model has learned. It holds a digest of 8 bytes for each, and not the example."""

import hashlib
from typing import NamedTuple

import numpy as np


class Ledger(NamedTuple):
    digests: np.ndarray = np.zeros(0, np.uint64)
    classes: np.ndarray = np.zeros(0, np.int32)  # Each entry has the place of its class in the model.
    sources: np.ndarray = np.zeros(0, np.uint64)  # Each has the digest of the whole table that it came in.

    def joined(self, other: "Ledger") -> "Ledger":
        return Ledger(
            *(np.concatenate([mine, theirs.astype(mine.dtype)]) for mine, theirs in zip(self, other, strict=True))
        )

    def without(self, entries: np.ndarray) -> "Ledger":
        return Ledger(*(np.delete(column, entries) for column in self))

    def taken(self, entries: np.ndarray) -> "Ledger":
        return Ledger(*(column[entries] for column in self))

    def classes_of(self, entries: np.ndarray) -> np.ndarray:
        """Return each entry's class. The entry -1 stands for none, and has the class -1."""
        return np.append(self.classes, [-1])[entries]

    def unlearned(self, digests: np.ndarray, classes: np.ndarray, source: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that are new or have another class, and the entry that each had, or -1.

        A table's row is known only within its `source`. Without one, equal inputs are one example with its last label.
        """
        if source is not None:
            rows = np.flatnonzero(self.find(digests, self.sources, np.full(len(digests), source, np.uint64)) < 0)
            return rows, np.full(len(rows), -1)
        rows = np.sort(len(digests) - 1 - np.unique(digests[::-1], return_index=True)[1])
        entries = self.find(digests[rows])
        changed = self.classes_of(entries) != classes[rows]
        return rows[changed], entries[changed]

    def find(self, digests: np.ndarray, mine: np.ndarray | None = None, theirs: np.ndarray | None = None) -> np.ndarray:
        """Return the entry of each digest, or -1. Equal digests get different entries, the latest first.

        `mine` may have a number for each entry, and `theirs` one for each digest. Those must then agree too.
        """
        entries = np.flatnonzero(np.isin(self.digests, digests))[::-1]
        if not len(entries):
            return np.full(len(digests), -1)
        keys = self.digests[entries]
        if mine is not None and theirs is not None:
            keys, digests = combined(keys, mine[entries]), combined(digests, theirs)
        keys, wanted = combined(keys, _occurrences(keys)), combined(digests, _occurrences(digests))
        order = np.argsort(keys)
        found = order[np.searchsorted(keys, wanted, sorter=order).clip(max=len(keys) - 1)]
        return np.where(keys[found] == wanted, entries[found], -1)


def digest_of(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def combined(first: np.ndarray, second: np.ndarray | int) -> np.ndarray:
    """Return a digest of each pair of 64-bit numbers, by the output function of SplitMix64 (Steele et al., 2014)."""
    x = first.astype(np.uint64)
    for addend in (0, second):
        x = x + np.asarray(addend).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
        x ^= x >> 31
    return x


def _occurrences(keys: np.ndarray) -> np.ndarray:
    """Return how many equal keys come before each."""
    order, counts = np.argsort(keys, kind="stable"), np.empty(len(keys), np.int64)
    counts[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return counts
