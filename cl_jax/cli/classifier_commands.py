"""The commands that change a classifier: `learn`, `forget`, `edit` and `undo`, and its `history`."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cl_jax.classifier import folder
from cl_jax.classifier.classes import Label
from cl_jax.classifier.folder import Change, Stored
from cl_jax.classifier.from_experiment import can_convert
from cl_jax.classifier.heads.settings import HEAD_SETTINGS
from cl_jax.classifier.learning import learn_source, with_options
from cl_jax.classifier.model import Model
from cl_jax.classifier.options import config_of
from cl_jax.classifier.sources import read_labelled, typed_label
from cl_jax.cli.arguments import refuse_flags, with_settings
from cl_jax.config.parsing import check_local
from cl_jax.config.schema import GENERAL, Config
from cl_jax.config.setting import Settings
from cl_jax.data.readers.tables import is_table
from cl_jax.errors import InputError
from cl_jax.report.tables import Number, Table
from cl_jax.report.terminal import printable
from cl_jax.storage.folder import open_folder

log = logging.getLogger("cl_jax")


def prepare_process(uses_jax: bool) -> None:
    """A table needs no JAX, whose import would take longer than the rest of the command."""
    if uses_jax:
        from cl_jax.cli.process import tune_process

        tune_process()


def check_reading_flags(options: argparse.Namespace, sources: Sequence[str | Path]) -> None:
    """Refuse the flags that say how to read a table, if no source is a table."""
    if not any(map(is_table, sources)):
        refuse_flags(options, f"{sources[0]}, which is not a table", "encoding", "text")


def with_text_flag(options: argparse.Namespace, stored: Stored) -> Config:
    """Return how this command reads its sources, and let the model take its texts from the columns of `--text`."""
    if stored.model.inputs.kind != "backbone":
        refuse_flags(options, "a classifier that did not learn from texts", "text")
    label = getattr(options, "label", None)
    config = config_of(stored.options, label=label, encoding=options.encoding, text=options.text)
    stored.model.inputs = stored.model.inputs.with_text(config.text)
    return config


def learn(options: argparse.Namespace) -> None:
    check_local("the folder", str(options.run))
    check_reading_flags(options, options.sources)
    flags = {key: getattr(options, key) for key in ("backbone", "head", "class_weight")}
    flags["text"] = options.text and GENERAL["text"].parse("text", options.text)
    if open_folder(options.run).product == "experiment" and not can_convert(options.run):
        from cl_jax.cli.learn_run import learn_task

        return learn_task(options, flags | options.settings)
    if options.method or options.model or options.augment:
        raise InputError("--method, --model and --augment are for an experiment's own code; a classifier takes --head")
    settings = with_settings(options, {key: value for key in ("label", "encoding") if (value := getattr(options, key))})
    lines: list[str] = []
    notes: list[str] = []

    def apply(stored: Stored | None) -> Change | None:
        lines.clear()
        notes.clear()
        chosen = with_options(options.run, stored, flags, settings)
        model = stored.model if stored else None
        known_digests = model.ledger.digests if model else np.zeros(0, np.uint64)
        prepare_process(model.inputs.kind == "backbone" if model else bool(chosen["text"] or not settings.get("label")))
        sources = []
        for name in options.sources:
            model, learned, said = learn_source(options.run, name, name, model, chosen, notes)
            _check_head_settings(settings, model.head.name)
            lines.extend(said)
            if learned.added or learned.moved:
                sources.append(learned.facts(Path(name).name))
        assert model
        if options.dry_run:
            model.inputs.uncache("", None, np.setdiff1d(model.ledger.digests, known_digests))
            lines.append(f"This was a dry run, so nothing is stored in {options.run}.")
            return None
        lines.append(_holds(options.run, model))
        if sources:
            summary = "; ".join(f"{source['name']}: {source['summary']}" for source in sources)
            return Change(Stored(model, chosen), "learn", summary, {"sources": sources})
        if stored and chosen["class_weight"] != stored.options["class_weight"]:
            return Change(Stored(model, chosen), "edit", f"set the class weight to {options.class_weight}")
        return None

    folder.change(options.run, apply)
    return _print(lines, notes)


def forget(options: argparse.Namespace) -> None:
    check_reading_flags(options, options.sources)
    lines: list[str] = []
    notes: list[str] = []

    def apply(latest: Stored | None) -> Change:
        stored = _required(options.run, latest)
        model = stored.model
        prepare_process(model.inputs.kind == "backbone")
        config = with_text_flag(options, stored)
        removed = []
        for name in options.sources:
            source, _ = read_labelled(name, name, model, config, notes)
            removed.append((name, source.x, folder.forget_examples(model, *source, notes)))

        def erase(older: Model) -> None:
            older.inputs = older.inputs.with_text(config.text)
            for name, x, entries in removed:
                older.forget_entries(name, x, entries)

        count = sum(len(entries.digests) for _, _, entries in removed)
        lines[:] = [f"Forgot {count:,} example(s), also in the older versions and the feature cache."]
        lines.append(_holds(options.run, model))
        return Change(stored, "forget", f"{count:,} example(s)", erase=erase)

    folder.change(options.run, apply)
    _print(lines, notes)


def edit(options: argparse.Namespace) -> None:
    if not options.rename and not options.drop:
        raise InputError("edit needs --rename OLD=NEW or --drop CLASS")
    lines = list[str]()

    def apply(stored: Stored | None) -> Change:
        model, own = _required(options.run, stored)
        pairs = [_renaming(text, model.classes.names) for text in options.rename]
        if len(dict(pairs)) < len(pairs):
            raise InputError("rename each class once")
        dropped = [model.classes.labels[model.classes.place(name)] for name in options.drop]
        if both := {model.classes.labels[model.classes.place(old)] for old, _ in pairs} & {*dropped}:
            raise InputError(f"'{min(map(str, both))}' cannot be both renamed and dropped")
        if dropped:
            digests = model.ledger.digests
            model.drop(dropped)
            folder.uncache_removed(digests, model)
        before = len(model.classes.predicted)
        model.rename(dict(pairs))
        done = [*(f"renamed '{old}' to '{new}'" for old, new in pairs), *(f"dropped '{name}'" for name in dropped)]
        merged = before - len(model.classes.predicted)
        done += [f"{merged} class(es) merged into another"] * bool(merged)
        lines[:] = [f"{text[0].upper()}{text[1:]}." for text in done]
        if dropped and model.head.sums.kind == "shared":
            lines.append(
                "A dropped class is no longer predicted, but its rows remain in a matrix that all classes share. "
                "`forget`, given those rows, removes the rest."
            )
        lines.append(_holds(options.run, model))
        return Change(Stored(model, own), "edit", "; ".join(done))

    folder.change(options.run, apply)
    _print(lines, [])


def undo(options: argparse.Namespace) -> None:
    entry = folder.undo(options.run, options.past_forget)
    _print([f"Took back change {entry['number']}, {entry['action']}: {entry['summary']}."], [])


def print_history(options: argparse.Namespace) -> None:
    open_folder(options.run).remove_leftovers()
    if not (history := open_folder(options.run).history):
        if not can_convert(options.run):
            raise folder.no_classifier(options.run)
        return print(f"{options.run} was stored by an experiment. Its history begins with its next change.")
    rows: list[list[str | Number]] = [
        [
            str(entry["number"]),
            entry["time"].replace("T", " ").removesuffix("+00:00"),
            entry["action"],
            *(
                Number(float("nan") if entry.get(key) is None else entry[key], digits=0)
                for key in ("examples", "classes")
            ),
            "yes" if entry["file"] else "no",
            entry["summary"],
        ]
        for entry in history
    ]
    return print(Table(["", "time (UTC)", "change", "examples", "classes", "kept", "what"], rows).text())


def _check_head_settings(settings: Settings, head: str) -> None:
    for key in settings:
        if key in HEAD_SETTINGS and not key.startswith(f"{head}."):
            raise InputError(f"{key} has no effect on the head {head}: leave it out, or give that --head")


def _required(path: Path, stored: Stored | None) -> Stored:
    if not stored:
        raise folder.no_classifier(path)
    return stored


def _renaming(text: str, names: list[str]) -> tuple[str, Label]:
    """A class's own name may hold an equals sign."""
    spellings = [*names, *map(str.strip, names)]
    old = max((name for name in spellings if text.startswith(f"{name}=")), key=len, default=text.partition("=")[0])
    if "=" not in text or not text[len(old) + 1 :].strip():
        raise InputError(f"--rename takes OLD=NEW, not '{text}'")
    return old, typed_label(text[len(old) + 1 :])


def _holds(path: Path, model: Model) -> str:
    return f"{path} now holds {model.examples:,} example(s) of {len(model.classes.predicted):,} class(es)."


def _print(lines: list[str], notes: list[str]) -> None:
    for note in dict.fromkeys(notes):
        log.info(printable(note))
    print("\n".join(map(printable, lines)))
