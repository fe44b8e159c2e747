"""The columns of a network's input, whose width is fixed. A column of categories has spare slots to grow in."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from cl_jax.data.names import folded
from cl_jax.data.preprocessing.scales import standard_scale
from cl_jax.data.preprocessing.values import SEVERAL_ROWS, category_key
from cl_jax.storage.digests import digest_of

SPARE_SLOTS = 8


class FixedColumn(NamedTuple):
    """One column of a network's input. It is stored as a list in this order.

    Attributes:
        name: the column's name.
        centre: the mean of a column of numbers.
        scale: its standard deviation.
        slots: the number of features for the categories, with spare ones for later sources. It is 0 for numbers.
        categories: the category in each slot that is taken.
        spellings: the categories as they were written, by which an exported model looks them up.
        sources: for each source that had values with no slot, a digest of its cells and the number of categories at
            its time. Such a source must still read as it did once those values have slots.
    """

    name: str
    centre: float = 0.0
    scale: float = 1.0
    slots: int = 0
    categories: tuple[str, ...] = ()
    spellings: tuple[str, ...] = ()
    sources: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(cls, name: str, cells: pd.Categorical | np.ndarray, training: np.ndarray) -> "FixedColumn":
        """Return a column with empty slots for its categories, or with the scale of its `training` rows."""
        if isinstance(cells, pd.Categorical):
            distinct = {category_key(text) for text in cells.categories}
            return cls(name, slots=2 * len(distinct) + SPARE_SLOTS)
        return cls(name, *standard_scale(cells[training]))

    @property
    def width(self) -> int:
        """The number of its features. A number has its value, and a flag for being missing."""
        return self.slots or 2

    def places(self, texts: Sequence[str]) -> np.ndarray:
        """Return the slot of each text, or -1."""
        exact = {name: slot for slot, name in enumerate(self.categories)}
        alike = {category_key(name): slot for name, slot in reversed(exact.items())}
        return np.array([exact.get(folded(text), alike.get(category_key(text), -1)) for text in texts], np.int32)

    def standardised(self, values: np.ndarray) -> np.ndarray:
        return (values - self.centre) / self.scale

    def with_categories(self, cells: pd.Categorical) -> "FixedColumn":
        """Give spare slots to the new categories that several rows hold, the commonest first.

        Earlier examples are 0 there, so they do not change.
        """
        texts = cells.categories
        counts = np.bincount(cells.codes, minlength=len(texts))
        new = Counter[str]()
        for text, count, slot in zip(texts, counts, self.places(texts), strict=True):
            if slot < 0:
                new[category_key(text)] += count
        # The empty category gives no row's value away, so one row is enough for it.
        common = [key for key, count in new.items() if count >= (SEVERAL_ROWS if key else 1)]
        common.sort(key=lambda key: (-new[key], key))
        column = self._replace(categories=(*self.categories, *common)[: self.slots])
        is_named = (column.places(texts) >= 0) & (counts >= SEVERAL_ROWS)
        return column._replace(spellings=tuple(sorted({*self.spellings, *texts[is_named]})))

    def with_source(self, cells: pd.Categorical) -> "FixedColumn":
        """Note the number of categories that a source is read with, if some of its values have no slot."""
        if (self.places(cells.categories) >= 0).all():
            return self
        sources = dict(self.sources)
        sources.setdefault(_column_digest(cells), len(self.categories))
        return self._replace(sources=tuple(sources.items()))

    def slots_for_source(self, cells: pd.Categorical) -> int:
        """Return how many slots a source may use: those that were taken when it was first read."""
        if not self.sources:
            return self.slots
        return dict(self.sources).get(_column_digest(cells), self.slots)


def _column_digest(cells: pd.Categorical) -> int:
    """Return one digest of all a column's cells, in any order and spelling."""
    digests = np.array([digest_of(category_key(text).encode()) for text in cells.categories], np.uint64)
    return int(digests[cells.codes].sum() >> np.uint64(12))  # JSON's readers keep 53 bits.
