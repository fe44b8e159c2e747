"""What a language model keeps in its folder.

Each finished task is one change in the history, whose version holds the adapters, the method's state and the record of
all scores. Checkpoints exist only while a task is unfinished.
"""

import shutil
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from cl_jax.data.readers.arrays import read_npz
from cl_jax.data.readers.layouts import NamedColumns
from cl_jax.data.readers.limits import Limits
from cl_jax.errors import InputError
from cl_jax.ops.trees import Params
from cl_jax.pretrained.tokenizer import Example
from cl_jax.storage.checkpoints import Checkpoint, Checkpoints, check_place
from cl_jax.storage.disk import write_npz
from cl_jax.storage.files import Content, NewerFormat, check_format, reading
from cl_jax.storage.folder import Version, new_entry, open_folder
from cl_jax.storage.migrations import language_versions

KEPT_FORMAT = 1
SERVING = "serving/"  # The adapters that predict are stored under this prefix.


class LanguageFolder:
    """A folder that holds a language model, or nothing yet."""

    def __init__(self, path: Path) -> None:
        check_place(path)
        self.path = path
        self.checkpoints = Checkpoints(path / "checkpoints")
        self._folder = open_folder(path)
        self._folder.check_can_hold("language")

    @property
    def facts(self) -> Content:
        """The settings, the model's identity, and how each task was begun. It is empty before the first."""
        return self._folder.facts

    @property
    def columns(self) -> NamedColumns:
        """The columns that `--text` and `--label` last named."""
        return NamedColumns(*self.facts.get("columns", ()))

    def history(self) -> list[Content]:
        return self._folder.history or language_versions.implied_history(self._folder)

    def latest(self) -> Checkpoint | None:
        """Return the model after the last finished task, as the checkpoint from which the next task starts."""
        if not self._folder.history:
            return language_versions.finished_checkpoint(self._folder)
        return self._read(self._folder.history[-1])

    def finished(self) -> Checkpoint:
        """Return the latest model, which must exist."""
        if latest := self.latest():
            return latest
        raise InputError(f"{self.path} has finished no task yet: run its training command again")

    def unfinished(self) -> Checkpoint | None:
        """Return the checkpoint of a task that was begun after the last finished one."""
        checkpoint = self.checkpoints.latest()
        if checkpoint is None or checkpoint.record["serves"]:
            return None
        # A kill just after a task's commit leaves that task's checkpoints behind.
        return checkpoint if len(checkpoint.record["record"]["tasks"]) == len(self.history()) else None

    def changing(self) -> AbstractContextManager[None]:
        """Hold the lock, which every method that writes needs."""
        return self._folder.changing()

    def record(self, changes: Content) -> None:
        """Change some of the facts."""
        language_versions.adopt_checkpoint(self._folder)
        self._folder.commit("language", self.facts | changes)

    def commit_task(self, checkpoint: Checkpoint, test: list[Example]) -> None:
        """Make a task count, with the model after it and the examples on which later tasks will report."""
        record = checkpoint.record["record"]
        task = record["tasks"][-1]
        self.keep(task["fingerprint"], test)
        file = self._folder.write_version(Version({"record": record}, checkpoint.arrays))
        summary = f"{task['name']}: loss {task['before']['loss']:.3f} before, {task['after'][-1]['loss']:.3f} after"
        facts = {"file": file, "examples": task["n_train"], "fingerprint": task["fingerprint"]}
        entry = new_entry(self._folder.history, "learn", summary, **facts)
        self._folder.commit("language", history=[*self._folder.history, entry])
        self.drop_unfinished()

    def drop_unfinished(self) -> None:
        language_versions.adopt_checkpoint(self._folder)
        shutil.rmtree(self.checkpoints.folder, ignore_errors=True)

    def take_back_task(self) -> Content:
        """Go back to the model before the last finished task, and return that task's entry in the history."""
        history = self.history()
        if len(history) < 2 or not history[-2]["file"]:
            raise InputError(f"there is nothing to undo: {self.path} keeps no version from before its last change")
        remaining = {task["fingerprint"] for task in self._read(history[-2]).record["record"]["tasks"]}
        self.drop_unfinished()
        self._folder.commit("language", history=history[:-1])
        if history[-1]["fingerprint"] not in remaining:
            self._kept_path(history[-1]["fingerprint"]).unlink(missing_ok=True)
        return history[-1]

    def keep(self, name: str, examples: list[Example]) -> None:
        """Store the tokens of examples that each later task is scored on."""
        arrays = {
            "format": np.array(KEPT_FORMAT),
            "ids": np.concatenate([example.ids for example in examples]),
            "scored": np.concatenate([example.scored for example in examples]),
            "ends": np.cumsum([len(example.ids) for example in examples]),
        }
        write_npz(self._kept_path(name), arrays)

    def kept(self, name: str) -> list[Example]:
        path = self._kept_path(name)
        try:
            with reading(path):
                arrays = read_npz(path, Limits(), ("format", "ids", "scored", "ends"))
            check_format(arrays["format"].item(), KEPT_FORMAT, path)
            edges = arrays["ends"][:-1]
            return list(map(Example, np.split(arrays["ids"], edges), np.split(arrays["scored"], edges)))
        except NewerFormat:
            raise
        except (InputError, KeyError) as error:
            raise InputError(f"{path} is missing or damaged: give the source that it was made from again") from error

    def _read(self, entry: Content) -> Checkpoint:
        facts, arrays = self._folder.read_version(entry)
        return Checkpoint(arrays, {"serves": True, "record": facts["record"]})

    def _kept_path(self, name: str) -> Path:
        return self.path / "kept" / f"{name}.npz"


def serving_adapters(checkpoint: Checkpoint) -> Params:
    """Return the adapters that predict. They are stored as they were deployed, so loading them needs no method."""
    adapters: Params = {}
    for key, array in checkpoint.arrays.items():
        if key.startswith(SERVING):
            layer, factor = key.removeprefix(SERVING).split("/")
            adapters.setdefault(layer, {})[factor] = array
    return adapters
