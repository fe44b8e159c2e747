"""Excel and OpenDocument workbooks."""

import datetime
import io
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree import ElementTree

import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.text import ROWS_SEARCHED, header_row, header_score
from cl_jax.errors import InputError

OBJECT_BYTES = 100  # Each cell becomes a Python object while it is read.
FORMULA = re.compile(rb"<(?:\w+:)?f[ >/]|:formula=")


def read_excel(path: Path, expected: Sequence[str], limits: Limits) -> pd.DataFrame:
    """Return the one sheet that has the `expected` columns, with the types that its cells have."""
    try:
        _check_size(path, limits)
        sheets = _sheets(path)
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged, locked with a password, or not a workbook ({error})") from error
    heads = {name: sheet[:ROWS_SEARCHED] for name, sheet in sheets.items() if len(sheet) > 1}
    if not heads:
        _check_formulas(path, list(sheets))  # Rows that hold only such formulas are read as empty.
        raise InputError(f"{path} needs a header, and a row for each example")
    scores = {name: max(header_score(row, expected) for row in head) for name, head in heads.items()}
    best_score = max(scores.values())
    best, *others = [name for name, score in scores.items() if score == best_score]
    expected_found, _ = best_score
    if others and expected_found:
        raise InputError(f"{path} has the same columns in the sheets '{best}' and '{others[0]}': save each on its own")
    _check_formulas(path, [best])
    from_header = sheets[best][header_row(heads[best], expected) :]
    header, *rows = [list(map(_value, row)) for row in from_header]
    return pd.DataFrame(rows, columns=header, dtype=object)


def _sheets(path: Path) -> dict[str, list[list[Any]]]:
    """Return the rows of each worksheet. pandas' own reader would take TRUE and 1 for the same value."""
    with path.open("rb") as file:
        workbook = CalamineWorkbook.from_filelike(file)
    names = [sheet.name for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    return {name: workbook.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in names}


def _value(cell: Any) -> Any:
    """Give whole numbers and dates the types that pandas gives them."""
    if isinstance(cell, float) and cell.is_integer():
        return int(cell)
    if type(cell) is datetime.date:
        return datetime.datetime.combine(cell, datetime.time())
    return cell


def _check_size(path: Path, limits: Limits) -> None:
    """Refuse a workbook that is too large, before it is read. Each sheet begins with its last cell's address."""
    if not zipfile.is_zipfile(path):
        limits.check(str(path), 0, 10 * path.stat().st_size)
        return
    with zipfile.ZipFile(path) as archive:
        limits.check(str(path), 0, 3 * sum(member.file_size for member in archive.infolist()))
        sheets = [name for name in archive.namelist() if name.startswith("xl/worksheets/")]
        for name in sheets:
            with archive.open(name) as sheet:
                last_cell = re.search(rb'dimension ref="\w+:([A-Z]+)(\d+)"', sheet.read(4096))
            if last_cell:
                rows = int(last_cell[2])
                limits.check(str(path), rows, OBJECT_BYTES * _column_number(last_cell[1]) * rows)


def _column_number(letters: bytes) -> int:
    """Return 1 for the column A, and 27 for AA."""
    number = 0
    for letter in letters:
        number = 26 * number + letter - ord("A") + 1
    return number


def _check_formulas(path: Path, sheets: Sequence[str]) -> None:
    """Refuse a formula that was never calculated, which would pass for an empty cell or a zero."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        if "xl/workbook.xml" in archive.namelist():
            found = _uncalculated_in_xlsx(archive)
        elif "content.xml" in archive.namelist():
            found = _uncalculated_in_ods(archive)
        else:
            return
        for sheet, cell in found:
            if sheet in sheets:
                raise InputError(
                    f"{path}: {cell} of the sheet '{sheet}' is a formula with no stored value. "
                    "Recalculate and save the workbook in a spreadsheet program, or write values in place of formulas"
                )


def _uncalculated_in_xlsx(archive: zipfile.ZipFile) -> Iterator[tuple[str, str]]:
    """Yield each such formula's sheet and cell. openpyxl stores no value, and XlsxWriter stores 0 for all."""
    workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    members = {link.get("Id"): str(PurePosixPath("/xl", link.get("Target", "")))[1:] for link in links}
    awaits_calculation = workbook.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
    for sheet in workbook.iterfind("{*}sheets/{*}sheet"):
        values = {}
        for row in _elements(archive.read(members[_attribute(sheet, "id")]), "row"):
            for cell in row.iterfind("{*}c[{*}f]"):
                value = cell.findtext("{*}v")
                values[cell.get("r")] = value if value or cell.get("t") == "str" else None
        are_placeholders = awaits_calculation and set(values.values()) == {"0"}
        for address, value in values.items():
            if value is None or are_placeholders:
                yield sheet.get("name", ""), f"the cell {address}"


def _uncalculated_in_ods(archive: zipfile.ZipFile) -> Iterator[tuple[str, str]]:
    """Yield each such formula's sheet and text."""
    for sheet in _elements(archive.read("content.xml"), "table"):
        for cell in sheet.iterfind(".//{*}table-cell"):
            formula = _attribute(cell, "formula")
            if formula and not _attribute(cell, "value-type") and len(cell) == 0:
                yield _attribute(sheet, "name"), f"the cell with {formula}"


def _elements(xml: bytes, tag: str) -> Iterator[ElementTree.Element]:
    """Yield the elements with this tag one at a time. XML without a formula is not parsed at all."""
    if FORMULA.search(xml):
        for _, element in ElementTree.iterparse(io.BytesIO(xml)):
            if element.tag.endswith("}" + tag):
                yield element
                element.clear()


def _attribute(element: ElementTree.Element, name: str) -> str:
    """Return an attribute of any namespace."""
    return next((value for key, value in element.items() if key.endswith("}" + name)), "")
