"""The commands on a language model: training, `learn`, `predict`, `evaluate` and `export`."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cl_jax.cli import predictions
from cl_jax.cli.process import tune_process
from cl_jax.config.schema import GENERAL
from cl_jax.errors import InputError
from cl_jax.files import Content
from cl_jax.language.completing import Completer
from cl_jax.language.peft import export_adapter
from cl_jax.language.run import run_language
from cl_jax.language.sources import read_prompts, text_table
from cl_jax.report.tables import Number, Table


def train(given: Mapping[str, Any], distributed: list[str] | None) -> None:
    if distributed is not None:
        raise InputError("a language model trains on the devices of one host: leave out --distributed")
    _run(given, list(GENERAL["data"].parse("data", given.get("data", ()))))


def _run(given: Mapping[str, Any], sources: list[str], appends: bool = False) -> None:
    tune_process()
    results, folder = run_language(given, sources, appends=appends)
    if results:
        print(f"\n{_cost(results)}\n\nResults: {folder / 'results.json'}")


def learn(options: argparse.Namespace) -> None:
    _refuse(options, "label", "text", "head", "class_weight", "augment", "model")
    flags = {flag: value for flag in ("method", "backbone", "encoding") if (value := getattr(options, flag))}
    _run(options.settings | flags | {"out": options.run}, options.sources, appends=True)


def predict(options: argparse.Namespace) -> None:
    options.top = options.top > 1
    _refuse(options, "top", "unknown", "decline", "task", "model")
    tune_process()
    tables = [text_table(str(path), path, options.encoding or "", options.keep) for path in options.inputs]
    names = [own for table in tables for own in predictions.row_names(table, options.keep)]
    prompts = [prompt for table in tables for prompt in read_prompts(table)]
    completions = Completer(options.run, options.settings, options.seed)(prompts)
    predictions.print_rows((own | {"completion": text} for own, text in zip(names, completions, strict=True)), [])


def evaluate(options: argparse.Namespace) -> None:
    _refuse(options, "label", "report")
    tune_process()
    found = Completer(options.run, {}).score(options.source, options.encoding or "")
    print(
        json.dumps(found._asdict())
        if options.json
        else f"loss {found.loss:.3f} nats per token; {found.exact:.1%} exact"
    )


def export(options: argparse.Namespace) -> None:
    _refuse(options, "task", "set", "model")
    export_adapter(options.run, Path(options.file))
    print(f"Adapter: {options.file}")


def _refuse(options: argparse.Namespace, *flags: str) -> None:
    for flag in (flag for flag in flags if getattr(options, flag)):
        raise InputError(f"--{flag.replace('_', '-')} has no effect on a language model")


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
