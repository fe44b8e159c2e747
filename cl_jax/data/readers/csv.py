"""Arrow parses delimited text. Where rows may have been lost, Python's strict reader names the line."""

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
WHOLE, PLAIN = re.compile(r"-?\d{1,18}"), re.compile(r"-?\d+([.,]\d+)?(e[+-]?\d+)?")
NULLS = [*{case(word) for word in MISSING for case in (str.lower, str.upper, str.title)}, "NaN"]


class Layout(NamedTuple):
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
        start = re.match(rb"(?:[^\r\n]*(?:\r\n?|\n|\Z)){%d}" % lines_above, content).end()  # type: ignore[union-attr]
        body = pa.py_buffer(content)[start:]
        table = None if is_spaced else _parsed(body, separator, types, decimal)
        if table is None or _has_line_breaks(table):
            body = _checked(path, body, separator, is_spaced, header, lines_above)
            table = _parsed(body, separator, types, decimal)
    if table is None:
        raise InputError(f"{path} needs a header, and a row for each example")
    return table.to_pandas(types_mapper=_kept_in_arrow).set_axis(header, axis=1), separator, decimal


def _kept_in_arrow(kind: pa.DataType) -> pd.ArrowDtype | None:
    """Numbers are not copied, and whole ones with gaps stay whole."""
    return None if kind == TEXT else pd.ArrowDtype(kind)


def _reader(content: Any, separator: str, is_spaced: bool, strict: bool = False) -> Any:
    lines = io.TextIOWrapper(pa.BufferReader(content), "utf-8", newline="")
    return csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=strict)


def _layout(path: Path, content: memoryview, expected: Sequence[str]) -> Layout:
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
        at = header_row(rows, expected)
        header = rows[at]
        rank = (header_score(header, expected), -at, len(header), not _has_spaces(header, rows[at + 1 :]))
        ranked.append((rank, Layout(separator, is_spaced, last_lines[at], header, rows[at + 1 :])))
    return max(ranked, key=lambda pair: pair[0])[1]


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
    marks = []
    for place, name in enumerate(header):
        cells = {row[place].strip().lower() for row in head if len(row) == len(header)} - {*MISSING}
        if column_key(name) in texts or not cells or not all(map(PLAIN.fullmatch, cells)):
            marks.append("")
        elif all(map(WHOLE.fullmatch, cells)):
            marks.append("whole")
        else:
            marks.append("".join(m for m, form in PATTERNS.items() if all(re.fullmatch(form, x) for x in cells)))
    counts = Counter(mark for mark in marks if mark in (".", ","))
    decimal = max(counts, key=counts.__getitem__, default="")
    kinds = {"whole": pa.int64(), decimal or None: pa.float64()}
    return [kinds.get(mark, TEXT) for mark in marks], decimal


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
    texts = (chunk.dictionary for column in table.columns if column.type == TEXT for chunk in column.chunks)
    return any(pc.any(pc.match_substring_regex(cells, r"[\r\n]")).as_py() for cells in texts)


def _checked(
    path: Path, body: pa.Buffer, separator: str, is_spaced: bool, header: list[str], lines_above: int
) -> pa.Buffer:
    """Write the rows again in a plain form, or name the first line that is not a row."""
    reader = _reader(body, separator, is_spaced, strict=True)
    plain = io.StringIO()
    writer = csv.writer(plain, delimiter=separator)
    width = len(header)
    end = lines_above
    try:
        for row in reader:
            if any(map(str.strip, row)) and (any(header[len(row) :]) or any(map(str.strip, row[width:]))):
                raise InputError(
                    f"{path}: line {end + 1} has {len(row)} {'cell' if len(row) == 1 else 'cells'}, but the header has "
                    f"{width}. It begins with {row[0][:30]!r}. Remove a line that is no row, and put double quotes "
                    "around a cell that holds a separator or a quote"
                )
            if len(row) > 1 or "".join(row).strip():
                writer.writerow([*row, *[""] * width][:width])
            end = lines_above + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path}: line {end + 1} has a quote that does not close at the end of its cell. "
            'Remove it, or write it as "" inside a quoted cell'
        ) from error
    return pa.py_buffer(plain.getvalue().encode())


@contextmanager
def _long_cells() -> Iterator[None]:
    """Python's limit on a cell's length belongs to the whole process, so it is put back."""
    limit = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(limit)
