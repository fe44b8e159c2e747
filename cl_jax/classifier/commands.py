"""The commands that change a classifier's folder. Each does to the latest version what `Classifier` does in memory."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cl_jax.classifier import store
from cl_jax.classifier.classes import Label
from cl_jax.classifier.config import ClassifierConfig
from cl_jax.classifier.editing import edit_classes, erase_forgotten, forget_sources
from cl_jax.classifier.learning import learn_source, learning_change
from cl_jax.classifier.model import ClassifierModel
from cl_jax.classifier.store import Change, Stored
from cl_jax.classifier.summary import holdings
from cl_jax.data.sources import read_labelled, typed_label
from cl_jax.errors import InputError
from cl_jax.heads import HEAD_SETTINGS

SHARED_MATRIX = (
    "A dropped class is no longer predicted, but its rows remain in a matrix that all classes share. "
    "`forget`, given those rows, removes the rest."
)


class SourceFlags(NamedTuple):
    """How one command's sources differ from those that the folder remembers."""

    label: str | None = None
    encoding: str | None = None
    text: Sequence[str] | None = None


@dataclasses.dataclass
class Messages:
    """What a command has to say: `lines` on what it did, and `notes` on its input."""

    lines: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def clear(self) -> None:
        """Discard what an attempt said, since a change begins again if another process came first."""
        self.lines.clear()
        self.notes.clear()


def learn(path: Path, names: Sequence[str], settings: Mapping[str, Any], dry_run: bool) -> Messages:
    """Learn the sources with these `names`, and begin a classifier if the folder has none."""
    messages = Messages()

    def apply(latest: Stored | None) -> Change | None:
        messages.clear()
        config = store.continued_config(path, latest, settings)
        model = latest.model if latest else None
        _prepare_process(model, config)
        digests_before = model.ledger.digests if model else np.zeros(0, np.uint64)
        sources = []
        for name in names:
            stored, learned, lines = learn_source(model, config, name, name, messages.notes, path)
            model, config = stored
            _check_head_settings(settings, model.head.name)
            messages.lines += lines
            if learned.has_changed_model:
                sources.append(learned.facts(Path(name).name))

        if dry_run:
            inputs = stored.model.inputs
            inputs.uncache("", None, np.setdiff1d(stored.model.ledger.digests, digests_before))
            messages.lines.append(f"This was a dry run, so nothing is stored in {path}.")
            return None
        messages.lines.append(f"{path} now {holdings(stored.model)}")
        if sources:
            return learning_change(stored, sources)
        if latest and config.class_weight != latest.config.class_weight:
            return Change(stored, "edit", f"set the class weight to {config.class_weight or 'none'}")
        return None

    store.change(path, apply)
    return messages


def forget(path: Path, names: Sequence[str], flags: SourceFlags) -> Messages:
    """Remove the examples of these sources from every version."""
    messages = Messages()

    def apply(latest: Stored | None) -> Change:
        messages.clear()
        stored = store.required(path, latest)
        model, config = for_sources(stored, flags)
        sources = [read_labelled(name, name, model.inputs.schema, config.reading, messages.notes)[0] for name in names]
        forgotten = forget_sources(model, sources, messages.notes, partial(store.kept_models, path, config.text))

        def erase(older: ClassifierModel) -> None:
            older.inputs = older.inputs.with_text(config.text)
            erase_forgotten(older, forgotten)

        count = sum(len(source.ids) for source in forgotten)
        messages.lines.append(f"Forgot {count:,} example(s), also in the older versions and the feature cache.")
        messages.lines.append(f"{path} now {holdings(model)}")
        return Change(stored, "forget", f"{count:,} example(s)", erase=erase)

    store.change(path, apply)
    return messages


def edit(path: Path, renames: Sequence[str], drops: Sequence[str]) -> Messages:
    """Rename and drop classes. Each of the `renames` is `OLD=NEW`."""
    messages = Messages()

    def apply(latest: Stored | None) -> Change:
        stored = store.required(path, latest)
        model = stored.model
        new_labels = dict(_split_rename(text, model.classes.names) for text in renames)
        if len(new_labels) < len(renames):
            raise InputError("rename each class once")
        phrases = edit_classes(model, new_labels, drops)
        messages.lines = [f"{phrase[0].upper()}{phrase[1:]}." for phrase in phrases]
        if drops and model.head.sums.kind == "shared":
            messages.lines.append(SHARED_MATRIX)
        messages.lines.append(f"{path} now {holdings(model)}")
        return Change(stored, "edit", "; ".join(phrases))

    store.change(path, apply)
    return messages


def for_sources(stored: Stored, flags: SourceFlags) -> Stored:
    """Get ready to read a command's sources. Return the model, and the config with the command's flags."""
    model = stored.model
    if flags.text and model.inputs.kind != "backbone":
        raise InputError("--text has no effect on a classifier that did not learn from texts")
    config = stored.config.for_source(*flags)
    model.inputs = model.inputs.with_text(config.text)
    _prepare_process(model, config)
    return Stored(model, config)


def _prepare_process(model: ClassifierModel | None, config: ClassifierConfig) -> None:
    """Set JAX up, unless the sources are plain tables. Its import would take longer than the rest of their command."""
    begins_with_table = bool(config.label) and not config.text
    needs_jax = model.inputs.kind == "backbone" if model else not begins_with_table
    if needs_jax:
        from cl_jax.runtime.process import tune_process

        tune_process()


def _check_head_settings(settings: Mapping[str, Any], head: str) -> None:
    for key in settings:
        if key in HEAD_SETTINGS and not key.startswith(f"{head}."):
            raise InputError(f"{key} has no effect on the head {head}: leave it out, or give that --head")


def _split_rename(text: str, class_names: list[str]) -> tuple[Label, Label]:
    """Split `OLD=NEW` after the longest class name that it begins with, since a name may hold an equals sign."""
    spellings = [*class_names, *map(str.strip, class_names)]
    matching = [name for name in spellings if text.startswith(f"{name}=")]
    old = max(matching, key=len, default=text.partition("=")[0])
    new = text[len(old) + 1 :]
    if not new.strip():
        raise InputError(f"--rename takes OLD=NEW, not '{text}'")
    return old, typed_label(new)
