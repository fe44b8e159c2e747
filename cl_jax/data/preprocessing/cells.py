"""A table's cells as digests, by which values are counted without being stored."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from cl_jax.data.names import column_key
from cl_jax.data.preprocessing.values import category_key
from cl_jax.storage.digests import combined, digest_of

NO_DIGESTS = np.zeros(0, np.uint64)


class RareCells(NamedTuple):
    """The cells that were learned without a feature. They count towards one, and tell how their row was added."""

    ids: np.ndarray = NO_DIGESTS  # Each cell has the id of its row in the ledger.
    columns: np.ndarray = NO_DIGESTS
    values: np.ndarray = NO_DIGESTS
    spellings: np.ndarray = NO_DIGESTS

    def joined(self, *others: "RareCells") -> "RareCells":
        """Return these cells, followed by the others."""
        return RareCells(*map(np.concatenate, zip(self, *others, strict=True)))

    def taken(self, chosen: np.ndarray) -> "RareCells":
        return RareCells(*(part[chosen] for part in self))

    def of_column(self, column: str) -> "RareCells":
        return self.taken(self.columns == column_digest(column))


def column_digest(column: str) -> np.uint64:
    """Return a digest that all spellings of a column's name share."""
    return np.uint64(digest_of(column_key(column).encode()))


def text_digests(column: str, texts: list[str]) -> np.ndarray:
    """Return a digest of each text in this column, and 0 for an empty one."""
    digests = np.array([digest_of(text.encode()) for text in texts], np.uint64)
    digests = combined(digests, column_digest(column))
    digests[np.array([text == "" for text in texts], bool)] = 0
    return digests


def value_digests(column: str, texts: pd.Index | list[str]) -> np.ndarray:
    """Return digests that all spellings of a value share."""
    return text_digests(column, [category_key(text) for text in texts])


def cell_digests(column: str, cells: pd.Categorical | np.ndarray) -> np.ndarray:
    """Return a digest of each row's category or number, and 0 where it is missing."""
    if isinstance(cells, pd.Categorical):
        return value_digests(column, cells.categories)[cells.codes]
    bits = (cells + 0.0).view(np.uint64)  # Adding 0.0 turns -0.0 into 0.0.
    digests = combined(bits, column_digest(column))
    digests[np.isnan(cells)] = 0
    return digests


def occurrences(digests: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Return how often each digest is `among` the others."""
    among = np.sort(among)
    return np.searchsorted(among, digests, side="right") - np.searchsorted(among, digests)
