"""Real processes that are killed, signalled, starved of disk, or started twice."""

import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import COMMAND, digit_arrays, results_in, snapshot

SETTINGS = ["model.widths=[48]", "train.optimizer=adam", "train.learning_rate=0.01", "data.train_per_task=300"]
JOB = ["--method", "ewc_xda", "--tasks", "3", "--epochs", "3", "--reference", "final", "--set", *SETTINGS]
OFTEN = ["--checkpoint-every", "0"]


@pytest.fixture
def start():
    processes = []

    def start(out, *extra, wrapper=(), **options):
        command = [*wrapper, *COMMAND, *JOB, "--out", str(out), *extra]
        processes.append(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)
        )
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def finish(process, status=0):
    output, errors = process.communicate(timeout=200)
    assert process.returncode == status, errors
    assert "Traceback" not in errors
    return output, errors


def wait_for(process, condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.003)


def saved(out):
    return sorted(int(path.name) for path in Path(out, "checkpoints/seed-0").glob("*") if path.name.isdecimal())


def half_saved(out):
    return list(Path(out, "checkpoints/seed-0").glob("*tmp*"))


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    out = tmp_path_factory.mktemp("uninterrupted")
    finished = subprocess.run([*COMMAND, *JOB, "--out", out], capture_output=True, text=True, timeout=200, check=True)
    assert "\x1b" not in finished.stdout + finished.stderr, "no terminal, so plain lines"
    assert "task 2 (3/3) done" in finished.stderr
    return results_in(out)["runs"]


@pytest.mark.slow
def test_kills_during_a_save_and_during_the_reference_change_no_bit(start, uninterrupted):
    moments = [
        lambda: len(saved("run")) > 1 and half_saved("run"),
        lambda: list(Path("run").glob("references/training-*/2")),
    ]
    for moment in moments:
        process = start("run", *OFTEN)
        wait_for(process, moment)
        process.kill()
        process.wait()
        assert not Path("run/results.json").exists()
    finish(start("run"))
    assert results_in("run")["runs"] == uninterrupted
    assert len(list(Path("run/checkpoints/seed-0").iterdir())) == 2
    assert not list(Path("run").glob("references/training-*"))


@pytest.mark.slow
def test_signals_save_first_and_a_second_process_is_turned_away(start, cli, uninterrupted):
    for number, status in ((signal.SIGINT, 130), (signal.SIGTERM, 143)):
        process = start("run", *OFTEN)
        before = saved("run")
        wait_for(process, lambda before=before: saved("run") != before)
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        at_signal = saved("run")
        refused, _, message = cli(*JOB, "--out", "run")
        assert refused == 2 and "another process is using run" in message
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        assert "run the same command to go on" in finish(process, status)[1]
        assert max(saved("run")) > max(at_signal)
    finish(start("run"))
    assert results_in("run")["runs"] == uninterrupted


@pytest.mark.slow
def test_a_full_disk_fails_cleanly_and_leaves_the_run_resumable(start, uninterrupted):
    finish(start("run", "--tasks", "1"))
    checkpoints = snapshot("run/checkpoints")
    limited = start("run", wrapper=["sh", "-c", 'ulimit -f 16 && exec "$@"', "sh"])
    assert "File too large" in finish(limited, status=1)[1].splitlines()[-1]
    assert snapshot("run/checkpoints") == checkpoints
    finish(start("run"))
    assert results_in("run")["runs"] == uninterrupted


@pytest.fixture
def pair(start):
    def pair(out, *extra, wrappers=((), ())):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        environment = os.environ | {"JAX_COORDINATOR_BIND_ADDRESS": address, "GLOO_SOCKET_IFNAME": "lo"}
        shorter = ["--tasks", "2", "--epochs", "2", "--reference", "none", *extra, "--distributed", address, "2"]
        return [start(out, *shorter, str(rank), env=environment, wrapper=wrappers[rank]) for rank in (0, 1)]

    return pair


@pytest.mark.slow
def test_when_one_hosts_save_fails_all_exit_with_its_message(pair):
    for process in pair("run", wrappers=(["sh", "-c", 'ulimit -f 16 && exec "$@"', "sh"], ())):
        assert "File too large" in finish(process, status=1)[1].splitlines()[-1]


@pytest.mark.slow
def test_sigterm_while_one_host_loads_stops_all(pair):
    np.savez("data.npz", **digit_arrays())
    Path("slow").mkdir()
    Path("slow/sitecustomize.py").write_text(
        "import pathlib, time, zipfile\n"
        "def slow(self, namelist=zipfile.ZipFile.namelist):\n"
        "    if self.filename == 'data.npz': pathlib.Path('loading').touch(), time.sleep(5)\n"
        "    return namelist(self)\n"
        "zipfile.ZipFile.namelist = slow\n"
    )
    processes = pair("run", "--data", "data.npz", wrappers=((), ["env", "PYTHONPATH=slow"]))
    wait_for(processes[1], Path("loading").exists)
    processes[1].terminate()
    for process in processes:
        assert "interrupted" in finish(process, status=143)[1]
    assert not Path("run").exists()


@pytest.mark.slow
def test_two_hosts_survive_the_loss_of_one(pair):
    leader, follower = (finish(process)[0] for process in pair("whole"))
    assert "average accuracy" in leader and "average accuracy" not in follower

    processes = pair("broken", *OFTEN)
    wait_for(processes[1], lambda: saved("broken"))
    for process in reversed(processes):  # the second is lost, and the scheduler then ends the first
        process.kill()
        process.wait()
    assert not Path("broken/results.json").exists()
    for process in pair("broken"):
        finish(process)
    assert results_in("broken")["runs"] == results_in("whole")["runs"]
    assert results_in("whole")["runs"][0]["average_accuracy"] > 0.5
