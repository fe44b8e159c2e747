"""Independent calls in other processes, on this machine or under Slurm. None outlives the process that started it.

A local worker runs this module. It reads its call from standard input, and takes the end of that pipe as its parent's
death. submitit's local executor would hide the GPUs from it, and is made to outlive its parent.
"""

import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from cl_jax.errors import InputError, Interrupted, RunError
from cl_jax.runtime.signals import StopRequest

POLL_SECONDS = 0.5


def check_slurm(options: Sequence[str]) -> None:
    """Refuse wrong options of `--slurm`, and a machine that cannot submit jobs."""
    if not find_spec("submitit"):
        raise InputError("--slurm needs cl_jax's extra: pip install '.[cluster]'")
    from cl_jax.runtime.slurm import sbatch_options

    sbatch_options(options)
    for command in ("sbatch", "srun"):
        if not shutil.which(command):
            raise InputError(f"--slurm needs Slurm's {command} on the PATH")


def run_in_workers(calls: Sequence[Callable[[], None]], slurm: Sequence[str], logs: Path, stop: StopRequest) -> None:
    """Make each call in a job of its own, under Slurm if it has options, and wait for all of them.

    The folder of `logs` stays only if they do not all succeed.
    """
    shutil.rmtree(logs, ignore_errors=True)  # submitit unpickles what it finds there, so nothing old may stay.
    with _started(calls, slurm, logs) as jobs:
        while not stop.signal_number and not all(job.done() for job in jobs):
            time.sleep(POLL_SECONDS)
        if stop.signal_number:
            raise Interrupted(stop.signal_number)
        if failed := [job for job in jobs if job.failed()]:
            raise RunError(f"{len(failed)} of {len(jobs)} jobs failed: see {failed[0].log}. The same command resumes")
    shutil.rmtree(logs, ignore_errors=True)


def _started(calls: Sequence[Callable[[], None]], slurm: Sequence[str], logs: Path) -> AbstractContextManager[Any]:
    if not slurm:
        return local_jobs(calls, logs)
    from cl_jax.runtime.slurm import slurm_jobs

    return slurm_jobs(slurm, calls, logs)


class LocalJob(NamedTuple):
    process: subprocess.Popen[bytes]
    log: Path

    def done(self) -> bool:
        return self.process.poll() is not None

    def failed(self) -> bool:
        return self.process.returncode != 0


@contextmanager
def local_jobs(calls: Sequence[Callable[[], None]], folder: Path) -> Iterator[list[LocalJob]]:
    """Start a process for each call. On leaving, ask those that still run to save and stop, and wait for them."""
    folder.mkdir(parents=True, exist_ok=True)
    # JAX would reserve most of a GPU's memory for whichever worker came first.
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-u", "-m", __name__]
    jobs = []
    with ExitStack() as pipes:
        try:
            for number, call in enumerate(calls):
                log = folder / f"{number}.log"
                with log.open("wb") as file:
                    process: Any = subprocess.Popen(
                        command, stdin=subprocess.PIPE, stdout=file, stderr=file, env=environment
                    )
                jobs.append(LocalJob(pipes.enter_context(process), log))
                pickle.dump(pickle.dumps(call), process.stdin)
                process.stdin.flush()
            yield jobs
        finally:
            for job in jobs:
                job.process.terminate()
            for job in jobs:
                job.process.wait()


def _exit_with_parent() -> None:
    """Exit without saving, because the parent's lock on the run is gone and another command may take it."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    pickled = pickle.load(sys.stdin.buffer)  # It stays bytes, so that the watch starts before the slow imports.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    pickle.loads(pickled)()
