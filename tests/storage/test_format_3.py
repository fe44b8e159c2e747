"""Version 0.2.0 wrote these folders, from the sources that format 2's were made of."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cl_jax
from tests.helpers import ROOT, flat, learned_by, results_in

FIXTURES = ROOT / "tests" / "fixtures"
PREDICTED_ON = {
    "table-ewc": "feb.csv --task 1",
    "table-slda-seeds": "jan.csv",
    "table-slda-alone": "jan.csv",
    "vectors-ranpac": "vectors.npz --task 1",
    "texts-fecam": "texts.csv",
}


@pytest.fixture(autouse=True)
def stored(own_folder):
    shutil.copytree(FIXTURES / "format-3" / "runs", ".", dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "format-2" / "bert", "bert")
    for name in ("jan.csv", "feb.csv", "mar.csv", "texts.csv", "more-texts.csv", "vectors.npz"):
        shutil.copy(FIXTURES / "format-2" / name, name)


def assert_predicts_as_it_did(cli, name):
    status, output, errors = cli("predict", name, *PREDICTED_ON[name].split())
    assert status == 0, errors
    expected = pd.read_csv(f"predicted/{name}.csv")
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(output)), expected, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("name", PREDICTED_ON)
def test_each_predicts_as_it_did(cli, name):
    if name.startswith("texts"):
        pytest.importorskip("tokenizers")
    assert_predicts_as_it_did(cli, name)


@pytest.mark.parametrize("name", ["table-ewc", "table-slda-seeds", "table-slda-alone", "vectors-ranpac"])
def test_its_command_finds_a_run_finished_and_leaves_its_figures(cli, name):
    before = [run["accuracy"] for run in results_in(name)["runs"]]
    status, _, errors = cli("--config", f"{name}/settings.toml", "--out", name)
    assert status == 0, errors
    assert [run["accuracy"] for run in results_in(name)["runs"]] == before


@pytest.mark.slow
@pytest.mark.parametrize(("name", "source"), [("table-ewc", "mar.csv"), ("table-slda-seeds", "feb.csv")])
def test_an_experiment_learns_another_task(cli, name, source):
    first = results_in(name)["runs"][0]["accuracy"]
    status, _, errors = cli("learn", name, source)
    assert status == 0, errors
    *earlier, _ = results_in(name)["runs"][0]["accuracy"]
    assert [row[:-1] for row in earlier] == first


def test_a_classifier_learns_and_takes_that_back(cli):
    assert cli("learn", "table-slda-alone", "feb.csv")[0] == 0
    assert cli("undo", "table-slda-alone")[0] == 0
    assert_predicts_as_it_did(cli, "table-slda-alone")


def test_a_classifier_of_texts_keeps_its_history(cli):
    pytest.importorskip("tokenizers")
    assert "more-texts.csv" in cli("history", "texts-fecam")[1]
    assert cli("undo", "texts-fecam")[0] == 0
    assert "more-texts.csv" not in cli("history", "texts-fecam")[1]
    assert cli("learn", "texts-fecam", "more-texts.csv")[0] == 0
    assert_predicts_as_it_did(cli, "texts-fecam")


@pytest.mark.slow
def test_an_unfinished_run_ends_as_it_would_have(cli):
    status, _, errors = cli("--config", "unfinished/settings.toml", "--out", "unfinished")
    assert status == 0 and "resumes at task 0" in errors
    (expected,) = json.loads(Path("predicted/unfinished.json").read_text())["runs"]
    (run,) = results_in("unfinished")["runs"]
    assert run["accuracy"] == expected["accuracy"]
    losses = [[epoch["loss"] for epoch in each["history"]] for each in (run, expected)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


@pytest.mark.parametrize("name", ["slda-in-task-0", "slda-in-task-1"])
def test_a_head_that_was_stopped_inside_a_task_counts_each_example_once(cli, name):
    for out in (name, "fresh"):
        status, _, errors = cli("--config", f"{name}/settings.toml", "--out", out)
        assert status == 0, errors
    resumed, fresh = (learned_by(cl_jax.load(out)).state["slda"] for out in (name, "fresh"))
    np.testing.assert_allclose(flat(resumed["sums"]), flat(fresh["sums"]), atol=1e-3)
