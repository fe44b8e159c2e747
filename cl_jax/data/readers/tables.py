"""Tables in any format, from files or from Python, as a pandas data frame."""

import dataclasses
import unicodedata
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from cl_jax.data.names import column_key
from cl_jax.data.readers.csv import read_csv
from cl_jax.data.readers.excel import read_excel
from cl_jax.data.readers.json import position, read_json
from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.text import CELL_BYTES, COMPRESSED
from cl_jax.errors import InputError

CSV = (".csv", ".tsv", ".tab", ".txt")
JSON = (".jsonl", ".ndjson", ".json")
EXCEL = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET = (".parquet", ".pq")
FORMATS = "CSV, Excel, JSON Lines or Parquet"


@dataclasses.dataclass(frozen=True)
class Table:
    """A table's cells, and what its file showed of how they are written. Columns are found under any spelling."""

    name: str
    frame: pd.DataFrame  # Its index counts the rows below the header from 0, including empty ones that were dropped.
    separator: str = ""  # Only a CSV has one.
    decimal: str = ""  # This was the mark in the floats that the reader converted from text.
    lines: Sequence[int] | None = None  # A JSON file has the line of each row, or none if it is one array.

    def __len__(self) -> int:
        return len(self.frame)

    def find(self, name: str) -> str | None:
        """Return the column's name as this table spells it."""
        if name in self.frame.columns:
            return name
        found = [header for header in self.frame.columns if column_key(header) == column_key(name)]
        if len(found) > 1:
            raise InputError(f"{self.name} has the columns '{found[0]}' and '{found[1]}': which one is '{name}'?")
        return found[0] if found else None

    def column(self, name: str) -> pd.Series:
        header = self.find(name)
        if header is None:
            names = ", ".join(map(repr, self.frame.columns[:30]))
            raise InputError(f"{self.name} has no column '{name}'. Its header has {names}")
        return self._columns[header]

    @cached_property
    def _columns(self) -> dict[str, pd.Series]:
        """The frame's columns. pandas is slow to hand one out, which a prediction on one row would feel."""
        return dict(self.frame.items())

    def texts(self, name: str) -> pd.Categorical:
        """Return a column as text, with an empty text for a missing value."""
        return self._spelled(name, _text if self.lines is None else _json_text)

    def categories(self, name: str) -> pd.Categorical:
        """Return a column as categories or classes. Truth values are `True` and `False` in every format."""
        return self._spelled(name, _text)

    def _spelled(self, name: str, spell: Callable[[Any], str]) -> pd.Categorical:
        column = self.column(name)
        if column.dtype == object and pd.api.types.infer_dtype(column) != "string":
            for index, cell in column.items():
                if isinstance(cell, list | dict | set | np.ndarray):
                    raise InputError(f"{self.row(index)} has several values in the column '{name}'")
            column = column.map(spell, na_action="ignore")  # As objects, True, 1 and 1.0 would count as one value.
        codes, values = pd.factorize(column)
        spellings = [_text(value) for value in values.tolist()]
        if (codes < 0).any():
            spellings.append("")
        places, texts = pd.factorize(np.array(spellings, object))
        return pd.Categorical.from_codes(places[codes], pd.Index(texts, dtype=object), validate=False)

    def taken(self, rows: np.ndarray) -> "Table":
        return dataclasses.replace(self, frame=self.frame.iloc[rows])

    def without(self, *names: str) -> "Table":
        """Return the table without those of these columns that it has."""
        headers = {self.find(name) for name in names} - {None}
        return dataclasses.replace(self, frame=self.frame.drop(columns=list(headers))) if headers else self

    def row(self, index: Any) -> str:
        """Say where a row stands in its file, to begin a message."""
        if self.lines is None:
            return f"{self.name}: row {index + 1} below the header"
        return f"{self.name}: {position(self.lines, index)}"


def is_table(origin: Any) -> bool:
    """Return whether this is a data frame, or a path with the suffix of a table."""
    if isinstance(origin, str | Path):
        return _suffix(Path(origin)) in CSV + JSON + EXCEL + PARQUET and not Path(origin).is_dir()
    return hasattr(origin, "columns")


