"""The commands on a language model."""

import argparse
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cl_jax.cli import predictions
from cl_jax.cli.arguments import refuse_flags, with_settings
from cl_jax.config.schema import GENERAL
from cl_jax.data.readers.layouts import NamedColumns, open_table, read_prompts
from cl_jax.errors import InputError
from cl_jax.language import learning
from cl_jax.language.completing import Completer
from cl_jax.language.folder import LanguageFolder
from cl_jax.language.peft import export_adapter
from cl_jax.language.results import RESULTS, results_of, results_text, write_report
from cl_jax.report.tables import history_table
from cl_jax.runtime.process import tune_process
from cl_jax.runtime.terminal import printable

SUBJECT = "a language model"


def train(given: Mapping[str, Any], distributed: list[str] | None) -> None:
    if distributed is not None:
        raise InputError("a language model trains on the devices of one host: leave out --distributed")
    _run(given, list(GENERAL["data"].parse("data", given.get("data", ()))), appends=False)


def learn(options: argparse.Namespace) -> None:
    refuse_flags(options, SUBJECT, "head", "class_weight", "augment", "model")
    names = ("objective", "method", "backbone", "epochs", "general", "encoding", "text", "label", "dry_run")
    flags = {name: getattr(options, name) for name in names if getattr(options, name)}
    _run(with_settings(options, flags) | {"out": options.run}, options.sources, appends=True)


def predict(options: argparse.Namespace) -> None:
    refuse_flags(options, SUBJECT, "unknown", "decline", "task", "model", "method")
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
    completions = Completer(options.run, options.settings, options.seed)(prompts)
    predictions.print_rows((row | {"completion": text} for row, text in zip(rows, completions, strict=True)), [])


def evaluate(options: argparse.Namespace) -> None:
    refuse_flags(options, SUBJECT, "report")
    tune_process()
    model = Completer(options.run, {})
    found = model.score(options.source, options.encoding or "", text=options.text or (), label=options.label or "")
    if options.json:
        print(json.dumps(found._asdict()))
    else:
        print(f"loss {found.loss:.3f} nats per token; {found.exact:.1%} exact")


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
    print(printable(learning.undo(options.run)))


def report(options: argparse.Namespace) -> None:
    path, *others = options.runs
    if others:
        raise InputError(f"{path} holds a language model, whose report takes no other folder")
    page = write_report(path, options.out)
    print(f"{results_text(results_of(LanguageFolder(path)))}\n\nReport: {page}")


def export(options: argparse.Namespace) -> None:
    refuse_flags(options, SUBJECT, "task", "seed", "set", "model", "method")
    export_adapter(options.run, Path(options.file))
    print(f"Adapter: {options.file}")


def _run(given: Mapping[str, Any], sources: list[str], appends: bool) -> None:
    tune_process()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    results, folder = learning.run_language(given, sources, appends=appends)
    if results:
        print(f"\n{results_text(results)}\n\nResults: {folder / RESULTS}")
