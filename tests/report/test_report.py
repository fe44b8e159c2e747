"""Statistics over seeds, tables in each format, and the report's page."""

import copy
import csv
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import cl_jax
from tests.helpers import ROOT, SMALL, digit_arrays, results_in

STORED = results_in(ROOT / "tests" / "fixtures" / "format-1" / "run")
NAMES = np.array(["<script>a</script>", "=1+1", r"$\bad{ 50% & a_b", "a|b\n*c*"])


def store(folder, settings=None, method=STORED["method"], **scores):
    """Store a copy of a real run's results, with other settings and scores."""
    results = copy.deepcopy(STORED) | {"method": method}
    results["config"] |= settings or {}
    results["runs"][0] |= scores
    Path(folder).mkdir()
    Path(folder, "results.json").write_text(json.dumps(results))
    return folder


def read_csv(name):
    with Path(f"report/tables/{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def class_lines(cli, names):
    """Return the table of classes that `evaluate` prints for a classifier with these names."""
    rows = pd.DataFrame({"x": np.repeat(np.arange(len(names)), 4) + 0.5, "name": np.repeat(names, 4)})
    rows.to_csv("rows.csv", index=False)
    assert cli("learn", "model", "rows.csv", "--label", "name", "--head", "ncm")[0] == 0
    output = cli("evaluate", "model", "rows.csv")[1]
    return output.split("\n\n")[1].splitlines()[1:]


@pytest.mark.slow
def test_the_interval_is_students_and_a_seed_at_chance_is_flagged_but_stays_in_the_mean(cli):
    accuracies = [0.9, 0.9, 0.9, 0.42, 0.9]
    folders = [store(f"seed-{seed}", seed=seed, average_accuracy=share) for seed, share in enumerate(accuracies)]
    assert cli("report", *folders, "--out", "report")[0] == 0
    (row,) = read_csv("summary")
    margin = 2.7764 * 100 * np.std(accuracies, ddof=1) / 5**0.5
    assert float(row["average accuracy"]) == pytest.approx(80.4)
    assert float(row["average accuracy 95% margin"]) == pytest.approx(margin, abs=1e-3)
    assert row["note"] == "at chance: seed 3"


@pytest.mark.slow
def test_only_runs_that_differ_in_their_seeds_are_pooled(cli):
    folders = [store("a"), store("b", seed=1), store("c"), store("d", {"si.strength": 9.0}), store("e", {"epochs": 99})]
    assert "they differ in epochs" in cli("report", *folders, "--out", "report")[2]
    pooled, single = read_csv("protocol1-summary")
    assert pooled["method"].endswith(f" si.strength={STORED['config']['si.strength']}") and pooled["seeds"] == "2"
    assert single["method"].endswith(" si.strength=9") and single["seeds"] == "1"
    assert single["average accuracy 95% margin"] == ""
    page = Path("report/report.html").read_text()
    assert "2 different protocols" in page and "epochs = 99" in page


@pytest.mark.slow
def test_names_stay_text_in_every_table(cli):
    mistakes = [[0, 0, 1], [0, 1, 2], [0, 2, 1]]
    classes = {"names": NAMES.tolist(), "confusions": [*mistakes, [1, 1, 1], [2, 2, 1], [3, 3, 1]]}
    folders = [store("a", classes=classes, forgetting=-0.01), store("b", seed=1, forgetting=-0.01)]
    assert cli("report", *folders, "--out", "report")[0] == 0
    (table,) = Path("report/tables").glob("*-classes.csv")
    assert [row["class"] for row in read_csv(table.stem)] == [NAMES[0], "'=1+1", NAMES[2], NAMES[3]]
    assert table.with_suffix(".md").read_text().splitlines()[2::3] == [
        r"| \<script\>a\</script\> | 4 | 25.0 | =1+1 |",
        r"| a\|b \*c\* | 1 | 100.0 |  |",
    ]
    assert r"\$\textbackslash{}bad\{ 50\% \& a\_b & 1 & 100.0 &  \\" in table.with_suffix(".tex").read_text()
    assert read_csv("summary")[0]["forgetting"] == "-1"
    assert r"-1.0 $\pm$ 0.0" in Path("report/tables/summary.tex").read_text()


def stored_comparison():
    """Store three methods on three seeds, with only the last task's joint reference, in no alphabetical order."""
    accuracies = {"si_xda": [0.81234, 0.9, 0.7], "sgd": [0.8, 0.88, 0.69], "imm_mode": [0.5, 0.6, 0.7]}
    folders = []
    for method, of_seeds in accuracies.items():
        for seed, accuracy in enumerate(of_seeds):
            scores = {"average_accuracy": accuracy, "forgetting": 1 - accuracy, "forgetting_ratio": [None, -accuracy]}
            folders.append(store(f"{method}-{seed}", seed=seed, method=method, **scores))
    return folders, accuracies


@pytest.mark.slow
def test_tables_are_ready_for_a_paper(cli):
    folders, accuracies = stored_comparison()
    assert cli("report", *folders, "--out", "report")[0] == 0
    rows = read_csv("summary")
    assert [row["method"] for row in rows] == ["SI + XdA", "SGD", "Mode-IMM"]
    assert float(rows[0]["average accuracy"]) == pytest.approx(100 * np.mean(accuracies["si_xda"]), abs=1e-9)

    paired = stats.ttest_rel(accuracies["si_xda"], accuracies["sgd"]).confidence_interval()
    gain, margin = (float(rows[0][f"difference from SGD{suffix}"]) for suffix in ("", " 95% margin"))
    assert (gain - margin, gain + margin) == pytest.approx((100 * paired.low, 100 * paired.high))
    assert rows[1]["difference from SGD"] == ""

    best, *others = Path("report/tables/summary.md").read_text().splitlines()[2:]
    assert "| **80.4 ± 24.9** |" in best and "| **19.6 ± 24.9** |" in best and "**79.0" not in others[0]
    assert r"\textbf{80.4 $\pm$ 24.9}" in Path("report/tables/summary.tex").read_text()
    assert "<b>80.4 ± 24.9</b>" in Path("report/report.html").read_text()
    assert Path("report/figures/forgetting_ratio.pdf").exists()

    assert cli("report", *folders[::3], "--out", "report", "--baseline", "IMM_mode")[0] == 0
    assert float(read_csv("summary")[1]["difference from Mode-IMM"]) == pytest.approx(30)
    status, _, error = cli("report", *folders, "--baseline", "hat")
    assert status == 2 and "si_xda, sgd, imm_mode, not hat" in error


def test_a_language_models_results_join_no_comparison(cli):
    Path("bot").mkdir()
    Path("bot/results.json").write_text(json.dumps({"format": STORED["format"], "general": {}}))
    status, _, error = cli("report", store("run"), "bot")
    assert status == 2 and "report its folder alone" in error


def test_a_text_table_keeps_names_whole_and_plain(cli, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "20")
    names = ["[bold]a[/bold] :smile:", "[/]b", "long " * 30 + "end", "\x1b[31mred"]
    lines = class_lines(cli, names)
    assert {re.split(" {3,}", line)[0] for line in lines[1:]} == {*names[:3], r"\x1b[31mred"}
    assert len(set(map(len, lines))) == 1


def test_wide_characters_keep_a_text_tables_columns_aligned(cli):
    narrow, wide = sorted(class_lines(cli, ["日本", "abcd"])[1:])
    assert wide.replace("日本", "abcd") == narrow


@pytest.mark.slow
def test_the_page_is_self_contained_and_shows_the_diagnostics(cli):
    arrays = digit_arrays(range(4), 100)
    data = {key: NAMES[value] if key[0] == "y" else value.repeat(3, 1).repeat(3, 2) for key, value in arrays.items()}
    settings = SMALL | {"model.widths": [4, 4, 4, 16], "epochs": 2, "tasks": 2, "data.show_examples": True}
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
