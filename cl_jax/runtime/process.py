"""Settings for the command's own process. The library never makes them: a user's process is the user's."""

import ctypes
import logging
import os
import platform
import re
import signal
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from cl_jax.errors import InputError
from cl_jax.storage.files import cache_folder

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8
CACHE_WARNING = r"Error (reading|writing) persistent compilation cache entry for '(?P<program>.*?)'"


def tune_process() -> None:
    keep_freed_memory()
    cache_compilations()
    mend_cache_entries()
    quieten_orbax()


def share_gpu_memory() -> None:
    """JAX reserves most of a GPU's memory when it starts, which would leave little to this process's workers."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def quieten_orbax() -> None:
    """A failed save reaches the user as one error. Orbax would add a traceback for each write still under way."""
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    sys.unraisablehook = lambda event: "loop is closed" in str(event.exc_value) or sys.__unraisablehook__(event)


def keep_freed_memory() -> None:
    """glibc returns large blocks to the system at once, so every step would fault its temporaries in again."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((M_MMAP_MAX, 0), (M_ARENA_MAX, 1), (M_TRIM_THRESHOLD, 2**30)):
            ctypes.CDLL(None).mallopt(option, value)


def cache_compilations() -> None:
    if jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        return
    with suppress(OSError):
        (folder := cache_folder() / "compiled").mkdir(parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def mend_cache_entries() -> None:
    """JAX compiles again when a kill has cut an entry short, but never replaces the entry. Its warning is the cue."""
    warnings.filterwarnings("always", CACHE_WARNING)
    logging.captureWarnings(True)
    captured = logging.getLogger("py.warnings")
    captured.handlers, captured.propagate = [_WarningHandler()], False


class _WarningHandler(logging.Handler):
    """It answers a warning about the compilation cache, and prints any other as Python would."""

    def emit(self, record: logging.LogRecord) -> None:
        if found := re.search(CACHE_WARNING, record.getMessage()):
            _remove_damaged_entries(found["program"])
        else:
            print(record.getMessage(), end="", file=sys.stderr)


def _remove_damaged_entries(program: str) -> None:
    from jax._src.compilation_cache import decompress_executable

    for entry in Path(jax.config.jax_compilation_cache_dir).glob(f"{program}-*-cache"):  # type: ignore[attr-defined]
        try:
            decompress_executable(entry.read_bytes())[0]
        except Exception:  # Each compression library has its own errors.
            with suppress(OSError):
                entry.unlink()


def join_hosts(values: list[str]) -> None:
    """Join the other hosts. With no `values`, JAX reads the cluster from Slurm, Open MPI or a TPU pod."""
    if values and (len(values) != 3 or not all(map(str.isdecimal, values[1:])) or int(values[2]) >= int(values[1])):
        raise InputError(
            "--distributed takes HOST:PORT, the number of processes and this one's rank from 0; or nothing"
        )
    # In JAX 0.12, CPU hosts that load their programs from the cache wait for each other for ever.
    jax.config.update("jax_enable_compilation_cache", False)
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM for itself.
    cluster: list[Any] = [values[0], int(values[1]), int(values[2])] if values else [None] * 3
    # No handler runs while JAX waits for the other hosts, and nothing needs saving yet.
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        jax.distributed.initialize(*cluster, local_device_ids=own_gpus())  # type: ignore[misc]
    except ValueError as error:
        raise InputError(f"--distributed found no cluster, so give ADDRESS COUNT RANK ({error})") from error
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def own_gpus() -> list[int] | None:
    """Return this process's share of the GPUs that Slurm shows it. JAX would take one, whatever it was given."""
    visible, tasks = os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("SLURM_STEP_TASKS_PER_NODE")
    if not visible or not tasks or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    count, sharing = len(visible.split(",")), int(re.split(r"\D", tasks)[0])
    if "SLURM_GPUS_PER_TASK" in os.environ or count < sharing:
        return list(range(count))
    return list(range(int(os.environ["SLURM_LOCALID"]), count, sharing))
