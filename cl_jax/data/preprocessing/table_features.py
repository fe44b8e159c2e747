"""A table's features, stated column by column, so that one function computes them and one exporter writes them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from cl_jax.data.preprocessing.scales import squash
from cl_jax.data.preprocessing.values import Values

BLOCK_ROWS = 2**12  # The features of so many rows fit the processor's cache.


class NumberColumn(NamedTuple):
    """A column of numbers, which gives two features: its scaled value, and a flag that tells whether it has one.

    Attributes:
        name: the column's name. An entry of a list of numbers is named as `embedding[0]`.
        centre: what is subtracted.
        scale: what the difference is divided by. It is 0 for a column that has not varied, whose value counts as 0.
        is_squashed: whether `asinh` is applied to the quotient. A missing value gives 0 either way.
        value_place: the index of the value among the features.
        flag_place: the index of the flag.
        flag_if_present: the flag of a row that has a value.
        flag_if_missing: the flag of a row that has none.
    """

    name: str
    centre: float
    scale: float
    is_squashed: bool
    value_place: int
    flag_place: int
    flag_if_present: float
    flag_if_missing: float

    def write(self, values: np.ndarray, features: np.ndarray) -> None:
        """Write these values' two features into their rows. A place of -1 stands for no feature."""
        is_missing = np.isnan(values)
        if self.flag_place >= 0:
            features[:, self.flag_place] = np.where(is_missing, self.flag_if_missing, self.flag_if_present)
        if self.value_place < 0:
            return
        if self.is_squashed:
            features[:, self.value_place] = squash(values, self.centre, self.scale)
        else:
            features[:, self.value_place] = np.where(is_missing, 0, (values - self.centre) / self.scale)


class CategoryColumn(NamedTuple):
    """A column of categories, which sets the feature of each row's category to `flag`.

    Attributes:
        name: the column's name.
        spellings: the known categories as they were written, for a reader that can only look texts up.
        places: a function that returns each text's index among all the features, or -1 if it has no feature.
        flag: the value of the feature that is set.
    """

    name: str
    spellings: Sequence[str]
    places: Callable[[Sequence[str]], np.ndarray]
    flag: float

    def write(self, places: np.ndarray, features: np.ndarray) -> None:
        """Set the feature at each row's place."""
        rows = np.flatnonzero(places >= 0)
        features[rows, places[rows]] = self.flag


class TableFeatures(NamedTuple):
    """The `width` features of a table. The columns are in the schema's order, and a feature that none sets is 0."""

    width: int
    numbers: tuple[NumberColumn, ...]
    categories: tuple[CategoryColumn, ...]

    def category_places(self, values: Values) -> dict[str, np.ndarray]:
        """Return the place of each row's category, or -1, for each column of categories."""
        places = {}
        for column in self.categories:
            cells = values[column.name]
            places[column.name] = column.places(cells.categories)[cells.codes]
        return places

    def compute(
        self, values: Values, places: dict[str, np.ndarray], rows: np.ndarray, dtype: DTypeLike = float
    ) -> np.ndarray:
        """Return the features of these `rows`, from the table's values and its `category_places`."""
        features = np.zeros((len(rows), self.width), dtype)
        for start in range(0, len(rows), BLOCK_ROWS):
            block = slice(start, start + BLOCK_ROWS)
            for number in self.numbers:
                number.write(values[number.name][rows[block]], features[block])
            for category in self.categories:
                category.write(places[category.name][rows[block]], features[block])
        return features
