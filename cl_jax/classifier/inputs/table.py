"""A table's columns as features.

A number gives a flag for being present, and `asinh((x - centre) / scale)`, which no outlier can make large. A category
gives a flag. All are 0 for a missing value, so a column or category that comes later changes no earlier example.
"""

import dataclasses
import json
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cl_jax.classifier.inputs.base import SHARDS, Examples, Inputs
from cl_jax.classifier.ledger import combined, digest_of
from cl_jax.data.names import column_key
from cl_jax.data.preprocessing.columns import other_units
from cl_jax.data.preprocessing.schema import Field, describe_schema, infer_schema
from cl_jax.data.preprocessing.values import Values, category_key, table_values
from cl_jax.data.readers.tables import Table, read_table
from cl_jax.errors import InputError

PRESENT, VALUE = "\0present", "\0value"  # No category has these names.
FLAG = 0.5
COLUMNS_SEEN = 5.5  # Each of the head's waves sees about so many columns.
MAX_CATEGORIES, MAX_FEATURES = 1000, 6000


class Column(NamedTuple):
    """What was drawn from the data for one column. It is stored as a list in this order."""

    share: float  # This share of the waves sees it.
    centre: float = 0.0
    scale: float = 0.0  # It is 0 until the column first varies.
    is_full: bool = False  # It has had more than `MAX_CATEGORIES`, and takes no others.

    def offsets(self, values: Any) -> Any:
        """Return the distances from the centre. They are 0 for a missing value, and for rounding noise."""
        offsets = values - self.centre
        return np.where(np.abs(offsets) > 1e-12 * abs(self.centre) + 1e-15, offsets, 0)


