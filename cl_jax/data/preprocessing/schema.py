"""A schema says what each column of a table holds. Later tables are matched by column name."""

import dataclasses
import datetime
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cl_jax.config.schema import Config
from cl_jax.data.names import TRUTHS, folded, value_key
from cl_jax.data.preprocessing.values import SEVERAL_ROWS, column_numbers, decimal_marks_of, typed_and_text
from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.tables import Table, read_table
from cl_jax.data.readers.text import filled_cells, is_number
from cl_jax.errors import InputError

LEFT_OUT = {  # Columns of these kinds are not learned from, for these reasons.
    "ignored": "as asked",
    "empty": "since it is empty",
    "id": "since it holds ids",
    "date": "since it holds dates",
    "text": "since it holds names or free text",
    "nested": "since its cells hold several values",
}
MAX_CATEGORIES = 500  # A column with more distinct texts holds names or ids.
FEW_VALUES = 20
FEW_CELLS = 30
CELLS_SAMPLED = 3000
NUMBERS_SAMPLED = 100_000

ID_NAME = re.compile(r"\b(ids?|uuid|guid|key)$|^(id|index|row)\b|. (no|nr|number)\.?$")
DATE_NAME = re.compile(r"\b(date|datum|fecha|day|timestamp)\b|. (at|on)$")
MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = (
    r"([a-z]{3,9},? )?(\d{1,4}[-/]\d\d?[-/]\d{1,4}|\d\d?\. ?\d\d?\. ?\d{4}|\d\d(\d\d)?\.\d\d\.\d\d|\d{4}年.*"
    rf"|\d\d?(st|nd|rd|th)?[ -]{MONTH}(,?[ -]\d+)?|{MONTH}[ -]\d+[a-z]*(,? \d{{4}})?|\d\d?\.? \S{{3,10}} (19|20)\d\d"
    r"|(19|20)\d\d[-/ ]?(q\d|w\d\d?)|(19|20)\d\d[-/](0\d|1[012])|q\d[- ]\d{4}|\d\d?/\d{4})([ t,].*\d:\d\d.*|z)?"
    r"|\d\d?:\d\d(:\d\d\S*)?( ?[ap]m)?"
)
EMAIL = r"\S@\S+\."
WITH_UNIT = r"[-(]?([$€£¥]|usd|eur|gbp) ?[-\d.,]+\)?|-?\d[\d.,]* ?[^\d\s.,]{1,4}|\([\d.,]+\)"
DATE_TYPES = (datetime.date, datetime.time, pd.Period)
SPREADSHEET_DAYS = (36_526, 54_789)  # Excel counts these for the years 2000 and 2050.


class Field(NamedTuple):
    """What one column holds. It is stored as a list in this order."""

    name: str
    kind: str  # It is "number", "category", "vector", or a key of `LEFT_OUT`.
    decimal: str = ""  # This mark decides how to read a number such as 1,234. It is empty until a table shows it.
    length: int = 0  # Only a vector has a length.
    separator: str | None = None  # The table that showed the decimal mark had this separator. It is None if unknown.

    @property
    def name_and_kind(self) -> tuple[str, str]:
        """What stays the same when a later table shows the column's decimal mark."""
        return self.name, self.kind

    @property
    def inputs(self) -> list[str]:
        """The names of its values. A vector has one for each entry, and a column that is left out has none."""
        if self.kind == "vector":
            return [f"{self.name}[{place}]" for place in range(self.length)]
        return [] if self.kind in LEFT_OUT else [self.name]


def users_decisions(config: Config) -> tuple[dict[str, str], str]:
    """Return the kinds of column and the decimal mark that the settings fix."""
    kinds = dict.fromkeys(config.data.numeric, "number")
    kinds |= dict.fromkeys(config.data.categorical, "category")
    kinds |= dict.fromkeys(config.data.ignore, "ignored")
    marks = {"auto": "", "point": ".", "comma": ","}
    return kinds, marks[config.data.decimal]


def read_with_schema(
    name: str,
    origin: Any,
    schema: Sequence[Field],
    texts: Sequence[str],
    others: Sequence[str] = (),
    encoding: str = "",
    limits: Limits = Limits(),
) -> Table:
    """Read a table that has the schema's inputs, the columns of `texts`, and the `others`."""
    as_text = [column for column in texts if column]
    as_text += [field.name for field in schema if field.kind == "category"]
    inputs = [field.name for field in schema if field.inputs]
    return read_table(name, origin, [*as_text, *others, *inputs], as_text, encoding, limits)


