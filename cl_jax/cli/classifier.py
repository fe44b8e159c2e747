"""The commands on a classifier."""

import argparse
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cl_jax.classifier import folder
from cl_jax.classifier.classes import Label
from cl_jax.classifier.evaluation import evaluation
from cl_jax.classifier.folder import Change, Stored
from cl_jax.classifier.from_experiment import can_convert
from cl_jax.classifier.learning import learn_source, with_options
from cl_jax.classifier.model import DECLINED, Model
from cl_jax.classifier.options import config_of
from cl_jax.classifier.sources import read_inputs, read_labelled, typed_label
from cl_jax.cli import predictions
from cl_jax.cli.arguments import refuse_flags, with_settings
from cl_jax.cli.history import history_table
from cl_jax.cli.predictions import check_reading_flags
from cl_jax.config.parsing import check_local
from cl_jax.config.schema import GENERAL, Config
from cl_jax.config.setting import Settings
from cl_jax.data.preprocessing.labels import encode_labels
from cl_jax.data.preprocessing.values import table_texts
from cl_jax.data.readers.folders import ImageFolder, check_exists
from cl_jax.data.readers.images import Decoder
from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.tables import FORMATS, Table, is_table
from cl_jax.errors import InputError
from cl_jax.experiment.previews import example_preview
from cl_jax.heads.settings import HEAD_SETTINGS
from cl_jax.report.evaluation import evaluation_text, write_evaluation
from cl_jax.runtime.terminal import printable
from cl_jax.storage.folder import open_folder

log = logging.getLogger("cl_jax")


def prepare_process(uses_jax: bool) -> None:
    """A table needs no JAX, whose import would take longer than the rest of the command."""
    if uses_jax:
        from cl_jax.runtime.process import tune_process

        tune_process()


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
    return print(history_table(history, ["examples", "classes"]))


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


MISTAKES = 24


def evaluate(options: argparse.Namespace) -> None:
    page = options.report and (options.report if options.report.suffix else options.report / "report.html")
    if page and page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report takes a folder or a file that ends in .html, not {page}")
    check_reading_flags(options, [options.source])
    stored = folder.load(options.run)
    model = stored.model
    config = with_text_flag(options, stored)
    prepare_process(model.inputs.kind == "backbone")
    notes, name = list[str](), options.source
    train, test = read_labelled(name, name, model, config, notes)
    source = test or train
    shares, _ = model.predict(name, source.x, notes, model.biases(stored.options["class_weight"]))
    names, truth = encode_labels(name, source.labels, model.classes.names, model.merges_names, notes)
    figures = evaluation([*names], truth, shares)
    figures["learned_before"] = model.count_learned(name, source.x)
    if figures["learned_before"]:
        notes.append(f"{figures['learned_before']:,} of these examples equal learned ones, so new data may score lower")
    if unknown := figures["unknown_classes"]:
        notes.append(f"the model does not know the class(es) {', '.join(unknown[:10])}, which count as mistakes")
    if page:
        predicted, confidence = shares.argmax(axis=1), shares.max(axis=1)
        worst = [row for row in np.argsort(-confidence, kind="stable") if predicted[row] != truth[row]][:MISTAKES]
        mistakes = [
            {"true": names[truth[row]], "predicted": names[predicted[row]], "confidence": confidence[row]}
            | _shown(source.x, row, config.text)
            for row in worst
        ]
        write_evaluation(page, f"{options.run.resolve().name} on {Path(name).name}", figures, mistakes)
        notes.append(f"the report, which shows some of the examples, is {page}")
    for note in dict.fromkeys(notes):
        log.info(note)
    print(json.dumps(figures) if options.json else evaluation_text(figures))


def _shown(x: Any, row: int, text: str) -> dict[str, str]:
    if isinstance(x, Table):
        one = x.taken(np.array([row]))
        if text:
            return example_preview(table_texts(one, text)[0])
        return example_preview(", ".join(f"{header}: {column.iloc[0]}" for header, column in one.frame.items()))
    return example_preview(x[row] if x.dtype == object or x.ndim > 2 else f"example {row + 1}")


def predict(options: argparse.Namespace) -> None:
    predictions.check_top(options.top)
    check_reading_flags(options, options.inputs)
    notes: list[str] = []
    predictions.print_rows(_rows(options, notes), notes)


def _rows(options: argparse.Namespace, notes: list[str]) -> Iterator[predictions.Row]:
    refuse_flags(options, "a classifier", "task", "seed", "method", "model")
    stored = folder.load(options.run)
    model = stored.model
    weights = _class_weight(options.settings) if options.settings else stored.options["class_weight"]
    config = with_text_flag(options, stored)
    prepare_process(model.inputs.kind == "backbone")
    asks_novelty, names = options.unknown or options.decline is not None, model.classes.names
    threshold = model.threshold(DECLINED if options.decline is None else options.decline) if asks_novelty else 0
    for path in options.inputs:
        x, rows = _read(path, model, config, options.keep, notes)
        shares, novelty = model.predict(str(path), x, notes, model.biases(weights), asks_novelty)
        for place, row in enumerate(rows):
            row |= predictions.class_columns(shares[place], names, options.top)
            yield predictions.with_novelty(row, novelty[place] - threshold) if asks_novelty else row


def _class_weight(settings: Settings) -> str | None:
    if other := settings.keys() - {"class_weight"}:
        raise InputError(f"cannot set {min(other)}: a classifier takes only class_weight=balanced or class_weight=none")
    if (value := ",".join(map(str, settings["class_weight"])).lower()) not in ("balanced", "none"):
        raise InputError("class_weight must be balanced or none")
    return None if value == "none" else value


def _read(path: Path, model: Model, config: Config, keep: list[str], notes: list[str]) -> tuple[Any, Any]:
    """Return the inputs, and the cells that name each in the output."""
    check_exists(path)
    if is_table(path):
        table = read_inputs(str(path), path, model, config, keep)
        return table, predictions.row_names(table, keep)
    if keep or model.inputs.kind == "table" or config.text:
        raise InputError(f"{'--keep' if keep else 'this model'} needs a table, but {path} is not {FORMATS}")
    if predictions.is_array_file(path):
        x = predictions.read_array(path, getattr(model.inputs, "spec", None), Limits.of(config))
        return x, ({"file": f"{path}[{row}]"} for row in range(len(x)))
    files = predictions.image_files(ImageFolder(path, Decoder()), notes)
    return np.array(files, object), ({"file": str(file)} for file in files)