@dataclasses.dataclass(frozen=True, eq=False)
class TableInputs(Inputs):
    kind = "table"

    kinds: dict[str, str]  # The user has decided the kinds of these columns.
    decimal: str
    schema: tuple[Field, ...] = ()
    columns: dict[str, Column] = dataclasses.field(default_factory=dict)
    features: tuple[tuple[str, str], ...] = ()  # Each has its column, and a category, `PRESENT` or `VALUE`.
    moments: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((2, 0)))  # They sum x and x * x.
    spellings: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # An exported model looks these up.

    @cached_property
    def names(self) -> list[str]:  # type: ignore[override]
        return [json.dumps([column_key(name), self.columns[name].share, part]) for name, part in self.features]

    def grown(self, name: str, x: Any, notes: list[str]) -> "TableInputs":
        table = self._table(name, x)
        kinds = {column: kind for column, kind in self.kinds.items() if not self.schema or table.find(column)}
        schema = infer_schema(table, "", self.schema, kinds, self.decimal)
        if self.schema:
            decided = [field for field in schema if field[:2] not in {own[:2] for own in self.schema}]
            notes += [f"new in {name}: {line}" for line in describe_schema(decided)]
        values = table_values(table, [field for field in schema if table.find(field.name)])
        if not values:
            advice = "to classify a column of texts, name it with --text"
            raise InputError("; ".join([f"{name} has no column to learn from", *describe_schema(schema), advice]))
        columns, features, spellings = dict(self.columns), dict.fromkeys(self.features), dict(self.spellings)
        share = min(1.0, COLUMNS_SEEN / len(columns.keys() | values.keys()))
        for key, own in values.items():
            column = columns.get(key, Column(share))
            if isinstance(own, pd.Categorical):
                known = {part for column_name, part in features if column_name == key}
                new = [] if column.is_full else sorted({*map(category_key, own.categories)} - known - {""})
                if len(known) + len(new) > MAX_CATEGORIES:
                    column, new = column._replace(is_full=True), new[: MAX_CATEGORIES - len(known)]
                features |= dict.fromkeys((key, part) for part in new)
                texts = (text for text in own.categories if (key, category_key(text)) in features)
                columns[key], spellings[key] = column, sorted({*spellings.get(key, ()), *texts})
            elif len(present := own[~np.isnan(own)]):
                columns[key] = _scaled(column if key in columns else column._replace(centre=_middle(present)), present)
                features |= dict.fromkeys([(key, PRESENT), (key, VALUE)])
        if len(features) > MAX_FEATURES:
            raise InputError(
                f"{name} would make {len(features):,} features; the limit is {MAX_FEATURES:,}. "
                "Leave columns out with data.ignore, or give plain features as an array"
            )
        moments = np.pad(self.moments, ((0, 0), (0, len(features) - len(self.features))))
        return TableInputs(self.kinds, self.decimal, schema, columns, (*features,), moments, spellings)

    def read(self, name: str, x: Any, notes: list[str], purpose: str) -> Examples:
        """To predict, the table needs every column. Otherwise an absent one counts as empty."""
        table, used = self._table(name, x), [field for field in self.schema if self.columns.keys() & field.inputs]
        absent = [field for field in used if purpose != "predict" and not table.find(field.name)]
        notes += [f"{name} has no column '{field.name}', which counts as empty" for field in absent]
        values = table_values(table, [field for field in used if field not in absent])
        slots = {key: self._slots(key, own) for key, own in values.items() if isinstance(own, pd.Categorical)}
        for key, own in values.items() if purpose != "forget" else ():
            notes += self._unfamiliar(name, key, own, slots.get(key))
        left_out = [field.name for field in self.schema if field.kind in ("id", "date", "text", "ignored")]
        return Examples(
            len(table),
            partial(_digests, values, len(table)),
            partial(self._features, values, slots),
            lambda: _digests({key: _plain(table, key) for key in left_out if table.find(key)}, len(table)),
        )

    def counted(self, features: np.ndarray, signs: np.ndarray) -> "TableInputs":
        return dataclasses.replace(self, moments=self.moments + np.stack([signs @ features, signs @ features**2]))

    def pruned(self) -> "TableInputs":
        flags = {feature for feature, total in zip(self.features, self.moments[0], strict=True) if total > FLAG / 2}
        kept = [(name, PRESENT if part == VALUE else part) in flags for name, part in self.features]
        features = tuple(feature for feature, keep in zip(self.features, kept, strict=True) if keep)
        spellings = {key: [s for s in own if (key, category_key(s)) in flags] for key, own in self.spellings.items()}
        columns = {key: self.columns[key] for key, _ in features}
        return TableInputs(self.kinds, self.decimal, self.schema, columns, features, self.moments[:, kept], spellings)

    def emptied(self) -> "TableInputs":
        features = tuple(feature for feature in self.features if feature[1] in (PRESENT, VALUE))
        spellings: dict[str, list[str]] = {key: [] for key in self.spellings}
        return dataclasses.replace(self, features=features, moments=np.zeros((2, len(features))), spellings=spellings)

    def merged(self, other: Inputs) -> "TableInputs":
        if not isinstance(other, TableInputs):
            return super().merged(other)
        fields = {field.name: field for field in self.schema}
        for field in other.schema:
            if fields.setdefault(field.name, field).kind == "empty":
                fields[field.name] = field
            elif field.kind not in ("empty", fields[field.name].kind):
                raise InputError(f"the two models take the column '{field.name}' for different things. {SHARDS}")
        for key in self.columns.keys() & other.columns.keys():
            if self.columns[key] != other.columns[key] or self.columns[key].is_full:
                raise InputError(f"the two models have scaled the column '{key}' differently. {SHARDS}")
        totals = dict(zip(self.features, self.moments.T, strict=True))
        totals |= {own: totals.get(own, 0) + sums for own, sums in zip(other.features, other.moments.T, strict=True)}
        spellings = self.spellings | {
            k: sorted({*own, *self.spellings.get(k, ())}) for k, own in other.spellings.items()
        }
        schema, columns = tuple(fields.values()), self.columns | other.columns
        moments = np.reshape([*totals.values()], (-1, 2)).T
        return TableInputs(self.kinds, self.decimal, schema, columns, tuple(totals), moments, spellings)

    def describe(self) -> list[str]:
        return describe_schema(self.schema)

    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        keys = ("kinds", "decimal", "schema", "columns", "features", "spellings")
        return {key: getattr(self, key) for key in keys}, {"moments": self.moments}

    @classmethod
    def restored(cls, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> "TableInputs":
        schema, features = tuple(Field(*own) for own in facts["schema"]), tuple(map(tuple, facts["features"]))
        columns = {key: Column(*own) for key, own in facts["columns"].items()}
        return cls(facts["kinds"], facts["decimal"], schema, columns, features, arrays["moments"], facts["spellings"])

    def places(self, column: str, texts: Any) -> np.ndarray:
        """Return the feature of each text in a column of categories, or -1."""
        return np.array([self._places.get((column, category_key(text)), -1) for text in texts], int)

    @cached_property
    def _places(self) -> dict[tuple[str, str], int]:
        return {feature: place for place, feature in enumerate(self.features)}

    def _table(self, name: str, x: Any) -> Table:
        if isinstance(x, Table):
            return x
        if not hasattr(x, "columns"):
            x = np.asarray(x, object)
            if x.shape[1:] != (len(self.schema),):
                raise InputError(f"this model learned from a table of {len(self.schema)} columns: give a data frame")
            x = pd.DataFrame(x, columns=[field.name for field in self.schema])
        return read_table(name, x, [field.name for field in self.schema if field.inputs])

    def _slots(self, key: str, values: pd.Categorical) -> np.ndarray:
        return self.places(key, values.categories)[values.codes]

    def _features(self, values: Values, slots: dict[str, np.ndarray], rows: np.ndarray) -> np.ndarray:
        x = np.zeros((len(rows), len(self.features) + 1))  # The last column takes what has no feature.
        for key, own in values.items():
            if key in slots:
                x[np.arange(len(rows)), slots[key][rows]] = FLAG
            elif key in self.columns:
                x[:, self._places[key, PRESENT]] = FLAG * ~np.isnan(own[rows])
                x[:, self._places[key, VALUE]] = self._squashed(key, own[rows])
        return x[:, :-1]

    def _squashed(self, key: str, values: np.ndarray) -> np.ndarray:
        column = self.columns[key]
        return np.arcsinh(column.offsets(values) / (column.scale or np.inf))

    def _unfamiliar(self, name: str, key: str, values: Any, slots: np.ndarray | None) -> list[str]:
        if slots is not None:
            texts = values.categories[np.unique(values.codes[slots < 0])]
            unknown = sorted(text for text in texts if category_key(text))
            return [f"{name}: the model knows no category {unknown[:5]} in the column '{key}'"] * bool(unknown)
        if key not in self.columns or (count := self.moments[0, self._places[key, PRESENT]] / FLAG) < 20:
            return []
        mean, square = self.moments[:, self._places[key, VALUE]] / count
        if (variance := square - mean**2) < 1e-9:
            return []
        some = values[:10_000][~np.isnan(values[:10_000])]
        return other_units(name, key, (self._squashed(key, some) - mean) / variance**0.5, far=5)


def _middle(values: np.ndarray) -> float:
    return float(_winsorised(values).mean())


def _scaled(column: Column, values: np.ndarray) -> Column:
    """Fix the scale when a column first varies. Until then all its rows lie at the centre, at any scale."""
    if column.scale or not (offsets := column.offsets(values)).any():
        return column
    usual = _winsorised(offsets)
    usual = usual if usual.any() else _winsorised(offsets[offsets != 0]) / 2
    return column._replace(scale=1.25 * float(np.sqrt(np.mean(usual**2))))


def _winsorised(values: np.ndarray) -> np.ndarray:
    """Sorting makes sums over them the same in any order of the rows."""
    values = np.sort(values)
    cut = (len(values) + 8) // 10 * (len(values) > 2)
    return values.clip(values[cut], values[-1 - cut])


def _plain(table: Table, key: str) -> pd.Categorical:
    """A date reads the same from a workbook and from a CSV."""
    texts = table.texts(key)
    return pd.Categorical(np.array([text.removesuffix(" 00:00:00") for text in texts.categories], object)[texts.codes])


def _digests(values: Values, count: int) -> np.ndarray:
    """A row's digest is a sum over its filled cells, so neither the columns' order nor an empty column changes it."""
    digests = np.zeros(count, np.uint64)
    for key, own in values.items():
        if isinstance(own, pd.Categorical):
            keys = [category_key(text) for text in own.categories]
            cells = np.array([digest_of(text.encode()) for text in keys], np.uint64)[own.codes]
            filled = np.array([*map(bool, keys)])[own.codes]
        else:
            cells, filled = (own + 0.0).view(np.uint64), ~np.isnan(own)
        digests += combined(cells, digest_of(column_key(key).encode())) * filled
    return digests
