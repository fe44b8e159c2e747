"""This module reads a table's columns as numbers, categories and labels, as its schema says."""

import decimal
import numbers as abstract
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from cl_jax.config.setting import column_names
from cl_jax.data.names import TRUTHS, column_key, folded, value_key
from cl_jax.data.readers.numbers import decimal_marks, filled_cells, is_number, parse_numbers
from cl_jax.data.readers.tables import Table
from cl_jax.errors import InputError

if TYPE_CHECKING:
    from cl_jax.data.preprocessing.schema import Field

Values = dict[str, Any]  # Each input is an array of floats with NaN where one is missing, or a `pd.Categorical`.

NO_CATEGORY = ("na", "n/a", "#n/a", "nan", "null", "\\n")
NO_TEXTS = pd.Series([], dtype="string[pyarrow]")
TOTALS = ("total", "totals", "grand total", "sum", "summe", "gesamt")


def table_values(table: Table, schema: Sequence["Field"]) -> Values:
    """Return the inputs by name. A vector gives one input for each of its entries."""
    values: Values = {}
    marks = {field.name: field.decimal for field in schema if field.kind == "number" and field.decimal}
    for field in schema:
        if field.kind == "number":
            values[field.name] = column_numbers(table, field.name, field.decimal, marks)
        elif field.kind == "category":
            values[field.name] = table.categories(field.name)
        elif field.kind == "vector":
            values |= zip(field.inputs, _vectors(table, field.name, field.length).T, strict=True)
    _check_last_row(table, values)
    return values


def category_key(text: str) -> str:
    """All spellings of a missing value are the empty category."""
    return "" if (key := value_key(text)) in NO_CATEGORY else key


def table_labels(table: Table, name: str, numeric: bool = False, mark: str = "") -> Any:
    """Return the column of labels: texts, or `numeric` targets."""
    labels: Any = column_numbers(table, name, mark) if numeric else table.categories(name)
    blank = np.isnan(labels) if numeric else labels.isin([text for text in labels.categories if not text.strip()])
    if blank.any():
        raise InputError(f"{table.row(table.frame.index[blank][0])} has no '{name}': fill it, or remove it")
    if numeric:
        return labels
    again = labels.isin([text for text in labels.categories if column_key(text) == column_key(name)])
    for index, row in table.frame[again][:100].iterrows():
        if len(row) > 1 and all(column_key(str(cell)) == column_key(header) for header, cell in row.items()):
            raise InputError(f"{table.row(index)} repeats the header")
    return labels


def table_texts(table: Table, text: str) -> np.ndarray:
    """Return each row's text: its filled cells in the columns that the setting `text` names, one to a line."""
    columns = [[cell.strip() for cell in table.texts(name).tolist()] for name in column_names(text)]
    return np.array(["\n".join(filter(None, row)) for row in zip(*columns, strict=True)], object)


