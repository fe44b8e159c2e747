"""A table's features for a closed-form head, which may grow in number with each source.

A number gives a flag for being present, and `asinh((x - centre) / scale)`, which no outlier can make large. A category
gives a flag, once several rows hold it. All are 0 for a missing value, so a column or category that comes later changes
no earlier example.

What was decided on few rows is decided again when more come. To forget a row, it must still be subtracted as it was
added. So the ledger names the `Reading` that each row was learned with, and `RareCells` has its cells that had no flag.
"""

import dataclasses
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Container, Sequence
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
from cl_jax.data.preprocessing.scales import ColumnScale, Spread, is_due, other_units, rescaled
from cl_jax.data.preprocessing.schema import Field, describe_schema, infer_schema
from cl_jax.data.preprocessing.table_features import CategoryColumn, NumberColumn, TableFeatures
from cl_jax.data.preprocessing.values import SEVERAL_ROWS, Values, category_key, table_values
from cl_jax.data.readers.tables import Table, read_table
from cl_jax.errors import InputError
from cl_jax.storage.digests import digest_of

PRESENT = "\0present"  # A column of numbers has these two features. No category has their names.
VALUE = "\0value"
FLAG = 0.5  # A flag that is set has this value.
COLUMNS_SEEN = 5.5  # Each of the head's random Fourier features depends on about so many columns.
FEW_ROWS = 100  # A column's kind may be decided again while it rests on fewer rows than this.
LEAST_DEVIATION = 3e-5  # A column that varies less is constant but for rounding.
MAX_FLAGS_PER_COLUMN = 1000
MAX_FEATURES = 6000
SHORT_MASK = np.uint64(2**14 - 1)  # So few bits of a digest count a column's distinct values, but identify none.


class Feature(NamedTuple):
    """One input of the head. It is stored as a list in this order."""

    column: str
    share: float  # This share of the head's random Fourier features depends on it.
    value: int  # It is the digest of a category, of `PRESENT` or of `VALUE`.
    seed: str  # The head draws its random numbers from it.
    is_inherited: bool = False  # It came with a shard, and stays even if no row has it.

    @classmethod
    def of(cls, column: str, share: float, part: str) -> "Feature":
        """Return the feature for one `part` of a column: a category, `PRESENT` or `VALUE`."""
        seed = hashlib.sha256(json.dumps([column_key(column), share, part]).encode()).hexdigest()
        return cls(column, share, int(text_digests(column, [part])[0]), seed)


class Reading(NamedTuple):
    """How a table's columns were read and scaled at some time."""

    schema: tuple[Field, ...]
    columns: dict[str, ColumnScale]

    @classmethod
    def restored(cls, schema: list[Any], columns: dict[str, Any]) -> "Reading":
        fields = tuple(Field(*field) for field in schema)
        return cls(fields, {key: ColumnScale(*facts) for key, facts in columns.items()})