def read_table(
    name: str,
    origin: Any,
    expected: Sequence[str] = (),
    as_text: Sequence[str] = (),
    encoding: str = "",
    limits: Limits = Limits(),
) -> Table:
    """Read a file, or a data frame of pandas, Polars or Arrow.

    The header is the row that has the `expected` columns. The columns in `as_text` of a CSV or JSON file are read as
    they were typed, so that 007 is not 7 and 2.0 is not 2.
    """
    is_file = isinstance(origin, str | Path)
    try:
        if is_file:
            table = _read_file(name, Path(origin).expanduser(), expected, as_text, encoding, limits)
        elif isinstance(origin, pd.DataFrame):
            table = Table(name, origin)
        else:
            table = Table(name, pa.table(origin).to_pandas())
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror or error}") from error
    except pa.ArrowException as error:
        raise InputError(f"{name} is damaged, or is not a table ({error})") from error

    frame = _with_named_columns(name, table.frame, expected)
    if is_file:
        frame = _without_empty_rows(frame)
    if frame.empty:
        needed = "a header, and a row" if table.lines is None else "an object with values"
        raise InputError(f"{name} needs {needed} for each example")
    return dataclasses.replace(table, frame=frame)


def _read_file(
    name: str, path: Path, expected: Sequence[str], as_text: Sequence[str], encoding: str, limits: Limits
) -> Table:
    suffix = _suffix(path)
    if suffix in CSV:
        return Table(name, *read_csv(path, expected, as_text, encoding, limits))
    if suffix in EXCEL:
        return Table(name, read_excel(path, expected, limits))
    if suffix in PARQUET:
        return Table(name, _read_parquet(path, limits))
    frame, lines = read_json(path, as_text, encoding, limits)
    return Table(name, frame, lines=lines)


def _suffix(path: Path) -> str:
    """Return the suffix that names the format, which is `.csv` for `rows.csv.gz`."""
    outer = path.suffix.lower()
    inner = Path(path.stem).suffix.lower()
    return inner if outer in COMPRESSED and inner in CSV + JSON else outer


def _read_parquet(path: Path, limits: Limits) -> pd.DataFrame:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
        size = max(CELL_BYTES * values, sum(group.total_byte_size for group in groups))
        limits.check(str(path), file.metadata.num_rows, size)
        return file.read().to_pandas(integer_object_nulls=True)


def _with_named_columns(name: str, frame: pd.DataFrame, expected: Sequence[str]) -> pd.DataFrame:
    """Drop the index unless it is asked for, and the columns that have no name."""
    present = {column_key(_text(header)) for header in frame.columns.tolist()}
    absent = {column_key(column) for column in expected} - present
    if levels := [level for level in frame.index.names if level and column_key(str(level)) in absent]:
        frame = frame.reset_index(levels)
    headers = [" ".join(_text(header).split()) for header in frame.columns.tolist()]
    frame = frame.set_axis(headers, axis=1)
    is_named = [header != "" and not header.startswith("Unnamed: ") for header in headers]
    if not all(is_named):
        frame = frame.loc[:, is_named]
    if frame.columns.has_duplicates:
        raise InputError(f"{name} has two columns named '{frame.columns[frame.columns.duplicated()][0]}'")
    return frame.reset_index(drop=True)


def _without_empty_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Drop the rows whose cells are all empty. Columns of numbers go first, as they rule most rows out quickly."""
    blank = frame
    for header in sorted(frame.columns, key=lambda header: frame[header].dtype.kind not in "iuf"):
        if blank.empty:
            break
        cells = blank[header]
        if cells.dtype.kind in "biufmM":
            blank = blank[cells.isna()]
        else:
            blank = blank[cells.astype(object).map(_is_blank).astype(bool)]
    return frame.drop(blank.index) if len(blank) else frame


def _is_blank(value: Any) -> bool:
    """Return whether a cell is empty. Dashes count as empty, since a row of them is only a rule under the header."""
    if isinstance(value, str):
        return not value.replace("-", "").strip()
    return pd.isna(value) is True


def _text(value: Any) -> str:
    """Return a cell as the text that a CSV would have for it."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n")


def _json_text(value: Any) -> str:
    """Return a cell as a JSON file spells it."""
    return str(value).lower() if isinstance(value, bool | float) else _text(value)
