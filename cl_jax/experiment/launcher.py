"""A study's independent trials in other processes, here or under Slurm.

Each leaves its checkpoints where a serial run would. That run follows, finds them finished, and writes the results.
"""

import logging
import shutil
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cl_jax.errors import InputError, Interrupted, RunError
from cl_jax.experiment.request import Request
from cl_jax.runtime.processes import local_jobs
from cl_jax.runtime.signals import StopRequest

POLL_SECONDS = 0.5

log = logging.getLogger("cl_jax")


def check_spreading(request: Request) -> None:
    if not request.launch.slurm:
        return
    if not find_spec("submitit"):
        raise InputError("--slurm needs cl_jax's extra: pip install '.[cluster]'")
    from cl_jax.runtime.slurm import sbatch_options

    sbatch_options(request.launch.slurm)
    if missing := [command for command in ("sbatch", "srun") if not shutil.which(command)]:
        raise InputError(f"--slurm needs Slurm's {missing[0]} on the PATH")


def spread(work: Callable[..., None], cells: Sequence[Any], request: Request, folder: Path, stop: StopRequest) -> None:
    """Call `work(request, some of the cells)` in each job, and wait for all of them."""
    count, logs = min(request.launch.jobs or len(cells), len(cells)), folder / "jobs"
    calls = [partial(work, request, cells[number::count]) for number in range(count)]
    shutil.rmtree(logs, ignore_errors=True)  # submitit unpickles what it finds there, so nothing old may stay.
    start: Callable[..., Any] = local_jobs
    if request.launch.slurm:
        from cl_jax.runtime.slurm import slurm_jobs

        start = partial(slurm_jobs, request.launch.slurm)
    with start(calls, logs) as jobs:
        log.info(f"{len(cells)} trials run in {count} jobs, whose logs are in {logs}")
        while not stop.signal_number and not all(job.done() for job in jobs):
            time.sleep(POLL_SECONDS)
        if stop.signal_number:
            raise Interrupted(stop.signal_number)
        if failed := [job for job in jobs if job.failed()]:
            raise RunError(f"{len(failed)} of {count} jobs failed: see {failed[0].log}. The same command resumes")
    shutil.rmtree(logs, ignore_errors=True)
