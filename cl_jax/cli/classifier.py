"""The commands on a classifier."""

import argparse
import json
import logging
from collections.abc import Iterator
from typing import Any

from cl_jax.classifier import commands, store
from cl_jax.classifier.commands import Messages, SourceFlags
from cl_jax.classifier.config import ClassWeight, parse_settings
from cl_jax.classifier.evaluation import evaluate_examples, read_test_examples
from cl_jax.classifier.model import DECLINED
from cl_jax.classifier.summary import HISTORY_COUNTS, default_page, has_results, page_path, summary_lines, write_summary
from cl_jax.cli import predictions, thresholds
from cl_jax.cli.arguments import refuse_flags, with_settings
from cl_jax.cli.report import report as report_results
from cl_jax.config.parsing import check_local
from cl_jax.config.setting import Settings
from cl_jax.errors import InputError
from cl_jax.report.evaluation import evaluation_text
from cl_jax.report.tables import history_table
from cl_jax.runtime.terminal import printable

log = logging.getLogger("cl_jax")


def learn(options: argparse.Namespace) -> None:
    check_local("the folder", str(options.run))
    predictions.check_reading_flags(options, options.sources)
    if options.method or options.model or options.augment:
        raise InputError("--method, --model and --augment are for an experiment's own code; a classifier takes --head")
    settings = parse_settings(with_settings(options, _given_flags(options, "label", "encoding")))
    settings |= _given_flags(options, "backbone", "head", "text")
    if options.class_weight:
        settings["class_weight"] = None if options.class_weight == "none" else options.class_weight
    _print(commands.learn(options.run, options.sources, settings, options.dry_run))


def predict(options: argparse.Namespace) -> None:
    predictions.check_predict_flags(options)
    refuse_flags(options, "a classifier", "task", "seed", "method", "model")
    notes: list[str] = []
    predictions.print_rows(_predicted_rows(options, notes), notes)


def evaluate(options: argparse.Namespace) -> None:
    refuse_flags(options, "a classifier", "task")
    limits = thresholds.parse(options, ("accuracy",))
    page = page_path(options.report, "--report") if options.report else None
    predictions.check_reading_flags(options, [options.source])
    stored = commands.for_sources(store.load(options.run), SourceFlags(options.label, options.encoding, options.text))
    notes: list[str] = []
    source = read_test_examples(stored, options.source, options.source, notes)
    figures = evaluate_examples(stored, source, notes, page, title=options.run.resolve().name)
    if page:
        notes.append(f"the report, which shows some of the examples, is {page}")
    _log(notes)
    print(json.dumps(figures) if options.json else evaluation_text(figures))
    thresholds.check(limits, figures)


def forget(options: argparse.Namespace) -> None:
    predictions.check_reading_flags(options, options.sources)
    _print(commands.forget(options.run, options.sources, SourceFlags(options.label, options.encoding, options.text)))


def edit(options: argparse.Namespace) -> None:
    refuse_flags(options, "a classifier, whose `forget` erases examples", "erase")
    if not options.rename and not options.drop:
        raise InputError("edit needs --rename OLD=NEW or --drop CLASS")
    _print(commands.edit(options.run, options.rename, options.drop))


def history(options: argparse.Namespace) -> None:
    if entries := store.read_history(options.run):
        print(history_table(entries, HISTORY_COUNTS).text())
    else:
        print(f"{options.run} has no history yet. It begins with the next change.")


def undo(options: argparse.Namespace) -> None:
    entry = store.undo(options.run, options.past_forget)
    print(printable(f"Took back change {entry['number']}, {entry['action']}: {entry['summary']}."))


def report(options: argparse.Namespace) -> None:
    """Say what the classifier holds, and write its page.

    The main command's folder also has results, which are reported as an experiment's, alone or beside other folders.
    """
    path, *other_paths = options.runs
    if not has_results(path):
        refuse_flags(options, "a classifier", "baseline")
    if other_paths and not has_results(path):
        raise InputError(f"{path} holds a classifier with no results.json, whose report takes no other folder")
    if not other_paths:
        page = default_page(path, options.out)
        check_local("--out", str(page))
        stored, entries = store.load_with_history(path)
        write_summary(page, path.resolve().name, stored.model, entries)
        _print(Messages([*summary_lines(str(path), stored.model, entries), "", f"Report: {page}"]))
    if has_results(path):
        report_results(options)


def _given_flags(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(options, name) for name in names if getattr(options, name)}


def _predicted_rows(options: argparse.Namespace, notes: list[str]) -> Iterator[predictions.Row]:
    """Yield the output's row for each example of each input."""
    model, config = commands.for_sources(store.load(options.run), SourceFlags(text=options.text))
    class_weight = _parse_class_weight(options.settings) if options.settings else config.class_weight
    biases = model.biases(class_weight)
    names = model.classes.names
    with_novelty = options.unknown or options.decline is not None
    declined = DECLINED if options.decline is None else options.decline
    threshold = model.threshold(declined) if with_novelty else 0

    spec = getattr(model.inputs, "spec", None)
    for file in predictions.read_input_files(options, config.reading, model.inputs.schema, spec, notes):
        probabilities, novelty = model.predict(file.name, file.examples, notes, biases, with_novelty)
        for position, row in enumerate(file.rows):
            row |= predictions.class_columns(probabilities[position], names, options.top)
            yield predictions.with_novelty(row, novelty[position] - threshold) if with_novelty else row


def _parse_class_weight(settings: Settings) -> ClassWeight:
    """Return the class weight, which is all that `predict` takes from `--set`."""
    if other_keys := settings.keys() - {"class_weight"}:
        raise InputError(
            f"cannot set {min(other_keys)}: a classifier takes only class_weight=balanced or class_weight=none"
        )
    value = ",".join(map(str, settings["class_weight"])).lower()
    if value not in ("balanced", "none"):
        raise InputError("class_weight must be balanced or none")
    return "balanced" if value == "balanced" else None


def _print(messages: Messages) -> None:
    _log(messages.notes)
    print("\n".join(map(printable, messages.lines)))


def _log(notes: list[str]) -> None:
    for note in dict.fromkeys(notes):
        log.info(printable(note))
