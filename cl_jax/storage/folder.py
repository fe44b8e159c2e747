"""The folder in which an experiment, a classifier or a language model is stored.

Its manifest names the product, and holds that product's facts and the history of its changes. A change takes the lock,
writes any new versions under new names, and then replaces the manifest in one step. So a kill or a full disk at any
moment leaves the folder as it was before the change, or as it is after.
"""

import dataclasses
import datetime
import errno
import json
import logging
import platform
import re
import secrets
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import filelock
import numpy as np

from cl_jax.errors import InputError, RunError, Unreadable
from cl_jax.storage.files import (
    Content,
    check_format,
    is_present,
    listed,
    machine_fault,
    make_folder,
    read_json,
    reading,
    replacing,
    sync,
    write_json,
)
from cl_jax.storage.migrations.folder import read_old_manifest, remove_old_manifest

MANIFEST = "cl_jax.json"
VERSIONS = "versions"
VERSION_NAME = re.compile(r"[0-9a-f]{16}\.npz")
# The latest versions are always kept, and older ones while they fit the budget.
LEAST_VERSIONS = 2
MOST_VERSIONS = 20
BUDGET_BYTES = 160e6
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)

Product = Literal["experiment", "classifier", "language"]
PRODUCT_NAMES = {"experiment": "an experiment", "classifier": "a classifier", "language": "a language model"}

Arrays = dict[str, np.ndarray]
# Each step brings a version's facts and arrays into the next format, so n steps make today's format n + 1.
VersionMigrations = Sequence[Callable[[Content, Arrays], tuple[Content, Arrays]]]

log = logging.getLogger("cl_jax")


class Version(NamedTuple):
    """A model as it was after one change."""

    facts: Content
    arrays: Arrays


class Changed(InputError):
    """Another process has changed the folder since it was opened."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"another process has just changed {path}: try again")


def open_folder(path: Path) -> "Folder":
    """Read a folder's manifest, in whichever format it was stored. A folder that has none need not exist yet."""
    manifest = read_json(path / MANIFEST) if is_present(path / MANIFEST) else read_old_manifest(path)
    if manifest is None:
        return Folder(path)
    files = [file for entry in manifest.get("history", []) for file in _files_of(entry)]
    if manifest.get("product") not in PRODUCT_NAMES or not all(map(VERSION_NAME.fullmatch, files)):
        raise InputError(f"the manifest of {path} is damaged, or is not a cl_jax file")
    return Folder(path, manifest["product"], manifest["facts"], manifest["history"])


