"""Writing files whole or not at all, and reading them with their checksum and through their migrations."""

import errno
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs

from cl_jax.errors import InputError, Unreadable

Content = dict[str, Any]
# Each kind of file has its own list. The first step turns format 1 into 2, so n steps make today's format n + 1.
Migrations = Sequence[Callable[[Content, Path], Content]]
# These say that a path or a file's content is wrong. Any other code is a fault of the machine, which may pass.
ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL)
CANNOT_SYNC = (errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOTSUP)  # Windows and some mounts sync no folder.


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is complete."""
    make_folder(path.parent)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        rename(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def rename(source: Path, target: Path) -> None:
    """Move a file that is synced, or a folder with all that it holds, so that a power cut cannot undo the move."""
    if source.is_dir():
        for path in [*source.rglob("*"), source]:
            sync(path)
    source.replace(target)
    for folder in {source.parent, target.parent}:
        sync(folder)


def make_folder(folder: Path) -> None:
    """Make a folder and those above it, so that a power cut cannot lose them."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync(path.parent)


def sync(path: Path) -> None:
    """Wait until the disk has a file's content, or a folder's list of names."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in CANNOT_SYNC:
            raise


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Raise `Unreadable` if the machine fails to read `path`, so that no caller takes that for damage or absence."""
    try:
        yield
    except Unreadable:
        raise
    except Exception as error:
        if fault := machine_fault(error):
            raise Unreadable(f"cannot read {path}: {fault}. Nothing was removed; fix that, and try again") from error
        raise


def machine_fault(error: BaseException | None) -> str:
    """Return what went wrong with the machine, if that caused the error. Libraries wrap such faults in their own."""
    if error is None:
        return ""
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, OSError) and error.errno and error.errno in errno.errorcode:
        return "" if error.errno in ABSENT else os.strerror(error.errno)
    return machine_fault(error.__cause__ or error.__context__)


def is_present(path: Path) -> bool:
    """Return whether a stored file or folder exists. `os.path.exists` would also say no when it fails to look."""
    with suppress(OSError, ValueError), reading(path):
        return bool(path.stat())
    return False


def listed(folder: Path) -> list[Path]:
    """Return what a folder holds, if it exists. `Path.glob` would also find nothing when it fails to look."""
    with suppress(OSError), reading(folder):
        return sorted(folder.iterdir())
    return []


def sealed(content: Content, migrations: Migrations = ()) -> Content:
    """Return the content as JSON gives it back, with its format and checksum."""
    content = json.loads(json.dumps({"format": len(migrations) + 1} | content, allow_nan=False))
    return content | {"checksum": _checksum(content)}


def write_json(path: Path, content: Content, migrations: Migrations = ()) -> None:
    with replacing(path) as file:
        file.write(json.dumps(sealed(content, migrations)).encode() + b"\n")


def read_json(path: Path, migrations: Migrations = ()) -> Content:
    """Return the file's content in today's format, once its checksum has proved right."""
    try:
        with reading(path):
            content = json.loads(path.read_bytes())
        version = content["format"]
        check_format(version, len(migrations) + 1, path)
        # The first release wrote no checksums.
        if (version > 1 or "checksum" in content) and content["checksum"] != _checksum(content):
            raise ValueError("its checksum is wrong")
        for migrate in migrations[version - 1 :]:
            content = migrate(content, path)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or is not a cl_jax file ({error})") from error
    return content


def cache_folder() -> Path:
    """Return the folder of downloads, joint references and compiled code. Deleting it is always safe."""
    return Path(os.environ.get("CL_JAX_CACHE") or platformdirs.user_cache_dir("cl_jax"))


def check_format(version: Any, newest: int, path: Path) -> None:
    if type(version) is not int or version < 1:
        raise InputError(f"{path} is damaged, or is not a cl_jax file (its format is {version!r})")
    if version > newest:
        raise NewerFormat(f"{path} has format {version}, but this cl_jax reads up to format {newest}: upgrade cl_jax")


class NewerFormat(InputError):
    """A later release wrote the file. It is not damaged, so nothing may fall back from it or overwrite it."""


def _checksum(content: Content) -> str:
    """The checksum covers only the values, so that a tool may indent the file or change its line ends."""
    values = {key: value for key, value in content.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]