@dataclasses.dataclass(frozen=True, eq=False)
class TablePreprocessor(Preprocessor):
    """A table's schema, scales and categories. A key names a column, or one entry of a column of lists.

    Attributes:
        kinds: the kinds of column that the user has decided.
        decimal: the decimal mark that the user has decided, if any.
        schema: what each column holds.
        columns: the scale of each key that is learned from.
        features: the head's inputs, in their order.
        moments: the sums of each feature and of its square, over the learned rows.
        spellings: the texts of each category that several rows hold, by its digest. An export looks them up.
        rare: the learned cells that had no feature.
        readings: the readings that rows were learned with, by number, the oldest first.
        is_settled: whether the model has shards, or is one, so that what has been decided stays.
    """

    kind = "table"

    kinds: dict[str, str]
    decimal: str
    schema: tuple[Field, ...] = ()
    columns: dict[str, ColumnScale] = dataclasses.field(default_factory=dict)
    features: tuple[Feature, ...] = ()
    moments: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((2, 0)))
    spellings: dict[int, list[str]] = dataclasses.field(default_factory=dict)
    rare: RareCells = dataclasses.field(default_factory=RareCells)
    readings: dict[int, Reading] = dataclasses.field(default_factory=dict)
    is_settled: bool = False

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
        """The keys that a prediction uses, in the order of the schema."""
        in_use = {feature.column for feature in self.features if feature.value in self._known_values}
        in_use &= self.columns.keys()
        return [key for field in self.schema for key in field.inputs if key in in_use]

    def grown(self, name: str, x: Any, notes: list[str], arrival: Arrival | None = None) -> "TablePreprocessor":
        table = self._table(name, x)
        arrival = arrival or Arrival(np.arange(len(table)))
        schema = self._schema_with(table, arrival)
        if self.schema:
            known = {field.name_and_kind for field in self.schema}
            decided = [field for field in schema if field.name_and_kind not in known]
            notes += [f"new in {name}: {line}" for line in describe_schema(decided)]

        values = table_values(table, [field for field in schema if table.find(field.name)])
        if not values:
            advice = "to classify a column of texts, name it with --text"
            raise InputError("; ".join([f"{name} has no column to learn from", *describe_schema(schema), advice]))

        grown = self._with_values(schema, values, arrival)
        if len(grown.features) > MAX_FEATURES:
            raise InputError(
                f"{name} would make {len(grown.features):,} features; the limit is {MAX_FEATURES:,}. "
                "Leave columns out with data.ignore, or give plain features as an array"
            )
        if not grown.features:
            notes.append(f"no value is in {SEVERAL_ROWS} rows yet, so the model knows only how common each class is")
        return grown

    def read(self, name: str, x: Any, notes: list[str], purpose: str) -> CheckedInputs:
        """Check a table. To predict, it needs every column that is used. Otherwise an absent one counts as empty."""
        table = self._table(name, x)
        used = set(self.used)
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
                if purpose == "predict":
                    notes += self._unknown_categories(name, key, cells)
            elif purpose != "forget":
                notes += self._other_units(name, key, cells)
        return self._checked_inputs(table, values, Reading(self.schema, self.columns), only_known=purpose == "predict")

    def as_learned(self, name: str, x: Any, reading: int) -> CheckedInputs:
        table = self._table(name, x)
        past = self.readings[reading]
        latest = {field.name_and_kind: field for field in self.schema}  # These may have found a decimal mark since.
        fields = [latest.get(field.name_and_kind, field) for field in past.schema if table.find(field.name)]
        values = table_values(schemas.without_strays(table, fields), fields)
        known = {table.find(field.name) for field in past.schema if field.kind != "empty"}
        is_partial = any(schemas.filled_count(table, header) for header in table.frame if header not in known)
        return self._checked_inputs(table, values, past, only_known=False)._replace(is_partial=is_partial)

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
        # A matrix product would wake the threads of NumPy's BLAS, which slow the head's sums.
        moments = np.einsum("e,mef->mf", signs, [features, features**2])
        return dataclasses.replace(self, moments=self.moments + moments)

    def pruned(self, ledger: LearnedRows, has_forgotten: bool) -> "TablePreprocessor":
        in_use = set(pd.unique(ledger.readings).tolist())
        readings = {number: reading for number, reading in self.readings.items() if number in in_use}
        current = Reading(self.schema, self.columns)
        if has_forgotten and readings and self.reading not in readings and not self.is_settled:
            newest = list(readings.values())[-1]
            current = _reverted(current, newest)

        is_kept = [feature.is_inherited or self._rows_with(feature) > 0 for feature in self.features]
        features = tuple(itertools.compress(self.features, is_kept))
        kept_keys = {feature.column for feature in features}
        kept_keys |= {field.name for field in current.schema if field.kind == "category"}
        pruned = dataclasses.replace(
            self,
            schema=current.schema,
            columns={key: column for key, column in current.columns.items() if key in kept_keys},
            features=features,
            moments=self.moments[:, is_kept],
            rare=self.rare.taken(np.isin(self.rare.ids, ledger.ids)) if has_forgotten else self.rare,
        )

        named = {value for value, count in pruned._row_counts.items() if count >= SEVERAL_ROWS}
        if not has_forgotten:
            named |= {feature.value for feature in features if feature.is_inherited}
        spellings = {value: texts for value, texts in self.spellings.items() if value in named}
        return dataclasses.replace(pruned, spellings=spellings, readings=readings)

    def settled(self) -> "TablePreprocessor":
        return dataclasses.replace(self, is_settled=True)

    def emptied(self) -> "TablePreprocessor":
        features = tuple(
            feature._replace(is_inherited=True)
            for feature in self.features
            if feature.column in self.columns and (feature.is_inherited or feature.value in self._known_values)
        )
        moments = np.zeros((2, len(features)))
        return dataclasses.replace(self, features=features, moments=moments, rare=RareCells(), readings={})

    def merged(self, other: Preprocessor) -> "TablePreprocessor":
        if not isinstance(other, TablePreprocessor):
            return super().merged(other)
        schema = _merged_schema(self.schema, other.schema)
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
            schema=schema,
            columns=self.columns | other.columns,
            features=tuple(features.values()),
            moments=np.reshape(list(moments.values()), (-1, 2)).T,
            spellings=spellings,
            rare=self.rare.joined(other.rare),
            readings=self.readings | other.readings,
        )

    def describe(self) -> list[str]:
        return describe_schema(self.schema)

    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        facts = {key: getattr(self, key) for key in ("kinds", "decimal", "schema", "columns", "features", "is_settled")}
        column_of = {feature.value: feature.column for feature in self.features}
        spellings: dict[str, list[str]] = {}
        for value, key in column_of.items():
            spellings.setdefault(key, []).extend(self.spellings.get(value, ()))
        facts |= {"spellings": spellings, "readings": list(self.readings.items())}
        rare = {f"rare/{key}": part for key, part in self.rare._asdict().items()}
        return facts, {"moments": self.moments} | rare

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
        described = self._table_features({key: self.columns[key] for key in self.used}, categorical, only_known=True)
        categories = tuple(column._replace(spellings=self._known_texts(column.name)) for column in described.categories)
        return described._replace(categories=categories)

    # What the learned rows hold.

    @cached_property
    def _places(self) -> dict[tuple[int, float], int]:
        """The place of each feature, by its value and its share."""
        return {(feature.value, feature.share): place for place, feature in enumerate(self.features)}

    @cached_property
    def _row_counts(self) -> Counter[int]:
        """The number of rows that hold each value that has a feature, including those from before it had."""
        values = np.unique(np.array([feature.value for feature in self.features], np.uint64))
        row_counts = Counter(dict(zip(values.tolist(), occurrences(values, self.rare.values).tolist(), strict=True)))
        for feature in self.features:
            row_counts[feature.value] += self._rows_with(feature)
        return row_counts

    @cached_property
    def _known_values(self) -> set[int]:
        """The values whose features a prediction uses. A category that has become rare again is not among them."""
        known = {value for value, count in self._row_counts.items() if count >= SEVERAL_ROWS}
        known |= {feature.value for feature in self.features if not feature.is_inherited} & self.spellings.keys()
        numbers = (key for field in self.schema if field.kind != "category" for key in field.inputs)
        return known | {_part_digest(key, part) for key in numbers for part in (PRESENT, VALUE)}

    def _known_texts(self, key: str) -> list[str]:
        """Return the spellings of the categories that a prediction knows in a column."""
        values = [
            feature.value for feature in self.features if feature.column == key and feature.value in self._known_values
        ]
        return [text for value in values for text in self.spellings.get(value, ())]

    def _place(self, key: str, column: ColumnScale, part: str) -> int:
        """Return the place of a column's `PRESENT` or `VALUE` among the features, or -1."""
        return self._places.get((_part_digest(key, part), column.share), -1)

    def _category_places(
        self, key: str, column: ColumnScale, texts: Sequence[str], only_known: bool = False
    ) -> np.ndarray:
        """Return the place of each text's category among the features, or -1."""
        return self._value_places(value_digests(key, list(texts)), column, only_known)

    def _value_places(self, values: np.ndarray, column: ColumnScale, only_known: bool = False) -> np.ndarray:
        """Return the place of each category's digest among the features, or -1."""
        places = np.array([self._places.get((value, column.share), -1) for value in values.tolist()], int)
        if only_known:
            return np.where([value in self._known_values for value in values.tolist()], places, -1)
        return places

    def _rows_with(self, feature: Feature) -> int:
        """Return the number of learned rows that have a feature. A number's rows are counted by its flag."""
        is_value = feature.value == _part_digest(feature.column, VALUE)
        flag = _part_digest(feature.column, PRESENT) if is_value else feature.value
        return round(self.moments[0, self._places[flag, feature.share]] / FLAG)

    @cached_property
    def _flag_counts(self) -> Counter[str]:
        """The number of learned cells in each column that set a flag."""
        counts = Counter[str]()
        for feature in self.features:
            if feature.value != _part_digest(feature.column, VALUE):
                counts[feature.column] += self._rows_with(feature)
        return counts

    def _filled_count(self, key: str) -> int:
        """Return the number of a column's filled cells that were learned."""
        return self._flag_counts[key] + len(self.rare.of_column(key).ids)

    def _spread(self, key: str) -> Spread:
        """Return the spread of the learned values in a column of numbers."""
        flag = self._place(key, self.columns[key], PRESENT)
        count = round(self.moments[0, flag] / FLAG) if flag >= 0 else 0
        if not count:
            return Spread()
        mean, square = self.moments[:, self._place(key, self.columns[key], VALUE)] / count
        return Spread(count, mean, max(square - mean**2, 0.0) ** 0.5)

    # What new rows decide.

    def _schema_with(self, table: Table, arrival: Arrival) -> tuple[Field, ...]:
        """Return the schema with the table's new columns, and with other kinds where the earlier rows misled."""
        given = {column: kind for column, kind in self.kinds.items() if not self.schema or table.find(column)}
        fixed = {table.find(column) for column in given}
        new_rows = table.taken(arrival.rows)
        fields = {table.find(field.name) or field.name: field for field in self.schema}
        kinds = {}
        for header in table.frame:
            if header in fixed:
                continue
            field = fields.get(header, Field(header, "empty"))
            kind = self._kind(new_rows, field, arrival.earlier)
            if kind != field.kind:
                kinds[header] = kind
                if header in fields:
                    fields[header] = Field(field.name, "empty")
        return infer_schema(table, "", list(fields.values()), kinds | given, self.decimal)

    def _kind(self, table: Table, field: Field, earlier_rows: int) -> str:
        """Return a column's kind in the light of new rows. `infer_schema` goes on to decide those that are empty."""
        if field.kind in ("vector", "ignored"):
            return field.kind
        if field.kind == "empty":
            return "category" if schemas.may_hold_codes(table, field.name, 0) else field.kind
        earlier = self._filled_count(field.name) if field.inputs else earlier_rows
        if not self.is_settled and earlier < FEW_ROWS:
            revised = self._revised_kind(table, field, earlier)
            if revised:
                return revised
        if field.kind not in ("id", "text"):
            return field.kind
        _, new_digests = _sample_digests(table, field.name)
        digests = np.concatenate([self.rare.of_column(field.name).values & SHORT_MASK, new_digests])
        return schemas.kind_by_repeats(table, field, len(np.unique(digests)), len(digests))

    def _revised_kind(self, table: Table, field: Field, earlier: int) -> str | None:
        """Decide again a kind that rests on few `earlier` cells, or return None if the new rows tell nothing."""
        if field.kind == "number" and schemas.may_hold_codes(table, field.name, earlier):
            return "category"
        count = schemas.filled_count(table, field.name)
        if count < schemas.FEW_VALUES or not is_due(earlier, count):
            return None
        kind = schemas.column_kind(table, table.column(field.name).name, self.decimal)
        if kind in ("id", "text") and field.kind == "category":
            is_useful = self._known_texts(field.name) or schemas.has_common_values(table, field.name)
            return field.kind if is_useful else kind
        return None if kind in (field.kind, "empty") else kind

    def _with_values(self, schema: tuple[Field, ...], values: Values, arrival: Arrival) -> "TablePreprocessor":
        """Add the scales and the features that the arriving rows call for."""
        columns = _unchanged_columns(Reading(self.schema, self.columns), schema)
        filled = {key for key, cells in values.items() if not _is_almost_empty(key, cells)}
        share = COLUMNS_SEEN / max(len(columns.keys() | filled), COLUMNS_SEEN)
        may_revise = arrival.is_alike and not self.is_settled
        features = list(self.features)
        spellings = dict(self.spellings)
        for key, all_cells in values.items():
            cells = all_cells[arrival.rows]
            column = columns.get(key, ColumnScale(share))
            if isinstance(cells, pd.Categorical):
                is_revised = may_revise and is_due(self._filled_count(key), len(cells))
                columns[key] = _with_share(column, share, is_revised)
                new_features, new_spellings = self._new_categories(key, columns[key], cells)
                features += new_features
                spellings |= new_spellings
                continue
            present = cells[~np.isnan(cells)]
            if not len(present):
                continue
            earlier = self._spread(key) if key in columns else Spread()
            is_revised = may_revise and is_due(earlier.rows, len(present))
            columns[key] = _with_share(rescaled(column, present, earlier, is_revised), share, is_revised)
            if self._place(key, columns[key], PRESENT) < 0:
                features += [Feature.of(key, columns[key].share, part) for part in (PRESENT, VALUE)]
        moments = np.pad(self.moments, ((0, 0), (0, len(features) - len(self.features))))
        return dataclasses.replace(
            self, schema=schema, columns=columns, features=tuple(features), moments=moments, spellings=spellings
        )

    def _new_categories(
        self, key: str, column: ColumnScale, cells: pd.Categorical
    ) -> tuple[list[Feature], dict[int, list[str]]]:
        """Return the new features, the commonest first, and the spellings of the values that several rows hold."""
        texts = cells.categories.tolist()
        values = value_digests(key, texts)
        rare = self.rare.of_column(key)
        earlier = np.maximum(occurrences(values, rare.values), [self._row_counts[value] for value in values.tolist()])
        row_counts = occurrences(values, values[cells.codes]) + earlier
        common = np.flatnonzero((row_counts >= SEVERAL_ROWS) & (values != 0))

        unflagged = common[self._value_places(values[common], column) < 0]
        candidates = sorted({(-row_counts[code], category_key(texts[code])) for code in unflagged})
        room = MAX_FLAGS_PER_COLUMN - sum(feature.column == key for feature in self.features)
        if column.is_closed or room < 0:
            room = 0
        features = [Feature.of(key, column.share, part) for _, part in candidates[:room]]

        flagged = self._row_counts.keys() | {feature.value for feature in features}
        named = [code for code in common if int(values[code]) in flagged]
        counts = np.bincount(cells.codes, minlength=len(texts))[named]
        counts += occurrences(text_digests(key, [texts[code] for code in named]), rare.spellings)
        spellings: dict[int, list[str]] = {}
        for code, count in zip(named, counts, strict=True):
            value = int(values[code])
            spelled = set(spellings.get(value, self.spellings.get(value, ())))
            spelled.add(category_key(texts[code]))
            if count >= SEVERAL_ROWS:
                spelled.add(texts[code])
            spellings[value] = sorted(spelled)
        return features, spellings

    # Reading rows.

    def _table(self, name: str, x: Any) -> Table:
        """Take a table, a data frame, or an array whose columns are in the order of the schema."""
        if isinstance(x, Table):
            return x
        if not hasattr(x, "columns"):
            x = np.asarray(x, object)
            if x.shape[1:] != (len(self.schema),):
                raise InputError(f"this model learned from a table of {len(self.schema)} columns: give a data frame")
            x = pd.DataFrame(x, columns=[field.name for field in self.schema])
        return read_table(name, x, [field.name for field in self.schema if field.inputs])

    def _table_features(
        self, columns: dict[str, ColumnScale], categorical: Container[str], only_known: bool
    ) -> TableFeatures:
        """Describe the features of these columns, but for the spellings, which only an export needs."""
        numbers = []
        categories = []
        for key, column in columns.items():
            if key in categorical:
                places = partial(self._category_places, key, column, only_known=only_known)
                categories.append(CategoryColumn(key, (), places, FLAG))
                continue
            number = NumberColumn(
                name=key,
                centre=column.centre,
                scale=column.scale,
                is_squashed=True,
                value_place=self._place(key, column, VALUE),
                flag_place=self._place(key, column, PRESENT),
                flag_if_present=FLAG,
                flag_if_missing=0.0,
            )
            numbers.append(number)
        return TableFeatures(len(self.features), tuple(numbers), tuple(categories))

    def _checked_inputs(self, table: Table, values: Values, reading: Reading, only_known: bool) -> CheckedInputs:
        """Return the table's rows as that `reading` takes them."""
        columns = {key: reading.columns[key] for key in values if key in reading.columns}
        categorical = {key for key, cells in values.items() if isinstance(cells, pd.Categorical)}
        described = self._table_features(columns, categorical, only_known)
        places = described.category_places(values)
        return CheckedInputs(
            size=len(table),
            digests=cache(partial(_row_digests, values, len(table))),
            features=partial(described.compute, values, places),
            others=cache(partial(_left_out_digests, table, reading.schema)),
            rare_cells=partial(self._rare_cells, table, values, places),
        )

    def _rare_cells(
        self, table: Table, values: Values, places: dict[str, np.ndarray], rows: np.ndarray, ids: np.ndarray
    ) -> RareCells:
        """Return these rows' cells that have no feature, and a sample of those in columns that may yet be used."""
        found = []
        for key in places:
            unflagged = places[key][rows] < 0
            if not unflagged.any():
                continue
            cells = values[key][rows[unflagged]].remove_unused_categories()
            digests = cell_digests(key, cells)
            spellings = text_digests(key, cells.categories.tolist())[cells.codes]
            rare = RareCells(ids[unflagged], np.full(len(cells), column_digest(key)), digests, spellings)
            found.append(rare.taken(digests != 0))

        unused = [field.name for field in self.schema if field.kind in ("id", "text") and table.find(field.name)]
        for key in unused:
            sampled, digests = _sample_digests(table.taken(rows), key)
            earlier = self.rare.of_column(key).values & SHORT_MASK
            if len(earlier) < schemas.CELLS_SAMPLED and len(np.union1d(earlier, digests)) <= schemas.MAX_CATEGORIES:
                found.append(RareCells(ids[sampled], np.full(len(digests), column_digest(key)), digests, digests))
        return RareCells().joined(*found)

    def _unknown_categories(self, name: str, key: str, cells: pd.Categorical) -> list[str]:
        """Return a note if a column has categories that a prediction does not know."""
        places = self._category_places(key, self.columns[key], cells.categories, only_known=True)
        unknown = sorted(text for text in cells.categories[places < 0] if category_key(text))
        if not unknown:
            return []
        return [f"{name}: the model knows no category {unknown[:5]} in the column '{key}'"]

    def _other_units(self, name: str, key: str, values: np.ndarray) -> list[str]:
        """Return a note if a column of numbers seems to come in other units than it was learned in."""
        if key not in self.columns:
            return []
        spread = self._spread(key)
        if spread.rows < schemas.FEW_VALUES or spread.deviation < LEAST_DEVIATION:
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


