"""Checkpoints with Orbax: numbered folders, each of named arrays and a JSON record."""

import errno
import logging
import os
import re
import shutil
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from cl_jax.errors import InputError, RunError, Unreadable
from cl_jax.runtime.hosts import is_leader, together
from cl_jax.storage.files import ABSENT, Content, NewerFormat, listed, machine_fault, read_json, rename, write_json
from cl_jax.storage.migrations import checkpoint as migrations
from cl_jax.storage.migrations.checkpoint import current_head_arrays
from cl_jax.storage.stored_arrays import Arrays, Checkpoint

RECORD = Path("record", "metadata")
# Orbax misreads a double star, a backslash, a folder that is named like a cloud's scheme, and bytes that are not UTF-8.
MISREAD = re.compile(r"\*\*|\\|(?<=/)(gs|s3|az):(?=/|$)|[\ud800-\udfff]")

_one_at_a_time = threading.Lock()  # Orbax counts its operations in global state.

log = logging.getLogger("cl_jax")
# Orbax warns at each save that it finds no OCDBT store, although it was told to write none.
logging.getLogger("absl").addFilter(lambda record: "Skipping merge of OCDBT" not in str(record.msg))


class Checkpoints:
    """A job's checkpoints. It keeps the latest, one to fall back on, and that of the last finished task."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self._damaged: set[Path] = set()

    def save(self, checkpoint: Checkpoint) -> None:
        """Add a checkpoint. All hosts hold the same arrays, so the first writes, and the others learn how it went."""
        with together():
            if is_leader():
                self._write(checkpoint)

    def latest(self) -> Checkpoint | None:
        """Return the newest checkpoint that is intact."""
        paths = self._numbered()
        with together():
            found = self._first_intact(paths)
            if paths and not found:
                raise InputError(f"every checkpoint in {self.folder} is damaged; delete it to start anew")
        return found

    def serving(self) -> Checkpoint | None:
        """Return the last finished task's checkpoint, although another process may be replacing it meanwhile."""
        while True:
            paths = self._numbered()
            found = self._first_intact(paths, only_serving=True)
            # A checkpoint that was removed while it was read looks damaged, so then the search starts again.
            if not self._damaged or self._numbered() == paths:
                return found
            self._damaged.clear()

    def keep_finished(self) -> None:
        """Remove what was saved after the last finished task."""
        serving = [path for path in self._numbered() if _serves(path)]
        self._remove_all_but(serving[:1])

    def _write(self, checkpoint: Checkpoint) -> None:
        """Write a draft, and give it its number once it is complete, so that a kill leaves only whole checkpoints."""
        paths = self._numbered()
        checksums = [(name, _checksum(array)) for name, array in checkpoint.arrays.items()]
        numbered_arrays = {str(place): array for place, array in enumerate(checkpoint.arrays.values())}
        last_number = int(paths[0].name) if paths else 0
        target = self.folder / str(last_number + 1)
        draft = target.with_suffix(".tmp")
        try:
            shutil.rmtree(draft, ignore_errors=True)
            write_json(draft / RECORD, {"arrays": checksums, **checkpoint.record}, migrations.STEPS)
            with _checkpointer() as checkpointer:
                checkpointer.save(draft / "arrays", numbered_arrays)
            rename(draft, target)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            self._remove_all_but(paths)
            cause = _cause_among(error, errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or error
            raise RunError(f"cannot save in {self.folder}: {cause}. Fix that, and the same command resumes") from error
        intact = [path for path in paths if path not in self._damaged]
        # One that cannot be read now may be the finished task's, so all stay until the next save.
        with suppress(Unreadable):
            serving = [] if checkpoint.record["serves"] else [path for path in intact if _serves(path)]
            self._remove_all_but([target, *intact[:1], *serving[:1]])

    def _first_intact(self, paths: list[Path], only_serving: bool = False) -> Checkpoint | None:
        """Read the first checkpoint that is not damaged. A fault of the machine is raised, not taken for damage."""
        for path in paths:
            try:
                record = _read_record(path)
                if record["serves"] or not only_serving:
                    arrays = _read_arrays_twice(path, record.pop("arrays"))
                    return Checkpoint(current_head_arrays(arrays, record), record)
            except (NewerFormat, Unreadable):
                raise
            except Exception as error:  # Orbax and TensorStore raise many kinds, and plain Exception too.
                if cause := _machine_cause(error):
                    raise Unreadable(
                        f"cannot read {path}: {cause}. Nothing was changed; fix that, and try again"
                    ) from error
                self._damaged.add(path)
                if path != paths[-1] and self._numbered() == paths:
                    log.warning(f"checkpoint {path} is damaged; falling back to the one before")
        return None

    def _numbered(self) -> list[Path]:
        """Return the checkpoints' folders, the newest first."""
        paths = [path for path in listed(self.folder) if path.name.isdecimal()]
        return sorted(paths, key=lambda path: int(path.name), reverse=True)

    def _remove_all_but(self, kept: list[Path]) -> None:
        for path in self.folder.glob("[0-9]*"):
            if path not in kept:
                shutil.rmtree(path, ignore_errors=True)


def check_place(folder: Path) -> None:
    """Refuse the few legal paths that Orbax misreads."""
    if found := MISREAD.search(folder.absolute().as_posix()):
        cause = f"has '{found[0]}' in it" if found[0].isascii() else "is not UTF-8"
        raise InputError(f"checkpoints cannot lie in {str(folder.absolute())!r}, since that path {cause}")


@contextmanager
def _checkpointer() -> Iterator[ocp.Checkpointer]:
    """Open a checkpointer for this host alone. It uses no OCDBT store, whose merging fails on a path like `a[1]`."""
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(host, {host}, f"host{host}")
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, multiprocessing_options=alone)
    with _one_at_a_time, ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
        yield checkpointer


