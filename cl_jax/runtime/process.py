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

# These are glibc's options of `mallopt`.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
M_ARENA_MAX = -8
CACHE_WARNING = r"Error (?P<action>reading|writing) persistent compilation cache entry for '(?P<program>.*?)'"


def tune_process() -> None:
    """Make this process quick and quiet, before it compiles anything."""
    keep_freed_memory()
    cache_compilations()
    mend_cache_entries()
    quieten_orbax()


def share_gpu_memory() -> None:
    """Leave a GPU's memory to this process's workers. JAX would reserve most of it when it starts."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def quieten_orbax() -> None:
    """Let a failed save reach the user as one error. Orbax would add a traceback for each write still under way."""
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    sys.unraisablehook = _report_unless_loop_closed


def _report_unless_loop_closed(event: Any) -> None:
    if "loop is closed" not in str(event.exc_value):
        sys.__unraisablehook__(event)


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the system, which makes each step fault its temporaries in again."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((M_MMAP_MAX, 0), (M_ARENA_MAX, 1), (M_TRIM_THRESHOLD, 2**30)):
            ctypes.CDLL(None).mallopt(option, value)


def cache_compilations() -> None:
    """Keep compiled code in the cache folder, unless the user has given JAX another."""
    if jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        return
    with suppress(OSError):
        folder = cache_folder() / "compiled"
        folder.mkdir(parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def mend_cache_entries() -> None:
    """Remove a cache entry that a kill has cut short, when JAX warns of it. JAX itself would never replace it."""
    warnings.filterwarnings("always", CACHE_WARNING)
    logging.captureWarnings(True)
    captured = logging.getLogger("py.warnings")
    captured.handlers = [_WarningHandler()]
    captured.propagate = False


class _WarningHandler(logging.Handler):
    """Answer a warning about the compilation cache, and print any other as Python would."""

    def emit(self, record: logging.LogRecord) -> None:
        found = re.search(CACHE_WARNING, record.getMessage())
        if not found:
            print(record.getMessage(), end="", file=sys.stderr)
        elif found["action"] == "reading":
            _remove_cache_entries(found["program"])


def _remove_cache_entries(program: str) -> None:
    """Remove all that the cache holds of a program, since the warning does not say which entry is damaged."""
    for entry in Path(jax.config.jax_compilation_cache_dir).glob(f"{program}-*-cache"):  # type: ignore[attr-defined]
        with suppress(OSError):
            entry.unlink()


def join_hosts(values: list[str]) -> None:
    """Join the other hosts. With no `values`, JAX reads the cluster from Slurm, Open MPI or a TPU pod."""
    cluster: Any = _parse_cluster(values) if values else (None, None, None)
    # In JAX 0.12, CPU hosts that load their programs from the cache wait for each other for ever.
    jax.config.update("jax_enable_compilation_cache", False)
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM for itself.
    # No handler runs while JAX waits for the other hosts, and nothing needs saving yet.
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        jax.distributed.initialize(*cluster, local_device_ids=own_gpus())  # type: ignore[misc]
    except ValueError as error:
        raise InputError(f"--distributed found no cluster, so give ADDRESS COUNT RANK ({error})") from error
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _parse_cluster(values: list[str]) -> tuple[str, int, int]:
    """Return the first host's address, the number of processes and this one's rank."""
    if len(values) == 3:
        address, count, rank = values
        if count.isdecimal() and rank.isdecimal() and int(rank) < int(count):
            return address, int(count), int(rank)
    raise InputError("--distributed takes HOST:PORT, the number of processes and this one's rank from 0; or nothing")


def own_gpus() -> list[int] | None:
    """Return this process's share of the GPUs that Slurm shows it. JAX would take one, whatever it was given."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    tasks = os.environ.get("SLURM_STEP_TASKS_PER_NODE")
    if not visible or not tasks or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    num_gpus = len(visible.split(","))
    num_processes = int(re.split(r"\D", tasks)[0])
    if "SLURM_GPUS_PER_TASK" in os.environ or num_gpus < num_processes:
        return list(range(num_gpus))
    return list(range(int(os.environ["SLURM_LOCALID"]), num_gpus, num_processes))
