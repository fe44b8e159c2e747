"""JSON Lines, and JSON files that hold one array of objects.

pandas' own reader would convert texts that look like numbers or dates, and names no line.
"""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from cl_jax.data.names import column_key
from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.text import CELL_BYTES, count_lines, read_utf8
from cl_jax.errors import InputError

ESCAPED_SURROGATE = re.compile(rb"\\ud[89a-f]", re.IGNORECASE)
SURROGATE = re.compile(r"[\ud800-\udfff]")

_cached_key = functools.lru_cache(maxsize=4096)(column_key)  # Every row repeats the same keys.


def read_json(path: Path, as_text: Sequence[str], encoding: str, limits: Limits) -> tuple[pd.DataFrame, list[int]]:
    """Return the cells, and the line of each row. A file that is one array gives no lines.

    Lists and objects come back unchanged. A key that a row lacks is None, like `null`.
    """
    mapped = read_utf8(path, encoding, limits)
    limits.check(str(path), count_lines(mapped) - 1, 10 * len(mapped))
    content = bytes(mapped)
    text_keys = {column_key(name) for name in as_text}
    if content.lstrip().startswith(b"["):
        records = _records(path, content, 1, text_keys)
        lines: list[int] = []
    else:
        records, lines = _records_by_line(path, content, text_keys)

    has_surrogates = bool(ESCAPED_SURROGATE.search(content))
    for index, record in enumerate(records):
        if not isinstance(record, dict):
            raise InputError(f"{path}: {position(lines, index)} is not an object with a key for each column")
        if has_surrogates and SURROGATE.search(json.dumps(record, ensure_ascii=False)):
            raise InputError(f"{path}: {position(lines, index)} has half a character, such as an emoji cut in two")
    keys = dict.fromkeys(key for record in records for key in record)
    limits.check(str(path), len(records), CELL_BYTES * len(records) * len(keys))
    columns = {key: pd.Series([record.get(key) for record in records], dtype=object) for key in keys}
    return pd.DataFrame(columns), lines


def position(lines: Sequence[int], index: int) -> str:
    """Name a row by its line, or in an array by its place."""
    return f"line {lines[index]}" if lines else f"object {index + 1}"


def _records_by_line(path: Path, content: bytes, text_keys: set[str]) -> tuple[list[Any], list[int]]:
    """Parse JSON Lines, and return the records with the line of each."""
    records = []
    lines = []
    for number, line in enumerate(content.splitlines(), 1):
        if line.strip():
            for record in _records(path, line, number, text_keys):
                records.append(record)
                lines.append(number)
    return records, lines


def _records(path: Path, document: bytes, first_line: int, text_keys: set[str]) -> list[Any]:
    """Parse one object or an array of them. Numbers under the `text_keys` stay as they were typed."""
    try:
        value = json.loads(document)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise InputError(
            f"{path}: line {line} is not valid JSON ({getattr(error, 'msg', error)}). "
            "The file needs a whole object on each line, or one array of objects"
        ) from error
    records = _as_list(value)
    as_typed = None
    for place, record in enumerate(records):
        if not isinstance(record, dict):
            continue
        for key, cell in record.items():
            if type(cell) in (int, float) and _cached_key(key) in text_keys:
                as_typed = as_typed or _as_list(json.loads(document, parse_float=str, parse_int=str))
                record[key] = as_typed[place][key]
    return records


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
