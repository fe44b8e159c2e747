"""Tables in any format, from files or from Python, as a pandas data frame."""

import dataclasses
import json
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from cl_jax.data.names import column_key
from cl_jax.data.readers.csv import read_csv
from cl_jax.data.readers.excel import read_excel
from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.text import CELL_BYTES, COMPRESSED, count_lines, read_utf8
from cl_jax.errors import InputError

CSV, JSON = (".csv", ".tsv", ".tab", ".txt"), (".jsonl", ".ndjson", ".json")
EXCEL, PARQUET = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), (".parquet", ".pq")
FORMATS = "CSV, Excel, JSON Lines or Parquet"


@dataclasses.dataclass(frozen=True)
class Table:
    name: str
    frame: pd.DataFrame  # Its index counts the rows below the header from 0, including empty ones that were dropped.
    separator: str = ""  # Only a CSV has one.
    decimal: str = ""  # This was the mark in the floats that the reader converted from text.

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
        if (header := self.find(name)) is None:
            names = ", ".join(map(repr, self.frame.columns[:30]))
            raise InputError(f"{self.name} has no column '{name}'. Its header has {names}")
        return self.frame[header]

    def texts(self, name: str) -> pd.Categorical:
        """Return a column as text, with an empty text for a missing value."""
        try:
            codes, values = pd.factorize(self.column(name))
        except TypeError as error:
            raise InputError(f"{self.name}: the column '{name}' has several values in a cell") from error
        places, texts = pd.factorize(np.array([*map(_text, values.tolist()), *[""] * bool((codes < 0).any())], object))
        return pd.Categorical.from_codes(places[codes], texts, validate=False)

    def taken(self, rows: np.ndarray) -> "Table":
        return dataclasses.replace(self, frame=self.frame.iloc[rows])

    def without(self, *names: str) -> "Table":
        return dataclasses.replace(self, frame=self.frame.drop(columns=[*{*map(self.find, names)} - {None}]))

    def row(self, index: Any) -> str:
        return f"{self.name}: row {index + 1} below the header"


def is_table(origin: Any) -> bool:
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

    The header is the row that has the `expected` columns. A CSV's columns in `as_text` stay text, so 007 is not 7.
    """
    separator = decimal = ""
    try:
        if not isinstance(origin, str | Path):
            frame = origin if isinstance(origin, pd.DataFrame) else pa.table(origin).to_pandas()
        elif (suffix := _suffix(path := Path(origin).expanduser())) in CSV:
            frame, separator, decimal = read_csv(path, expected, as_text, encoding, limits)
        elif suffix in EXCEL:
            frame = read_excel(path, expected, limits)
        else:
            frame = _read_parquet(path, limits) if suffix in PARQUET else _read_json(path, encoding, limits)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror or error}") from error
    except pa.ArrowException as error:
        raise InputError(f"{name} is damaged, or is not a table ({error})") from error
    frame = _with_named_columns(name, frame, expected)
    frame = _without_empty_rows(frame) if isinstance(origin, str | Path) else frame
    if frame.empty:
        raise InputError(f"{name} needs a header, and a row for each example")
    return Table(name, frame, separator, decimal)


def _suffix(path: Path) -> str:
    outer, inner = path.suffix.lower(), Path(path.stem).suffix.lower()
    return inner if outer in COMPRESSED and inner in CSV + JSON else outer


def _read_parquet(path: Path, limits: Limits) -> pd.DataFrame:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
        size = max(CELL_BYTES * values, sum(group.total_byte_size for group in groups))
        limits.check(str(path), file.metadata.num_rows, size)
        return file.read().to_pandas(integer_object_nulls=True)


def _read_json(path: Path, encoding: str, limits: Limits) -> pd.DataFrame:
    """pandas' own reader would convert texts that look like numbers or dates, and names no line."""
    mapped = read_utf8(path, encoding, limits)
    limits.check(str(path), count_lines(mapped) - 1, 10 * len(mapped))
    content, records = bytes(mapped), []
    for number, line in enumerate([content] if content.lstrip().startswith(b"[") else content.splitlines()):
        try:
            value = json.loads(line) if line.strip() else []
        except (ValueError, RecursionError) as error:
            line_number, cause = number + getattr(error, "lineno", 1), getattr(error, "msg", error)
            raise InputError(f"{path}: line {line_number} is not valid JSON ({cause})") from error
        records += (values := value if isinstance(value, list) else [value])
        if not all(isinstance(record, dict) for record in values):
            raise InputError(f"{path}: line {number + 1} is not an object with a key for each column")
    limits.check(str(path), len(records), CELL_BYTES * len(records) * len({key for own in records for key in own}))
    return pd.DataFrame(records, dtype=object)


def _with_named_columns(name: str, frame: pd.DataFrame, expected: Sequence[str]) -> pd.DataFrame:
    """Drop the index unless it is asked for, and the columns that have no name."""
    wanted = {*map(column_key, expected)} - {column_key(_text(header)) for header in frame.columns}
    frame = frame.reset_index([own for own in frame.index.names if own and column_key(str(own)) in wanted])
    frame = frame.set_axis([" ".join(_text(header).split()) for header in frame.columns], axis=1)
    frame = frame.loc[:, [not (header == "" or header.startswith("Unnamed: ")) for header in frame.columns]]
    if frame.columns.has_duplicates:
        raise InputError(f"{name} has two columns named '{frame.columns[frame.columns.duplicated()][0]}'")
    return frame.reset_index(drop=True)


def _without_empty_rows(frame: pd.DataFrame) -> pd.DataFrame:
    blank = frame
    for header in sorted(frame.columns, key=lambda header: frame[header].dtype.kind not in "iuf"):
        if blank.empty:
            break
        cells = blank[header]
        blank = blank[
            cells.isna() if cells.dtype.kind in "biufmM" else cells.astype(object).map(_is_blank).astype(bool)
        ]
    return frame.drop(blank.index) if len(blank) else frame


def _is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else pd.isna(value) is True


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n")
