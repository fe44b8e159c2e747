"""A classifier in its folder: loading it, and changes that happen whole or not at all.

Each function begins again if another process changes the folder first.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cl_jax.classifier.classes import Classes
from cl_jax.classifier.config import SETTINGS, ClassifierConfig
from cl_jax.classifier.ledger import Ledger
from cl_jax.classifier.model import ClassifierModel
from cl_jax.config.parsing import describe_changes
from cl_jax.data.preprocessing.factory import restored_preprocessor
from cl_jax.data.sources import Labelled
from cl_jax.errors import InputError
from cl_jax.heads import restored_head
from cl_jax.storage.files import Content
from cl_jax.storage.folder import Arrays, Changed, Folder, Version, new_entry, open_folder
from cl_jax.storage.migrations import classifier as migrations

PATIENCE = 600  # A change waits so many seconds for another process.
CANNOT_UNDO_FORGET = "forget cannot be undone, since it has erased the rows from every version: learn them again"


class Stored(NamedTuple):
    """What one version holds."""

    model: ClassifierModel
    config: ClassifierConfig


@dataclasses.dataclass(frozen=True)
class Change:
    """A new version, and what becomes of the older ones.

    Attributes:
        stored: the new version.
        action: the command, for the history.
        summary: what it did, for the history.
        facts: whatever else its entry in the history holds.
        erase: a function that removes forgotten examples from an older version.
        removes_older: whether all older versions are deleted.
    """

    stored: Stored
    action: str
    summary: str
    facts: Content = dataclasses.field(default_factory=dict)
    erase: Callable[[ClassifierModel], None] | None = None
    removes_older: bool = False


def load(path: Path) -> Stored:
    """Return the latest version."""
    return load_with_history(path)[0]


def load_with_history(path: Path) -> tuple[Stored, list[Content]]:
    """Return the latest version, and the history that led to it."""
    while True:
        with suppress(Changed):
            folder = _open(path)
            return required(path, _latest(folder)), folder.history


def read_history(path: Path) -> list[Content]:
    """Return the changes, oldest first, without reading any version."""
    folder = _open(path)
    if not folder.product:
        raise _no_classifier(path)
    return folder.history


def kept_models(path: Path, text: str) -> Iterator[ClassifierModel]:
    """Yield each version that the folder keeps, the newest first. They take a table's texts from the column `text`."""
    folder = open_folder(path)
    if folder.product != "classifier":
        return
    for entry in reversed(folder.history):
        if entry["file"]:
            model = _read(folder, entry).model
            model.inputs = model.inputs.with_text(text)
            yield model


def required(path: Path, stored: Stored | None) -> Stored:
    """Return the version that a change was given, or refuse a folder that holds none."""
    if stored is None:
        raise _no_classifier(path)
    return stored


def latest_file(history: list[Content]) -> str:
    """Return the name of the latest version's file, which no other version has. An empty history has none."""
    return history[-1]["file"] if history else ""


def has_forgotten(history: list[Content]) -> bool:
    """Return whether the model ever forgot examples, which a copy of it elsewhere may still hold."""
    return any(entry["action"] == "forget" or entry.get("has_forgotten") for entry in history)


def continued_config(path: Path, stored: Stored | None, settings: Mapping[str, Any]) -> ClassifierConfig:
    """Return the stored config with a command's `settings`, and refuse any that would change the features.

    The column of texts may change, and the stored model then reads the new one.
    """
    if stored is None:
        return ClassifierConfig.of(settings)
    model = stored.model
    config = stored.config.changed(settings)
    # The config does not name a head or a backbone that the first examples picked.
    old = stored.config.flat() | {"head": model.head.name, "backbone": getattr(model.inputs, "name", "")}
    may_change = {"class_weight", *(key for key, declared in SETTINGS.items() if declared.per_source)}
    if model.inputs.kind == "backbone":
        may_change.add("text")
    fixed = {key: value for key, value in config.flat().items() if key in settings and key not in may_change}
    if changes := describe_changes(old, fixed):
        raise InputError(f"{path} holds a classifier with other settings: {changes}. Use another folder")
    model.inputs = model.inputs.with_text(config.text)
    return config


