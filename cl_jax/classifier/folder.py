"""A model in a folder: loading it, and changes that happen whole or not at all."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cl_jax.classifier.classes import Classes
from cl_jax.classifier.inputs.choosing import restored_inputs
from cl_jax.classifier.ledger import Ledger
from cl_jax.classifier.model import Model
from cl_jax.classifier.options import config_of
from cl_jax.errors import InputError
from cl_jax.heads.choosing import restored_head
from cl_jax.storage.files import Content
from cl_jax.storage.folder import Changed, Folder, Version, new_entry, open_folder
from cl_jax.storage.migrations.classifier import STEPS

PATIENCE = 600  # A change waits so many seconds for another process.


class Stored(NamedTuple):
    model: Model
    options: Content  # These are the estimator's parameters, with the `label` column among its settings.


class Change(NamedTuple):
    """What was done to a model, for its history."""

    stored: Stored
    action: str
    summary: str
    facts: Content = {}  # noqa: RUF012
    erase: Callable[[Model], None] | None = None  # It removes forgotten rows from an older version.
    erases_history: bool = False


def load(folder: Path) -> Stored:
    return load_with_history(folder)[0]


def load_with_history(path: Path) -> tuple[Stored, list[Content]]:
    """Return the latest version, and the history that led to it."""
    while True:
        with suppress(Changed):
            folder = _open(path)
            if stored := _latest(folder):
                return stored, folder.history
            raise no_classifier(path)


def latest_file(history: list[Content]) -> str:
    """Return the name of the latest version's file, which no other version has. An empty history has none."""
    return history[-1]["file"] if history else ""


def has_forgotten(history: list[Content]) -> bool:
    """Return whether the model ever forgot examples, which a copy of it elsewhere may still hold."""
    return any(entry["action"] == "forget" or entry.get("has_forgotten") for entry in history)


def change(path: Path, apply: Callable[[Stored | None], Change | None]) -> None:
    """Apply a change to the latest version. If another process changes the folder first, apply it to that result."""
    while True:
        with suppress(Changed):
            folder = _open(path)
            stored = _latest(folder)
            converted = _version(stored, copied=True) if stored and not folder.history else None
            if done := apply(stored):
                _commit(folder, done, converted)
            return


def replace(path: Path, done: Change, based_on: str | None) -> str:
    """Make a model the latest version, and return its file's name.

    `based_on` is the folder's `latest_file` when the model last came from it or went to it, or None if it never did.
    """
    while True:
        folder = _open(path)
        if folder.history and based_on not in (None, latest_file(folder.history)):
            raise InputError(
                f"{path} has changed since this model was loaded from it or saved to it, and saving would lose that "
                "change. Load it again and repeat yours, or save to another folder"
            )
        with suppress(Changed):
            return _commit(folder, done, None)


def undo(path: Path, past_forget: bool) -> Content:
    """Go back to the version before the last change, and return that change's entry."""
    while True:
        folder = _open(path)
        history = folder.history
        changes = [entry for entry in history if entry["action"] != "forget"]
        if not history:
            raise InputError(f"{path} holds no classifier with a change to undo")
        if len(changes) < 2 or not history[(last := history.index(changes[-1])) - 1]["file"]:
            raise InputError(f"there is nothing to undo: {path} keeps no version from before its last change")
        if history[-1]["action"] == "forget" and not past_forget:
            raise InputError(
                "forget cannot be undone, since it has erased the rows from every version: learn them again. To keep "
                f"them forgotten and take back the change before ({history[last]['summary']}), give --past-forget"
            )
        with suppress(Changed), folder.changing(PATIENCE):
            previous = _read(folder, history[last - 1]).model
            with suppress(InputError):  # Going back is also the way out of a version that is damaged.
                uncache_removed(_read(folder, history[-1]).model.ledger.digests, previous)
            # The forgets that came after it stay, and the last of them now stands for the version before.
            restored = {key: history[last - 1].get(key) for key in ("file", "examples", "classes")}
            *earlier, latest = [history[last - 1], *history[last + 1 :]]
            kept = [*(entry | {"file": ""} for entry in earlier), latest | restored]
            folder.commit("classifier", history=[*history[: last - 1], *kept])
            return history[last]


