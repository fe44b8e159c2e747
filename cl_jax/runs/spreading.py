"""A study's independent trials in other processes, here or under Slurm, through submitit.

Each leaves its checkpoints where a serial run would. That run follows, finds them finished, and writes the results.
"""

import logging
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cl_jax.engine.job import StopRequest
from cl_jax.errors import InputError, Interrupted, RunError
from cl_jax.settings.request import Request

LOCAL_MINUTES = 365 * 24 * 60
SECONDS_BETWEEN_LOOKS = 0.5

log = logging.getLogger("cl_jax")


def check_spreading(request: Request) -> None:
    try:
        import submitit  # noqa: F401
    except ImportError as error:
        raise InputError("--jobs and --slurm need cl_jax's extra: pip install '.[cluster]'") from error
    if request.get("slurm") and not shutil.which("sbatch"):
        raise InputError("--slurm needs Slurm's sbatch on the PATH")
    _slurm_options(request)


def spread(work: Callable[..., None], cells: Sequence[Any], request: Request, folder: Path, stop: StopRequest) -> None:
    """Calls `work(request, some of the cells)` in each job."""
    import submitit

    count, on_slurm = min(request.get("jobs") or len(cells), len(cells)), bool(request.get("slurm"))
    executor = submitit.AutoExecutor(logs := folder / "jobs", cluster="slurm" if on_slurm else "local")
    if on_slurm:
        options = _slurm_options(request)
        executor.update_parameters(
            name="cl_jax", slurm_time=options.pop("time", 24 * 60), slurm_additional_parameters=options
        )
    else:
        executor.update_parameters(timeout_min=LOCAL_MINUTES)
    shutil.rmtree(logs, ignore_errors=True)  # submitit unpickles what it finds there, so nothing old may be left
    try:
        jobs = executor.map_array(work, [request] * count, [cells[number::count] for number in range(count)])
    except submitit.core.utils.FailedJobError as error:
        raise RunError(f"cannot submit the jobs: {error}") from error
    log.info(f"{len(cells)} trials run in {count} jobs, whose logs are in {logs}")
    while not all(job.done() for job in jobs):
        if stop.signal_number:
            for job in jobs:
                job.cancel(check=False)
            raise Interrupted(stop.signal_number)
        time.sleep(SECONDS_BETWEEN_LOOKS)
    if failed := [job for job in jobs if job.exception()]:
        raise RunError(f"{len(failed)} of {count} jobs failed: see {failed[0].paths.stderr}. The same command resumes")
    shutil.rmtree(logs, ignore_errors=True)


def _slurm_options(request: Request) -> dict[str, str]:
    if bad := [word for word in request.get("slurm") if "=" not in word or not word.isprintable()]:
        raise InputError(f"--slurm takes sbatch's options as KEY=VALUE, as in partition=gpu, not {bad[0]!r}")
    return dict(word.lstrip("-").split("=", 1) for word in request.get("slurm"))
