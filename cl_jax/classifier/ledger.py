"""Which examples a model has learned. It holds digests of 8 bytes for each, and not the example."""

from typing import NamedTuple

import numpy as np

from cl_jax.storage.digests import combined, ranks_among_equals


class Ledger(NamedTuple):
    digests: np.ndarray = np.zeros(0, np.uint64)
    classes: np.ndarray = np.zeros(0, np.int32)  # Each entry has the place of its class in the model.
    sources: np.ndarray = np.zeros(0, np.uint64)  # Each has the digest of the whole table that it last came in.
    others: np.ndarray = np.zeros(0, np.uint64)  # Each has a digest of its row's ids and dates, or 0.
    readings: np.ndarray = np.zeros(0, np.uint64)  # Each names the way in which its row was read.
    ids: np.ndarray = np.zeros(0, np.uint64)  # Each has its own, and keeps it in every version.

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

    def new_ids(self, digests: np.ndarray, source: int) -> np.ndarray:
        """Return an unused id for each row of a source. Two models that learn the same source give it the same ids."""
        ids = combined(combined(digests, source), ranks_among_equals(digests))
        while len(taken := self.ids[np.isin(self.ids, ids)]):
            is_taken = np.isin(ids, taken)
            ids[is_taken] = combined(ids[is_taken], 1)
        return ids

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
        keys, wanted = combined(keys, ranks_among_equals(keys)), combined(digests, ranks_among_equals(digests))
        order = np.argsort(keys)
        found = order[np.searchsorted(keys, wanted, sorter=order).clip(max=len(keys) - 1)]
        return np.where(keys[found] == wanted, entries[found], -1)
