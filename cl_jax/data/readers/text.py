"""Tables as text: a file's encoding and compression, the row that is its header, and its numbers."""

import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.io.common import get_handle

from cl_jax.data.names import column_key
from cl_jax.data.readers.limits import Limits
from cl_jax.errors import InputError

CELL_BYTES = 16  # A cell takes about so much memory.
ROWS_SEARCHED = 100  # The header is among so many first rows.
COMPRESSED = (".gz", ".bz2", ".xz", ".zip")
# Text in another code page shows in Windows-1252 as runs of accents, or as symbols that Western words never hold.
NOT_WESTERN = re.compile(r"[À-ÿ]{3}|[^\x00-\x7f\xa0]{4}|[\0ƒ¤¦¨¬¯¸ˆ˜Ÿ‚†‡]|[a-z][£¥³¹¿¼¾ŽŒ][a-z]|[£¥][à-ÿ]")

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\\n")
NEGATIVES = (r"^\((\d[\d.,' ]*)\)$", r"^(\d[\d.,' ]*)-$")  # Accounts write -5 as (5), and SAP writes it as 5-.
GROUP_MARKS = {".": ",", ",": "."}  # Beside each decimal mark, the other one groups the digits.
PATTERNS = {  # These match a number that is written with each decimal mark.
    mark: rf"[+-]?((\d+|[1-9]\d{{0,2}}([{group} ']\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?|[+-]?inf(inity)?"
    for mark, group in GROUP_MARKS.items()
}


def read_utf8(path: Path, encoding: str, limits: Limits) -> memoryview:
    """Return the file in UTF-8. One that is not Unicode has the `encoding`, or else Excel's Windows-1252."""
    limits.check(str(path), 0, 2 * path.stat().st_size)
    content = _unpacked(path, limits) if path.suffix.lower() in COMPRESSED else _mapped(path)
    unicode_form = json.detect_encoding(bytes(content[:4]))
    if unicode_form == "utf-8" and np.frombuffer(content, np.uint8).max(initial=0) < 128:
        return content
    try:
        return memoryview(str(content, unicode_form).encode())
    except UnicodeDecodeError:
        pass
    try:
        text = str(content, encoding or "cp1252")
    except LookupError as error:
        raise InputError(f"--encoding {encoding} is unknown: give a name such as cp1251 or shift_jis") from error
    except UnicodeDecodeError:
        text = ""
    if not text or (not encoding and NOT_WESTERN.search(text)):
        raise InputError(
            f"{path} is neither Unicode nor {encoding or 'Windows-1252'}: save it as UTF-8, "
            "or name its encoding, as in --encoding cp1251"
        )
    return memoryview(text.encode())


def count_lines(content: memoryview) -> int:
    """Count the line feeds, in NumPy, which is several times faster than `bytes.count`."""
    codes = np.frombuffer(content, np.uint8)
    blocks = (codes[start : start + 2**18] for start in range(0, len(codes), 2**18))
    return sum(int(np.count_nonzero(block == ord("\n"))) for block in blocks)


def _mapped(path: Path) -> memoryview:
    with pa.memory_map(str(path)) as file:
        return memoryview(file.read_buffer())


def _unpacked(path: Path, limits: Limits) -> memoryview:
    """Unpack a file, checking the limits part by part, since a small archive may unpack to any size."""
    content = bytearray()
    lines = 0
    try:
        with get_handle(path, "rb", compression="infer", is_text=False) as file:
            while part := file.handle.read(2**22):
                content += part
                lines += part.count(b"\n")
                limits.check(str(path), lines - 1, 2 * len(content))
    except (EOFError, ValueError, ImportError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot unpack {path}: {error}") from error
    return memoryview(content)


def header_score(row: Iterable[Any], expected: Sequence[str]) -> tuple[int, bool]:
    """Rank a row as the header: by the `expected` names that it has, and then above a title, which has one cell."""
    names = {column_key(cell) for cell in row if isinstance(cell, str) and cell.strip()}
    return len(names & set(map(column_key, expected))), len(names) > 1


def header_row(rows: Sequence[Iterable[Any]], expected: Sequence[str]) -> int:
    """Return the index of the first row that ranks highest as the header."""
    scores = [header_score(row, expected) for row in rows[:ROWS_SEARCHED]]
    return scores.index(max(scores))


def filled_cells(cells: pd.Series) -> pd.Series:
    """Return the texts that hold a value, in lower case, in plain characters, and with any minus sign in front."""
    cells = cells.dropna()
    codes, distinct = pd.factorize(cells)
    decoded = [
        cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else cell for cell in distinct.tolist()
    ]
    texts = pd.Index(decoded, dtype="string[pyarrow]").str.normalize("NFKC").str.strip().str.lower()
    plain = texts.str.replace("−", "-").str.replace("’", "'")
    for negative in NEGATIVES:
        plain = plain.str.replace(negative, r"-\1", regex=True)
    is_missing = texts.isin(MISSING)[codes]
    return pd.Series(plain.take(codes), cells.index)[~is_missing]


def is_number(cells: pd.Series, marks: str = ".,") -> pd.Series:
    """Return whether each of the `filled_cells` is a number under one of these decimal marks."""
    alternatives = "|".join(PATTERNS[mark] for mark in marks)
    return cells.str.fullmatch(f"({alternatives})")


def decimal_marks(cells: pd.Series) -> str:
    """Return the decimal marks under which all the cells are numbers. `7` and `1,234` allow both."""
    return "".join(mark for mark in PATTERNS if is_number(cells, mark).all())


def parse_numbers(cells: pd.Series, mark: str) -> np.ndarray:
    """Return the `filled_cells` as floats, given their decimal mark."""
    ungrouped = cells.str.replace(f"[{GROUP_MARKS[mark]} ']", "", regex=True)
    return ungrouped.str.replace(mark, ".").astype("double[pyarrow]").to_numpy(float)
