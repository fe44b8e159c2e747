"""Reading a table's columns as numbers, categories and labels, as its schema says."""

import decimal
import re
from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from cl_jax.config.setting import column_names
from cl_jax.data.names import TRUTHS, column_key, folded, value_key
from cl_jax.data.readers.tables import Table
from cl_jax.data.readers.text import decimal_marks, filled_cells, is_number, parse_numbers
from cl_jax.errors import InputError

if TYPE_CHECKING:
    from cl_jax.data.preprocessing.schema import Field

Values = dict[str, Any]  # Each input is an array of floats with NaN where one is missing, or a `pd.Categorical`.

SEVERAL_ROWS = 3  # A value that fewer rows hold gets no feature, and is not stored.
LARGEST_NUMBER = 1e30
ROWS_FOR_MARK = 1000  # A column's first rows show its decimal mark.
NO_CATEGORY = ("na", "n/a", "#n/a", "nan", "null", "\\n")
NO_TEXTS = pd.Series([], dtype="string[pyarrow]")
USUAL_MARKS = {",": ".", ";": ","}  # Each of these separators goes with a decimal mark.
THREE_DIGITS = re.compile(r"[.,．，]\d{3}(?!\d)")
TOTALS = ("total", "totals", "grand total", "sum", "summe", "gesamt")


def table_values(table: Table, schema: Sequence["Field"]) -> Values:
    """Return the inputs by name. A vector gives one input for each of its entries."""
    _check_last_row(table)
    values: Values = {}
    is_written_alike = _shows_stored_marks(table, schema)
    for field in schema:
        if field.kind == "number":
            values[field.name] = _field_numbers(table, field, is_written_alike)
        elif field.kind == "category":
            values[field.name] = table.categories(field.name)
        elif field.kind == "vector":
            values |= zip(field.inputs, _vectors(table, field.name, field.length).T, strict=True)
    return values


def category_key(text: str) -> str:
    """Return what all spellings of a category have in common. Those of a missing value give an empty text."""
    key = value_key(text)
    return "" if key in NO_CATEGORY else key


def table_labels(table: Table, name: str, numeric: bool = False, mark: str = "") -> Any:
    """Return the column of labels: texts, or `numeric` targets."""
    _check_last_row(table)
    if numeric:
        targets = column_numbers(table, name, mark)
        _check_labelled(table, name, np.isnan(targets))
        return targets
    labels = table.categories(name)
    _check_labelled(table, name, labels.isin([text for text in labels.categories if not text.strip()]))
    _check_header_is_not_repeated(table, name, labels)
    return labels


def table_texts(table: Table, text: str) -> np.ndarray:
    """Return each row's text: its filled cells in the columns that the setting `text` names, one to a line."""
    columns = []
    for name in column_names(text):
        columns.append([cell.strip() for cell in table.texts(name).tolist()])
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
    is_typed = column.map(lambda value: isinstance(value, Real | decimal.Decimal | np.bool_)).astype(bool)
    return column[is_typed].astype(float), filled_cells(column[~is_typed])


def column_numbers(table: Table, name: str, mark: str = "", fallback: str = "") -> np.ndarray:
    """Return a column as floats.

    The decimal `mark` decides how to read a number such as 1,234. Without one the file does, and else the `fallback`.
    """
    column = table.column(name)
    if column.dtype.kind in "biuf":
        values = pa.array(column).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    else:
        typed, cells = typed_and_text(column)
        cells = cells.replace(TRUTHS)
        values = np.full(len(column), np.nan)
        values[column.index.get_indexer(typed.index)] = typed
        chosen_mark = _choose_mark(table, name, cells, mark, fallback)
        values[column.index.get_indexer(cells.index)] = parse_numbers(cells, chosen_mark)
    _check_size(table, name, np.abs(values) > LARGEST_NUMBER)
    return values


def decimal_marks_of(table: Table, names: Sequence[str]) -> dict[str, str]:
    """Return the mark to store for each of these columns. It is empty if nothing in the table shows one."""
    marks = {}
    for name in names:
        column = table.column(name)
        if column.dtype.kind == "f":
            marks[name] = table.decimal or "."
        else:
            _, cells = typed_and_text(column)
            if cells.str.contains("[.,]").any():
                marks[name] = _choose_mark(table, name, cells.replace(TRUTHS), "", "")
    # A column of whole numbers takes the mark that all the others agree on.
    shown = set(marks.values()) or {table.decimal}
    shared = shown.pop() if len(shown) == 1 else ""
    return {name: marks.get(name, shared) for name in names}


def _shows_stored_marks(table: Table, schema: Sequence["Field"]) -> bool:
    """Return whether no column plainly has another decimal mark than it had in the first table."""
    fields = [field for field in schema if field.kind == "number" and field.decimal]
    if len(table) <= ROWS_FOR_MARK and not any(_may_be_unclear(table.column(field.name)) for field in fields):
        return True  # The marks decide nothing here, and parsing for them would slow a small prediction.
    return all(_shown_mark(table, table.column(field.name)) in ("", field.decimal) for field in fields)


def _may_be_unclear(column: pd.Series) -> bool:
    """Return whether a cell looks like 1,234. This is much quicker than parsing the column."""
    return column.dtype.kind not in "biuf" and any(THREE_DIGITS.search(str(cell)) for cell in column.dropna().tolist())


def _field_numbers(table: Table, field: "Field", is_written_alike: bool) -> np.ndarray:
    """Read a column of numbers. Its stored decimal mark carries over only to files of the kind that showed it."""
    usual = USUAL_MARKS.get(table.separator)
    if field.separator is None:
        # The first table's separator is unknown, so a comma or a semicolon in this one comes first.
        is_binding = usual in (None, field.decimal)
        is_fallback = True
    else:
        is_binding = field.separator == table.separator or field.decimal == usual
        # pandas leaves numbers with a decimal comma as texts, so a data frame may come from that same file.
        is_fallback = is_binding or (field.decimal == "," and not table.separator)
    mark = field.decimal if is_binding and is_written_alike else ""
    return column_numbers(table, field.name, mark, fallback=field.decimal if is_fallback else "")