def typed_and_text(column: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Split the filled cells into those that arrived as numbers, which are never parsed, and the others as text."""
    column = column.dropna()
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    if column.dtype.kind in "biuf":
        return column.astype(float), NO_TEXTS
    if pd.api.types.is_string_dtype(getattr(column.dtype, "categories", column)):
        return pd.Series([], dtype=float), filled_cells(column)
    column = column.astype(object)
    typed = column.map(lambda value: isinstance(value, abstract.Real | decimal.Decimal | np.bool_)).astype(bool)
    return column[typed].astype(float), filled_cells(column[~typed])


def column_numbers(table: Table, name: str, mark: str = "", stored: dict[str, str] | None = None) -> np.ndarray:
    """Return a column as floats. `mark` is its stored decimal mark, and `stored` has those of all columns."""
    column = table.column(name)
    if column.dtype.kind in "biuf":
        values = pa.array(column).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    else:
        (typed, cells), values = typed_and_text(column), np.full(len(column), np.nan)
        cells = cells.replace(TRUTHS)
        values[column.index.get_indexer(typed.index)] = typed
        values[column.index.get_indexer(cells.index)] = parse_numbers(cells, _mark(table, name, cells, mark, stored))
    if (huge := (values > 1e30) | (values < -1e30)).any():
        raise InputError(f"{table.row(column.index[huge][0])} has a value beyond 1e30 in the column '{name}'")
    return values


def decimal_marks_of(table: Table, names: Sequence[str]) -> dict[str, str]:
    """Return the mark to store for each of these columns. It is empty if nothing in the table shows one."""
    marks = {}
    for name in names:
        if (column := table.column(name)).dtype.kind == "f":
            marks[name] = table.decimal or "."
        elif len(cells := typed_and_text(column)[1]) and cells.str.contains("[.,]").any():
            marks[name] = _mark(table, name, cells.replace(TRUTHS), "", None)
    shown = {*marks.values()} or {table.decimal}
    return {name: marks.get(name, min(shown) if len(shown) == 1 else "") for name in names}


def _mark(table: Table, name: str, cells: pd.Series, mark: str, stored: dict[str, str] | None) -> str:
    """Choose the decimal mark for these cells. 1,234 is a thousand times more in one country than in another."""
    if not (possible := decimal_marks(cells)):
        index = max(is_number(cells, own).idxmin() for own in ".,")
        raise InputError(
            f"{table.row(index)} has '{table.column(name)[index]}' among the numbers of the column '{name}'. "
            "Mend it, or name the column in data.categorical or data.ignore"
        )
    unclear = cells[cells.str.contains("[.,]") & is_number(cells, ".") & is_number(cells, ",")]
    if unclear.empty or possible == mark:
        return possible[0]
    written, shown = "," if "," in unclear.iloc[0] else ".", _shown_marks(table)
    if len(possible) == 1:
        choice = "" if written == mark else possible
    elif mark:
        has_changed = any(shown.get(table.find(other) or "", own) != own for other, own in (stored or {}).items())
        choice = "" if has_changed else mark
    else:
        choice = _usual_mark(written, {*shown.values()}, table.separator)
    if not choice:
        advice = "write its numbers as the first table did" if mark else "set data.decimal to point or comma"
        raise InputError(
            f"{table.row(unclear.index[0])} has '{unclear.iloc[0]}' in the column '{name}', which is ambiguous: "
            f"save it without grouping the digits, or {advice}"
        )
    return choice


def _usual_mark(written: str, shown: set[str], separator: str) -> str:
    """Judge by the table's other columns, and then by its separator: semicolons go with decimal commas."""
    if len(shown) == 1:
        return "" if (written, shown, separator) == (".", {","}, ",") else min(shown)
    return written if (written == ",") == (separator == ";") else ""


def _shown_marks(table: Table) -> dict[str, str]:
    """Return the decimal mark of each column whose first rows allow only one."""
    shown = {}
    for name, column in table.frame[:1000].items():
        if column.dtype.kind == "f":
            shown[name] = table.decimal
        elif column.dtype.kind not in "biu":
            shown[name] = decimal_marks(typed_and_text(column)[1])
    return {name: mark for name, mark in shown.items() if len(mark) == 1}


def _vectors(table: Table, name: str, length: int) -> np.ndarray:
    column, values = table.column(name), np.full((len(table), length), np.nan)
    for place in np.flatnonzero(column.notna()):
        try:
            values[place] = np.asarray(column.iloc[place], float).reshape(length)
        except (ValueError, TypeError) as error:
            raise InputError(f"{table.row(column.index[place])} has no list of {length} numbers in '{name}'") from error
    if (huge := (np.abs(values) > 1e30).any(axis=1)).any():
        raise InputError(f"{table.row(column.index[huge][0])} has a value beyond 1e30 in the column '{name}'")
    return values


def _check_last_row(table: Table, values: Values) -> None:
    """Refuse a last row of totals, as spreadsheets have, which would pass for one more example."""
    last = (column.iloc[-1] for _, column in table.frame.items() if len(table) > 1 and column.dtype.kind not in "biuf")
    if any(isinstance(cell, str) and folded(cell).strip(":") in TOTALS for cell in last):
        numbers = (own for own in values.values() if isinstance(own, np.ndarray))
        if any(own[-1] and np.isclose(own[-1], np.nansum(own[:-1])) for own in numbers):
            raise InputError(f"{table.row(table.frame.index[-1])} holds the totals of the others: remove it")
