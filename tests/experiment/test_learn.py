"""Adding data to an experiment, with nothing else repeated, whole or not at all."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import cl_jax
from tests.helpers import QUICK, ROOT, after_each_save, digit_arrays, results_in, snapshot

BEGIN = ["--method", "er", "--scenario", "class", *QUICK, "--out", "run", "--data", "jan.npz"]


@pytest.fixture(autouse=True)
def begun(own_folder, cli):
    for name, classes in {"jan": [1, 8], "wrong": [5], "right": [3]}.items():
        np.savez(f"{name}.npz", **digit_arrays(classes))
    assert cli(*BEGIN)[0] == 0


def interrupted(cli, monkeypatch, *command):
    """Stop when the first new task has just been saved."""

    def interrupt(cursor):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        after_each_save(patched, interrupt)
        assert cli(*command)[0] == 130


def classes():
    return sorted(filter(None, cl_jax.load("run").class_names()))


def test_it_adds_a_source_under_a_used_name_resumes_and_prints_each_class(cli, monkeypatch):
    Path("right.npz").replace("jan.npz")
    interrupted(cli, monkeypatch, "learn", "run", "jan.npz")
    assert classes() == ["1", "8"]
    status, output, errors = cli("learn", "run", "jan.npz")
    assert status == 0 and " done: " not in errors
    rows = {line.split()[0]: line.split()[1:] for line in output.splitlines()[3:6]}
    accuracy = results_in("run")["runs"][0]["accuracy"]
    counts = [int(rows[name][2]) for name in "18"]
    assert len(accuracy) == 2 and rows["3"][:2] == ["-", f"{100 * accuracy[1][1]:.1f}"]
    for after in (0, 1):
        pooled = np.average([float(rows[name][after]) for name in "18"], weights=counts)
        assert pooled == pytest.approx(100 * accuracy[after][0], abs=0.06)
    before = snapshot("run")
    assert "holds the same examples as task 1" in cli("learn", "run", "jan.npz")[2]
    assert snapshot("run") == before


def test_an_interrupted_source_is_not_learned_with_the_next(cli, monkeypatch):
    interrupted(cli, monkeypatch, "learn", "run", "wrong.npz")
    Path("wrong.npz").unlink()
    status, _, errors = cli("learn", "run", "right.npz")
    assert status == 0 and classes() == ["1", "3", "8"] and not [*Path("run").glob(".learn*")]
    accuracy, tasks = (results_in("run")["runs"][0][key] for key in ("accuracy", "tasks"))
    counts = [task["n_test"] for task in tasks]
    assert f"{np.average(accuracy[1], weights=counts):.3f} on all {sum(counts)} so far" in errors


def test_a_source_that_the_main_command_left_unfinished_is_left_out(cli, monkeypatch):
    interrupted(cli, monkeypatch, *BEGIN, "wrong.npz", "--checkpoint-every", "0")
    assert cli("learn", "run", "right.npz")[0] == 0 and classes() == ["1", "3", "8"]


@pytest.mark.parametrize(("file", "learned"), [("cl_jax.json", "18"), ("checkpoints", "138"), ("results.json", "138")])
def test_a_kill_while_files_are_replaced_leaves_the_old_run_or_the_new(cli, monkeypatch, file, learned):
    def replace(source, target, replace=Path.replace):
        if Path(target) == Path("run", file):
            raise KeyboardInterrupt
        return replace(source, target)

    with monkeypatch.context() as patched:
        patched.setattr(Path, "replace", replace)
        assert cli("learn", "run", "right.npz")[0] == 130
    assert classes() == list(learned) and len(results_in("run")["runs"][0]["accuracy"]) == len(learned) - 1


def test_a_draft_that_an_earlier_release_had_committed_is_moved_into_place():
    """The run's own files stand for the older ones that the draft replaces."""
    stored = ROOT / "tests" / "fixtures" / "format-1" / "run"
    Path("run/cl_jax.json").unlink()
    shutil.copytree(stored, "run/.learned")
    assert cl_jax.load("run").class_names(1) == cl_jax.load(stored).class_names(1)
    assert results_in("run") == results_in(stored) and not Path("run/.learned").exists()


def test_an_experiment_prints_its_true_counts_and_may_hold_out_no_test_data(cli):
    arrays = digit_arrays([1, 8])
    np.savez("all.npz", x_train=arrays["x_train"][:200], y_train=arrays["y_train"][:200])
    job = ["--method", "sgd", "--data", "all.npz", *QUICK]
    assert "144 training, 16 validation and 40 test examples" in cli(*job, "--dry-run")[1]
    status, _, errors = cli(*job, "data.test_share=0", "--out", "all")
    assert status == 0 and "180 training, 20 validation and 0 test" in errors and "of its validation data" in errors
    np.savez("one.npz", x_train=arrays["x_train"][:1], y_train=[4])
    assert "too few examples" in cli("learn", "run", "one.npz")[2]


def test_the_users_own_mistakes_are_shown_only_on_request(cli):
    job = ["--method", "sgd", "--data", "hard.npz", *QUICK]
    np.savez("hard.npz", **digit_arrays())
    for show in (False, True):
        assert cli(*job, f"data.show_examples={show}", "--out", f"{show}")[0] == 0
        assert ("png" in results_in(f"{show}")["mistakes"][0]) == show
