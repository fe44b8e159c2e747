"""Agreement between the processes of a distributed run. With one process, all of it is free."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np
from jax.experimental import multihost_utils

from cl_jax.errors import InputError, Interrupted, RunError

MESSAGE_BYTES = 1024


def is_leader() -> bool:
    """Only the first process writes files and prints."""
    return jax.process_index() == 0


def highest(*values: int) -> list[int]:
    """Return the maxima over all processes. They agree in this way on whatever depends on time, a signal or a file."""
    if jax.process_count() == 1:
        return list(values)
    return np.max(multihost_utils.process_allgather(np.array(values, np.int32)), axis=0).tolist()


@contextmanager
def together() -> Iterator[None]:
    """A block that fails in one process fails in all, so none waits in vain. It must agree on nothing itself."""
    if jax.process_count() == 1:
        yield
        return
    try:
        yield
    except (Exception, KeyboardInterrupt) as failure:
        _worst(failure)
        raise
    if elsewhere := _worst(None):
        raise elsewhere


def _worst(failure: BaseException | None) -> BaseException | None:
    status = 0 if failure is None else 2 if isinstance(failure, InputError) else 1
    if isinstance(failure, KeyboardInterrupt):
        status = 128 + getattr(failure, "signal_number", signal.SIGINT)
    message = str(failure).encode(errors="replace")[:MESSAGE_BYTES].ljust(MESSAGE_BYTES)
    reports = multihost_utils.process_allgather(np.array([status, *message], np.uint8))
    host = int(reports[:, 0].argmax())
    status, text = (
        int(reports[host, 0]),
        f"on host {host}: {reports[host, 1:].tobytes().decode(errors='ignore').strip()}",
    )
    return {0: None, 1: RunError(text), 2: InputError(text)}.get(status, Interrupted(status - 128))
