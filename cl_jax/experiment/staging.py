"""Continuing an experiment whole or not at all.

The work happens in a copy inside the folder. Its files are links, which costs nothing, since no stored file is ever
changed in place. Renaming the copy decides that it counts; its contents are then moved up, by whoever comes next if
this process is killed.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from cl_jax.errors import RunError
from cl_jax.storage.checkpoints import Checkpoints
from cl_jax.storage.files import is_present, listed, read_json, rename, write_json
from cl_jax.storage.folder import Changed, open_folder

DRAFT, DONE, NOTE = ".learning", ".learned", ".note.json"


def staged(folder: Path, learned: int, purpose: list[object]) -> Path:
    """Return the copy, with its first `learned` tasks. One that was begun for the same `purpose` is resumed."""
    draft, note = (
        folder / DRAFT,
        {"from": open_folder(folder).facts["sources"], "for": purpose},
    )
    with suppress(ValueError):
        if note.items() <= read_json(draft / NOTE).items():
            return draft
    shutil.rmtree(draft, ignore_errors=True)
    try:
        shutil.copytree(folder, draft, ignore=shutil.ignore_patterns(".l*", "tensorboard"), copy_function=_link)
        _drop_unfinished(draft, learned)
        write_json(draft / NOTE, note)
    except OSError as error:
        raise RunError(f"cannot write to {folder}: {error.strerror or error}") from error
    return draft


def discard(folder: Path) -> None:
    shutil.rmtree(folder / DRAFT, ignore_errors=True)


def commit(folder: Path) -> None:
    """The caller holds the folder's lock."""
    try:
        rename(folder / DRAFT, folder / DONE)
        _move_up(folder)
    except OSError as error:
        raise RunError(f"cannot write to {folder}: {error.strerror}. Fix that, and run the same command") from error


def finish_commit(folder: Path) -> None:
    """Complete what a killed process had decided."""
    if is_present(folder / DONE):
        with suppress(Changed), open_folder(folder).changing(patience=60):
            _move_up(folder)


def _move_up(folder: Path) -> None:
    done = folder / DONE
    for path in listed(done):
        if path.name.startswith("."):
            continue
        if path.is_dir() and is_present(folder / path.name):
            rename(folder / path.name, done / f".old-{path.name}")
        rename(path, folder / path.name)
    shutil.rmtree(done, ignore_errors=True)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Some file systems have no links.
        shutil.copy2(source, target)


def _drop_unfinished(draft: Path, learned: int) -> None:
    """Leave out the sources that another command began and never finished."""
    folder = open_folder(draft)
    manifest = folder.facts
    if len(manifest["sources"]) == learned:
        return
    tasks = {seed: own[:learned] for seed, own in manifest["tasks"].items()}
    folder.commit("experiment", manifest | {"sources": manifest["sources"][:learned], "tasks": tasks})
    for place in draft.glob("checkpoints/**/seed-*"):
        Checkpoints(place).keep_finished()
    for index in range(learned, len(manifest["sources"])):
        (draft / "kept" / f"source-{index}.npz").unlink(missing_ok=True)
