"""A table's features for a network, whose number is fixed by the first source.

A number gives its standardised value and a flag for being missing. A category gives a one-hot row of slots.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from cl_jax.data.names import folded
from cl_jax.data.preprocessing.base import SHARDS, Arrival, CheckedInputs, Preprocessor
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.preprocessing.plain_arrays import ArrayPreprocessor, checked_rows
from cl_jax.data.preprocessing.scales import other_units
from cl_jax.data.preprocessing.schema import Field, describe_schema
from cl_jax.data.preprocessing.slots import FixedColumn
from cl_jax.data.preprocessing.table_features import CategoryColumn, NumberColumn, TableFeatures
from cl_jax.data.preprocessing.values import Values, table_values
from cl_jax.data.readers.tables import Table, is_table, read_table
from cl_jax.errors import InputError


@dataclasses.dataclass(frozen=True)
class FixedTablePreprocessor(ArrayPreprocessor):
    """The columns of an experiment on a table, which stand in its `spec`."""

    sizes: tuple[tuple[int, ...], ...] = ()  # Each reading after the first has the number of each column's categories.

    @classmethod
    def fitted(
        cls, schema: tuple[Field, ...], values: Values, training: np.ndarray, stored: InputSpec | None
    ) -> "FixedTablePreprocessor":
        """Fit the columns to one of a run's sources. Once a spec is `stored`, only categories are added.

        The columns are sorted by name, so that their order in the file changes no result.
        """
        if stored and stored.columns:
            known = list(stored.columns)
        else:
            known = [FixedColumn.of(name, values[name], training) for name in sorted(values, key=folded)]
        columns = []
        for column in known:
            if column.slots:
                cells = values[column.name]
                column = column.with_categories(cells).with_source(cells)
            columns.append(column)
        spec = stored or InputSpec("features", (sum(column.width for column in columns),))
        return cls(dataclasses.replace(spec, schema=schema, columns=tuple(columns)))

    @classmethod
    def restored(cls, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> "FixedTablePreprocessor":
        sizes = tuple(tuple(reading) for reading in arrays["sizes"].tolist())
        return cls(InputSpec.from_stored(facts), sizes)

    @property
    def schema(self) -> tuple[Field, ...]:  # type: ignore[override]
        return self.spec.schema

    @property
    def reading(self) -> int:
        return len(self.sizes)

    def table_features(self) -> TableFeatures:
        return self._table_features({})

    def source_features(self, name: str, values: Values, rows: np.ndarray, notes: list[str]) -> np.ndarray:
        """Return the features of some `rows` of a run's source, as they were when the run first read that source."""
        categorical = [column for column in self.spec.columns if column.slots]
        limits = {column.name: column.slots_for_source(values[column.name]) for column in categorical}
        return self._features(name, self._table_features(limits), values, rows, notes)

    def read(self, name: str, x: Any, notes: list[str], purpose: str) -> CheckedInputs:
        table = _as_table(name, x)
        values = table_values(table, self.schema)
        return checked_rows(self._features(name, self.table_features(), values, np.arange(len(table)), notes))

    def grown(self, name: str, x: Any, notes: list[str], arrival: Arrival | None = None) -> "FixedTablePreprocessor":
        table = _as_table(name, x)
        values = table_values(table.taken(arrival.rows) if arrival else table, self.schema)
        columns = tuple(
            column.with_categories(values[column.name]) if column.slots else column for column in self.spec.columns
        )
        sizes = tuple(len(column.categories) for column in columns)
        is_same_reading = self.sizes[-1:] == (sizes,)
        history = self.sizes if is_same_reading else (*self.sizes, sizes)
        return FixedTablePreprocessor(dataclasses.replace(self.spec, columns=columns), history)

    def as_learned(self, name: str, x: Any, reading: int) -> CheckedInputs:
        """Read a table without the categories that came after that `reading`."""
        if not reading:
            return self.read(name, x, [], "forget")
        sizes = zip(self.spec.columns, self.sizes[reading - 1], strict=True)
        columns = tuple(column._replace(categories=column.categories[:size]) for column, size in sizes)
        return FixedTablePreprocessor(dataclasses.replace(self.spec, columns=columns)).read(name, x, [], "forget")

    def merged(self, other: Preprocessor) -> "FixedTablePreprocessor":
        super().merged(other)
        if isinstance(other, FixedTablePreprocessor) and other.sizes != self.sizes:
            raise InputError(f"the two models have learned other categories. {SHARDS}")
        return self

    def describe(self) -> list[str]:
        return describe_schema(self.schema)

    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        return self.spec.to_stored(), {"sizes": np.array(self.sizes, int)}

    def _table_features(self, slot_limits: dict[str, int]) -> TableFeatures:
        """State the features. A column in `slot_limits` uses only so many of its slots."""
        numbers = {}
        categories = {}
        start = 0
        for column in self.spec.columns:
            name = column.name
            if column.slots:
                places = partial(_places, column, start, slot_limits.get(name, column.slots))
                categories[name] = CategoryColumn(name, (*column.spellings, *column.categories), places, flag=1.0)
            else:
                numbers[name] = NumberColumn(
                    name=name,
                    centre=column.centre,
                    scale=column.scale,
                    is_squashed=False,
                    value_place=start,
                    flag_place=start + 1,
                    flag_if_present=0.0,
                    flag_if_missing=1.0,
                )
            start += column.width
        order = [name for field in self.schema for name in field.inputs]
        return TableFeatures(
            width=start,
            numbers=tuple(numbers[name] for name in order if name in numbers),
            categories=tuple(categories[name] for name in order if name in categories),
        )

    def _features(
        self, name: str, described: TableFeatures, values: Values, rows: np.ndarray, notes: list[str]
    ) -> np.ndarray:
        """Return these rows' features in float32. `notes` gets a line for each column that looks unfamiliar."""
        categories = {column.name: column for column in described.categories}
        places = {}
        for column in self.spec.columns:
            cells = values[column.name]
            if not column.slots:
                notes += other_units(name, column.name, cells, column.standardised)
                continue
            text_places = categories[column.name].places(cells.categories)
            places[column.name] = text_places[cells.codes]
            if unknown := sorted(cells.categories[text_places < 0]):
                notes.append(f"{name}: the run knows no category {unknown[:5]} in the column '{column.name}'")
        return described.compute(values, places, rows, np.float32)


def _places(column: FixedColumn, start: int, limit: int, texts: Sequence[str]) -> np.ndarray:
    """Return each text's place among all the features, where the column's first slot has the place `start`."""
    slots = column.places(texts)
    return np.where((slots >= 0) & (slots < limit), start + slots, -1)


def _as_table(name: str, x: Any) -> Table:
    if isinstance(x, Table):
        return x
    if not is_table(x):
        raise InputError("this model matches columns by name: give a table")
    return read_table(name, x)
