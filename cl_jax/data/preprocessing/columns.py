"""An experiment turns a table's values into a network's features with these columns."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cl_jax.data.names import folded
from cl_jax.data.preprocessing.values import Values, category_key
from cl_jax.storage.digests import digest_of

SPARE_SLOTS = 8
SEVERAL_ROWS = 3  # A value that fewer rows hold gets no feature, and is not stored.


class Column(NamedTuple):
    """A column is one input of the network. It is stored as a list in this order."""

    name: str
    centre: float = 0.0
    scale: float = 1.0
    slots: int = 0  # It has a slot for each category, and spare ones for later sources. A number has none.
    categories: tuple[str, ...] = ()
    spellings: tuple[str, ...] = ()  # An exported model looks up the categories as they were written.
    # A source whose rare values get a slot later must still read as it did. So this has a digest of its cells, and the
    # number of categories at its time.
    sources: tuple[tuple[int, int], ...] = ()

    @property
    def width(self) -> int:
        return self.slots or 2

    def places(self, texts: Sequence[str]) -> np.ndarray:
        """Return the slot of each text, or -1."""
        exact = {name: place for place, name in enumerate(self.categories)}
        alike = {category_key(name): place for name, place in reversed(exact.items())}
        return np.array([exact.get(folded(text), alike.get(category_key(text), -1)) for text in texts], np.int32)

    def standardised(self, values: Any) -> Any:
        return (values - self.centre) / self.scale

    def features(self, values: Any) -> Any:
        """Give slots as one-hot rows, and numbers as their standardised value and whether it is missing."""
        xp = values.__array_namespace__()
        if self.slots:
            return (values[:, None] == np.arange(self.slots, dtype=np.int32)).astype(xp.float32)
        missing = xp.isnan(values)
        return xp.stack([xp.where(missing, 0, self.standardised(values)), missing], 1).astype(xp.float32)


def fit_columns(values: Values, training: np.ndarray, known: Sequence[Column] = ()) -> tuple[Column, ...]:
    """Scale the numbers by the `training` rows, unless the columns are `known`, and give new categories a slot.

    The columns are sorted by name, so that their order in the file changes no result.
    """
    columns = known or [_column(name, values[name], training) for name in sorted(values, key=folded)]
    is_source = len(training) > 0
    return tuple(
        _with_categories(column, values[column.name], is_source) if column.slots else column for column in columns
    )


def table_features(
    name: str, columns: Sequence[Column], values: Values, notes: list[str], rows: np.ndarray | None = None
) -> np.ndarray:
    """Return the features of all rows, or of these `rows` of a run's source.

    `notes` gets a line for each column that looks unfamiliar.
    """
    inputs = dict(values)
    for column in columns:
        if column.slots:
            places = column.places(texts := values[column.name].categories)
            if rows is not None and column.sources:
                places[places >= dict(column.sources).get(_digest(values[column.name]), column.slots)] = -1
            inputs[column.name] = places[values[column.name].codes]
            if unknown := sorted(texts[places < 0]):
                notes.append(f"{name}: the run knows no category {unknown[:5]} in the column '{column.name}'")
        else:
            notes += other_units(name, column.name, values[column.name], column.standardised)
    rows = np.arange(len(inputs[columns[0].name])) if rows is None else rows
    x = np.empty((len(rows), sum(column.width for column in columns)), np.float32)
    for start in range(0, len(x), 2**12):  # A block of rows fits the processor's cache.
        block = slice(start, start + 2**12)
        np.concatenate([column.features(inputs[column.name][rows[block]]) for column in columns], 1, out=x[block])
    return x


def other_units(
    name: str, column: str, values: np.ndarray, standardise: Callable[[np.ndarray], np.ndarray], far: float = 30
) -> list[str]:
    """Return a note if a column seems to come in other units than it was learned in.

    It does if its values hardly vary, lie `far` standard deviations out, or fit much better when multiplied by a power
    of ten. `standardise` gives the learned values a mean of 0 and a standard deviation of 1.
    """
    values = values[:10_000][~np.isnan(values[:10_000])]
    if not len(values):
        return []
    varies = len(np.unique(values)) >= 5

    def misfit(factor: float) -> float:
        standardised = standardise(factor * values)
        spread = abs(np.log(max(standardised.std(), 1e-12))) if varies and len(values) >= 10 else 0.0
        return abs(standardised.mean()) + spread

    known = standardise(values)
    is_narrow = varies and np.ptp(known) < 0.05
    if len(values) >= 10:
        is_shifted = misfit(1) > max(2.0, 2.5 * min(misfit(10.0**power) for power in (-3, -2, -1, 1, 2, 3)))
    else:  # A few large values may be the tail of the column, so only small ones tell.
        is_shifted = misfit(1) > max(3.3, 2.5 * min(misfit(10.0**power) for power in (1, 2, 3)))
    if is_narrow or is_shifted or np.median(np.abs(known)) > far:
        return [f"{name}: the column '{column}' is on another scale than what was learned. Is it in other units?"]
    return []


def coarse_scale(scale: float) -> float:
    """Round a scale by up to 9%, to an irrational number, so that it gives no row's value away."""
    return float(2 ** ((np.floor(4 * np.log2(scale)) + 0.5) / 4))


def coarse_centre(centre: float, scale: float) -> float:
    """Round a centre by up to a sixteenth of its coarse `scale`, so that it is no row's value."""
    return float((np.floor(8 * centre / scale) + 0.5) * scale / 8)


def _column(name: str, values: Any, training: np.ndarray) -> Column:
    if isinstance(values, pd.Categorical):
        return Column(name, slots=2 * len({*map(category_key, values.categories)}) + SPARE_SLOTS)
    known = values[training][~np.isnan(values[training])]
    if not known.size:
        return Column(name)
    centre = float(known.mean())
    deviation = float(known.std())
    varies = deviation > 1e-12 * abs(centre)  # Rounding noise is not a scale.
    scale = deviation if varies else abs(centre) or 1.0
    if len(known) < SEVERAL_ROWS:
        scale = coarse_scale(scale)
        centre = coarse_centre(centre, scale)
    return Column(name, centre, scale)


def _with_categories(column: Column, values: pd.Categorical, is_source: bool) -> Column:
    """Give spare slots to the new categories that several rows hold, the commonest first.

    Earlier examples are 0 there, so they do not change.
    """
    texts = values.categories
    counts = np.bincount(values.codes, minlength=len(texts))
    new = Counter[str]()
    for text, count, place in zip(texts, counts, column.places(texts), strict=True):
        if place < 0:
            new[category_key(text)] += count
    common = [key for key, count in new.items() if count >= SEVERAL_ROWS or (count and not key)]
    categories = (*column.categories, *sorted(common, key=lambda key: (-new[key], key)))
    column = column._replace(categories=categories[: column.slots])
    has_slot = column.places(texts) >= 0
    spellings = tuple(sorted({*column.spellings, *texts[has_slot & (counts >= SEVERAL_ROWS)]}))
    sources = dict(column.sources)
    if is_source and not has_slot.all():
        sources.setdefault(_digest(values), len(column.categories))
    return column._replace(spellings=spellings, sources=tuple(sources.items()))


def _digest(values: pd.Categorical) -> int:
    """Return one digest of all a column's cells, in any order and spelling."""
    digests = np.array([digest_of(category_key(text).encode()) for text in values.categories], np.uint64)
    return int(digests[values.codes].sum() >> np.uint64(12))  # JSON's readers keep 53 bits.
