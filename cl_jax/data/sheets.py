"""A table's cells by column, from CSV, Parquet or a data frame, and the numbers that they spell."""

import csv
import dataclasses
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from cl_jax.data.source import check_size
from cl_jax.data.spellings import folded
from cl_jax.errors import InputError
from cl_jax.settings.setting import Settings

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".parquet", ".pq")
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\\n"}  # among numbers
CELL_BYTES = 64
# By decimal mark: a number, with its digits in groups or not.
SPELLINGS = {
    mark: re.compile(rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{group} ']\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d+)?")
    for mark, group in (".,", ",.")
}


@dataclasses.dataclass(frozen=True)
class Sheet:
    name: str
    columns: dict[str, list[str]]  # by their headers
    separator: str = ","

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def header(self, wanted: str) -> str:
        """As this table spells it."""
        found = [header for header in self.columns if folded(header) == folded(wanted)]
        if not found:
            names = ", ".join(map(repr, list(self.columns)[:30]))
            raise InputError(f"{self.name} has no column '{wanted}'. Its first row must be the header, and has {names}")
        return wanted if wanted in found else found[0]

    def cells(self, column: str) -> list[str]:
        return self.columns[self.header(column)]

    def is_numeric(self, column: str) -> bool:
        """Whether most of its cells that hold anything are numbers."""
        filled = [cell for cell in self.cells(column) if cell.lower() not in MISSING]
        some = filled[:: 1 + len(filled) // 1000]
        return 2 * sum(any(own.fullmatch(cell) for own in SPELLINGS.values()) for cell in map(_plain, some)) > len(some)

    def numbers(self, column: str) -> np.ndarray:
        """With NaN where one is missing."""
        cells = ["" if cell.lower() in MISSING else _plain(cell) for cell in self.cells(column)]
        marks = _marks(cells)
        if not marks:
            row = max(
                next(i for i, cell in enumerate(cells) if cell and not s.fullmatch(cell)) for s in SPELLINGS.values()
            )
            raise InputError(
                f"{self.name}: the column '{column}' holds numbers, but row {row + 1} below the header has "
                f"'{self.cells(column)[row]}'. Mend it, or name the column in data.categorical or data.ignore"
            )
        if len(marks) == 2:
            marks = self._either_way(column, cells)
        plain = str.maketrans(dict.fromkeys(".,' ") | {marks: "."})
        values = np.array([cell.translate(plain) or "nan" for cell in cells], float)
        if (huge := np.flatnonzero(np.abs(values) > 1e30)).size:
            raise InputError(f"{self.name}: the column '{column}' is beyond 1e30 in row {huge[0] + 1} below the header")
        return values

    def _either_way(self, column: str, cells: list[str]) -> str:
        """1,234 is a thousand times more in one country than in another."""
        grouped = next((cell for cell in cells if "," in cell), "")
        if len(self._marks_elsewhere) == 1:
            return self._marks_elsewhere
        if grouped and self.separator != ";":
            raise InputError(f"{self.name}: '{grouped}' in the column '{column}' is ambiguous: save it without commas")
        return "," if grouped else "."

    @cached_property
    def _marks_elsewhere(self) -> str:
        samples = ([_plain(c) for c in cells[:1000] if c.lower() not in MISSING] for cells in self.columns.values())
        return "".join({marks for marks in map(_marks, samples) if len(marks) == 1})


def is_sheet(origin: Any) -> bool:
    if isinstance(origin, str | Path):
        return Path(origin).suffix.lower() in SUFFIXES and not Path(origin).is_dir()
    return hasattr(origin, "columns")


def read_sheet(name: str, origin: Any, settings: Settings) -> Sheet:
    """`origin` is a path, or a data frame of pandas or Polars."""
    if not isinstance(origin, str | Path):
        return _sheet(name, [_texts([header, *origin[header].to_list()]) for header in origin.columns])
    path = Path(origin).expanduser()
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            return _sheet(name, _parquet_columns(path, settings))
        check_size(name, 0, 2 * path.stat().st_size, settings)
        content = path.read_bytes()
        check_size(name, content.count(b"\n"), CELL_BYTES * sum(map(content.count, b",;\t\n")), settings)
        text = content.decode(json.detect_encoding(content)).lstrip("\r\n")
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not Unicode text: save it as CSV UTF-8") from error
    csv.field_size_limit(2**31 - 1)
    header = re.sub(r'"[^"]*"', "", re.split(r"[\r\n]", text, maxsplit=1)[0])
    separator = max("\0\t;,", key=header.count)  # a table of one column has none
    reader, rows = (
        csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True),
        list[list[str]](),
    )
    for row in filter(lambda row: any(map(str.strip, row)), reader):
        rows.append(row)
        if any(rows[0][len(row) :]) or any(map(str.strip, row[len(rows[0]) :])):
            raise InputError(
                f"{name}: line {reader.line_num} has {len(row)} cells, but the first row, which must be the header, "
                f"has {len(rows[0])}. A cell with a separator or a quote in it needs double quotes"
            )
    return _sheet(name, [_texts(column) for column in zip(*rows, strict=False)], separator)


def _parquet_columns(path: Path, settings: Settings) -> list[list[str]]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError as error:
        raise InputError("Parquet files need cl_jax's extra: pip install '.[parquet]'") from error
    try:
        file = parquet.ParquetFile(path)
        rows, columns = file.metadata.num_rows, file.metadata.num_columns
        check_size(str(path), rows, CELL_BYTES * rows * columns, settings)
        table = file.read()
    except ArrowException as error:
        raise InputError(f"{path} is truncated, or is not a Parquet file ({error})") from error
    named = zip(table.column_names, table.columns, strict=True)
    return [_texts([name, *column.to_pylist()]) for name, column in named if not name.startswith("__index_level")]


def _sheet(name: str, columns: list[list[str]], separator: str = ",") -> Sheet:
    """A column with no header is an index, or a spreadsheet's leftover."""
    named = [column for column in columns if column[0] and not column[0].startswith("Unnamed: ")]
    if not named or len(named[0]) < 2:
        raise InputError(f"{name} needs a header, and a row for each example")
    headers = [column[0] for column in named]
    if len(set(headers)) < len(headers):
        raise InputError(f"{name} has two columns named '{max(headers, key=headers.count)}'")
    return Sheet(name, {column[0]: column[1:] for column in named}, separator)


def _texts(values: Iterable[Any]) -> list[str]:
    texts = (v if isinstance(v, str) else "" if str(v) in ("None", "nan", "<NA>", "NaT") else str(v) for v in values)
    return [unicodedata.normalize("NFC", text).replace("\r\n", "\n").strip() for text in texts]


def _plain(cell: str) -> str:
    return cell if cell.isascii() else unicodedata.normalize("NFKC", cell).replace("−", "-").replace("’", "'")


def _marks(cells: Sequence[str]) -> str:
    """The decimal marks under which all cells are numbers."""
    return "".join(mark for mark, spelling in SPELLINGS.items() if all(map(spelling.fullmatch, filter(None, cells))))