def infer_schema(
    table: Table,
    label: str = "",
    known: Sequence[Field] = (),
    kinds: dict[str, str] | None = None,
    decimal: str = "",
    grows: bool = True,
) -> tuple[Field, ...]:
    """Decide what the `known` fields leave open, and if the schema `grows`, the columns that are new or were empty.

    `kinds` and `decimal` are the user's own decisions.
    """
    given = {table.column(name).name: kind for name, kind in (kinds or {}).items()}
    fields = {table.find(field.name) or field.name: field for field in known}
    headers = table.frame.columns
    if label:
        headers = headers.drop(table.column(label).name)
    for name in headers:
        field = fields.get(name, Field(name, "empty"))
        if field.kind == "empty":
            if not grows:
                continue
            field = field._replace(kind=given.get(name) or column_kind(table, name, decimal))
        if field.kind == "vector" and not field.length:
            field = field._replace(length=len(table.frame[name].dropna().iloc[0]))
        fields[name] = field

    numbers = [name for name in table.frame if name in fields and fields[name].kind == "number"]
    undecided = [name for name in numbers if not fields[name].decimal]
    marks = dict.fromkeys(undecided, decimal) if decimal else decimal_marks_of(table, undecided)
    for name, mark in marks.items():
        if mark:
            fields[name] = fields[name]._replace(decimal=mark, separator=table.separator)
    return tuple(fields.values())


def describe_schema(schema: Sequence[Field]) -> list[str]:
    """Return a line for each kind of column."""
    titles = {
        ("number", ""): "numbers",
        ("number", "."): "numbers with a decimal point",
        ("number", ","): "numbers with a decimal comma",
        ("category", ""): "categories",
        ("vector", ""): "lists of numbers",
    }
    titles |= {(kind, ""): f"left out, {reason}" for kind, reason in LEFT_OUT.items()}
    lines = []
    for (kind, decimal), title in titles.items():
        if names := [field.name for field in schema if field.kind == kind and field.decimal == decimal]:
            lines.append(f"{title}: {', '.join(names)}")
    return lines


def filled_count(table: Table, name: str) -> int:
    """Return about how many of a column's cells hold a value. Only the first of a long column are looked at."""
    column = table.column(name).dropna()[:CELLS_SAMPLED]
    return len(column) if column.dtype.kind != "O" else len(filled_cells(column.astype(str)))


def may_hold_codes(table: Table, name: str, earlier: int) -> bool:
    """Return whether a column of whole numbers has a word so early that it may hold codes, such as ticket numbers.

    `earlier` is the number of its cells that came before. Among many numbers, a word is a mistake.
    """
    column = table.column(name)
    if column.dtype.kind != "O" or earlier >= FEW_CELLS or filled_count(table, name) >= FEW_CELLS:
        return False
    cells = filled_cells(column.dropna().astype(str))
    are_numbers = is_number(cells)
    strays = cells[~are_numbers & ~cells.isin(TRUTHS)]
    if not earlier and 2 * len(strays) >= len(cells):
        return False
    if strays.empty or cells[are_numbers].str.contains(r"[.,]\d*[1-9]").any():
        return False
    look_like_codes = strays.str.contains(r"\d") & ~strays.str.fullmatch(WITH_UNIT)
    return earlier + len(cells) < 10 or bool(look_like_codes.any())


def has_common_values(table: Table, name: str) -> bool:
    """Return whether a column of very many values still has some worth learning, as shops do and names do not."""
    _, cells = typed_and_text(table.column(name))
    counts = cells.value_counts()
    are_common = (counts >= 10).any() or 2 * counts[counts >= SEVERAL_ROWS].sum() > len(cells)
    return bool(are_common and not cells.str.contains(EMAIL).any())


def without_strays(table: Table, schema: Sequence[Field]) -> Table:
    """Empty the cells that hold words in the schema's columns of numbers."""
    cleared = {}
    columns = [table.column(field.name) for field in schema if field.kind == "number"]
    for column in columns:
        if column.dtype.kind == "O":
            _, cells = typed_and_text(column)
            strays = cells.index[~is_number(cells) & ~cells.isin(TRUTHS)]
            cleared[column.name] = column.mask(column.index.isin(strays))
    return dataclasses.replace(table, frame=table.frame.assign(**cleared))


def kind_by_repeats(table: Table, field: Field, distinct: int, count: int) -> str:
    """Return the kind of a column that was taken for ids or names, given its `distinct` values in `count` cells."""
    repeats_needed = 3 if field.kind == "id" else 2
    if count < FEW_VALUES or distinct > min(MAX_CATEGORIES, count / repeats_needed):
        return field.kind
    if field.kind == "id":
        return "category" if ID_NAME.search(_words(field.name)) else "number"
    _, cells = typed_and_text(table.column(field.name)[:CELLS_SAMPLED])
    return field.kind if cells.empty or cells.str.contains(EMAIL).any() else "category"


