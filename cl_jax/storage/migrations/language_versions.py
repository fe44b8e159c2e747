"""A language model's first format had no history, and kept its model as the checkpoint of the last finished task.

It also kept the tokens of the test examples and of the general text, and not the places of their sources.
"""

import datetime
import zipfile
from pathlib import PurePath

import numpy as np

from cl_jax.errors import InputError
from cl_jax.storage.checkpoints import Checkpoint, Checkpoints
from cl_jax.storage.files import Content, is_present, reading
from cl_jax.storage.folder import Folder, Version


def finished_checkpoint(folder: Folder) -> Checkpoint | None:
    """Return the model of a folder that has no history, or None if it has finished no task."""
    checkpoint = Checkpoints(folder.path / "checkpoints").serving()
    return checkpoint and with_current_record(checkpoint)


def with_current_record(checkpoint: Checkpoint) -> Checkpoint:
    """Give each task of a first format's record a name, and move its general losses to their places."""
    record = checkpoint.record["record"]
    if "base_loss" in record:
        record["base"] = {"loss": record.pop("base_loss")}
        for task in record["tasks"]:
            task["task"] = PurePath(task["name"]).stem
            task["general"] = {"loss": task.pop("general_loss")}
    return checkpoint


def kept_tokens(folder: Folder, name: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the ids and the scored places of each example that was kept under a name. The user may delete those."""
    path = folder.path / "kept" / f"{name}.npz"
    if not is_present(path):
        return []
    try:
        with reading(path), np.load(path, allow_pickle=False) as arrays:
            edges = arrays["ends"][:-1]
            return list(zip(np.split(arrays["ids"], edges), np.split(arrays["scored"], edges), strict=True))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged: delete it, and its examples are no longer tested") from error


def implied_history(folder: Folder) -> list[Content]:
    """Return an entry for each task of such a folder. All have the time of its last checkpoint."""
    checkpoint = finished_checkpoint(folder)
    return _history(folder, checkpoint) if checkpoint else []


def adopt_checkpoint(folder: Folder) -> None:
    """Make such a folder's checkpoint its first version. The caller holds the lock."""
    checkpoint = None if folder.history else finished_checkpoint(folder)
    if checkpoint is None:
        return
    history = _history(folder, checkpoint)
    history[-1]["file"] = folder.write_version(Version({"record": checkpoint.record["record"]}, checkpoint.arrays))
    folder.commit("language", history=history)


def _history(folder: Folder, checkpoint: Checkpoint) -> list[Content]:
    modified = (folder.path / "checkpoints").stat().st_mtime
    time = datetime.datetime.fromtimestamp(modified, datetime.UTC).isoformat(timespec="seconds")
    history = []
    for number, task in enumerate(checkpoint.record["record"]["tasks"], start=1):
        entry = {"number": number, "time": time, "action": "learn", "summary": task["name"], "file": ""}
        history.append(entry | {"examples": task["n_train"], "sources": number})
    return history
