"""A table's columns as features.

A number gives a flag for being present, and `asinh((x - centre) / scale)`, which no outlier can make large. A category
gives a flag, once several rows hold it. All are 0 for a missing value, so a column or category that comes later changes
no earlier example.

What was decided on few rows is decided again when more come. To forget a row, it must still be subtracted as it was
added. So the ledger names the `Reading` that each row was learned with, and `RareCells` has its cells that had no flag.
"""

import dataclasses
import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cl_jax.data.names import column_key
from cl_jax.data.preprocessing import schema as schemas
from cl_jax.data.preprocessing.base import SHARDS, Arrival, CheckedInputs, LearnedRows, Preprocessor
from cl_jax.data.preprocessing.cells import (
    RareCells,
    cell_digests,
    column_digest,
    occurrences,
    text_digests,
    value_digests,
)
from cl_jax.data.preprocessing.columns import SEVERAL_ROWS, other_units
from cl_jax.data.preprocessing.scales import Column, Spread, is_due, scaled
from cl_jax.data.preprocessing.schema import Field, describe_schema, infer_schema
from cl_jax.data.preprocessing.table_features import CategoryColumn, NumberColumn, TableFeatures
from cl_jax.data.preprocessing.values import Values, category_key, table_values
from cl_jax.data.readers.tables import Table, read_table
from cl_jax.errors import InputError
from cl_jax.storage.digests import digest_of

PRESENT, VALUE = "\0present", "\0value"  # No category has these names.
FLAG = 0.5
COLUMNS_SEEN = 5.5  # Each of the head's waves sees about so many columns.
MAX_CATEGORIES, MAX_FEATURES = 1000, 6000
SHORT = np.uint64(2**14 - 1)  # So few bits of a digest count a column's distinct values, but identify none.


class Feature(NamedTuple):
    """One input of the head. It is stored as a list in this order."""

    column: str
    share: float
    value: int  # It is the digest of a category, of `PRESENT` or of `VALUE`.
    seed: str  # The head draws its random numbers from it.
    is_inherited: bool = False  # It came with a shard, and stays even if no row has it.

    @classmethod
    def of(cls, column: str, share: float, part: str) -> "Feature":
        seed = hashlib.sha256(json.dumps([column_key(column), share, part]).encode()).hexdigest()
        return cls(column, share, int(text_digests(column, [part])[0]), seed)


class Reading(NamedTuple):
    """How a table's columns were read and scaled at some time."""

    schema: tuple[Field, ...]
    columns: dict[str, Column]

    @classmethod
    def restored(cls, schema: list[Any], columns: dict[str, Any]) -> "Reading":
        return cls(tuple(Field(*field) for field in schema), {key: Column(*facts) for key, facts in columns.items()})


