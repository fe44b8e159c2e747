"""A language model's first format had no history, and kept its model as the checkpoint of the last finished task."""

import datetime

from cl_jax.storage.checkpoints import Checkpoint, Checkpoints
from cl_jax.storage.files import Content
from cl_jax.storage.folder import Folder, Version


def finished_checkpoint(folder: Folder) -> Checkpoint | None:
    """Return the model of a folder that has no history, or None if it has finished no task."""
    return Checkpoints(folder.path / "checkpoints").serving()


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
        history.append(entry | {"examples": task["n_train"], "fingerprint": task["fingerprint"]})
    return history
