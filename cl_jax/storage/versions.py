"""A classifier's folder: an index, and a file for each of its recent versions.

A change writes its new files first, and then replaces the index in one step. So a kill or a full disk at any moment
leaves the folder as it was before the change, or as it is after.
"""

import datetime
import json
import os
import re
import secrets
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cl_jax.errors import InputError, RunError
from cl_jax.files import Content, check_format, read_json, replacing, write_json
from cl_jax.storage.lock import locked
from cl_jax.storage.migrations import classifier as migrations

INDEX, VERSIONS = "classifier.json", "versions"
FORMAT = len(migrations.STEPS) + 1  # This is the format of a version's file. The index has its own.
MOST_VERSIONS, LEAST_VERSIONS, BUDGET = 20, 2, 160e6  # Beyond the least, versions are kept while they fit the budget.
PATIENCE = 600
FILE_NAME = re.compile(r"[0-9a-f]{16}\.npz")


class Version(NamedTuple):
    facts: Content
    arrays: dict[str, np.ndarray]


class Changed(Exception):
    """Another process has changed the folder since its history was read."""


def is_classifier(folder: Path) -> bool:
    return os.path.isfile(folder / INDEX)  # noqa: PTH113  Path.is_file would raise for a name that is too long.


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
        with np.load(path, allow_pickle=False) as file:
            facts = json.loads(file["facts"].tobytes())
            check_format(facts["format"], FORMAT, path)
            arrays = {key: file[key] for key in file.files if key != "facts"}
        for migrate in migrations.STEPS[facts["format"] - 1 :]:
            facts, arrays = migrate(facts, arrays)
        return Version(facts, arrays)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if read_history(folder) != history:
            raise Changed from error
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
        kept, size = [], 0
        for age, entry in enumerate(reversed(history)):
            path = self.folder / VERSIONS / entry["file"]
            size += path.stat().st_size if path.is_file() else 0
            is_kept = path.is_file() and (age < LEAST_VERSIONS or (age < MOST_VERSIONS and size <= BUDGET))
            kept.append(entry if is_kept else entry | {"file": ""})
        write_json(self.folder / INDEX, {"history": kept[::-1]})


@contextmanager
def transaction(folder: Path, history: list[Content]) -> Iterator[Transaction]:
    """Lock the folder, and raise `Changed` unless it still has this history."""
    try:
        with locked(folder, PATIENCE):
            if read_history(folder) != history:
                raise Changed
            try:
                yield Transaction(folder)
            finally:
                _remove_unlisted(folder)
    except (NotADirectoryError, IsADirectoryError) as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error
    except OSError as error:
        raise RunError(f"cannot write to {folder}: {error.strerror or error}. The model is as it was") from error


def _remove_unlisted(folder: Path) -> None:
    """These are versions that have aged out, and what a killed process left."""
    listed = {entry["file"] for entry in read_history(folder)}
    for path in (folder / VERSIONS).glob("*"):
        if FILE_NAME.search(path.name) and path.name not in listed:
            path.unlink(missing_ok=True)
