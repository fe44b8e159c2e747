"""Whatever happens to later training, to the disk or to the machine, what was stored stays usable."""

import errno
import fcntl
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cl_jax
from tests.helpers import (
    COMMAND,
    QUICK,
    SMALL,
    Killed,
    after_each_save,
    digit_arrays,
    fail_next_restore,
    python,
    results_in,
    snapshot,
)

MONTHS = [digit_arrays([0, 1]), digit_arrays([2, 3, 4]), digit_arrays([5, 6])]
JOB = ["--method", "sgd", "--tasks", "2", *QUICK]
X = MONTHS[0]["x_test"]


def months(count, out="run", **options):
    return cl_jax.run("imm_mean", data=MONTHS[:count], out=out, settings=SMALL, checkpoint_every=0, **options)


@pytest.mark.parametrize("scenario", ["task", "class"])
@pytest.mark.slow
def test_last_months_model_serves_while_the_next_trains_and_after_it_is_killed(monkeypatch, scenario):
    months(1, scenario=scenario)
    before = cl_jax.load("run")(X, 0).probabilities
    seen = []

    def predict_then_die(cursor):
        seen.append(cl_jax.load("run")(X, 0).probabilities[:, :2])
        if cursor["epoch"] == 3:
            raise Killed

    after_each_save(monkeypatch, predict_then_die)
    with pytest.raises(Killed):
        months(2, scenario=scenario)
    assert_array_equal(seen, [before] * 3)
    with pytest.raises(cl_jax.InputError, match="has learned tasks 0 to 0"):
        cl_jax.load("run")(X, 1)


@pytest.mark.slow
def test_a_first_run_that_is_killed_serves_the_tasks_that_it_finished(monkeypatch):
    months(2, "shorter")

    def die(cursor):
        if (cursor["task"], cursor["epoch"]) == (2, 3):
            raise Killed

    after_each_save(monkeypatch, die)
    with pytest.raises(Killed):
        months(3)
    killed, shorter = (cl_jax.load(out) for out in ("run", "shorter"))
    assert killed.class_names() == shorter.class_names()
    np.testing.assert_allclose(killed(X, 1).probabilities, shorter(X, 1).probabilities, atol=1e-6)


@pytest.mark.parametrize("out", ["runs/a[1]", "runs/50% of b*? é#"])
@pytest.mark.slow
def test_any_usual_path_works(cli, out):
    cli(*JOB, "--out", out, "--tasks", "1")
    assert cli(*JOB, "--out", out)[2].count("done") == 1
    assert cl_jax.load(out)(X, 1).probabilities.shape == (len(X), 10)
    assert cli("report", out)[0] == 0


@pytest.mark.parametrize("out", ["gs://bucket/run", "a**b", "a\\b", os.fsdecode(b"caf\xe9"), "x" * 300])
def test_a_path_that_cannot_work_is_refused_before_training(cli, out):
    status, _, errors = cli(*JOB, "--out", out)
    assert (status, len(errors.splitlines())) == (2, 1) and not list(Path().iterdir())


def change_a_digit(path, after):
    text = Path(path).read_text()
    position = re.search(rf"{after}\D+?(\d)", text).start(1)
    Path(path).write_text(text[:position] + str(int(text[position]) ^ 1) + text[position + 1 :])


def test_one_changed_digit_is_noticed_in_every_stored_file(cli):
    job = [*JOB, "--reference", "all", "--out", "run"]
    cli(*job)
    runs = results_in("run")["runs"]
    latest = "run/checkpoints/seed-0/2/record/metadata"
    shutil.copytree("run", "whole")
    reference = next(Path("run/references").iterdir())

    change_a_digit("run/results.json", '"accuracy"')
    assert "checksum is wrong" in cli("report", "run")[2]
    change_a_digit(reference, '"accuracy"')
    change_a_digit("run/settings.toml", "learning_rate")
    change_a_digit(latest, '"accuracy"')
    status, _, errors = cli(*job)
    assert status == 0 and "is damaged; falling back" in errors and "settings.toml was changed" in errors
    assert results_in("run")["runs"] == runs
    assert Path("run/settings.toml").read_text() == Path("whole/settings.toml").read_text()

    change_a_digit("run/cl_jax.json", '"mean"')
    assert cli(*job)[0] == 2
    change_a_digit(latest.replace("run", "whole"), '"classes"')
    with pytest.raises(cl_jax.InputError, match="no intact checkpoint"):
        cl_jax.load("whole")


def test_reformatted_results_are_not_damaged(cli):
    cli(*JOB, "--out", "run")
    Path("run/results.json").write_text(json.dumps(results_in("run"), indent=2, sort_keys=True), newline="\r\n")
    assert cli("report", "run")[0] == 0


def test_damaged_kept_examples_are_noticed_and_kept_anew_while_the_source_is_there():
    months(1)
    path = Path("run/kept/source-0.npz")
    whole = path.read_bytes()
    path.write_bytes(whole[:2000] + bytes([whole[2000] ^ 1]) + whole[2001:])
    with pytest.raises(cl_jax.InputError, match="missing or damaged"):
        cl_jax.run("imm_mean", data=[None, MONTHS[1]], out="run", settings=SMALL)
    months(1)
    assert path.read_bytes() == whole


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.EMFILE, os.strerror(errno.EMFILE))])
def test_a_machine_out_of_resources_is_not_taken_for_damage(cli, monkeypatch, error):
    cli(*JOB, "--out", "run")
    before = snapshot("run/checkpoints")
    fail_next_restore(monkeypatch, error)
    status, _, message = cli(*JOB, "--out", "run")
    assert status == 1 and "damaged" not in message and snapshot("run/checkpoints") == before


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
@pytest.mark.slow
def test_without_flock_a_killed_run_leaves_no_lock_that_holds(cli, monkeypatch, code):
    def unsupported(*arguments):
        raise OSError(code, os.strerror(code))

    kill_in_the_lock = (
        f"import fcntl, os, cl_jax.cli.main as main, cl_jax.experiment.folder as folder\n"
        f"def unsupported(*arguments): raise OSError({code}, 'no locks')\n"
        f"fcntl.flock, folder.RunFolder.record = unsupported, lambda *arguments: os.kill(os.getpid(), 9)\n"
        f"main.main()"
    )
    Path("run").mkdir()
    Path("run/.lock").touch()  # as every run on a file system with locks leaves it
    assert python("-c", kill_in_the_lock, *JOB, "--out", "run").returncode == -9
    monkeypatch.setattr(fcntl, "flock", unsupported)
    assert cli(*JOB, "--out", "run")[0] == 0


@pytest.mark.slow
def test_a_truncated_entry_of_the_compilation_cache_is_mended(monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    job = [COMMAND[1], *JOB, "--tasks", "1", "--epochs", "1", "--out"]
    python(*job, "first")
    (entry,) = Path(os.environ["CL_JAX_CACHE"]).glob("compiled/jit_fit-*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    finished = python(*job, "second")
    assert finished.returncode == 0 and "Error" not in finished.stderr and entry.stat().st_size > 1000
