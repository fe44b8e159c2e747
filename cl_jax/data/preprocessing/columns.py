"""An experiment turns a table's values into a network's features with these columns."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cl_jax.data.names import folded
from cl_jax.data.preprocessing.values import Values, category_key

SPARE_SLOTS = 8


class Column(NamedTuple):
    """A column is one input of the network. It is stored as a list in this order."""

    name: str
    centre: float = 0.0
    scale: float = 1.0
    slots: int = 0  # It has a slot for each category, and spare ones for later sources. A number has none.
    categories: tuple[str, ...] = ()
    spellings: tuple[str, ...] = ()  # An exported model looks up the categories as they were written.

    @property
    def width(self) -> int:
        return self.slots or 2

    def places(self, texts: Sequence[str]) -> np.ndarray:
        """Return the slot of each text, or -1."""
        exact = {name: place for place, name in enumerate(self.categories)}
        alike = {category_key(name): place for name, place in reversed(exact.items())}
        return np.array([exact.get(folded(text), alike.get(category_key(text), -1)) for text in texts], np.int32)

    def features(self, values: Any) -> Any:
        """Give slots as one-hot rows, and numbers as their standardised value and whether it is missing."""
        xp = values.__array_namespace__()
        if self.slots:
            return (values[:, None] == np.arange(self.slots, dtype=np.int32)).astype(xp.float32)
        missing = xp.isnan(values)
        return xp.stack([xp.where(missing, 0, (values - self.centre) / self.scale), missing], 1).astype(xp.float32)


def fit_columns(values: Values, training: np.ndarray, known: Sequence[Column] = ()) -> tuple[Column, ...]:
    """Scale the numbers by the `training` rows, unless the columns are `known`, and give new categories a slot.

    The columns are sorted by name, so that their order in the file changes no result.
    """
    columns = known or [_column(name, values[name], training) for name in sorted(values, key=folded)]
    return tuple(_with_categories(column, values[column.name]) if column.slots else column for column in columns)


def table_features(
    name: str, columns: Sequence[Column], values: Values, notes: list[str], rows: np.ndarray | None = None
) -> np.ndarray:
    """Return the features of these `rows`, or of all. `notes` gets a line for each column that looks unfamiliar."""
    inputs = dict(values)
    for column in columns:
        if column.slots:
            places = column.places(texts := values[column.name].categories)
            inputs[column.name] = places[values[column.name].codes]
            if unknown := sorted(texts[places < 0]):
                notes.append(f"{name}: the run knows no category {unknown[:5]} in the column '{column.name}'")
        else:
            notes += other_units(name, column.name, (values[column.name][:10_000] - column.centre) / column.scale)
    rows = np.arange(len(inputs[columns[0].name])) if rows is None else rows
    x = np.empty((len(rows), sum(column.width for column in columns)), np.float32)
    for start in range(0, len(x), 2**12):  # A block of rows fits the processor's cache.
        block = slice(start, start + 2**12)
        np.concatenate([column.features(inputs[column.name][rows[block]]) for column in columns], 1, out=x[block])
    return x


def other_units(name: str, column: str, standardised: np.ndarray, far: float = 30) -> list[str]:
    """Return a note if a column's values vary far less than those that were learned, or lie `far` from them."""
    if len(known := standardised[~np.isnan(standardised)]) == 0:
        return []
    is_narrow = len(np.unique(known)) >= 5 and np.ptp(known) < 0.05
    if is_narrow or np.median(np.abs(known)) > far:
        return [f"{name}: the column '{column}' is on another scale than what was learned. Is it in other units?"]
    return []


def _column(name: str, values: Any, training: np.ndarray) -> Column:
    if isinstance(values, pd.Categorical):
        return Column(name, slots=2 * len({*map(category_key, values.categories)}) + SPARE_SLOTS)
    if not (known := (own := values[training])[~np.isnan(own)]).size:
        return Column(name)
    centre, deviation = float(known.mean()), float(known.std())
    varies = deviation > 1e-12 * abs(centre)  # Rounding noise is not a scale.
    return Column(name, centre, deviation if varies else abs(centre) or 1.0)


def _with_categories(column: Column, values: pd.Categorical) -> Column:
    """New categories take spare slots, the commonest first. Earlier examples are 0 there, so they do not change."""
    new, texts = Counter[str](), values.categories
    for text, count, place in zip(texts, np.bincount(values.codes), column.places(texts), strict=True):
        new[category_key(text)] += count * (place < 0)
    categories = (*column.categories, *sorted(+new, key=lambda key: (-new[key], key)))[: column.slots]
    column = column._replace(categories=categories)
    return column._replace(spellings=tuple(sorted({*column.spellings, *texts[column.places(texts) >= 0]})))