@dataclasses.dataclass(frozen=True, eq=False)
class TablePreprocessor(Preprocessor):
    kind = "table"

    kinds: dict[str, str]  # The user has decided the kinds of these columns.
    decimal: str
    schema: tuple[Field, ...] = ()
    columns: dict[str, Column] = dataclasses.field(default_factory=dict)
    features: tuple[Feature, ...] = ()
    moments: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((2, 0)))  # They sum x and x * x.
    spellings: dict[int, list[str]] = dataclasses.field(default_factory=dict)  # An export looks categories up by these.
    rare: RareCells = dataclasses.field(default_factory=RareCells)
    readings: dict[int, Reading] = dataclasses.field(default_factory=dict)  # The oldest comes first.
    is_settled: bool = False  # It has shards, or is one, so what it has decided stays.

    @cached_property
    def names(self) -> list[str]:  # type: ignore[override]
        return [json.dumps([column_key(feature.column), feature.share, feature.seed]) for feature in self.features]

    @cached_property
    def reading(self) -> int:  # type: ignore[override]
        current = Reading(self.schema, self.columns)
        for number, reading in self.readings.items():
            if reading == current:
                return number
        return digest_of(json.dumps(current, sort_keys=True).encode())

    @cached_property
    def used(self) -> list[str]:
        """The names of the values that a prediction uses, in the order of the schema."""
        in_use = {feature.column for feature in self.features if feature.value in self._known}
        return [key for field in self.schema for key in field.inputs if key in in_use and key in self.columns]

    def grown(self, name: str, x: Any, notes: list[str], arrival: Arrival | None = None) -> "TablePreprocessor":
        table = self._table(name, x)
        arrival = arrival or Arrival(np.arange(len(table)))
        schema = self._schema_with(table, arrival)
        if self.schema:
            decided = [field for field in schema if field[:2] not in {known[:2] for known in self.schema}]
            notes += [f"new in {name}: {line}" for line in describe_schema(decided)]
        values = table_values(table, [field for field in schema if table.find(field.name)])
        if not values:
            advice = "to classify a column of texts, name it with --text"
            raise InputError("; ".join([f"{name} has no column to learn from", *describe_schema(schema), advice]))

        columns = _unchanged_columns(Reading(self.schema, self.columns), schema)
        filled = {key for key, cells in values.items() if not _is_almost_empty(key, cells)}
        share = COLUMNS_SEEN / max(len(columns.keys() | filled), COLUMNS_SEEN)
        features = list(self.features)
        spellings = dict(self.spellings)
        for key, all_cells in values.items():
            cells = all_cells[arrival.rows]
            if isinstance(cells, pd.Categorical):
                again = arrival.is_alike and self._is_due(self._count(key), len(cells))
                columns[key] = _with_share(columns.get(key, Column(share)), share, again)
                new_features, new_spellings = self._categories(key, columns[key], cells)
                features += new_features
                spellings |= new_spellings
            elif len(present := cells[~np.isnan(cells)]):
                earlier = self._spread(key) if key in columns else Spread()
                again = arrival.is_alike and self._is_due(earlier.rows, len(present))
                column = scaled(columns.get(key, Column(share)), present, earlier, again)
                column = columns[key] = _with_share(column, share, again)
                if self._place(key, column, PRESENT) < 0:
                    features += [Feature.of(key, column.share, PRESENT), Feature.of(key, column.share, VALUE)]
        if len(features) > MAX_FEATURES:
            raise InputError(
                f"{name} would make {len(features):,} features; the limit is {MAX_FEATURES:,}. "
                "Leave columns out with data.ignore, or give plain features as an array"
            )
        if not features:
            notes.append(f"no value is in {SEVERAL_ROWS} rows yet, so the model knows only how common each class is")
        moments = np.pad(self.moments, ((0, 0), (0, len(features) - len(self.features))))
        return dataclasses.replace(
            self, schema=schema, columns=columns, features=tuple(features), moments=moments, spellings=spellings
        )

    def read(self, name: str, x: Any, notes: list[str], purpose: str) -> CheckedInputs:
        """Check a table. To predict, it needs every column that is used. Otherwise an absent one counts as empty."""
        table = self._table(name, x)
        used = {*self.used}
        needed = [field for field in self.schema if used.intersection(field.inputs)]
        if purpose == "predict":
            fields = needed
        else:
            fields = [field for field in self.schema if table.find(field.name)]
            absent = [field for field in needed if not table.find(field.name)]
            notes += [f"{name} has no column '{field.name}', which counts as empty" for field in absent]
        values = table_values(table, fields)
        for key, cells in values.items():
            if isinstance(cells, pd.Categorical):
                notes += self._unknown_categories(name, key, cells) if purpose == "predict" else []
            elif purpose != "forget":
                notes += self._other_units(name, key, cells)
        return self._examples(table, values, Reading(self.schema, self.columns), purpose == "predict")

    def as_learned(self, name: str, x: Any, reading: int) -> CheckedInputs:
        table = self._table(name, x)
        past = self.readings[reading]
        latest = {field[:2]: field for field in self.schema}  # These may know a decimal mark by now.
        fields = [latest.get(field[:2], field) for field in past.schema if table.find(field.name)]
        values = table_values(schemas.without_strays(table, fields), fields)
        known = {table.find(field.name) for field in past.schema if field.kind != "empty"}
        is_partial = any(schemas.filled_count(table, header) for header in table.frame if header not in known)
        return self._examples(table, values, past, False)._replace(is_partial=is_partial)

    def as_added(self, features: np.ndarray, ids: np.ndarray) -> np.ndarray:
        rare = self.rare.taken(np.isin(self.rare.ids, ids))
        values = np.array([feature.value for feature in self.features], np.uint64)
        for place in np.flatnonzero(np.isin(values, rare.values)):
            features[np.isin(ids, rare.ids[rare.values == values[place]]), place] = 0
        return features

    def noted(self, examples: CheckedInputs, rows: np.ndarray, ids: np.ndarray) -> "TablePreprocessor":
        readings = self.readings | {self.reading: Reading(self.schema, self.columns)}
        return dataclasses.replace(self, rare=self.rare.joined(examples.rare_cells(rows, ids)), readings=readings)

    def counted(self, features: np.ndarray, signs: np.ndarray) -> "TablePreprocessor":
        return dataclasses.replace(self, moments=self.moments + np.stack([signs @ features, signs @ features**2]))

    def pruned(self, ledger: LearnedRows, has_forgotten: bool) -> "TablePreprocessor":
        numbers = set(pd.unique(ledger.readings).tolist())
        readings = {number: reading for number, reading in self.readings.items() if number in numbers}
        current = Reading(self.schema, self.columns)
        if has_forgotten and readings and self.reading not in readings and not self.is_settled:
            current = _reverted(current, [*readings.values()][-1])

        kept = [feature.is_inherited or self._rows_with(feature) > 0 for feature in self.features]
        features = tuple(feature for feature, keep in zip(self.features, kept, strict=True) if keep)
        with_features = {feature.column for feature in features}
        with_features |= {field.name for field in current.schema if field.kind == "category"}
        columns = {key: column for key, column in current.columns.items() if key in with_features}
        rare = self.rare.taken(np.isin(self.rare.ids, ledger.ids)) if has_forgotten else self.rare
        inputs = dataclasses.replace(
            self, schema=current.schema, columns=columns, features=features, moments=self.moments[:, kept], rare=rare
        )

        named = {value for value, count in inputs._holders.items() if count >= SEVERAL_ROWS}
        if not has_forgotten:
            named |= {feature.value for feature in features if feature.is_inherited}
        spellings = {value: texts for value, texts in self.spellings.items() if value in named}
        return dataclasses.replace(inputs, spellings=spellings, readings=readings)

    def settled(self) -> "TablePreprocessor":
        return dataclasses.replace(self, is_settled=True)

    def emptied(self) -> "TablePreprocessor":
        features = tuple(
            feature._replace(is_inherited=True)
            for feature in self.features
            if feature.column in self.columns and (feature.is_inherited or feature.value in self._known)
        )
        moments = np.zeros((2, len(features)))
        return dataclasses.replace(self, features=features, moments=moments, rare=RareCells(), readings={})

    def merged(self, other: Preprocessor) -> "TablePreprocessor":
        if not isinstance(other, TablePreprocessor):
            return super().merged(other)
        fields = {field.name: field for field in self.schema}
        for field in other.schema:
            mine = fields.setdefault(field.name, field)
            if mine.kind == "empty" or (mine.kind in ("id", "text") and field.inputs):
                fields[field.name] = field
            elif field.kind not in ("empty", "id", "text", mine.kind):
                raise InputError(f"the two models take the column '{field.name}' for different things. {SHARDS}")
        for key in self.columns.keys() & other.columns.keys():
            if self.columns[key] != other.columns[key] or self.columns[key].is_closed:
                raise InputError(f"the two models have scaled the column '{key}' differently. {SHARDS}")

        features = {feature.seed: feature for feature in self.features}
        moments = dict(zip(features, self.moments.T, strict=True))
        for feature, sums in zip(other.features, other.moments.T, strict=True):
            if feature.seed not in features or not feature.is_inherited:
                features[feature.seed] = feature
            moments[feature.seed] = moments.get(feature.seed, 0) + sums
        spellings = dict(self.spellings)
        for value, texts in other.spellings.items():
            spellings[value] = sorted({*texts, *spellings.get(value, ())})
        return dataclasses.replace(
            self,
            schema=tuple(fields.values()),
            columns=self.columns | other.columns,
            features=tuple(features.values()),
            moments=np.reshape([*moments.values()], (-1, 2)).T,
            spellings=spellings,
            rare=self.rare.joined(other.rare),
            readings=self.readings | other.readings,
        )

    def describe(self) -> list[str]:
        return describe_schema(self.schema)

    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        facts = {key: getattr(self, key) for key in ("kinds", "decimal", "schema", "columns", "features", "is_settled")}
        spellings: dict[str, list[str]] = {}
        for value, key in {feature.value: feature.column for feature in self.features}.items():
            spellings.setdefault(key, []).extend(self.spellings.get(value, ()))
        facts |= {"spellings": spellings, "readings": [*self.readings.items()]}
        return facts, {"moments": self.moments} | {f"rare/{key}": part for key, part in self.rare._asdict().items()}

    @classmethod
    def restored(cls, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> "TablePreprocessor":
        spellings: dict[int, list[str]] = {}
        for key, texts in facts["spellings"].items():
            for value, text in zip(value_digests(key, texts).tolist(), texts, strict=True):
                spellings.setdefault(value, []).append(text)
        return cls(
            facts["kinds"],
            facts["decimal"],
            *Reading.restored(facts["schema"], facts["columns"]),
            features=tuple(Feature(*feature) for feature in facts["features"]),
            moments=arrays["moments"],
            spellings=spellings,
            rare=RareCells(*(arrays[f"rare/{key}"] for key in RareCells._fields)),
            readings={number: Reading.restored(*reading) for number, reading in facts["readings"]},
            is_settled=facts["is_settled"],
        )

    def table_features(self) -> TableFeatures:
        categorical = {field.name for field in self.schema if field.kind == "category"}
        numbers = []
        categories = []
        for key in self.used:
            if key in categorical:
                categories.append(CategoryColumn(key, self.texts(key), partial(self.places, key), FLAG))
            else:
                column = self.columns[key]
                flag, value = self.number_places(key)
                numbers.append(NumberColumn(key, column.centre, column.scale, True, value, flag, FLAG, 0.0))
        return TableFeatures(len(self.features), tuple(numbers), tuple(categories))

    def texts(self, key: str) -> list[str]:
        """Return the spellings of the categories that a prediction knows in a column."""
        values = [feature.value for feature in self.features if feature.column == key and feature.value in self._known]
        return [text for value in values for text in self.spellings.get(value, ())]

    def places(self, key: str, texts: Sequence[str]) -> np.ndarray:
        """Return the feature that a prediction uses for each text in a column of categories, or -1."""
        return self._slots(value_digests(key, list(texts)), self.columns[key], only_known=True)

    def number_places(self, key: str) -> tuple[int, int]:
        """Return the features of a column of numbers: its flag, and its value."""
        return self._place(key, self.columns[key], PRESENT), self._place(key, self.columns[key], VALUE)

    # What the learned rows hold.

    @cached_property
    def _places(self) -> dict[tuple[int, float], int]:
        return {(feature.value, feature.share): place for place, feature in enumerate(self.features)}

    @cached_property
    def _holders(self) -> Counter[int]:
        """The number of rows that hold each value that has a feature, including those from before it had."""
        values = np.unique(np.array([feature.value for feature in self.features], np.uint64))
        holders = Counter(dict(zip(values.tolist(), occurrences(values, self.rare.values).tolist(), strict=True)))
        for feature in self.features:
            holders[feature.value] += self._rows_with(feature)
        return holders

    @cached_property
    def _known(self) -> set[int]:
        """The values whose features a prediction uses. A category that has become rare again is not among them."""
        known = {value for value, count in self._holders.items() if count >= SEVERAL_ROWS}
        known |= {feature.value for feature in self.features if not feature.is_inherited} & self.spellings.keys()
        numbers = (key for field in self.schema if field.kind != "category" for key in field.inputs)
        return known | {_part_digest(key, part) for key in numbers for part in (PRESENT, VALUE)}

    def _place(self, key: str, column: Column, part: str) -> int:
        return self._places.get((_part_digest(key, part), column.share), -1)

    def _rows_with(self, feature: Feature) -> int:
        is_value = feature.value == _part_digest(feature.column, VALUE)
        flag = _part_digest(feature.column, PRESENT) if is_value else feature.value
        return round(self.moments[0, self._places[flag, feature.share]] / FLAG)

    @cached_property
    def _flag_counts(self) -> Counter[str]:
        counts = Counter[str]()
        for feature in self.features:
            if feature.value != _part_digest(feature.column, VALUE):
                counts[feature.column] += self._rows_with(feature)
        return counts

    def _count(self, key: str) -> int:
        """Return the number of a column's filled cells that were learned."""
        return self._flag_counts[key] + len(self.rare.of_column(key).ids)

    def _spread(self, key: str) -> Spread:
        flag, value = self.number_places(key)
        if flag < 0 or not (count := round(self.moments[0, flag] / FLAG)):
            return Spread()
        mean, square = self.moments[:, value] / count
        return Spread(count, mean, max(square - mean**2, 0.0) ** 0.5)

    # What new rows decide.

    def _is_due(self, earlier: int, new: int) -> bool:
        return not self.is_settled and is_due(earlier, new)

    def _schema_with(self, table: Table, arrival: Arrival) -> tuple[Field, ...]:
        """Return the schema with the table's new columns, and with other kinds where the earlier rows misled."""
        given = {column: kind for column, kind in self.kinds.items() if not self.schema or table.find(column)}
        fixed = {table.find(column) for column in given}
        new_rows = table.taken(arrival.rows)
        fields = {table.find(field.name) or field.name: field for field in self.schema}
        kinds = {}
        for header in (header for header in table.frame if header not in fixed):
            field = fields.get(header, Field(header, "empty"))
            if (kind := self._kind(new_rows, field, arrival.earlier)) != field.kind:
                kinds[header] = kind
                if header in fields:
                    fields[header] = Field(field.name, "empty")
        return infer_schema(table, "", [*fields.values()], kinds | given, self.decimal)

    def _kind(self, table: Table, field: Field, earlier_rows: int) -> str:
        """Return a column's kind in the light of new rows. `infer_schema` goes on to decide those that are empty."""
        if field.kind in ("vector", "ignored"):
            return field.kind
        if field.kind == "empty":
            return "category" if schemas.may_hold_codes(table, field.name, 0) else field.kind
        earlier = self._count(field.name) if field.inputs else earlier_rows
        if not self.is_settled and earlier < 100:
            count = schemas.filled_count(table, field.name)
            if field.kind == "number" and schemas.may_hold_codes(table, field.name, earlier):
                return "category"
            if count >= schemas.FEW_VALUES and is_due(earlier, count):
                kind = schemas.column_kind(table, table.column(field.name).name, self.decimal)
                if kind in ("id", "text") and field.kind == "category":
                    is_useful = self.texts(field.name) or schemas.has_common_values(table, field.name)
                    return field.kind if is_useful else kind
                if kind not in (field.kind, "empty"):
                    return kind
        if field.kind not in ("id", "text"):
            return field.kind
        digests = np.concatenate([self.rare.of_column(field.name).values & SHORT, _sampled(table, field.name)[1]])
        return schemas.kind_by_repeats(table, field, len(np.unique(digests)), len(digests))

    def _categories(
        self, key: str, column: Column, cells: pd.Categorical
    ) -> tuple[list[Feature], dict[int, list[str]]]:
        """Return the new features, the commonest first, and the spellings of the values that several rows hold."""
        texts = cells.categories.tolist()
        values = value_digests(key, texts)
        rare = self.rare.of_column(key)
        holders = occurrences(values, values[cells.codes])
        holders += np.maximum(occurrences(values, rare.values), [self._holders[value] for value in values.tolist()])
        common = np.flatnonzero((holders >= SEVERAL_ROWS) & (values != 0))

        unflagged = common[self._slots(values[common], column) < 0]
        candidates = sorted({(-holders[at], category_key(texts[at])) for at in unflagged})
        room = 0 if column.is_closed else MAX_CATEGORIES - sum(feature.column == key for feature in self.features)
        features = [Feature.of(key, column.share, part) for _, part in candidates[: max(room, 0)]]

        flagged = self._holders.keys() | {feature.value for feature in features}
        named = [at for at in common if int(values[at]) in flagged]
        counts = np.bincount(cells.codes, minlength=len(texts))[named]
        counts += occurrences(text_digests(key, [texts[at] for at in named]), rare.spellings)
        spellings: dict[int, list[str]] = {}
        for at, count in zip(named, counts, strict=True):
            value = int(values[at])
            spelled = {*spellings.get(value, self.spellings.get(value, ())), category_key(texts[at])}
            spellings[value] = sorted(spelled | {texts[at]} if count >= SEVERAL_ROWS else spelled)
        return features, spellings

    # Reading rows.

    def _table(self, name: str, x: Any) -> Table:
        if isinstance(x, Table):
            return x
        if not hasattr(x, "columns"):
            x = np.asarray(x, object)
            if x.shape[1:] != (len(self.schema),):
                raise InputError(f"this model learned from a table of {len(self.schema)} columns: give a data frame")
            x = pd.DataFrame(x, columns=[field.name for field in self.schema])
        return read_table(name, x, [field.name for field in self.schema if field.inputs])

    def _examples(self, table: Table, values: Values, reading: Reading, only_known: bool) -> CheckedInputs:
        slots = {
            key: self._slots(value_digests(key, cells.categories), reading.columns[key], only_known)[cells.codes]
            for key, cells in values.items()
            if isinstance(cells, pd.Categorical) and key in reading.columns
        }
        left_out = [field.name for field in reading.schema if field.kind in ("id", "date", "text", "ignored")]
        return CheckedInputs(
            size=len(table),
            digests=cache(partial(_row_digests, values, len(table))),
            features=partial(self._features, reading.columns, values, slots),
            others=cache(
                lambda: _row_digests({key: _plain(table, key) for key in left_out if table.find(key)}, len(table))
            ),
            rare_cells=partial(self._rare_cells, table, values, slots),
        )

    def _slots(self, values: np.ndarray, column: Column, only_known: bool = False) -> np.ndarray:
        """Return the feature of each value, or -1."""
        slots = np.array([self._places.get((value, column.share), -1) for value in values.tolist()], int)
        return np.where([value in self._known for value in values.tolist()], slots, -1) if only_known else slots

    def _features(
        self, columns: dict[str, Column], values: Values, slots: dict[str, np.ndarray], rows: np.ndarray
    ) -> np.ndarray:
        x = np.zeros((len(rows), len(self.features) + 1))  # The last column takes what has no feature.
        for key, cells in values.items():
            if key in slots:
                x[np.arange(len(rows)), slots[key][rows]] = FLAG
            elif key in columns:
                x[:, self._place(key, columns[key], PRESENT)] = FLAG * ~np.isnan(cells[rows])
                x[:, self._place(key, columns[key], VALUE)] = columns[key].squashed(cells[rows])
        return x[:, :-1]

    def _rare_cells(
        self, table: Table, values: Values, slots: dict[str, np.ndarray], rows: np.ndarray, ids: np.ndarray
    ) -> RareCells:
        """Return these rows' cells that have no feature, and a sample of those in columns that may yet be used."""
        found = []
        for key, places in slots.items():
            unflagged = places[rows] < 0
            if not unflagged.any():
                continue
            cells = values[key][rows[unflagged]].remove_unused_categories()
            digests = cell_digests(key, cells)
            spellings = text_digests(key, cells.categories.tolist())[cells.codes]
            rare = RareCells(ids[unflagged], np.full(len(cells), column_digest(key)), digests, spellings)
            found.append(rare.taken(digests != 0))
        for key in (field.name for field in self.schema if field.kind in ("id", "text") and table.find(field.name)):
            sampled, digests = _sampled(table.taken(rows), key)
            earlier = self.rare.of_column(key).values & SHORT
            if len(earlier) < schemas.CELLS_SAMPLED and len(np.union1d(earlier, digests)) <= schemas.MAX_CATEGORIES:
                found.append(RareCells(ids[sampled], np.full(len(digests), column_digest(key)), digests, digests))
        return RareCells().joined(*found)

    def _unknown_categories(self, name: str, key: str, cells: pd.Categorical) -> list[str]:
        unknown = sorted(
            text for text in cells.categories[self.places(key, cells.categories) < 0] if category_key(text)
        )
        return [f"{name}: the model knows no category {unknown[:5]} in the column '{key}'"] if unknown else []

    def _other_units(self, name: str, key: str, values: np.ndarray) -> list[str]:
        if key not in self.columns:
            return []
        spread = self._spread(key)
        if spread.rows < schemas.FEW_VALUES or spread.deviation < 3e-5:
            return []
        squashed = self.columns[key].squashed
        return other_units(name, key, values, lambda x: (squashed(x) - spread.mean) / spread.deviation, far=5)


@lru_cache(MAX_FEATURES)
def _part_digest(column: str, part: str) -> int:
    """Return the digest of a column's `PRESENT` or `VALUE`."""
    return int(text_digests(column, [part])[0])


def _is_almost_empty(key: str, cells: pd.Categorical | np.ndarray) -> bool:
    """Return whether a column of categories has too few filled cells for a feature, although it has many rows."""
    if not isinstance(cells, pd.Categorical) or len(cells) < schemas.FEW_CELLS:
        return False
    return bool(np.count_nonzero(cell_digests(key, cells)) < SEVERAL_ROWS)


def _with_share(column: Column, share: float, again: bool) -> Column:
    """Give a column another share of the waves, if the first rows had far fewer or far more columns."""
    return column._replace(share=share) if again and not 2 / 3 < column.share / share < 3 / 2 else column


def _unchanged_columns(reading: Reading, schema: Sequence[Field]) -> dict[str, Column]:
    """Return those of the reading's columns that have the same kind in this schema."""
    kinds = {field[:2] for field in schema}
    keys = {key for field in reading.schema if field[:2] in kinds for key in field.inputs}
    return {key: column for key, column in reading.columns.items() if key in keys}


def _reverted(current: Reading, past: Reading) -> Reading:
    """Go back to what was decided for the rows that remain. A column that has varied keeps its scale."""
    fields = {field.name: field for field in past.schema if field.kind != "empty"}
    schema = tuple(fields.get(field.name, field) for field in current.schema)
    columns = _unchanged_columns(current, schema)
    for key, column in past.columns.items():
        if column.scale or key not in columns or not columns[key].scale:
            columns[key] = column
    return Reading(schema, columns)


def _sampled(table: Table, key: str) -> tuple[np.ndarray, np.ndarray]:
    """Return evenly spread rows in which a column is filled, and short digests of its cells there."""
    rows = np.arange(0, len(table), 1 + len(table) // schemas.CELLS_SAMPLED)
    digests = cell_digests(key, _plain(table.taken(rows), key))
    return rows[digests != 0], digests[digests != 0] & SHORT


def _plain(table: Table, key: str) -> pd.Categorical:
    """Return a column's texts, with a date the same from a workbook and from a CSV."""
    texts = table.categories(key)
    return pd.Categorical(np.array([text.removesuffix(" 00:00:00") for text in texts.categories], object)[texts.codes])


def _row_digests(values: Values, count: int) -> np.ndarray:
    """Sum the digests of each row's filled cells, so that neither the columns' order nor an empty one matters."""
    digests = np.zeros(count, np.uint64)
    for key, cells in values.items():
        digests += cell_digests(key, cells)
    return digests
