"""The commands on a language model."""

import argparse
import json
import sys
from collections.abc import Mapping
from typing import Any

from cl_jax.cli import predictions, thresholds
from cl_jax.cli.arguments import refuse_flags, with_settings
from cl_jax.config.schema import GENERAL
from cl_jax.data.readers.layouts import NamedColumns, open_table, read_prompts
from cl_jax.errors import InputError
from cl_jax.language import editing
from cl_jax.language.completing import Completer
from cl_jax.language.folder import LanguageFolder
from cl_jax.language.learning import run_language
from cl_jax.language.reporting import write_report
from cl_jax.language.results import RESULTS, results_text
from cl_jax.report.tables import history_table
from cl_jax.runtime.process import tune_process
from cl_jax.runtime.terminal import printable

SUBJECT = "a language model"
LEARN_FLAGS = ("objective", "method", "backbone", "epochs", "task", "valid", "general", "encoding", "text", "label")


def train(given: Mapping[str, Any], distributed: list[str] | None) -> None:
    if distributed is not None:
        raise InputError("a language model trains on the devices of one host: leave out --distributed")
    _run(given, list(GENERAL["data"].parse("data", given.get("data", ()))), appends=False)


def learn(options: argparse.Namespace) -> None:
    refuse_flags(options, SUBJECT, "head", "class_weight", "augment", "model")
    flags = {name: getattr(options, name) for name in LEARN_FLAGS if getattr(options, name)}
    if options.max_steps:
        flags["train.max_steps"] = options.max_steps
    _run(
        with_settings(options, flags) | {"out": options.run, "dry_run": options.dry_run}, options.sources, appends=True
    )


def predict(options: argparse.Namespace) -> None:
    refuse_flags(options, SUBJECT, "unknown", "decline", "model", "method")
    if options.top != 1:
        raise InputError(f"--top has no effect on {SUBJECT}")
    if "generate.temperature" not in options.settings:
        refuse_flags(options, "greedy decoding: add --set generate.temperature=1", "seed")
    tune_process()
    named = NamedColumns(options.text or ())
    remembered = LanguageFolder(options.run).columns
    columns = [*named.names(), *remembered.names(), *options.keep]
    tables = [open_table(str(path), path, options.encoding or "", columns) for path in options.inputs]
    rows = [row for table in tables for row in predictions.row_names(table, options.keep)]
    prompts = [prompt for table in tables for prompt in read_prompts(table, named, remembered)]
    model = Completer(options.run, options.settings, options.seed)
    for row, completion in zip(rows, model(prompts, options.task), strict=True):
        row["completion"] = completion
    if model.is_routed:
        tasks = [options.task] * len(rows) if options.task else model.route(prompts)
        for row, task in zip(rows, tasks, strict=True):
            row["task"] = task
    predictions.print_rows(rows, [])


def evaluate(options: argparse.Namespace) -> None:
    refuse_flags(options, SUBJECT, "report")
    limits = thresholds.parse(options, ("loss", "exact", "rouge_l"))
    tune_process()
    model = Completer(options.run, {})
    columns: dict[str, Any] = {"text": options.text or (), "label": options.label or ""}
    figures = model.evaluate(options.source, options.encoding or "", task=options.task, **columns)
    print(json.dumps(figures) if options.json else _evaluation_text(figures))
    thresholds.check(limits, figures)


def edit(options: argparse.Namespace) -> None:
    refuse_flags(options, SUBJECT, "rename")
    if not options.drop:
        raise InputError("edit needs --drop TASK")
    print(printable(editing.drop_tasks(options.run, options.drop, options.erase)))


def history(options: argparse.Namespace) -> None:
    folder = LanguageFolder(options.run)
    if entries := folder.history():
        print(history_table(entries, ["examples"]).text())
    if folder.unfinished():
        print("A task is unfinished. Its command resumes it, and `undo` drops it.")
    elif not entries:
        print("No task has been learned yet.")


def undo(options: argparse.Namespace) -> None:
    refuse_flags(options, SUBJECT, "past_forget")
    print(printable(editing.undo(options.run)))


def report(options: argparse.Namespace) -> None:
    refuse_flags(options, SUBJECT, "baseline")
    path, *others = options.runs
    if others:
        raise InputError(f"{path} holds a language model, whose report takes no other folder")
    tune_process()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    page, text = write_report(path, options.out)
    print(f"{text}\n\nReport: {page}")


def export(options: argparse.Namespace) -> None:
    refuse_flags(options, SUBJECT, "seed", "set", "model", "method", "no_novelty")
    if options.rank is not None and options.rank < 1:
        raise InputError(f"--rank must be 1 or more, not {options.rank}")
    tune_process()
    model = Completer(options.run, {})
    given = {name: getattr(options, name) for name in ("rank", "refit") if getattr(options, name) is not None}
    if assessment := model.export(options.file, options.task, merged=options.merged, **given):
        print(assessment)
    print(f"{'Model' if options.merged else 'Adapter'}: {options.file}")


def _evaluation_text(figures: Mapping[str, Any]) -> str:
    parts = [f"loss {figures['loss']:.3f} nats per token", f"{figures['exact']:.1%} exact"]
    if figures["rouge_l"] is not None:
        parts.append(f"ROUGE-L {100 * figures['rouge_l']:.1f}")
    lines = [f"{'; '.join(parts)}; on {figures['examples']:,} example(s)"]
    if "tasks" in figures:
        lines.append("routed to " + ", ".join(f"{task}: {count:,}" for task, count in figures["tasks"].items()))
    return "\n".join(map(printable, lines))


def _run(given: Mapping[str, Any], sources: list[str], appends: bool) -> None:
    tune_process()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    results, folder = run_language(given, sources, appends=appends)
    if results:
        print(f"\n{results_text(results)}\n\nResults: {folder / RESULTS}")
