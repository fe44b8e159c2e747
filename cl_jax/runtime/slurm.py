"""Jobs under Slurm, through submitit. They save and are requeued when their time runs out."""

import dataclasses
import math
import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.slurm.slurm import SlurmInfoWatcher

from cl_jax.errors import InputError, Interrupted, RunError

DEFAULT_TIME = "1-0"
MAX_TIMEOUTS = 20  # A job that makes no progress must not be requeued for ever.
NOTICE_SECONDS = 90  # The notice comes so long before the time limit.
SECONDS_AFTER_SIGTERM = 2  # A notice may follow within this time, as it does when a job is preempted.
REQUEUE_SECONDS = 120  # Slurm gets this long to put a lost job back in the queue, where the cluster does that.
ENDED = ("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "OUT_OF_MEMORY", "TIMEOUT")
LOST = ("NODE_FAIL", "PREEMPTED")
RESERVED = ("array", "no_requeue", "signal", "wrap")


def sbatch_options(words: Sequence[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` words, with keys as submitit spells them and the time in minutes."""
    options = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals or not word.isprintable():
            raise InputError(f"--slurm takes sbatch's options as KEY=VALUE, as in partition=gpu, not {word!r}")
        options[key.lstrip("-").replace("-", "_")] = value
    if reserved := [key for key in RESERVED if key in options]:
        raise InputError(f"--slurm cannot take {reserved[0]}, since cl_jax submits and requeues the jobs itself")
    return options | {"time": _minutes(options.get("time", DEFAULT_TIME))}


def _minutes(limit: str) -> int:
    """Read a time limit as sbatch does. It rounds up to whole minutes, and 0 means no limit."""
    if limit.upper() in ("UNLIMITED", "INFINITE"):
        return 0
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)
    if not match:
        raise InputError(f"--slurm takes a time as MINUTES, HOURS:MINUTES:SECONDS or DAYS-HOURS, not {limit!r}")
    days = match[1]
    fields = match[2].split(":")
    units = (3600, 60, 1) if days or len(fields) == 3 else (60, 1)
    seconds = sum(int(field) * unit for field, unit in zip(fields, units, strict=False))
    return int(days or 0) * 24 * 60 + math.ceil(seconds / 60)


class SlurmJob(NamedTuple):
    job: Any
    log: Path

    def done(self) -> bool:
        return self.job.done()

    def failed(self) -> bool:
        return self.job.exception() is not None


@contextmanager
def slurm_jobs(words: Sequence[str], calls: Sequence[Callable[[], None]], folder: Path) -> Iterator[list[SlurmJob]]:
    """Submit a job for each call. They are cancelled if this process leaves early, or is killed."""
    options = sbatch_options(words)
    minutes = options.pop("time")
    # A short job gets its notice a quarter of its time before the limit.
    notice = min(NOTICE_SECONDS, minutes * 60 // 4) if minutes else NOTICE_SECONDS
    executor = submitit.SlurmExecutor(folder, max_num_timeout=MAX_TIMEOUTS)
    executor.update_parameters(
        job_name="cl_jax", time=minutes, signal_delay_s=notice, additional_parameters={"requeue": True} | options
    )
    try:
        jobs: list[Any] = executor.submit_array([_Requeued(call, notice) for call in calls])
    except (FailedJobError, FailedSubmissionError) as error:
        raise RunError(f"cannot submit the jobs: {error}") from error
    watcher = _Watcher()
    for job in jobs:
        job.watcher = watcher
        watcher.register_job(job.job_id)
    # The shell waits for its input to close, which also happens when this process is killed.
    cancel = ["sh", "-c", 'read line; scancel "$@"', "sh", *(job.job_id for job in jobs)]
    with subprocess.Popen(cancel, stdin=subprocess.PIPE, start_new_session=True) as guard:
        try:
            yield [SlurmJob(job, job.paths.stderr) for job in jobs]
        finally:
            if all(job.done() for job in jobs):
                guard.kill()


class _Watcher(SlurmInfoWatcher):
    """Tell when a job has ended. submitit's own watcher takes any unknown state, such as SUSPENDED, for the end."""

    def __init__(self) -> None:
        super().__init__(delay_s=60)
        self._lost_since: dict[str, float] = {}

    def is_done(self, job_id: str, mode: str = "standard") -> bool:
        state = self.get_state(job_id, mode)
        now = time.monotonic()
        if state.startswith(LOST):
            return now - self._lost_since.setdefault(job_id, now) >= REQUEUE_SECONDS
        self._lost_since.pop(job_id, None)
        return state.startswith(ENDED)


@dataclasses.dataclass
class _Requeued(submitit.helpers.Checkpointable):
    """A call that goes on from its own checkpoints, so that submitit may requeue it as it is."""

    call: Callable[[], None]
    notice_seconds: int

    def __call__(self) -> None:
        environment = submitit.JobEnvironment()
        if environment.global_rank:  # With ntasks or nodes, srun starts copies that would write the same files.
            return
        notice = getattr(signal, f"SIG{environment.USR_SIG}")
        noticed = []
        requeue: Any = signal.getsignal(notice)  # This is submitit's handler, which exits.

        def save_first(number: int, frame: Any) -> None:
            noticed.append(number)
            signal.alarm(self.notice_seconds * 2 // 3)  # The job is requeued even if no chance to save comes in time.
            signal.raise_signal(signal.SIGTERM)

        def stop(number: int, frame: Any) -> None:  # Training replaces this with a handler that saves first.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            raise Interrupted(number)

        signal.signal(signal.SIGTERM, stop)
        signal.signal(signal.SIGALRM, requeue)
        signal.signal(notice, save_first)
        try:
            self.call()
        except Interrupted:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Requeueing sends another.
            if not noticed:
                time.sleep(SECONDS_AFTER_SIGTERM)
            if noticed:
                signal.alarm(0)
                requeue(notice, None)
            raise