def forget_examples(model: Model, name: str, x: Any, labels: Any, notes: list[str]) -> Ledger:
    """Remove examples from a model and from the feature cache, and return their entries.

    The cache loses them even if the model refuses, since a change that failed or was replaced may have left them there.
    """
    try:
        return model.forget(name, x, labels, notes)
    finally:
        if model.inputs.kind == "backbone":
            model.inputs.uncache(name, x, model.inputs.read(name, x, [], "forget").digests())


def uncache_removed(digests: np.ndarray, model: Model) -> None:
    """Erase the cached features of those among the `digests` that the model does not hold."""
    if len(removed := np.setdiff1d(digests, model.ledger.digests)):
        model.inputs.uncache("", None, removed)


def no_classifier(folder: Path) -> InputError:
    if open_folder(folder).product == "experiment":
        return InputError(
            f"{folder} holds an experiment, which cannot do that. `learn NEW_FOLDER DATA` makes a classifier"
        )
    return InputError(f"{folder} holds no classifier: begin one with `learn {folder} DATA`")


def _open(path: Path) -> Folder:
    """Open a folder that holds a classifier, an experiment that may become one, or nothing."""
    folder = open_folder(path)
    if folder.product != "experiment":
        folder.check_can_hold("classifier")
    folder.remove_leftovers()
    return folder


def _read(folder: Folder, entry: Content) -> Stored:
    return _stored(folder.read_version(entry, STEPS))


def _commit(folder: Folder, done: Change, converted: Version | None) -> str:
    """Store the change, and return the name of the new version's file."""
    with folder.changing(PATIENCE, forgets=bool(done.erase) or done.erases_history):
        entries = [dict(entry) for entry in folder.history]
        if converted and not done.erase:
            file = folder.write_version(converted, STEPS)
            entries.append(new_entry(entries, "convert", "took over an experiment's sums", file=file))
        for entry in (entry for entry in entries if entry["file"]):
            if done.erases_history:
                entry["file"] = ""
            elif done.erase:
                older = _read(folder, entry)
                done.erase(older.model)
                entry |= {"file": folder.write_version(_version(older), STEPS)} | _sizes(older.model)
        file = folder.write_version(_version(done.stored), STEPS)
        entry = new_entry(entries, done.action, done.summary, file=file, **_sizes(done.stored.model), **done.facts)
        folder.commit("classifier", facts={}, history=[*entries, entry])
    return file


def _sizes(model: Model) -> Content:
    return {"examples": model.examples, "classes": len(model.classes.predicted)}


def _latest(folder: Folder) -> Stored | None:
    if folder.product == "classifier":
        return _read(folder, folder.history[-1])
    if not folder.product:
        return None
    from cl_jax.classifier.from_experiment import converted

    if not (parts := converted(folder.path)):
        raise no_classifier(folder.path)
    return Stored(*parts)


def _version(stored: Stored, copied: bool = False) -> Version:
    model = stored.model
    (head, head_arrays), (inputs, input_arrays) = model.head.stored(), model.inputs.stored()
    facts = {"options": stored.options, "classes": model.classes, "merges_names": model.merges_names}
    parts = {
        "head": head_arrays | model.head.sums.to_arrays(),
        "inputs": input_arrays,
        "ledger": model.ledger._asdict(),
    }
    arrays = {
        f"{part}/{key}": np.array(x, copy=copied or None) for part, own in parts.items() for key, x in own.items()
    }
    facts |= {"head": [model.head.name, head], "inputs": [model.inputs.kind, inputs]}
    return Version(facts, arrays | {"novelties": model.novelties})


def _stored(version: Version) -> Stored:
    def part(name: str) -> dict[str, Any]:
        return {key.removeprefix(f"{name}/"): x for key, x in version.arrays.items() if key.startswith(f"{name}/")}

    facts = version.facts
    inputs, head = restored_inputs(*facts["inputs"], part("inputs")), restored_head(*facts["head"], part("head"))  # type: ignore[call-arg]
    inputs = inputs.with_text(config_of(facts["options"]).text)
    classes, ledger = Classes(*map(tuple, facts["classes"])), Ledger(**part("ledger"))
    return Stored(
        Model(inputs, head, classes, ledger, version.arrays["novelties"], facts["merges_names"]), facts["options"]
    )