@dataclasses.dataclass
class Folder:
    """A folder as it was when it was opened, or when this object last committed to it.

    Attributes:
        product: what it holds, or None if it holds nothing yet.
        facts: what that product must know beside its versions, such as its settings.
        history: the changes, oldest first. Each names the `file` of the version after it, while that is kept. It
            may also name `parts`, which are files that several versions share.
    """

    path: Path
    product: Product | None = None
    facts: Content = dataclasses.field(default_factory=dict)
    history: list[Content] = dataclasses.field(default_factory=list)

    def check_can_hold(self, product: Product) -> None:
        """Refuse a path that cannot be a folder, and a folder that holds anything else."""
        try:
            if any(part.is_file() for part in (self.path, *self.path.parents)):
                raise InputError(f"{self.path} is a file, or lies inside one")
            with suppress(FileNotFoundError):
                self.path.stat()  # Since Python 3.14, `is_file` hides such errors as a name that is too long.
        except OSError as error:
            raise InputError(f"cannot use {self.path}: {error.strerror}") from error
        if self.product not in (None, product):
            raise InputError(f"{self.path} holds {PRODUCT_NAMES[self.product]}: give another folder")
        if not self.product and any(is_present(self.path / name) for name in ("results.json", "checkpoints")):
            raise InputError(f"{self.path} holds results or checkpoints, but no {MANIFEST}: give another folder")

    def read_version(self, entry: Content, migrations: VersionMigrations = (), prefix: str = "") -> Version:
        """Return the version after a change, with the arrays whose names have the `prefix`.

        The archive's checksums show any damage, and it can hold no code.
        """
        path = self.path / VERSIONS / entry["file"]
        try:
            with reading(path), np.load(path, allow_pickle=False) as file:
                facts = json.loads(file["facts"].tobytes())
                check_format(facts["format"], len(migrations) + 1, path)
                arrays = {key: file[key] for key in file.files if key != "facts" and key.startswith(prefix)}
            for migrate in migrations[facts["format"] - 1 :]:
                facts, arrays = migrate(facts, arrays)
        except InputError:
            raise
        except (Unreadable, OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            if open_folder(self.path) != self:
                raise Changed(self.path) from error
            if isinstance(error, Unreadable):
                raise
            raise InputError(
                f"{path} is missing or damaged ({error}). `undo` goes back to the version before"
            ) from error
        return Version(facts, arrays)

    @contextmanager
    def changing(self, patience: float = 0, forgets: bool = False) -> Iterator[None]:
        """Hold the lock, which `write_version` and `commit` need. Raise `Changed` if another process came first.

        Args:
            patience: how many seconds to wait for another process.
            forgets: whether the change has failed if an old version stays on the disk. Otherwise that only warns.
        """
        history_before = self.history
        try:
            with _locked(self.path, patience):
                if open_folder(self.path) != self:
                    raise Changed(self.path)
                try:
                    yield
                finally:
                    problem = _remove_unlisted(self.path)
        except (NotADirectoryError, IsADirectoryError) as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}") from error
        except OSError as error:
            outcome = "The model is as it was"
            if open_folder(self.path).history != history_before:
                outcome = "The model has changed, but a power cut may undo that"
            raise RunError(
                f"cannot write to {self.path}: {error.strerror or error}. {outcome}. "
                "Fix that, and the same command resumes"
            ) from error
        if problem and forgets:
            raise RunError(f"the model has forgotten the examples, but an old version still holds them: {problem}")
        if problem:
            log.warning(f"the change was made, but {problem}")

    def write_version(self, version: Version, migrations: VersionMigrations = ()) -> str:
        """Write a new file, and return its name. It is no part of the model until a committed entry names it."""
        name = f"{secrets.token_hex(8)}.npz"
        facts = json.dumps(version.facts | {"format": len(migrations) + 1}).encode()
        with replacing(self.path / VERSIONS / name) as file:
            np.savez(file, facts=np.frombuffer(facts, np.uint8), **version.arrays)  # type: ignore[arg-type]
        return name

    def commit(self, product: Product, facts: Content | None = None, history: list[Content] | None = None) -> None:
        """Make a change count, by replacing the manifest. What is not given stays as it is."""
        manifest = {
            "product": product,
            "facts": self.facts if facts is None else facts,
            "history": self._without_old_files(self.history if history is None else history),
        }
        write_json(self.path / MANIFEST, manifest)
        with suppress(OSError):  # If the old one stays, today's manifest still comes first.
            remove_old_manifest(self.path, product)
        stored = json.loads(json.dumps(manifest))
        self.product = product
        self.facts = stored["facts"]
        self.history = stored["history"]

    def remove_leftovers(self) -> None:
        """Remove the versions that a killed process left, since they may hold examples that it had forgotten."""
        if not self.product or not _unlisted(self):
            return
        # A process that holds the lock is writing these, and tidies up itself. A read-only folder cannot be tidied.
        with suppress(InputError, OSError), _locked(self.path, patience=0):
            if problem := _remove_unlisted(self.path):
                log.warning(problem)

    def _without_old_files(self, history: list[Content]) -> list[Content]:
        """Return the history, with no file named for the versions that are too old to keep."""
        kept = []
        total_bytes = 0
        counted = set(history[-1].get("parts", ()) if history else ())  # The latest model needs these anyway.
        for age, entry in enumerate(reversed(history)):
            path = self.path / VERSIONS / entry["file"]
            has_file = bool(entry["file"]) and is_present(path)
            if has_file:
                files = [path.with_name(file) for file in _files_of(entry) if file not in counted]
                total_bytes += sum(file.stat().st_size for file in files if is_present(file))
                counted.update(_files_of(entry))
            is_recent = age < LEAST_VERSIONS or (age < MOST_VERSIONS and total_bytes <= BUDGET_BYTES)
            kept.append(entry if has_file and is_recent else entry | {"file": ""})
        return kept[::-1]


def new_entry(history: list[Content], action: str, summary: str, **facts: Any) -> Content:
    """Return the entry of the change that follows a history. `facts` may name its version's `file`."""
    time = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    number = 1 + max((entry["number"] for entry in history), default=0)
    return {"number": number, "time": time, "action": action, "summary": summary, "file": "", **facts}


def _files_of(entry: Content) -> list[str]:
    """Return the files that hold the version after a change, which are none once it is no longer kept."""
    return [entry["file"], *entry.get("parts", ())] if entry["file"] else []


def _unlisted(folder: Folder) -> list[Path]:
    """Return the files that the history does not name: versions that were replaced or have aged out, and drafts."""
    named = {file for entry in folder.history for file in _files_of(entry)}
    return [
        path for path in listed(folder.path / VERSIONS) if VERSION_NAME.search(path.name) and path.name not in named
    ]


def _remove_unlisted(path: Path) -> str:
    """Remove every such file that can be removed, and return what went wrong, if anything did."""
    problem = ""
    try:
        for file in _unlisted(open_folder(path)):
            try:
                file.unlink(missing_ok=True)
                sync(file.parent)
            except OSError as error:
                problem = f"{file} cannot be removed ({error.strerror})"
    except Unreadable as error:
        problem = f"old versions in {path} cannot be removed ({machine_fault(error)})"
    return f"{problem}. The next command on the folder tries again" if problem else ""


@contextmanager
def _locked(folder: Path, patience: float) -> Iterator[None]:
    """Hold the lock, after waiting up to `patience` seconds. A kill leaves nothing behind that would stop the next."""
    try:
        make_folder(folder)
        lock = _acquire_lock(folder, patience)
    except filelock.Timeout as error:
        raise InputError(f"another process is using {folder}: wait for it, or give another folder") from error
    except (PermissionError, FileNotFoundError, FileExistsError) as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


def _acquire_lock(folder: Path, patience: float) -> filelock.BaseFileLock:
    """Take the file system's lock, or a marker file where it has no locks."""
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