def column_kind(table: Table, name: str, decimal: str) -> str:
    """Decide a column's kind from a sample of its filled cells."""
    column = table.frame[name]
    if column.hasnans:
        column = column.dropna()
    words = _words(name)
    if column.dtype.kind in "iuf" and len(column) and not ID_NAME.search(words):
        return _kind_of_numbers(column.iloc[:NUMBERS_SAMPLED].to_numpy(float), words)
    if len(column) > CELLS_SAMPLED:
        rows = np.random.default_rng(0).choice(len(column), CELLS_SAMPLED, replace=False)
        column = column.iloc[np.sort(rows)]

    objects = column.tolist() if column.dtype.kind == "O" else []
    if any(isinstance(value, list | tuple | np.ndarray | dict) for value in objects):
        return "vector" if _are_vectors(objects) else "nested"
    if column.dtype.kind == "M" or 2 * sum(isinstance(value, DATE_TYPES) for value in objects) > len(column):
        return "date"
    are_truths = column.dtype.kind == "b" or {type(value) for value in objects} == {bool}
    # The reader of a CSV holds all texts as categories, so there the dtype tells nothing.
    is_declared = isinstance(column.dtype, pd.CategoricalDtype) and not table.separator
    return _kind_of_cells(table, column, decimal, is_categorical=are_truths or is_declared)


def _kind_of_cells(table: Table, column: pd.Series, decimal: str, is_categorical: bool) -> str:
    """Decide the kind of a sample of texts and numbers. `is_categorical` says that its dtype rules numbers out."""
    name = column.name
    words = _words(name)
    numbers, cells = typed_and_text(column)
    count = len(numbers) + len(cells)
    if not count:
        return "empty"
    if 2 * cells.str.fullmatch(DATE).sum() > count:
        return "date"

    distinct = numbers.nunique() + len({value_key(cell) for cell in cells.unique()})
    if ID_NAME.search(words) and (numbers % 1 == 0).all() and not cells.str.fullmatch(r"\d+[.,]\d*[1-9]").any():
        return "id" if distinct > min(MAX_CATEGORIES, count / 3) else "category"
    if is_categorical:
        return "category" if distinct <= MAX_CATEGORIES else "text"

    strays = cells[~is_number(cells)]
    has_few_strays = len(strays) <= max(1, count / 20) or (strays.nunique() <= 3 and distinct > FEW_VALUES)
    if has_few_strays and 2 * len(strays) < count:
        return _kind_of_numbers(column_numbers(table, name, decimal), words)

    # A short column has had no time to repeat its categories, so more of its cells may differ.
    allowed_if_short = min(FEW_VALUES, max(9, 0.9 * count))
    is_text = distinct > min(MAX_CATEGORIES, max(count / 2, allowed_if_short))
    with_unit = strays[strays.str.fullmatch(WITH_UNIT)]
    if (is_text or distinct > FEW_VALUES) and len(with_unit) > 0.8 * len(strays):
        raise InputError(
            f"{table.name}: the column '{name}' has units or signs, as in '{column[with_unit.index[0]]}'. "
            "Save the bare numbers, or name the column in data.categorical or data.ignore"
        )
    is_personal = cells.str.contains(EMAIL).any() or (2 * distinct > count and cells.str.count(" ").mean() > 4)
    return "text" if is_text or is_personal else "category"


def _words(name: str) -> str:
    """Split a name such as `customer_id` or `customerId` into words in lower case."""
    return folded(re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", name))


def _are_vectors(values: list[object]) -> bool:
    try:
        vectors = np.array(values[:100])
    except ValueError:
        return False
    return vectors.ndim == 2 and vectors.size > 0 and vectors.dtype.kind in "biuf"


def _kind_of_numbers(values: np.ndarray, words: str) -> str:
    """Tell measurements from ids and from dates. `words` are those of the column's name."""
    low = np.nanmin(values)
    high = np.nanmax(values)
    if DATE_NAME.search(words) and 20_000 < low <= high < 80_000:
        return "date"
    if low % 1 or high % 1 or np.any(np.floor(values) < values):
        return "number"

    values = np.sort(values[~np.isnan(values)])
    steps = np.diff(values)
    # Measurements that lie so close would often be equal. Only a counter is always one apart, and never equal.
    if np.sum(steps == 1) >= max(15, 10 * np.sum(steps == 0)):
        return "id"
    if len(values) >= 10 and SPREADSHEET_DAYS[0] <= low < high <= min(SPREADSHEET_DAYS[1], low + 3 * 366):
        return "date"
    if 19e6 < low <= high < 21e6:  # These may be dates such as 20240131.
        days = pd.to_datetime(np.unique(values).astype(int).astype(str), format="%Y%m%d", errors="coerce")
        return "date" if days.notna().all() else "number"
    return "number"
