"""The record of which examples a classifier has learned. It holds digests of 8 bytes, and no example."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from cl_jax.storage.digests import combined, ranks_among_equals


class Ledger(NamedTuple):
    """One entry for each learned example. Where a function returns entries, -1 stands for none.

    Attributes:
        digests: the digest of the example's values.
        classes: the place of its class in the model.
        sources: the digest of the whole source that it last came in.
        others: the digest of its row's ids and dates, which tell rows apart but are not learned, or 0.
        readings: the number of the way in which it was read, since a table's columns may change.
        ids: a number that no other entry has, and that it keeps in every version.
    """

    digests: np.ndarray = np.zeros(0, np.uint64)
    classes: np.ndarray = np.zeros(0, np.int32)
    sources: np.ndarray = np.zeros(0, np.uint64)
    others: np.ndarray = np.zeros(0, np.uint64)
    readings: np.ndarray = np.zeros(0, np.uint64)
    ids: np.ndarray = np.zeros(0, np.uint64)

    def joined(self, other: "Ledger") -> "Ledger":
        columns = []
        for column, other_column in zip(self, other, strict=True):
            columns.append(np.concatenate([column, other_column.astype(column.dtype)]))
        return Ledger(*columns)

    def without(self, entries: np.ndarray) -> "Ledger":
        return Ledger(*(np.delete(column, entries) for column in self))

    def taken(self, entries: np.ndarray) -> "Ledger":
        return Ledger(*(column[entries] for column in self))

    def classes_of(self, entries: np.ndarray) -> np.ndarray:
        """Return each entry's class, or -1 for the entry -1."""
        return np.append(self.classes, [-1])[entries]

    def new_ids(self, digests: np.ndarray, source: int) -> np.ndarray:
        """Return an unused id for each row of a source. Two models that learn the same source give it the same ids."""
        ids = combined(combined(digests, source), ranks_among_equals(digests))
        while True:
            used = self.ids[np.isin(self.ids, ids)]
            if not len(used):
                return ids
            is_used = np.isin(ids, used)
            ids[is_used] = combined(ids[is_used], 1)

    def find(
        self, digests: np.ndarray, entry_tags: np.ndarray | None = None, row_tags: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the entry of each digest. Equal digests get different entries, the latest first.

        Args:
            digests: those of the rows to look for.
            entry_tags: a further number for each entry, such as its class.
            row_tags: a further number for each row, which its entry must have too.
        """
        candidates = np.flatnonzero(np.isin(self.digests, digests))[::-1]
        if not len(candidates):
            return np.full(len(digests), -1)
        entry_keys = self.digests[candidates]
        row_keys = digests
        if entry_tags is not None and row_tags is not None:
            entry_keys = combined(entry_keys, entry_tags[candidates])
            row_keys = combined(row_keys, row_tags)
        entry_keys = combined(entry_keys, ranks_among_equals(entry_keys))
        row_keys = combined(row_keys, ranks_among_equals(row_keys))
        order = np.argsort(entry_keys)
        nearest = order[np.searchsorted(entry_keys, row_keys, sorter=order).clip(max=len(entry_keys) - 1)]
        return np.where(entry_keys[nearest] == row_keys, candidates[nearest], -1)

    def assign(
        self,
        entries: np.ndarray,
        candidates: np.ndarray,
        digests: np.ndarray,
        entry_tags: np.ndarray | None = None,
        row_tags: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return the rows' `entries`, after each row without one has looked among the `candidates` that no row has.

        The other arguments are those of `find`, for all rows and all entries.
        """
        free = np.setdiff1d(candidates, entries)
        rows = np.flatnonzero(entries < 0)
        if entry_tags is None or row_tags is None:
            found = self.taken(free).find(digests[rows])
        else:
            found = self.taken(free).find(digests[rows], entry_tags[free], row_tags[rows])
        entries = entries.copy()
        entries[rows[found >= 0]] = free[found[found >= 0]]
        return entries


def first_positions(digests: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Return where each digest first stands `among` the others, or -1."""
    matching = np.flatnonzero(pd.Series(among).isin(digests))
    firsts = matching[~pd.Series(among[matching]).duplicated()]
    return np.append(firsts, -1)[pd.Index(among[firsts]).get_indexer(digests)]


def distinct_rows(digests: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, int]:
    """Return a row for each distinct example, with its commonest class, and the number of rows with another class.

    Of classes that are equally common, the last counts.
    """
    _, pair_numbers, pair_counts = np.unique(combined(digests, classes), return_inverse=True, return_counts=True)
    copies = pair_counts[pair_numbers]
    commonest_first = np.argsort(copies, kind="stable")[::-1]
    _, firsts = np.unique(digests[commonest_first], return_index=True)
    rows = np.sort(commonest_first[firsts])
    return rows, len(digests) - int(copies[rows].sum())
