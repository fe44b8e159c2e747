"""Numbers that arrive as text, with a decimal point or comma, and with their digits in groups or not."""

import numpy as np
import pandas as pd

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\\n")
NEGATIVES = (r"^\((\d[\d.,' ]*)\)$", r"^(\d[\d.,' ]*)-$")  # Accounts write -5 as (5), and SAP writes it as 5-.
PATTERNS = {
    mark: rf"[+-]?((\d+|[1-9]\d{{0,2}}([{group} ']\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?|[+-]?inf(inity)?"
    for mark, group in (".,", ",.")
}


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
    return pd.Series(plain.take(codes), cells.index)[~texts.isin(MISSING)[codes]]


def is_number(cells: pd.Series, marks: str = ".,") -> pd.Series:
    return cells.str.fullmatch("|".join(PATTERNS[mark] for mark in marks).join("()"))


def decimal_marks(cells: pd.Series) -> str:
    """Return the decimal marks under which all the cells are numbers. `7` and `1,234` allow both."""
    return "".join(mark for mark in PATTERNS if is_number(cells, mark).all())


def parse_numbers(cells: pd.Series, mark: str) -> np.ndarray:
    plain = cells.str.replace(f"[{'.,'.replace(mark, '')} ']", "", regex=True).str.replace(mark, ".")
    return plain.astype("double[pyarrow]").to_numpy(float)
