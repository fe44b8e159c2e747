"""One process at a time writes to a folder."""

import errno
import logging
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from cl_jax.errors import InputError
from cl_jax.files import make_folder

NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)

log = logging.getLogger("cl_jax")


@contextmanager
def locked(folder: Path, patience: float = 0) -> Iterator[None]:
    """Wait up to `patience` seconds for another process. A kill leaves nothing behind that would stop the next."""
    try:
        make_folder(folder)
        lock = _acquired(folder, patience)
    except filelock.Timeout as error:
        raise InputError(f"another process is using {folder}: wait for it, or give another --out") from error
    except (PermissionError, FileNotFoundError, FileExistsError) as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


def _acquired(folder: Path, patience: float) -> filelock.BaseFileLock:
    lock: filelock.BaseFileLock = filelock.FileLock(folder / ".lock", timeout=patience, fallback_to_soft=False)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in NO_LOCKS:
            raise
        # Only the machine that wrote a marker can tell that its process has died, so each has its own.
        log.warning(f"the file system of {folder} has no locks: start no second run there from another machine")
        lock = filelock.SoftFileLock(folder / f".lock-{platform.node()}")
        lock.acquire(timeout=max(3, patience))
    return lock
