"""Delimited text, parsed by Arrow. Where rows may have been lost, Python's strict reader names the line."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from cl_jax.data.names import column_key
from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.text import CELL_BYTES, MISSING, PATTERNS, count_lines, header_row, header_score, read_utf8
from cl_jax.errors import InputError

SEPARATORS = "\x1f,;\t|"  # The first stands for none, as in a table of one column.
HEAD_ROWS = 300
TEXT = pa.dictionary(pa.int32(), pa.string())  # Each distinct text is held once.
WHOLE = re.compile(r"-?\d{1,18}")
PLAIN = re.compile(r"-?\d+([.,]\d+)?(e[+-]?\d+)?")
NULLS = [*MISSING, *map(str.upper, MISSING), *map(str.title, MISSING), "NaN"]


class CsvLayout(NamedTuple):
    """How a file is written, as its first rows show."""

    separator: str
    is_spaced: bool  # A space follows each separator, and is no part of a cell.
    lines_above: int  # The title and the header take so many lines.
    header: list[str]
    head: list[list[str]]  # These are the first rows below the header.


def read_csv(
    path: Path, expected: Sequence[str], as_text: Sequence[str], encoding: str, limits: Limits
) -> tuple[pd.DataFrame, str, str]:
    """Return the cells, the separator, and the decimal mark of the columns that were converted to floats.

    A column is converted only if its numbers can be read in one way. The columns named in `as_text` never are.
    """
    content = read_utf8(path, encoding, limits)
    with _long_cells():
        separator, is_spaced, lines_above, header, head = _layout(path, content, expected)
        lines = count_lines(content)
        limits.check(str(path), lines - 1, CELL_BYTES * len(header) * lines)
        types, decimal = _plain_numbers(header, head, as_text)
        body = _without_first_lines(content, lines_above)
        table = None if is_spaced else _parsed(body, separator, types, decimal)
        if table is None or _has_line_breaks(table):
            body = _rewritten(path, body, separator, is_spaced, header, lines_above)
            table = _parsed(body, separator, types, decimal)
    if table is None:
        raise InputError(f"{path} needs a header, and a row for each example")
    return table.to_pandas(types_mapper=_kept_in_arrow).set_axis(header, axis=1), separator, decimal


def _without_first_lines(content: memoryview, count: int) -> pa.Buffer:
    lines = re.match(rb"(?:[^\r\n]*(?:\r\n?|\n|\Z)){%d}" % count, content)
    assert lines is not None
    return pa.py_buffer(content)[lines.end() :]


def _kept_in_arrow(kind: pa.DataType) -> pd.ArrowDtype | None:
    """Leave numbers in Arrow's memory, so that they are not copied, and whole ones with gaps stay whole."""
    return None if kind == TEXT else pd.ArrowDtype(kind)


def _reader(content: Any, separator: str, is_spaced: bool, strict: bool = False) -> Any:
    lines = io.TextIOWrapper(pa.BufferReader(content), "utf-8", newline="")
    return csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=strict)


def _layout(path: Path, content: memoryview, expected: Sequence[str]) -> CsvLayout:
    """Find the separator and the header, as the pair that gives the most `expected` names."""
    start = str(content[: 2**20], "utf-8", "ignore").encode()
    ranked = []
    for separator, is_spaced in itertools.product(SEPARATORS, (False, True)):
        reader = _reader(start, separator, is_spaced)
        rows = []
        last_lines = []
        for row in itertools.islice(reader, HEAD_ROWS):
            rows.append(row)
            last_lines.append(reader.line_num)
        if not rows:
            raise InputError(f"{path} is empty")
        header_index = header_row(rows, expected)
        header, *head = rows[header_index:]
        rank = (header_score(header, expected), -header_index, len(header), not _has_spaces(header, head))
        ranked.append((rank, CsvLayout(separator, is_spaced, last_lines[header_index], header, head)))
    _, best = max(ranked, key=lambda pair: pair[0])
    return best


