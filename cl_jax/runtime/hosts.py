"""Agreement between the processes of a distributed run. With one process, all of it is free."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np
from jax.experimental import multihost_utils

from cl_jax.errors import InputError, Interrupted, RunError

MESSAGE_BYTES = 1024

# A process reports how a block ended by the exit status that it would have.
DONE, FAILED, BAD_INPUT = range(3)
SIGNALLED = 128  # The signal's number is added to this.


def is_leader() -> bool:
    """Return whether this is the first process, which alone writes files and prints."""
    return jax.process_index() == 0


def highest(*values: int) -> list[int]:
    """Return the maxima over all processes. They agree in this way on whatever depends on time, a signal or a file."""
    if jax.process_count() == 1:
        return list(values)
    return np.max(multihost_utils.process_allgather(np.array(values, np.int32)), axis=0).tolist()


@contextmanager
def together() -> Iterator[None]:
    """Make a block that fails in one process fail in all, so that none waits in vain.

    The block itself must not call `highest` or `together`.
    """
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
    """Tell all processes of this one's failure, if any, and return the worst that any of them had."""
    message = str(failure).encode(errors="replace")[:MESSAGE_BYTES].ljust(MESSAGE_BYTES)
    reports = multihost_utils.process_allgather(np.array([_status(failure), *message], np.uint8))
    host = int(reports[:, 0].argmax())
    status = int(reports[host, 0])
    if status == DONE:
        return None
    if status > SIGNALLED:
        return Interrupted(status - SIGNALLED)
    text = reports[host, 1:].tobytes().decode(errors="ignore").strip()
    error_type = InputError if status == BAD_INPUT else RunError
    return error_type(f"on host {host}: {text}")


def _status(failure: BaseException | None) -> int:
    if failure is None:
        return DONE
    if isinstance(failure, KeyboardInterrupt):
        return SIGNALLED + getattr(failure, "signal_number", signal.SIGINT)
    return BAD_INPUT if isinstance(failure, InputError) else FAILED