def _with_share(column: ColumnScale, share: float, is_revised: bool) -> ColumnScale:
    """Give a column another share of the random features, if the first rows had far fewer or far more columns."""
    is_near = 2 / 3 < column.share / share < 3 / 2
    return column._replace(share=share) if is_revised and not is_near else column


def _merged_schema(first: Sequence[Field], second: Sequence[Field]) -> tuple[Field, ...]:
    """Join two models' schemas. A column that only one of them learns from takes that one's kind."""
    fields = {field.name: field for field in first}
    for field in second:
        known = fields.setdefault(field.name, field)
        if known.kind == "empty" or (known.kind in ("id", "text") and field.inputs):
            fields[field.name] = field
        elif field.kind not in ("empty", "id", "text", known.kind):
            raise InputError(f"the two models take the column '{field.name}' for different things. {SHARDS}")
    return tuple(fields.values())


def _unchanged_columns(reading: Reading, schema: Sequence[Field]) -> dict[str, ColumnScale]:
    """Return those of the reading's columns that have the same kind in this schema."""
    kinds = {field.name_and_kind for field in schema}
    unchanged = [field for field in reading.schema if field.name_and_kind in kinds]
    keys = {key for field in unchanged for key in field.inputs}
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


def _sample_digests(table: Table, key: str) -> tuple[np.ndarray, np.ndarray]:
    """Return evenly spread rows in which a column is filled, and short digests of its cells there."""
    rows = np.arange(0, len(table), 1 + len(table) // schemas.CELLS_SAMPLED)
    digests = cell_digests(key, _plain_texts(table.taken(rows), key))
    return rows[digests != 0], digests[digests != 0] & SHORT_MASK


def _plain_texts(table: Table, key: str) -> pd.Categorical:
    """Return a column's texts, with a date the same from a workbook and from a CSV."""
    texts = table.categories(key)
    plain = np.array([text.removesuffix(" 00:00:00") for text in texts.categories], object)
    return pd.Categorical(plain[texts.codes])


def _left_out_digests(table: Table, schema: Sequence[Field]) -> np.ndarray:
    """Return a digest of each row's cells in the columns that are not learned from."""
    left_out = [field.name for field in schema if field.kind in ("id", "date", "text", "ignored")]
    return _row_digests({key: _plain_texts(table, key) for key in left_out if table.find(key)}, len(table))


def _row_digests(values: Values, count: int) -> np.ndarray:
    """Sum the digests of each row's filled cells, so that neither the columns' order nor an empty one matters."""
    digests = np.zeros(count, np.uint64)
    for key, cells in values.items():
        digests += cell_digests(key, cells)
    return digests
