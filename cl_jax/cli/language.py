"""The commands on a language model: training, `learn`, `predict`, `evaluate` and `export`."""

import argparse
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cl_jax.cli import predictions
from cl_jax.cli.arguments import refuse_flags
from cl_jax.config.schema import GENERAL
from cl_jax.data.readers.layouts import Columns, open_table, read_prompts
from cl_jax.errors import InputError
from cl_jax.language.completing import Completer
from cl_jax.language.folder import LanguageFolder
from cl_jax.language.peft import export_adapter
from cl_jax.language.run import run_language
from cl_jax.report.tables import Number, Table
from cl_jax.runtime.process import tune_process
from cl_jax.storage.files import Content

SUBJECT = "a language model"


def train(given: Mapping[str, Any], distributed: list[str] | None) -> None:
    if distributed is not None:
        raise InputError("a language model trains on the devices of one host: leave out --distributed")
    _run(given, list(GENERAL["data"].parse("data", given.get("data", ()))))


def _run(given: Mapping[str, Any], sources: list[str], appends: bool = False) -> None:
    tune_process()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    results, folder = run_language(given, sources, appends=appends)
    if results:
        print(f"\n{_cost(results)}\n\nResults: {folder / 'results.json'}")


def learn(options: argparse.Namespace) -> None:
    refuse_flags(options, SUBJECT, "head", "class_weight", "augment", "model")
    names = ("method", "backbone", "encoding", "text", "label", "dry_run")
    flags = {name: getattr(options, name) for name in names if getattr(options, name)}
    _run(options.settings | flags | {"out": options.run}, options.sources, appends=True)


def predict(options: argparse.Namespace) -> None:
    refuse_flags(options, SUBJECT, "unknown", "decline", "task", "model", "method")
    if options.top != 1:
        raise InputError(f"--top has no effect on {SUBJECT}")
    if "generate.temperature" not in options.settings:
        refuse_flags(options, "greedy decoding: add --set generate.temperature=1", "seed")
    tune_process()
    named = Columns(options.text or ())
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


def export(options: argparse.Namespace) -> None:
    refuse_flags(options, SUBJECT, "task", "seed", "set", "model", "method")
    export_adapter(options.run, Path(options.file))
    print(f"Adapter: {options.file}")


def _cost(results: Content) -> str:
    """Each row sets a loss now beside the loss before the last task, and the loss when that row was learned."""
    (run,), general = results["runs"], results["general"]
    last, nothing = len(run["tasks"]) - 1, float("nan")
    rows: list[list[str | Number]] = []
    for number, task in enumerate(run["tasks"]):
        first = [run["loss_before"][number], run["loss"][number][number]] if number < last else [nothing] * 2
        before = run["loss"][last - 1][number] if number < last else run["loss_before"][number]
        losses = (Number(loss, digits=3) for loss in (*first, before, run["loss"][last][number]))
        rows.append([task["name"], *losses, Number(100 * run["exact"][last][number]), Number(task["n_test"], digits=0)])
    start = run["general_loss"][0] if last else nothing
    losses = (Number(loss, digits=3) for loss in (start, nothing, *run["general_loss"][-2:]))
    rows.append(["general text", *losses, Number(nothing), Number(nothing)])
    table = Table(["", "unlearned", "when learned", "before", "after", "exact (%)", "examples"], rows)
    origin = general["name"] or "samples of the base model that no method has seen, since no --general was given"
    lines = [f"{results['method']}: loss in nats per token, before and after {run['tasks'][last]['name']}"]
    lines += [table.without_empty_columns().text(), f"General text: {general['tokens']:,} tokens of {origin}."]
    lines += [
        f"{own['name']} is too small to hold examples out, so it is tested on its own."
        for own in run["tasks"]
        if not own["held_out"]
    ]
    return "\n".join(lines)
