"""Jobs in other processes, on this machine and under a fake Slurm. Importing submitit closes pytest's logs, so the
parent of the jobs is a process of its own."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests import fake_slurm
from tests.helpers import COMMAND, QUICK, ROOT, digit_arrays, python, results_in

PARENT = """
import sys, time
from functools import partial
from pathlib import Path
from cl_jax.runtime.workers import local_jobs as start
from tests.fake_slurm import work
if sys.argv[2:]:
    from cl_jax.runtime.slurm import slurm_jobs
    start = partial(slurm_jobs, sys.argv[2:])
with start([work] * int(sys.argv[1]), Path("jobs")) as jobs:
    while not all(job.done() for job in jobs):
        time.sleep(0.02)
    sys.exit(any(job.failed() for job in jobs))
"""


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    if not find_spec("submitit"):
        pytest.skip("needs the cluster extra")
    (folder := tmp_path / "bin").mkdir()
    for name in fake_slurm.COMMANDS:
        (folder / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" -I "{fake_slurm.__file__}" {name} "$@"\n')
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture
def launch(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    parents = []

    def start(*arguments, command=(sys.executable, "-c", PARENT)):
        parents.append(subprocess.Popen([*command, *map(str, arguments)]))
        return parents[-1]

    yield start
    Path("finish").touch()
    for parent in parents:
        parent.kill()
        parent.wait()


def wait_for(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    pytest.fail("it never happened")


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def started(count):
    """The process and the visible GPUs of each worker so far."""
    wait_for(lambda: len(lines("started")) >= count)
    return [line.split(" ") for line in lines("started")]


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    return True


def finish(parent):
    Path("finish").touch()
    return parent.wait(120)


@pytest.mark.parametrize("visible", ["unset", "2,3"])
def test_workers_see_the_gpus_that_their_parent_sees(launch, monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    if visible == "unset":
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert finish(launch(2)) == 0
    assert [gpus for _, gpus in started(2)] == [visible] * 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("options", [[], ["time=120"]], ids=["local", "slurm"])
def test_workers_stop_with_their_parent(launch, request, options, number):
    if options:
        request.getfixturevalue("slurm")
    parent = launch(2, *options)
    workers = started(2)
    if options:
        wait_for(lambda: any(call.startswith("sacct") for call in lines("calls")))
    parent.send_signal(number)
    wait_for(lambda: all(has_ended(pid) for pid, _ in workers))
    assert parent.wait(120) == -number and len(lines("started")) == 2


@pytest.mark.parametrize(
    ("limit", "signals"),
    [("5", [signal.SIGUSR2]), ("2:00:00", [signal.SIGTERM, signal.SIGUSR2])],
    ids=["time", "preempted"],
)
def test_a_job_is_requeued_when_it_times_out_or_is_preempted(slurm, launch, limit, signals):
    parent = launch(1, f"time={limit}")
    ((pid, _),) = started(1)
    for number in signals:
        os.kill(int(pid), number)
    started(2)
    assert finish(parent) == 0 and "scontrol requeue 7" in lines("calls")
    assert not any(call.startswith("scancel") for call in lines("calls"))


def test_a_job_of_two_tasks_runs_once(slurm, launch):
    assert finish(launch(1, "ntasks=2", "--job-name=mine")) == 0
    wait_for(lambda: not Path("pid-7").exists())
    assert len(lines("started")) == 1
    assert [line for line in lines("script") if "job-name" in line] == ["#SBATCH --job-name=mine"]


def test_only_a_final_state_ends_the_wait(slurm):
    waiting = ["SUSPENDED", "CONFIGURING", "REQUEUE_HOLD", "RESIZING", "STOPPED", "PREEMPTED", "PENDING", "NODE_FAIL"]
    code = """
import sys, time
from pathlib import Path
from cl_jax.runtime.slurm import slurm_jobs
with slurm_jobs([], [int], Path("jobs")) as (job,):
    for state in sys.argv[1:]:
        Path("state").write_text(state)
        time.sleep(0.01)
        print(job.job.watcher.is_done("7", "force"))
"""
    assert python("-c", code, *waiting, "CANCELLED by 1000").stdout.split() == ["False"] * len(waiting) + ["True"]


def test_time_limits_are_read_as_sbatch_reads_them(slurm):
    minutes = {"120": 120, "10:01": 11, "2:30:00": 150, "1-2": 1560, "1-0:30": 1470, "0-1:01:01": 62, "unlimited": 0}
    code = "import sys; from cl_jax.runtime.slurm import *; "
    code += "print(*(sbatch_options([w])['time'] for w in sys.argv[1:]))"
    assert python("-c", code, *(f"time={t}" for t in minutes)).stdout.split() == [*map(str, minutes.values())]
    for word, message in {"time=2h": "takes a time as", "array=1-3": "cannot take array"}.items():
        assert message in python("-c", code, word).stderr


@pytest.mark.slow
def test_a_run_that_times_out_saves_and_ends_with_the_serial_results(slurm, launch, cli):
    np.savez("digits.npz", **digit_arrays(range(8)))
    job = ["--method", "si", "--data", "digits.npz", "--tasks", 4, *QUICK, "--epochs", 60]
    parent = launch(*job, "--slurm", "time=10", "--out", "spread", command=COMMAND)
    wait_for(lambda: any(Path("spread").glob("checkpoints/*/*")))
    fake_slurm.scancel("7", number=signal.SIGUSR2)
    assert parent.wait(300) == 0 and "scontrol requeue 7" in lines("calls")
    assert sum(call.startswith("srun") for call in lines("calls")) == 2
    assert cli(*job, "--out", "serial")[0] == 0
    assert results_in("spread")["runs"] == results_in("serial")["runs"]
