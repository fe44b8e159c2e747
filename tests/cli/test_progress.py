"""What the main job shows while it trains, and the joint references that train in threads beside it."""

import os
import re
import subprocess
import threading
from contextlib import suppress

import numpy as np
import pytest

import cl_jax
from tests.helpers import COMMAND, SMALL, after_each_save, digit_arrays

JOB = ["--method", "sgd", "--tasks", "3", "--epochs", "3", "--set", "model.widths=[48,48]", "--out", "run"]


def set_spare_cores(monkeypatch, count):
    monkeypatch.setattr("cl_jax.experiment.running.spare_cores", lambda job: count)


@pytest.mark.parametrize("threads", [0, 2])
def test_a_pipe_gets_the_same_plain_lines_in_the_same_order_with_any_threads(cli, monkeypatch, threads):
    set_spare_cores(monkeypatch, threads)
    monkeypatch.setattr("cl_jax.runtime.progress.SECONDS_BETWEEN_LINES", np.inf)
    monkeypatch.setenv("FORCE_COLOR", "1")
    status, output, errors = cli(*JOB)
    description, *tasks, references = errors.splitlines()
    assert status == 0 and not re.search(r"[\x1b\r]", output + errors)
    assert description.startswith("permuted_digits: 3 task(s) in the task scenario")
    assert [line.partition(" done: ")[0] for line in tasks] == [f"sgd seed 0: task {n} ({n + 1}/3)" for n in range(3)]
    assert references == "joint references seed 0: 3 trained"
    assert re.search(r"after task.*forgetting ratio.*run/results\.json.*run/accuracy\.png\n$", output, re.DOTALL)


def test_a_long_silence_gets_a_line_but_never_from_a_background_thread(cli, monkeypatch):
    writers = set()

    def noted(*arguments, print=print, **options):
        writers.add(threading.current_thread())
        print(*arguments, **options)

    monkeypatch.setattr("builtins.print", noted)
    monkeypatch.setattr("cl_jax.runtime.progress.SECONDS_BETWEEN_LINES", -1)
    set_spare_cores(monkeypatch, 2)
    assert "sgd seed 0: task 1 (2/3), epoch 2" in cli(*JOB)[2]
    assert writers == {threading.main_thread()}


def test_the_whole_description_is_for_a_dry_run_and_for_a_users_own_data(cli):
    assert "Tasks of seed 0" in cli(*JOB, "--dry-run")[1]
    np.savez("digits.npz", **digit_arrays(range(6)))
    own = [*JOB, "--data", "digits.npz", "--reference", "none"]
    description = cli(*own, "--dry-run")[1]
    assert "6 classes" in description and cli(*own)[2].startswith(description)


@pytest.mark.slow
def test_a_terminal_gets_one_bar_that_also_covers_the_references():
    ours, theirs = pytest.importorskip("pty").openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen([*COMMAND, *JOB], stdout=subprocess.PIPE, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # Linux ends a terminal's output with an error.
            while part := os.read(ours, 65536):
                shown += part
        os.close(ours)
        output = process.stdout.read().decode()
    assert process.returncode == 0 and "after task" in output and "\x1b" not in output
    # The description takes one line, and the bar ends one more before it is erased.
    assert shown.count(b"\n") == 2
    shares = [int(share) for share in re.findall(rb"(\d+)%", shown)]
    assert shares == sorted(shares) and shares[0] < 50 and shares[-1] == 100


def test_references_on_spare_cores_change_no_figure_and_are_trained_once(monkeypatch, tmp_path):
    savers = []
    after_each_save(monkeypatch, lambda cursor: savers.append(threading.current_thread() is threading.main_thread()))
    runs = []
    in_background = []
    for spare in (2, 0):
        set_spare_cores(monkeypatch, spare)
        monkeypatch.setenv("CL_JAX_CACHE", str(tmp_path / f"cache-{spare}"))
        settings = SMALL | {"reference": "all", "checkpoint_every": 0}
        runs.append(cl_jax.run("sgd", tasks=3, out=f"run-{spare}", settings=settings)["runs"])
        in_background.append((savers.count(False) > 0, len(savers)))
        savers.clear()
    assert runs[0] == runs[1]
    saves = in_background[0][1]
    assert in_background == [(True, saves), (False, saves)]


def test_a_method_that_fails_stops_the_references(monkeypatch):
    def fail(cursor):
        if threading.current_thread() is threading.main_thread():
            raise cl_jax.RunError("failed")

    set_spare_cores(monkeypatch, 1)
    after_each_save(monkeypatch, fail)
    endless = {"reference": "all", "epochs": 10**6, "train.schedule": "fixed", "checkpoint_every": 0}
    with pytest.raises(cl_jax.RunError, match="failed"):
        cl_jax.run("sgd", tasks=3, out="run", settings=SMALL | endless)
