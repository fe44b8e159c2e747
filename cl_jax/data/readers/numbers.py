"""Numbers that arrive as text, with a decimal point or comma, and with their digits in groups or not."""

import numpy as np
import pandas as pd

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\\n")
PATTERNS = {
    mark: rf"[+-]?((\d+|[1-9]\d{{0,2}}([{group} ']\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?|[+-]?inf(inity)?"
    for mark, group in (".,", ",.")
}


def filled_cells(cells: pd.Series) -> pd.Series:
    """Return the texts that hold a value, in lower case and in plain characters."""
    codes, texts = pd.factorize(cells := cells.dropna())
    texts = [own.decode(errors="backslashreplace") if isinstance(own, bytes) else own for own in texts.tolist()]
    texts = pd.Index(texts, dtype="string[pyarrow]").str.normalize("NFKC").str.strip().str.lower()
    plain = pd.Series(texts.str.replace("−", "-").str.replace("’", "'").take(codes), cells.index)
    return plain[~texts.isin(MISSING)[codes]]


def is_number(cells: pd.Series, marks: str = ".,") -> pd.Series:
    return cells.str.fullmatch("|".join(PATTERNS[mark] for mark in marks).join("()"))


def decimal_marks(cells: pd.Series) -> str:
    """Return the decimal marks under which all the cells are numbers. `7` and `1,234` allow both."""
    return "".join(mark for mark in PATTERNS if is_number(cells, mark).all())


def parse_numbers(cells: pd.Series, mark: str) -> np.ndarray:
    plain = cells.str.replace(f"[{'.,'.replace(mark, '')} ']", "", regex=True).str.replace(mark, ".")
    return plain.astype("double[pyarrow]").to_numpy(float)
