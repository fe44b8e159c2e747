"""A classifier's folder: an index, and a file for each of its recent versions.

A change writes its new files first, and then replaces the index in one step. So a kill or a full disk at any moment
leaves the folder as it was before the change, or as it is after.
"""

import datetime
import json
import logging
import re
import secrets
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cl_jax.errors import InputError, RunError, Unreadable
from cl_jax.files import (
    Content,
    check_format,
    is_present,
    listed,
    machine_fault,
    read_json,
    reading,
    replacing,
    sync,
    write_json,
)
from cl_jax.storage.lock import locked
from cl_jax.storage.migrations import classifier as migrations

INDEX, VERSIONS = "classifier.json", "versions"
FORMAT = len(migrations.STEPS) + 1  # This is the format of a version's file. The index has its own.
MOST_VERSIONS, LEAST_VERSIONS, BUDGET = 20, 2, 160e6  # Beyond the least, versions are kept while they fit the budget.
PATIENCE = 600
FILE_NAME = re.compile(r"[0-9a-f]{16}\.npz")

log = logging.getLogger("cl_jax")


class Version(NamedTuple):
    facts: Content
    arrays: dict[str, np.ndarray]


class Changed(Exception):
    """Another process has changed the folder since its history was read."""


def is_classifier(folder: Path) -> bool:
    return is_present(folder / INDEX)


def read_history(folder: Path) -> list[Content]:
    """Return the changes, oldest first. Each has the `file` of the model after it, while that is kept."""
    if not is_classifier(folder):
        return []
    history = read_json(folder / INDEX).get("history")
    if not history or not all(FILE_NAME.fullmatch(entry["file"]) for entry in history if entry["file"]):
        raise InputError(f"{folder / INDEX} is damaged, or is not a cl_jax file")
    return history


def read_version(folder: Path, history: list[Content], entry: Content) -> Version:
    """The archive's checksums show any damage, and NumPy refuses pickled objects."""
    path = folder / VERSIONS / entry["file"]
    try:
        with reading(path), np.load(path, allow_pickle=False) as file:
            facts = json.loads(file["facts"].tobytes())
            check_format(facts["format"], FORMAT, path)
            arrays = {key: file[key] for key in file.files if key != "facts"}
        for migrate in migrations.STEPS[facts["format"] - 1 :]:
            facts, arrays = migrate(facts, arrays)
        return Version(facts, arrays)
    except InputError:
        raise
    except (Unreadable, OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if read_history(folder) != history:
            raise Changed from error
        if isinstance(error, Unreadable):
            raise
        raise InputError(f"{path} is missing or damaged ({error}). `undo` goes back to the version before") from error


def new_entry(history: list[Content], action: str, summary: str, **facts: Any) -> Content:
    time = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    number = 1 + max((entry["number"] for entry in history), default=0)
    return {"number": number, "time": time, "action": action, "summary": summary, "file": "", **facts}


class Transaction:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def write(self, version: Version) -> str:
        """Return the name of the new file, which is no part of the model until the index names it."""
        name, facts = f"{secrets.token_hex(8)}.npz", json.dumps({"format": FORMAT} | version.facts).encode()
        with replacing(self.folder / VERSIONS / name) as file:
            np.savez(file, facts=np.frombuffer(facts, np.uint8), **version.arrays)  # type: ignore[arg-type]
        return name

    def commit(self, history: list[Content]) -> None:
        """Make the change count, by replacing the index. The oldest versions lose their files."""
        kept = []
        size = 0
        for age, entry in enumerate(reversed(history)):
            path = self.folder / VERSIONS / entry["file"]
            has_file = bool(entry["file"]) and is_present(path)
            if has_file:
                size += path.stat().st_size
            is_kept = has_file and (age < LEAST_VERSIONS or (age < MOST_VERSIONS and size <= BUDGET))
            kept.append(entry if is_kept else entry | {"file": ""})
        write_json(self.folder / INDEX, {"history": kept[::-1]})


@contextmanager
def transaction(folder: Path, history: list[Content], forgets: bool = False) -> Iterator[Transaction]:
    """Lock the folder, and raise `Changed` unless it still has this history.

    A change that `forgets` examples has failed if an old version stays on the disk. Any other only warns.
    """
    try:
        with locked(folder, PATIENCE):
            if read_history(folder) != history:
                raise Changed
            try:
                yield Transaction(folder)
            finally:
                problem = _remove_unlisted(folder)
    except (NotADirectoryError, IsADirectoryError) as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error
    except OSError as error:
        is_unchanged = read_history(folder) == history
        state = "The model is as it was" if is_unchanged else "The model has changed, but a power cut may undo that"
        raise RunError(f"cannot write to {folder}: {error.strerror or error}. {state}") from error
    if problem and forgets:
        raise RunError(f"the model has forgotten the examples, but an old version still holds them: {problem}")
    if problem:
        log.warning(f"the change was made, but {problem}")


def remove_leftovers(folder: Path) -> None:
    """Remove the versions that a killed process left, since they may hold examples that it had forgotten."""
    if not is_classifier(folder) or not _unlisted(folder):
        return
    # A process that holds the lock is writing these files, and tidies up itself. A read-only folder cannot be tidied.
    with suppress(InputError, OSError), locked(folder):
        if problem := _remove_unlisted(folder):
            log.warning(problem)


def _unlisted(folder: Path) -> list[Path]:
    """Return the files that the index does not name: versions that were replaced or have aged out, and drafts."""
    named = {entry["file"] for entry in read_history(folder)}
    return [path for path in listed(folder / VERSIONS) if FILE_NAME.search(path.name) and path.name not in named]


def _remove_unlisted(folder: Path) -> str:
    """Remove every such file that can be removed, and return what went wrong, if anything did."""
    problem = ""
    try:
        for path in _unlisted(folder):
            try:
                path.unlink(missing_ok=True)
                sync(path.parent)
            except OSError as error:
                problem = f"{path} cannot be removed ({error.strerror})"
    except Unreadable as error:
        problem = f"old versions in {folder} cannot be removed ({machine_fault(error)})"
    return problem and f"{problem}. The next command on the folder tries again"
