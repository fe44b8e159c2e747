"""A file's cells arrive as their author typed them, and a fault is named by its place in the file."""

import csv
import io
import json
import zipfile
from pathlib import Path

import openpyxl
import pytest

import cl_jax

ROWS = [{"size": number + 0.5, "team": "ab"[number > 9]} for number in range(20)]


def write_lines(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


@pytest.fixture
def kept(cli):
    """Return a function that gives the column `note` of a file, as `predict` copies it through."""
    assert cli("learn", "model", write_lines("train.jsonl", ROWS), "--label", "team")[0] == 0

    def notes(file):
        status, output, errors = cli("predict", "model", file, "--keep", "note")
        assert status == 0, errors
        return [row["note"] for row in csv.DictReader(io.StringIO(output, newline=""))]

    return notes


@pytest.mark.parametrize("separator", ",;\t")
def test_whatever_a_csv_writer_quotes_is_read(kept, separator):
    poem = "\n".join(f"line {number}{separator} and more" for number in range(8))
    notes = [poem, " a leading space", f'he said{separator} ""', f'first\n "second"{separator}\nthird', ' "quoted"']
    with Path("new.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("size", "note"), *((1.5, note) for note in notes)])
    assert kept("new.csv") == notes


def test_spaces_after_all_separators_are_no_part_of_the_cells(kept):
    Path("new.csv").write_text('size, note\n1.5, plain\n2.5, "one, two"\n')
    assert kept("new.csv") == ["plain", "one, two"]
    Path("new.csv").write_text('id,size,note\n1, 1.5, plain\n2, 2.5, "one, two"\n')
    assert kept("new.csv") == ["plain", "one, two"]
    Path("new.csv").write_text("size,note\n1.5, Yes\n2.5, No\n")
    assert kept("new.csv") == [" Yes", " No"]


@pytest.mark.parametrize("name", ["new.jsonl", "new.json"])
def test_json_cells_are_the_texts_that_were_typed(kept, name):
    typed = ["true", "1", "2.0", "1.0", "false", "0", "2.50", "1e3", "12345678901234567890123"]
    objects = [f'{{"size": 1.5, "note": {cell}}}' for cell in [*typed, '"007"', "null"]]
    Path(name).write_text("\n".join(objects) if name.endswith("l") else f"[{','.join(objects)}]")
    assert kept(name) == [*typed, "007", ""]


def test_truth_values_and_ones_in_a_workbook_stay_apart(kept):
    save_workbook([["size", "note"], [1.5, True], [1.5, 1], [1.5, 0], [1.5, False]])
    assert kept("new.xlsx") == ["True", "1", "0", "False"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"size": 1.5}', "line 25 has no 'team'"),
        ('{"size": "heavy", "team": "a"}', "line 25 has 'heavy' among the numbers"),
        ('{"size": 1.5, "team": ["a", "b"]}', "line 25 has several values in the column 'team'"),
        ('{"size": 1.5, "team": "a\\ud83d"}', "line 25 has half a character"),
        ('{"size": 1.5, "team": ', "line 25 is not valid JSON"),
        ('"a"', "line 25 is not an object"),
    ],
)
def test_a_fault_in_json_lines_names_its_line(cli, row, message):
    lines = ["", *map(json.dumps, ROWS), "", "{}", "  ", row]
    Path("rows.jsonl").write_text("\r\n".join(lines))
    status, _, errors = cli("learn", "model", "rows.jsonl", "--label", "team")
    assert status == 2 and f"rows.jsonl: {message}" in errors


def test_a_fault_in_a_json_array_names_its_object(cli):
    Path("rows.json").write_text(json.dumps([*ROWS, {"size": 1.5}], indent=2))
    assert "rows.json: object 21 has no 'team'" in cli("learn", "model", "rows.json", "--label", "team")[2]


def save_workbook(rows, replaced=(b"", b"")):
    """Save the rows beside a sheet of formulas. The replacement in its XML gives what other programs write."""
    workbook = openpyxl.Workbook()
    workbook.active.append(["=1+1"])
    sheet = workbook.create_sheet("data")
    for row in rows:
        sheet.append(row)
    workbook.save("plain.xlsx")
    with zipfile.ZipFile("plain.xlsx") as plain, zipfile.ZipFile("new.xlsx", "w") as edited:
        for member in plain.namelist():
            edited.writestr(member, plain.read(member).replace(b"<v></v>", b"<v />").replace(*replaced))


WITH_FORMULA = [["size", "note"], [1.5, "x"], [2.5, "=A3*2"]]
UNCALCULATED = b'<c r="B3"><f>A3*2</f><v /></c>'


@pytest.mark.parametrize("stored", [b"", b"<v />", b"<v>0</v>"])
def test_a_formula_that_was_never_calculated_is_refused(cli, kept, stored):
    save_workbook(WITH_FORMULA, (UNCALCULATED, b'<c r="B3"><f>A3*2</f>%s</c>' % stored))
    status, _, errors = cli("predict", "model", "new.xlsx", "--keep", "note")
    assert status == 2 and "the cell B3 of the sheet 'data' is a formula with no stored value" in errors


@pytest.mark.parametrize(
    ("cell", "note"),
    [(b'<c r="B3"><f>A3*2</f><v>5</v></c>', "5"), (b'<c r="B3" t="str"><f>""</f><v></v></c>', "")],
)
def test_a_calculated_formula_gives_its_value(kept, cell, note):
    save_workbook(WITH_FORMULA, (UNCALCULATED, cell))
    assert kept("new.xlsx") == ["x", note]


def write_csv(first="", last=""):
    rows = "".join(f"{row['team']},{row['size']}\n" for row in ROWS)
    Path("rows.csv").write_text(f"team,size\n{first}{rows}{last}")
    return "rows.csv"


@pytest.mark.parametrize("dashes", ["-,-\n", "----,----\n"])
def test_a_row_of_dashes_is_no_example(cli, dashes):
    assert cli("learn", "model", write_csv(first=dashes), "--label", "team")[0] == 0
    assert cl_jax.Classifier.load("model").classes_.tolist() == ["a", "b"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"last": "Total,200\n"}, "row 21 below the header holds the totals"),
        ({"last": "```\n"}, "line 22 has 1 cell, but the header has 2. It begins with '```'"),
        ({"first": ",mm\n"}, "row 1 below the header has no 'team', and seems to hold the columns' units"),
        ({"first": ",7\n"}, "row 1 below the header has no 'team': fill it"),
    ],
)
def test_a_row_that_is_no_example_is_named(cli, rows, message):
    status, _, errors = cli("learn", "model", write_csv(**rows), "--label", "team")
    assert status == 2 and message in errors