def _has_spaces(header: list[str], head: list[list[str]]) -> bool:
    """Return whether a space follows every separator of the header, or every separator of the first rows.

    The rows of two columns do not tell, since a prompt's completions often all begin with a space.
    """
    if len(header) > 1 and all(name.startswith(" ") for name in header[1:]):
        return True
    rows = [row for row in head if len(row) > 1]
    return len(header) > 2 and bool(rows) and all(cell.startswith(" ") for row in rows for cell in row[1:])


def _plain_numbers(header: list[str], head: list[list[str]], as_text: Sequence[str]) -> tuple[list[Any], str]:
    """Return the type that each column's first rows show, and the decimal mark of those that are floats."""
    texts = {column_key(name) for name in as_text}
    rows = [row for row in head if len(row) == len(header)]
    forms = []
    for place, name in enumerate(header):
        is_text = column_key(name) in texts
        forms.append("text" if is_text else _number_form([row[place] for row in rows]))
    marks = Counter(form for form in forms if form in (".", ","))
    decimal = max(marks, key=marks.__getitem__, default="")
    types = {"whole": pa.int64(), decimal: pa.float64()}
    return [types.get(form, TEXT) for form in forms], decimal


def _number_form(column: list[str]) -> str:
    """Return `whole`, or the only decimal mark under which all the cells are numbers, or else `text`."""
    cells = {cell.strip().lower() for cell in column} - set(MISSING)
    if not cells or not all(map(PLAIN.fullmatch, cells)):
        return "text"
    if all(map(WHOLE.fullmatch, cells)):
        return "whole"
    marks = [mark for mark, pattern in PATTERNS.items() if all(re.fullmatch(pattern, cell) for cell in cells)]
    return marks[0] if len(marks) == 1 else "text"


def _parsed(body: pa.Buffer, separator: str, types: list[Any], decimal: str) -> pa.Table | None:
    """Parse the rows with the first ones' types. If a later row does not fit them, or a block, leave all as text."""
    names = [str(place) for place in range(len(types))]
    for attempt, block in ((types, 2**20), ([TEXT] * len(types), 2**26)):
        with suppress(pa.ArrowInvalid):
            return pyarrow.csv.read_csv(
                pa.BufferReader(body),
                pyarrow.csv.ReadOptions(column_names=names, block_size=block),
                pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(
                    column_types=dict(zip(names, attempt, strict=True)), null_values=NULLS, decimal_point=decimal or "."
                ),
            )
    return None


def _has_line_breaks(table: pa.Table) -> bool:
    """Return whether a cell spans lines. Arrow lets a quote that never closes swallow them."""
    columns = [column for column in table.columns if column.type == TEXT]
    texts = (chunk.dictionary for column in columns for chunk in column.chunks)
    return any(pc.any(pc.match_substring_regex(cells, r"[\r\n]")).as_py() for cells in texts)


def _rewritten(
    path: Path, body: pa.Buffer, separator: str, is_spaced: bool, header: list[str], lines_above: int
) -> pa.Buffer:
    """Write the rows again in a plain form, or name the first line that is not a row."""
    reader = _reader(body, separator, is_spaced, strict=True)
    plain = io.StringIO()
    writer = csv.writer(plain, delimiter=separator)
    width = len(header)
    lines_read = lines_above
    try:
        for row in reader:
            is_filled = any(map(str.strip, row))
            lacks_cells = any(header[len(row) :])
            has_extra_cells = any(map(str.strip, row[width:]))
            if is_filled and (lacks_cells or has_extra_cells):
                raise InputError(
                    f"{path}: line {lines_read + 1} has {len(row)} {'cell' if len(row) == 1 else 'cells'}, "
                    f"but the header has {width}. It begins with {row[0][:30]!r}. Remove a line that is no row, "
                    "and put double quotes around a cell that holds a separator or a quote"
                )
            if is_filled or len(row) > 1:
                padding = [""] * (width - len(row))
                writer.writerow(row[:width] + padding)
            lines_read = lines_above + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path}: line {lines_read + 1} has a quote that does not close at the end of its cell. "
            'Remove it, or write it as "" inside a quoted cell'
        ) from error
    return pa.py_buffer(plain.getvalue().encode())


@contextmanager
def _long_cells() -> Iterator[None]:
    """Lift Python's limit on a cell's length. It belongs to the whole process, so it is put back afterwards."""
    limit = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(limit)
