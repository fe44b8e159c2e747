"""Finding the header of a table that has a title above it."""

from collections.abc import Iterable, Sequence
from typing import Any

from cl_jax.data.names import column_key

ROWS_SEARCHED = 100


def header_score(row: Iterable[Any], expected: Sequence[str]) -> tuple[int, bool]:
    """Rank a row as the header: by the `expected` names that it has, and then above a title, which has one cell."""
    names = {column_key(cell) for cell in row if isinstance(cell, str) and cell.strip()}
    return len(names & set(map(column_key, expected))), len(names) > 1


def header_row(rows: Sequence[Iterable[Any]], expected: Sequence[str]) -> int:
    scores = [header_score(row, expected) for row in rows[:ROWS_SEARCHED]]
    return scores.index(max(scores))
