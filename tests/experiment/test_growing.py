"""A comparison takes more methods, seeds and swept values, and trains only what is new."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest

import cl_jax
from tests.helpers import QUICK, Killed, digit_arrays, results_in, snapshot

BASE = ["--tasks", "2", *QUICK]


def trained(errors):
    """Return the labels of the trials that have learned their last task."""
    return re.findall(r"^(.*): task 1 \(2/2\) done", errors, re.M)


def figures(folder):
    results = results_in(folder)
    return results["runs"], results["sweep"], results["config"]


@pytest.mark.slow
def test_a_comparison_grows_into_what_one_command_gives(cli):
    small = ["--method", "ewc", "si", "--seeds", 0, "--set", "ewc.strength=10,100"]
    large = ["--method", "mas", "ewc", "si", "--seeds", 0, 1, "--set", "ewc.strength=1,10,100"]
    assert cli(*BASE, *small, "--out", "grown")[0] == 0
    status, _, errors = cli(*BASE, *large, "--out", "grown")
    old = {"ewc ewc.strength=10 seed 0", "ewc ewc.strength=100 seed 0", "si seed 0"}
    assert status == 0 and "trained nothing" not in errors
    assert set(trained(errors)) == set(trained(cli(*BASE, *large, "--out", "direct")[2])) - old
    for method in ("mas", "ewc", "si"):
        assert figures(f"grown/{method}") == figures(f"direct/{method}")
    images = digit_arrays()["x_test"]
    assert np.array_equal(*(cl_jax.load(f"{run}/ewc")(images, 0).probabilities for run in ("grown", "direct")))

    stored = snapshot("grown")
    for again in ([*BASE, *large], ["--config", "grown/settings.toml"]):
        status, _, errors = cli(*again, "--out", "grown")
        assert status == 0 and errors.count("trained nothing") == 3 and not trained(errors)
        assert snapshot("grown") == stored

    assert cli("report", "grown")[0] == 0
    with Path("grown/tables/summary.csv").open() as file:
        assert [row["method"] for row in csv.DictReader(file)] == ["MAS", "EWC", "SI"]
    chosen = results_in("grown/ewc")["config"]["ewc.strength"]
    assert f"| EWC | ewc.strength | {chosen:g} | 1, 10, 100 |" in Path("grown/tables/chosen.md").read_text()
    assert Path("grown/figures/sweep_ewc-strength.png").exists()


def test_a_single_run_becomes_a_sweep_and_a_comparison_although_it_is_killed(cli, monkeypatch):
    cli(*BASE, "--method", "ewc", "--set", "ewc.strength=10", "--out", "run")
    first = results_in("run")["runs"]
    larger = [*BASE, "--method", "ewc", "sgd", "--set", "ewc.strength=10,1e9", "--out", "run"]

    def rename_until_results(source, target, rename=cl_jax.storage.files.rename):
        if source.name == "results.json":
            raise Killed
        rename(source, target)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr("cl_jax.experiment.folder.rename", rename_until_results)
        cli(*larger)
    status, _, errors = cli(*larger)
    assert status == 0 and trained(errors) == ["ewc ewc.strength=1000000000 seed 0", "sgd seed 0"]
    assert "ewc.strength=10 lies at the end of its grid, so a smaller value" in errors
    assert results_in("run/ewc")["runs"] == first and not Path("run/results.json").exists()


def test_what_a_run_has_cannot_be_left_out(cli):
    cli(*BASE, "--method", "ewc", "--set", "ewc.strength=10", "--out", "run")
    stored = snapshot("run")
    for change, message in {
        "--method si": "method was ewc, now si",
        "--method ewc --set ewc.strength=1,100": "ewc.strength was 10, now 1,100",
        "--method si ewc --set ewc.strength=10 --scenario class": "scenario was task, now class",
    }.items():
        status, _, errors = cli(*BASE, *change.split(), "--out", "run")
        assert status == 2 and message in errors and "name the earlier ones too" in errors
        assert snapshot("run") == stored


@pytest.mark.slow
def test_a_candidate_that_diverged_is_not_trained_again_and_an_inner_winner_gets_no_warning(cli):
    command = [*BASE, "--method", "sgd", "--out", "run", "--set"]
    cli(*command, "train.learning_rate=0.1,1e20")
    errors = cli(*command, "train.learning_rate=1e-6,0.1,1e20")[2]
    assert trained(errors) == ["sgd train.learning_rate=1e-06 seed 0"] and "end of its grid" not in errors
    assert [candidate["diverged"] for candidate in results_in("run")["sweep"]] == [False, False, True]
    assert "trained nothing" in cli(*command, "train.learning_rate=1e-6,0.1,1e20")[2]


@pytest.mark.slow
def test_a_further_seed_needs_the_data_and_is_then_kept_like_the_first(cli):
    for name, classes in {"a": [0, 1], "b": [2, 3], "c": [4, 5]}.items():
        np.savez(f"{name}.npz", **digit_arrays(classes))
    command = [*QUICK, "--method", "ewc", "--out", "run", "--data", "a.npz", "b.npz"]
    assert cli(*command)[0] == cli(*command, "--seeds", 0, 1)[0] == 0
    Path("a.npz").unlink()
    stored = snapshot("run")
    status, _, errors = cli(*command, "--seeds", 0, 1, 2)
    assert status == 2 and "a.npz is gone" in errors and snapshot("run") == stored
    assert cli(*command, "c.npz", "--seeds", 0, 1)[0] == 0
    assert [len(run["accuracy"]) for run in results_in("run")["runs"]] == [3, 3]
