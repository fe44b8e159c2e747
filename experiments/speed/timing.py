"""Timing the sides of a comparison, in this process and in others."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

COMMAND = [sys.executable, Path(__file__).parents[2] / "run.py"]

Measure = Callable[[], float]  # It does the work once, and returns the seconds that it took.


def timed(work: Callable[[], object], times: int = 1) -> Measure:
    """Return a measure that gives the median of so many calls."""

    def seconds() -> float:
        taken = []
        for _ in range(times):
            started = time.perf_counter()
            work()
            taken.append(time.perf_counter() - started)
        return float(np.median(taken))

    return seconds


def alternate(rounds: int, **measures: Measure) -> dict[str, list[float]]:
    """After one round to warm up. Taking turns spreads a noisy machine's slow spells over all sides."""

    def rested(measure: Measure) -> float:
        time.sleep(0.3)  # The last side's threads spin for a while before they sleep.
        return measure()

    timings = [[rested(measure) for measure in measures.values()] for _ in range(rounds + 1)][1:]
    return dict(zip(measures, np.transpose(timings).tolist(), strict=True))


def ratio(numerators: Any, denominators: Any) -> str:
    ratios = np.divide(numerators, denominators)
    return f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"


class Worker:
    """A process that answers each line of its input with the seconds that its work took."""

    def __init__(self, process: subprocess.Popen) -> None:
        self.process = process
        self.peak_bytes = 0

    def __call__(self) -> float:
        print(file=self.process.stdin, flush=True)
        seconds = float(self.process.stdout.readline())
        self.peak_bytes = read_peak_bytes(self.process.pid)
        return seconds


@contextmanager
def worker(*command: object) -> Iterator[Worker]:
    with subprocess.Popen([*map(str, command)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Worker(process)


def answer(measure: Measure) -> None:
    """Be a `Worker`."""
    for _ in sys.stdin:
        print(measure(), flush=True)


def compare_workers(rounds: int, **workers: AbstractContextManager[Worker]) -> dict[str, Any]:
    """Return each side's seconds, and its peak memory under `bytes`."""
    with ExitStack() as running:
        sides = {side: running.enter_context(process) for side, process in workers.items()}
        return alternate(rounds, **sides) | {"bytes": {side: own.peak_bytes for side, own in sides.items()}}


def compare_commands(
    rounds: int, scratch: Path, ours: Callable[[Path], list[Any]], peer: Callable[[Path], list[Any]]
) -> dict[str, Any]:
    """Time whole processes, each of which gets a new folder. cl_jax finds no compiled code and no cached features."""
    cell: dict[str, Any] = {"ours": [], "peer": [], "bytes": {}}
    for turn in range(rounds):
        for side, command in {"ours": ours, "peer": peer}.items():
            folder = scratch / f"{side}-{turn}"
            seconds, cell["bytes"][side] = _run(command(folder), {"CL_JAX_CACHE": f"{folder}-cache"})
            cell[side].append(seconds)
    return cell


def _run(command: list[Any], variables: Mapping[str, str]) -> tuple[float, int]:
    """Return a process's seconds and peak memory."""
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    peak = 0
    started = time.perf_counter()
    with subprocess.Popen([*map(str, command)], env=environment | variables, **quiet) as process:
        while process.poll() is None:
            with suppress(OSError, IndexError):  # It may just have ended.
                peak = read_peak_bytes(process.pid)
            time.sleep(0.01)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - started, peak


def read_peak_bytes(pid: int) -> int:
    """Ask Linux. `getrusage` would count the parent's peak too."""
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
