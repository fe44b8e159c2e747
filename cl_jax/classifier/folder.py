"""A model in a folder: loading it, and changes that happen whole or not at all."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cl_jax.classifier.classes import Classes
from cl_jax.classifier.heads.choosing import restored_head
from cl_jax.classifier.inputs.choosing import restored_inputs
from cl_jax.classifier.ledger import Ledger
from cl_jax.classifier.model import Model
from cl_jax.classifier.options import config_of
from cl_jax.errors import InputError
from cl_jax.files import Content, is_present
from cl_jax.storage.versions import (
    Changed,
    Version,
    new_entry,
    read_history,
    read_version,
    remove_leftovers,
    transaction,
)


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


def load_with_history(folder: Path) -> tuple[Stored, list[Content]]:
    """Return the latest version, and the history that led to it."""
    remove_leftovers(folder)
    while True:
        with suppress(Changed):
            history = read_history(folder)
            if stored := _latest(folder, history):
                return stored, history
            raise no_classifier(folder)


def latest_file(history: list[Content]) -> str:
    """Return the name of the latest version's file, which no other version has. An empty history has none."""
    return history[-1]["file"] if history else ""


def has_forgotten(history: list[Content]) -> bool:
    """Return whether the model ever forgot examples, which a copy of it elsewhere may still hold."""
    return any(entry["action"] == "forget" or entry.get("has_forgotten") for entry in history)


def change(folder: Path, apply: Callable[[Stored | None], Change | None]) -> None:
    """Apply a change to the latest version. If another process changes the folder first, apply it to that result."""
    remove_leftovers(folder)
    while True:
        with suppress(Changed):
            history = read_history(folder)
            stored = _latest(folder, history)
            converted = _version(stored, copied=True) if stored and not history else None
            if done := apply(stored):
                _commit(folder, history, done, converted)
            return


def replace(folder: Path, done: Change, based_on: str | None) -> str:
    """Make a model the latest version, and return its file's name.

    `based_on` is the folder's `latest_file` when the model last came from it or went to it, or None if it never did.
    """
    remove_leftovers(folder)
    while True:
        history = read_history(folder)
        if history and based_on not in (None, latest_file(history)):
            raise InputError(
                f"{folder} has changed since this model was loaded from it or saved to it, and saving would lose that "
                "change. Load it again and repeat yours, or save to another folder"
            )
        with suppress(Changed):
            return _commit(folder, history, done, None)


def undo(folder: Path, past_forget: bool) -> Content:
    """Go back to the version before the last change, and return that change's entry."""
    remove_leftovers(folder)
    while True:
        history = read_history(folder)
        changes = [entry for entry in history if entry["action"] != "forget"]
        if not history:
            raise InputError(f"{folder} holds no classifier with a change to undo")
        if len(changes) < 2 or not history[(last := history.index(changes[-1])) - 1]["file"]:
            raise InputError(f"there is nothing to undo: {folder} keeps no version from before its last change")
        if history[-1]["action"] == "forget" and not past_forget:
            raise InputError(
                "forget cannot be undone, since it has erased the rows from every version: learn them again. To keep "
                f"them forgotten and take back the change before ({history[last]['summary']}), give --past-forget"
            )
        with suppress(Changed), transaction(folder, history) as writer:
            previous = _stored(read_version(folder, history, history[last - 1])).model
            with suppress(InputError):  # Going back is also the way out of a version that is damaged.
                undone = _stored(read_version(folder, history, history[-1])).model
                uncache_removed(undone.ledger.digests, previous)
            # The forgets that came after it stay, and the last of them now stands for the version before.
            restored = {key: history[last - 1].get(key) for key in ("file", "examples", "classes")}
            *earlier, latest = [history[last - 1], *history[last + 1 :]]
            kept = [*(entry | {"file": ""} for entry in earlier), latest | restored]
            writer.commit([*history[: last - 1], *kept])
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
    if is_present(folder / "run.json"):
        return InputError(
            f"{folder} holds an experiment, which cannot do that. `learn NEW_FOLDER DATA` makes a classifier"
        )
    return InputError(f"{folder} holds no classifier: begin one with `learn {folder} DATA`")


def _commit(folder: Path, history: list[Content], done: Change, converted: Version | None) -> str:
    """Store the change, and return the name of the new version's file."""
    with transaction(folder, history, forgets=bool(done.erase) or done.erases_history) as writer:
        entries = [dict(entry) for entry in history]
        if converted and not done.erase:
            entries.append(
                new_entry(entries, "convert", "took over an experiment's sums") | {"file": writer.write(converted)}
            )
        for entry in (entry for entry in entries if entry["file"]):
            if done.erases_history:
                entry["file"] = ""
            elif done.erase:
                older = _stored(read_version(folder, history, entry))
                done.erase(older.model)
                entry |= {"file": writer.write(_version(older))} | _sizes(older.model)
        entry = new_entry(entries, done.action, done.summary, **_sizes(done.stored.model), **done.facts)
        file = writer.write(_version(done.stored))
        writer.commit([*entries, entry | {"file": file}])
    return file


def _sizes(model: Model) -> Content:
    return {"examples": model.examples, "classes": len(model.classes.predicted)}


def _latest(folder: Path, history: list[Content]) -> Stored | None:
    if history:
        return _stored(read_version(folder, history, history[-1]))
    if not is_present(folder / "run.json"):
        return None
    from cl_jax.classifier.from_experiment import converted

    if not (parts := converted(folder)):
        raise no_classifier(folder)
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