def _read_record(path: Path) -> Content:
    return read_json(path / RECORD, migrations.STEPS)


def _serves(path: Path) -> bool:
    with suppress(InputError):
        return bool(_read_record(path)["serves"])
    return False


def _read_arrays_twice(path: Path, checksums: list[tuple[str, int]]) -> Arrays:
    """Confirm damage by a second read, since Orbax reports a folder that it failed to look at as missing."""
    try:
        return _read_arrays(path, checksums)
    except Exception as error:
        if _machine_cause(error):
            raise
    return _read_arrays(path, checksums)


def _read_arrays(path: Path, checksums: list[tuple[str, int]]) -> Arrays:
    as_numpy = {str(place): ocp.RestoreArgs(restore_type=np.ndarray) for place in range(len(checksums))}
    with _checkpointer() as checkpointer:
        numbered_arrays = checkpointer.restore(path / "arrays", ocp.args.PyTreeRestore(restore_args=as_numpy))
    arrays = {}
    for place, (name, checksum) in enumerate(checksums):
        arrays[name] = np.asarray(numbered_arrays[str(place)])
        if _checksum(arrays[name]) != checksum:
            raise ValueError("a checksum is wrong")
    return arrays


def _machine_cause(error: BaseException | None) -> str:
    """Return what went wrong with the machine, and not with the checkpoint. Orbax wraps such errors in its own."""
    if error is None:
        return ""
    if re.search("RESOURCE_EXHAUSTED|bad_alloc", str(error)):
        return "out of memory"
    # TensorStore gives the system's error only as words in its message.
    codes = errno.errorcode.keys() - ABSENT
    return machine_fault(error) or _cause_among(error, *codes) or _machine_cause(error.__cause__)


def _cause_among(error: BaseException, *codes: int) -> str:
    """Return the system's words for the first of these error codes that the error has or quotes, if there is one."""
    for code in codes:
        words = os.strerror(code)
        if getattr(error, "errno", 0) == code or words in str(error):
            return words
    return ""


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