def change(path: Path, apply: Callable[[Stored | None], Change | None]) -> None:
    """Apply a change to the latest version, or to None in a new folder, and store it unless `apply` returns None."""
    while True:
        with suppress(Changed):
            folder = _open(path)
            if result := apply(_latest(folder)):
                _commit(folder, result)
            return


def replace(path: Path, replacement: Change, based_on: str | None) -> str:
    """Make a model the latest version, and return its file's name.

    `based_on` is the folder's `latest_file` when the model last came from it or went to it, or None if it never did.
    """
    while True:
        folder = _open(path)
        if _has_changed(folder, based_on):
            raise InputError(
                f"{path} has changed since this model was loaded from it or saved to it, and saving would lose that "
                "change. Load it again and repeat yours, or save to another folder"
            )
        with suppress(Changed):
            return _commit(folder, replacement)


def undo(path: Path, past_forget: bool, based_on: str | None = None) -> Content:
    """Go back to the version before the last change, and return that change's entry. `based_on` is as in `replace`."""
    while True:
        folder = _open(path)
        if _has_changed(folder, based_on):
            raise InputError(
                f"{path} has changed since this model was loaded from it or saved to it, and undo would take back "
                "that change. Load it again"
            )
        history = folder.history
        position = _change_to_undo(folder, past_forget)
        with suppress(Changed), folder.changing(PATIENCE):
            previous = _read(folder, history[position - 1]).model
            with suppress(InputError):  # Going back is also the way out of a version that is damaged.
                uncache_removed(_read(folder, history[-1]).model.ledger.digests, previous)
            folder.commit("classifier", history=_history_without(history, position))
            return history[position]


def uncache_removed(digests: np.ndarray, model: ClassifierModel) -> None:
    """Erase the cached features of those among the `digests` that the model does not hold."""
    removed = np.setdiff1d(digests, model.ledger.digests)
    if len(removed):
        model.inputs.uncache("", None, removed)


def repeats_unrecorded(path: Path, model: ClassifierModel, source: Labelled) -> bool:
    """Return whether the model has learned this source, although its ledger has no entries for it."""
    if not model.unrecorded:
        return False

    def compute_features() -> np.ndarray:
        examples = model.inputs.read(source.name, source.x, [], "learn")
        return examples.features(np.arange(examples.size))

    return migrations.was_learned_unrecorded(path, compute_features)


def refuse_unrecorded_repeat(path: Path, model: ClassifierModel, source: Labelled) -> None:
    """Refuse a source whose examples would count twice."""
    if repeats_unrecorded(path, model, source):
        raise InputError(migrations.UNRECORDED_SOURCE.format(source=source.name, folder=path))


def _open(path: Path) -> Folder:
    """Open a folder that holds a classifier or nothing."""
    folder = open_folder(path)
    if folder.product != "experiment":
        folder.check_can_hold("classifier")
    elif not migrations.can_convert(path):
        raise InputError(
            f"{path} holds an experiment, which cannot do that. `learn NEW_FOLDER DATA` makes a classifier"
        )
    folder.remove_leftovers()
    return folder


def _no_classifier(path: Path) -> InputError:
    return InputError(f"{path} holds no classifier: begin one with `learn {path} DATA`")


def _has_changed(folder: Folder, based_on: str | None) -> bool:
    return bool(folder.history) and based_on not in (None, latest_file(folder.history))


