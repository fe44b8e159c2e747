"""Statistics over seeds, tables in each format, and the report's page."""

import copy
import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest

import cl_jax
from cl_jax.report.protocols import read_protocols
from cl_jax.report.series import estimate, series_of
from cl_jax.report.tables import Number, Table, summary_table
from tests.helpers import ROOT, SMALL, digit_arrays, results_in

STORED = results_in(ROOT / "tests" / "fixtures" / "format-1" / "run")
NAMES = np.array(["<script>a</script>", "=1+1", r"$\bad{ 50% & a_b", "a|b\n*c*"])


def store(folder, seed=0, **settings):
    results = copy.deepcopy(STORED)
    results["config"] |= settings
    results["runs"][0]["seed"] = seed
    Path(folder).mkdir()
    Path(folder, "results.json").write_text(json.dumps(results))
    return Path(folder)


def test_interval_is_students():
    mean, margin = estimate(np.array([1.0, 2.0, 3.0]))
    assert (mean, margin) == pytest.approx((2, 4.3027 / 3**0.5), rel=1e-4)
    assert np.isnan(estimate(np.array([1.0])).margin)


def test_one_seed_of_five_at_chance_is_flagged_and_stays_in_the_mean():
    runs = [
        STORED["runs"][0] | {"seed": seed, "average_accuracy": a} for seed, a in enumerate([0.9, 0.9, 0.9, 0.42, 0.9])
    ]
    row = summary_table(series_of(STORED | {"runs": runs})).rows[0]
    assert row[2].mean == pytest.approx(80.4) and row[-1] == "at chance: seed 3"


@pytest.mark.slow
def test_only_runs_that_differ_in_their_seeds_are_pooled(cli):
    folders = [store("a"), store("b", seed=1), store("c"), store("d", **{"si.strength": 9.0}), store("e", epochs=99)]
    usual, longer = read_protocols(folders)
    assert [(series.label.split()[-1], series.seeds) for series in usual.series] == [
        (f"si.strength={STORED['config']['si.strength']}", [0, 1]),
        ("si.strength=9", [0]),
    ]
    assert longer.settings["epochs"] == 99
    assert "they differ in epochs" in cli("report", "a", "e", "--out", "report")[2]
    assert "2 different protocols" in Path("report/report.html").read_text()


def test_names_stay_text_in_every_table():
    table = Table(["name", "value"], [[name, Number(-1.0, 0.5)] for name in NAMES.tolist()])
    assert list(csv.reader(table.csv().splitlines(keepends=True)))[2] == ["'=1+1", "-1.0", "0.5"]
    assert table.markdown().splitlines()[2::3] == [
        r"| \<script\>a\</script\> | -1.0 ± 0.5 |",
        r"| a\|b \*c\* | -1.0 ± 0.5 |",
    ]
    assert r"\$\textbackslash{}bad\{ 50\% \& a\_b & -1.0 $\pm$ 0.5 \\" in table.latex()


@pytest.mark.parametrize("variable", ["FORCE_COLOR", "COLUMNS"])
def test_a_text_table_keeps_names_whole_and_plain(monkeypatch, variable):
    monkeypatch.setenv(variable, "20")
    names = ["[bold]a[/bold] :smile:", "[/]", "long " * 99 + "end", "\x1b[31mred"]
    lines = Table(["name", "value"], [[name, Number(1.0)] for name in names]).text().splitlines()
    assert [line.removesuffix("1.0").rstrip() for line in lines[1:]] == [*names[:3], r"\x1b[31mred"]
    assert len(set(map(len, lines))) == 1


def test_wide_characters_keep_a_text_tables_columns_aligned():
    table = Table(["name", "n"], [["日本", Number(1, digits=0)], ["abcd", Number(20, digits=0)]])
    assert table.text().splitlines() == ["name    n", "日本    1", "abcd   20"]


@pytest.mark.slow
def test_the_page_is_self_contained_and_shows_the_diagnostics(cli):
    arrays = digit_arrays(range(4), 100)
    data = {key: NAMES[value] if key[0] == "y" else value.repeat(3, 1).repeat(3, 2) for key, value in arrays.items()}
    settings = SMALL | {"model.widths": [4, 4, 4, 16], "epochs": 2, "tasks": 2}
    for method in ("cos_axda", "hat"):
        cl_jax.run(method, data=data, out=f"runs/{method}", settings=settings)
    assert cli("report", "runs")[:2] == (0, "runs/report.html\n")
    page = Path("runs/report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert set(re.findall(r'(?:src|href)="([^,"]*)', page)) == {"data:image/png;base64"}
    expected = {"average_accuracy", "task_accuracy", "cost", "matrix", "distance", "distributions", "forwarded"}
    expected |= {"online_accuracy", "dormant_share", "effective_rank", "weight_size"}
    for suffix in ("png", "pdf"):
        drawn = {path.stem.rpartition("-")[2] for path in Path("runs/figures").glob(f"*.{suffix}")}
        assert drawn == expected | {"overlap", "maps", "capacity", "confusion", "identification", "classes"}
    assert len(list(Path("runs/tables").iterdir())) == 9 + 3 * len(list(Path("runs").glob("*/results.json")))