def _choose_mark(table: Table, name: str, cells: pd.Series, mark: str, fallback: str) -> str:
    """Choose the decimal mark for these cells. 1,234 is a thousand times more in one country than in another."""
    possible = decimal_marks(cells)
    if not possible:
        index = max(is_number(cells, candidate).idxmin() for candidate in ".,")
        raise InputError(
            f"{table.row(index)} has '{table.column(name)[index]}' among the numbers of the column '{name}'. "
            "Mend it, or name the column in data.categorical or data.ignore"
        )
    unclear = cells[cells.str.contains("[.,]") & is_number(cells, ".") & is_number(cells, ",")]
    if unclear.empty:
        return possible[0]
    written = "," if "," in unclear.iloc[0] else "."
    if len(possible) == 1:
        # Beside 1,5 the number 2.500 is 2500, unless a point is expected: then 1,5 may be the slip.
        may_be_a_slip = written == (mark or fallback) and written != possible
        choice = "" if may_be_a_slip else possible
    else:
        choice = mark or _files_mark(table, written) or fallback
    if not choice:
        raise InputError(
            f"{table.row(unclear.index[0])} has '{unclear.iloc[0]}' in the column '{name}', which is ambiguous. "
            "Save it without grouping the digits, as a CSV with commas and decimal points or with semicolons and "
            "decimal commas. For a first table, data.decimal=point or comma also decides it"
        )
    return choice


def _files_mark(table: Table, written: str) -> str:
    """Judge by the table's other columns and by its separator. The mark is empty if they disagree or do not tell."""
    shown = {_shown_mark(table, column) for _, column in table.frame.items()} - {""}
    usual = USUAL_MARKS.get(table.separator)
    if len(shown) == 1:
        other_columns_mark = shown.pop()
        is_contradicted = written == usual and usual != other_columns_mark
        return "" if is_contradicted else other_columns_mark
    return written if written == (usual or ".") else ""


def _shown_mark(table: Table, column: pd.Series) -> str:
    """Return a column's decimal mark, if its first rows allow only one."""
    if column.dtype.kind == "f":
        return table.decimal
    if column.dtype.kind in "biu":
        return ""
    texts = [cell for cell in column.iloc[:ROWS_FOR_MARK].tolist() if isinstance(cell, str)]
    possible = decimal_marks(filled_cells(pd.Series(texts, dtype=object)))
    return possible if len(possible) == 1 else ""


def _vectors(table: Table, name: str, length: int) -> np.ndarray:
    """Return a column of lists as `[rows, length]`, with NaN in the rows that have none."""
    column = table.column(name)
    values = np.full((len(table), length), np.nan)
    for place in np.flatnonzero(column.notna()):
        try:
            values[place] = np.asarray(column.iloc[place], float).reshape(length)
        except (ValueError, TypeError) as error:
            raise InputError(f"{table.row(column.index[place])} has no list of {length} numbers in '{name}'") from error
    _check_size(table, name, (np.abs(values) > LARGEST_NUMBER).any(axis=1))
    return values


def _check_size(table: Table, name: str, is_huge: np.ndarray) -> None:
    if is_huge.any():
        raise InputError(f"{table.row(table.frame.index[is_huge][0])} has a value beyond 1e30 in the column '{name}'")


def _check_labelled(table: Table, name: str, is_blank: np.ndarray) -> None:
    """Refuse the first row that has no label."""
    if not is_blank.any():
        return
    index = table.frame.index[is_blank][0]
    if index == table.frame.index[0] and _begins_with_units(table):
        raise InputError(f"{table.row(index)} has no '{name}', and seems to hold the columns' units: remove it")
    raise InputError(f"{table.row(index)} has no '{name}': fill it, or remove it")


def _check_header_is_not_repeated(table: Table, name: str, labels: pd.Categorical) -> None:
    """Refuse a header among the rows, as joining two files leaves one."""
    is_suspect = labels.isin([text for text in labels.categories if column_key(text) == column_key(name)])
    for index, row in table.frame[is_suspect][:100].iterrows():
        if len(row) > 1 and all(column_key(str(cell)) == column_key(header) for header, cell in row.items()):
            raise InputError(f"{table.row(index)} repeats the header")


def _begins_with_units(table: Table) -> bool:
    """Return whether the first row has no number, and a word above a number of the second."""
    if len(table) < 2:
        return False
    cells = table.frame[:2].astype(object).reset_index(drop=True).T.map(str)
    first = filled_cells(cells[0])
    second = filled_cells(cells[1])
    return not is_number(first).any() and bool(is_number(second).reindex(first.index).any())


def _check_last_row(table: Table) -> None:
    """Refuse a last row of totals, as spreadsheets have, which would pass for one more example."""
    if len(table) < 2:
        return
    last = {name: column.iloc[-1] for name, column in table.frame.items()}
    words = {folded(cell).strip(":") for cell in last.values() if isinstance(cell, str)}
    if words.isdisjoint(TOTALS):
        return
    for name, cell in last.items():
        if not isinstance(cell, str | Real):
            continue
        try:
            numbers = column_numbers(table, name, fallback=USUAL_MARKS.get(table.separator, "."))
        except InputError:
            continue
        if numbers[-1] and np.isclose(numbers[-1], np.nansum(numbers[:-1])):
            raise InputError(f"{table.row(table.frame.index[-1])} holds the totals of the others: remove it")
