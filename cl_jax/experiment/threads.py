"""A small network's step keeps only one core busy, so independent training goes on beside it, in threads."""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jax

from cl_jax.experiment.job import Job
from cl_jax.models.stack import Stack
from cl_jax.runtime.signals import StopRequest

MOST_THREADS = 7  # More would only wait for Python's lock.


def spare_cores(job: Job) -> int:
    small = (
        isinstance(job.trainer.model, Stack)
        and not job.trainer.model.layers[0].kernel
        and job.feed.resident is not None
    )
    if not small or jax.default_backend() != "cpu" or jax.device_count() > 1:  # Collectives from two threads can hang.
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores - 1, MOST_THREADS)


@contextmanager
def beside(
    chores: Sequence[Callable[[StopRequest], None]], threads: int, stop: StopRequest
) -> Iterator[Callable[[], None]]:
    """Yield the function that starts the chores. They only save time, so the caller must report one that fails."""
    own_stop, waiting = StopRequest(follows=stop), iter(chores if threads else ())

    def start() -> None:
        for chore in waiting:
            pool.submit(chore, own_stop)

    with ThreadPoolExecutor(max(threads, 1)) as pool:
        try:
            yield start
        finally:
            own_stop.own_number = signal.SIGTERM
            pool.shutdown(cancel_futures=True)