def _change_to_undo(folder: Folder, past_forget: bool) -> int:
    """Return the position in the history of the last change that is no forget, or refuse to undo it."""
    history = folder.history
    if not history:
        raise InputError(f"{folder.path} holds no classifier with a change to undo")
    positions = [position for position, entry in enumerate(history) if entry["action"] != "forget"]
    if len(positions) < 2 or not history[positions[-1] - 1]["file"]:
        raise InputError(f"there is nothing to undo: {folder.path} keeps no version from before its last change")
    if history[-1]["action"] == "forget" and not past_forget:
        raise InputError(
            f"{CANNOT_UNDO_FORGET}. To keep them forgotten and take back the change before "
            f"({history[positions[-1]]['summary']}), give --past-forget"
        )
    return positions[-1]


def _history_without(history: list[Content], position: int) -> list[Content]:
    """Remove one change. Any forgets after it stay, and the last of them stands for the version before that change."""
    previous = history[position - 1]
    tail = [entry | {"file": ""} for entry in (previous, *history[position + 1 :])]
    tail[-1] |= {key: previous.get(key) for key in ("file", "examples", "classes")}
    return history[: position - 1] + tail


def _commit(folder: Folder, change: Change) -> str:
    """Store the change, and return the name of the new version's file."""
    with folder.changing(PATIENCE, forgets=bool(change.erase) or change.removes_older):
        history = [_after_change(folder, entry, change) for entry in migrations.history_to_extend(folder)]
        written = _write(folder, change.stored)
        history.append(new_entry(history, change.action, change.summary, **written, **change.facts))
        folder.commit("classifier", facts={}, history=history)
    return written["file"]


def _after_change(folder: Folder, entry: Content, change: Change) -> Content:
    """Return an older entry, after its version has lost what the change forgets."""
    if change.removes_older:
        return entry | {"file": ""}
    if change.erase and entry["file"]:
        older = _read(folder, entry)
        change.erase(older.model)
        return entry | _write(folder, older)
    return entry


def _latest(folder: Folder) -> Stored | None:
    return _from_version(migrations.latest_version(folder)) if folder.product else None


def _read(folder: Folder, entry: Content) -> Stored:
    return _from_version(folder.read_version(entry, migrations.STEPS))


def _write(folder: Folder, stored: Stored) -> Content:
    """Write a version, and return what its entry in the history says of it."""
    file = folder.write_version(_to_version(stored), migrations.STEPS)
    return {"file": file, "examples": stored.model.examples, "classes": len(stored.model.classes.predicted)}


def _to_version(stored: Stored) -> Version:
    model = stored.model
    head_facts, head_arrays = model.head.stored()
    input_facts, input_arrays = model.inputs.stored()
    facts = {
        "options": stored.config.parameters(),
        "classes": model.classes,
        "merges_names": model.merges_names,
        "head": [model.head.name, head_facts],
        "inputs": [model.inputs.kind, input_facts],
    }
    arrays = {"novelties": model.novelties, "hits": model.hits}
    arrays |= _with_prefix("head/", head_arrays | model.head.sums.to_arrays())
    arrays |= _with_prefix("inputs/", input_arrays)
    arrays |= _with_prefix("ledger/", model.ledger._asdict())
    return Version(facts, arrays)


def _from_version(version: Version) -> Stored:
    facts, arrays = version
    config = ClassifierConfig.from_parameters(facts["options"])
    head_name, head_facts = facts["head"]
    input_kind, input_facts = facts["inputs"]
    labels, dropped = facts["classes"]
    model = ClassifierModel(
        inputs=restored_preprocessor(input_kind, input_facts, _under("inputs/", arrays)).with_text(config.text),
        head=restored_head(head_name, head_facts, _under("head/", arrays)),
        classes=Classes(tuple(labels), tuple(dropped)),
        ledger=Ledger(**_under("ledger/", arrays)),
        novelties=arrays["novelties"],
        hits=arrays["hits"],
        merges_names=facts["merges_names"],
    )
    return Stored(model, config)


def _with_prefix(prefix: str, arrays: Mapping[str, Any]) -> Arrays:
    return {prefix + key: np.asarray(array) for key, array in arrays.items()}


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}
