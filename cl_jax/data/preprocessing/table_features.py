"""A table's features, stated column by column, so that one function computes them and one exporter writes them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np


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


class TableFeatures(NamedTuple):
    """The `width` features of a table. The columns are in the schema's order, and a feature that none sets is 0."""

    width: int
    numbers: tuple[NumberColumn, ...]
    categories: tuple[CategoryColumn, ...]
