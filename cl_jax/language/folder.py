"""What a language model keeps in its folder.

Each finished task is one change in the history, whose version holds the record of all figures. Under `routed` it also
holds the router, and names a file for each adapter, which is never written again. Under any other method it holds the
one adapter and the method's state. Checkpoints exist only while a task is unfinished.
"""

import shutil
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from cl_jax.data.readers.layouts import NamedColumns
from cl_jax.errors import InputError
from cl_jax.heads.sums import Sums
from cl_jax.language.router import Share
from cl_jax.methods.language.adapter_regmean import Moments
from cl_jax.ops.trees import Params
from cl_jax.pretrained.tokenizer import Example
from cl_jax.storage.checkpoints import Checkpoint, Checkpoints, check_place
from cl_jax.storage.files import Content
from cl_jax.storage.folder import Version, new_entry, open_folder
from cl_jax.storage.migrations import language_versions
from cl_jax.storage.stored_arrays import Arrays, named_arrays

# These begin the names of a file's arrays.
SERVING = "serving"
MOMENTS = "moments"
PROMPT_SUMS = "prompts"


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
        """The settings, the model's identity, and how each source was begun. It is empty before the first."""
        return self._folder.facts

    @property
    def columns(self) -> NamedColumns:
        """The columns that `--text` and `--label` last named."""
        return NamedColumns(*self.facts.get("columns", ()))

    # Reading.

    def history(self) -> list[Content]:
        return self._folder.history or language_versions.implied_history(self._folder)

    def latest(self) -> Checkpoint | None:
        """Return the latest version, as the checkpoint from which a shared adapter's next task starts."""
        if not self._folder.history:
            return language_versions.finished_checkpoint(self._folder)
        facts, arrays = self._folder.read_version(self._folder.history[-1])
        return Checkpoint(arrays, {"serves": True, "record": facts["record"]})

    def finished(self) -> Checkpoint:
        """Return the latest version, which must exist."""
        if latest := self.latest():
            return latest
        raise InputError(f"{self.path} has finished no task yet: run its training command again")

    def unfinished(self) -> Checkpoint | None:
        """Return the checkpoint of a task that was begun after the last change."""
        checkpoint = self.checkpoints.latest()
        if checkpoint is None or checkpoint.record["serves"]:
            return None
        # A kill just after a task's commit leaves that task's checkpoints behind.
        history = self.history()
        learned = history[-1]["sources"] if history else 0
        is_current = len(checkpoint.record["record"]["tasks"]) == learned
        return language_versions.with_current_record(checkpoint) if is_current else None

    def read_arrays(self, file: str, prefix: str = "") -> Arrays:
        return self._folder.read_version({"file": file}, prefix=prefix).arrays

    def read_adapters(self, entry: Content) -> Params:
        """Return the weights of one of a record's `adapters`."""
        return serving_adapters(self.read_arrays(entry["file"], SERVING))

    def read_moments(self, entry: Content) -> dict[str, Moments]:
        by_layer = _by_layer(self.read_arrays(entry["file"], MOMENTS), MOMENTS)
        return {layer: Moments(**arrays) for layer, arrays in by_layer.items()}

    def read_share(self, entry: Content) -> Share:
        arrays = self.read_arrays(entry["file"], PROMPT_SUMS)
        sums = {name.removeprefix(f"{PROMPT_SUMS}/"): array for name, array in arrays.items()}
        return Share(entry["task"], entry["answers"], Sums.from_arrays("shared", sums))

    def kept(self, name: str) -> list[Example]:
        """Return the examples that the first format kept of a source or of the general text, if it did."""
        return [Example(ids, scored) for ids, scored in language_versions.kept_tokens(self._folder, name)]

    # Changing.

    def changing(self, forgets: bool = False) -> AbstractContextManager[None]:
        """Hold the lock, which every method that writes needs."""
        return self._folder.changing(forgets=forgets)

    def record(self, changes: Content) -> None:
        """Change some of the facts."""
        language_versions.adopt_checkpoint(self._folder)
        self._folder.commit("language", self.facts | changes)

    def note_locations(self, locations: dict[str, Content]) -> None:
        """Remember where learned sources lie now, by their fingerprints."""
        if locations:
            begun = self.facts["begun"]
            moved = {key: begun[key] | {"location": location} for key, location in locations.items()}
            self.record({"begun": begun | moved})

    def write_arrays(self, arrays: Arrays) -> str:
        """Write a file, and return its name. It is removed again unless a committed record names it."""
        return self._folder.write_version(Version({}, arrays))

    def write_adapter(self, weights: Params, moments: dict[str, Moments], sums: Sums) -> str:
        """Write a task's own adapter, with the moments of its inputs and its share of the router."""
        return self.write_arrays(named_arrays({SERVING: weights, MOMENTS: moments, PROMPT_SUMS: sums.to_arrays()}))

    def commit_task(self, version: Checkpoint) -> None:
        """Make the last task of the version's record count."""
        task = version.record["record"]["tasks"][-1]
        source = task["name"] if Path(task["name"]).stem == task["task"] else f"{task['name']}, for {task['task']}"
        summary = f"{source}: loss {task['before']['loss']:.3f} before, {task['after'][-1]['loss']:.3f} after"
        self._commit(self._folder.history, version, "learn", summary, examples=task["n_train"])
        self.drop_unfinished()

    def commit_edit(self, version: Checkpoint, summary: str, erases: bool) -> None:
        """Make a version with fewer tasks count. If it `erases`, no older version is kept."""
        self.drop_unfinished()
        history = self._folder.history
        if erases:
            history = [entry | {"file": ""} for entry in history]
        self._commit(history, version, "edit", summary)

    def drop_unfinished(self) -> None:
        language_versions.adopt_checkpoint(self._folder)
        shutil.rmtree(self.checkpoints.folder, ignore_errors=True)

    def take_back_change(self) -> Content:
        """Go back to the version before the last change, and return that change's entry in the history."""
        history = self.history()
        if len(history) < 2 or not history[-2]["file"]:
            raise InputError(f"there is nothing to undo: {self.path} keeps no version from before its last change")
        self._folder.read_version(history[-2])  # A damaged version must not become the model.
        self.drop_unfinished()
        self._folder.commit("language", history=history[:-1])
        return history[-1]

    def _commit(self, history: list[Content], version: Checkpoint, action: str, summary: str, **facts: int) -> None:
        record = version.record["record"]
        file = self._folder.write_version(Version({"record": record}, version.arrays))
        parts = [entry["file"] for entry in record.get("adapters", ())]
        if "prepared" in record:
            parts.append(record["prepared"])
        entry = new_entry(history, action, summary, file=file, parts=parts, sources=len(record["tasks"]), **facts)
        self._folder.commit("language", history=[*history, entry])


def serving_adapters(arrays: Arrays) -> Params:
    """Return the adapters that predict. They are stored as they were deployed, so loading them needs no method."""
    return _by_layer(arrays, SERVING)


def _by_layer(arrays: Arrays, prefix: str) -> dict[str, dict[str, np.ndarray]]:
    by_layer: dict[str, dict[str, np.ndarray]] = {}
    for key, array in arrays.items():
        if key.startswith(f"{prefix}/"):
            _, layer, name = key.split("/")
            by_layer.setdefault(layer, {})[name] = array
    return by_layer
