"""Excel and OpenDocument workbooks."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from python_calamine import CalamineError

from cl_jax.data.readers.header import ROWS_SEARCHED, header_row, header_score
from cl_jax.data.readers.limits import Limits
from cl_jax.errors import InputError

CELL_BYTES = 100  # Each cell becomes a Python object while it is read.


def read_excel(path: Path, expected: Sequence[str], limits: Limits) -> pd.DataFrame:
    """Return the one sheet that has the `expected` columns, with the types that its cells have."""
    try:
        _check_size(path, limits)
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="calamine")
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged, locked with a password, or not a workbook ({error})") from error
    heads = {name: sheet[:ROWS_SEARCHED].to_numpy().tolist() for name, sheet in sheets.items() if len(sheet) > 1}
    if not heads:
        raise InputError(f"{path} needs a header, and a row for each example")
    scores = {name: max(header_score(row, expected) for row in head) for name, head in heads.items()}
    best, *others = (name for name, score in scores.items() if score == max(scores.values()))
    if others and scores[best][0]:
        raise InputError(f"{path} has the same columns in the sheets '{best}' and '{others[0]}': save each on its own")
    at = header_row(heads[best], expected)
    return sheets[best][at + 1 :].set_axis(heads[best][at], axis=1)


def _check_size(path: Path, limits: Limits) -> None:
    """A workbook is a zip archive, and each sheet begins with its last cell's address."""
    if not zipfile.is_zipfile(path):
        return limits.check(str(path), 0, 10 * path.stat().st_size)
    with zipfile.ZipFile(path) as archive:
        limits.check(str(path), 0, 3 * sum(member.file_size for member in archive.infolist()))
        for name in (name for name in archive.namelist() if name.startswith("xl/worksheets/")):
            with archive.open(name) as sheet:
                if last := re.search(rb'dimension ref="\w+:([A-Z]+)(\d+)"', sheet.read(4096)):
                    width = sum((letter - 64) * 26**place for place, letter in enumerate(last[1][::-1]))
                    limits.check(str(path), int(last[2]), CELL_BYTES * width * int(last[2]))
    return None
