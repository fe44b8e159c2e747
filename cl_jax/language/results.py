"""What a language model reports: its loss on each task and on general text, as figures and as a table."""

from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from cl_jax.language.batching import scoring_groups
from cl_jax.language.folder import LanguageFolder
from cl_jax.language.pretrained import Pretrained
from cl_jax.language.task_loop import batch_scores
from cl_jax.ops.trees import Params
from cl_jax.pretrained.generation import unprompted
from cl_jax.pretrained.tokenizer import Example
from cl_jax.report.page import write_page
from cl_jax.report.tables import Number, TextTable
from cl_jax.runtime.versions import versions
from cl_jax.storage.files import Content, sealed, write_json

RESULTS = "results.json"
SAMPLES = 32
SAMPLE_LENGTH = 48
SAMPLE_SEED = 2**31 - 1  # These samples are the same for all methods and seeds, and no method draws them.
NOT_MEASURED = float("nan")


class Score(NamedTuple):
    """How well a model predicts some examples."""

    loss: float  # It is in nats for each scored token.
    exact: float  # This share of the examples would be written exactly by greedy decoding.


def score(pretrained: Pretrained, base: Params, adapters: Params, examples: list[Example]) -> Score:
    """Score the model on examples. With no adapters, that is the base model."""
    sums = []
    for group in scoring_groups(examples, pretrained.config.batch_size):
        batch = pretrained.batch(group)
        sums.append(np.asarray(batch_scores(pretrained.devices, pretrained.model, base, adapters, batch)))
    loss, tokens, exact = np.sum(sums, axis=0, dtype=float).tolist()
    return Score(loss / tokens, exact / len(examples))


def base_samples(pretrained: Pretrained, base: Params) -> list[Example]:
    """Return texts that stand in for general text, where the user gives none."""
    sample = jax.jit(unprompted, static_argnums=(0, 4, 5))
    length = min(SAMPLE_LENGTH, pretrained.longest)
    ids, _ = sample(pretrained.model, {}, base, jax.random.key(SAMPLE_SEED), SAMPLES, length)
    return [Example.plain(text) for text in np.asarray(ids).tolist()]


def write_results(folder: LanguageFolder) -> Content:
    """Write the results of the folder's latest model, and return them."""
    results = results_of(folder)
    write_json(folder.path / RESULTS, results)
    return sealed(results)


def results_of(folder: LanguageFolder) -> Content:
    """Return the content of `results.json` for the folder's latest model."""
    record = folder.finished().record["record"]
    tasks = record["tasks"]
    settings = folder.facts["settings"]
    shown = ("name", "n_train", "n_test", "held_out", "too_long", "settings")
    run = {
        "seed": settings["seeds"][0],
        "general_loss": [record["base_loss"], *(task["general_loss"] for task in tasks)],
        "tasks": [{key: task[key] for key in shown if key in task} for task in tasks],
    }
    for metric in Score._fields:
        rows = [[scores[metric] for scores in task["after"]] for task in tasks]
        run[metric] = [row + [None] * (len(tasks) - len(row)) for row in rows]
        run[f"{metric}_before"] = [task["before"][metric] for task in tasks]
    return {
        "method": settings["method"],
        "config": settings | {"objective": "language"},
        "versions": versions(),
        "runs": [run],
        "general": {key: folder.facts["general"][key] for key in ("name", "tokens")},
        "cost": [{"training_seconds": sum(task["training_seconds"] for task in tasks)}],
    }


def results_text(results: Content) -> str:
    """Return what learning the last task gained and cost, for a terminal."""
    return "\n".join([_heading(results), _table(results).text(), *_notes(results)])


def write_report(path: Path, out: Path | None = None) -> Path:
    """Write the same as a page, into the folder `out` or the model's own, and return the page's path."""
    results = results_of(LanguageFolder(path))
    page = (out or path) / "report.html"
    write_page(page, path.resolve().name, " ".join(_notes(results)), {_heading(results): _table(results)})
    return page


def _heading(results: Content) -> str:
    last_task = results["runs"][0]["tasks"][-1]["name"]
    return f"{results['method']}: loss in nats per token, before and after {last_task}"


def _table(results: Content) -> TextTable:
    """Set each loss beside that before the last task, and beside those before and after its own task."""
    (run,) = results["runs"]
    last = len(run["tasks"]) - 1
    rows: list[list[str | Number]] = []
    for number, task in enumerate(run["tasks"]):
        if number < last:
            losses = [run["loss_before"][number], run["loss"][number][number], run["loss"][last - 1][number]]
        else:
            losses = [NOT_MEASURED, NOT_MEASURED, run["loss_before"][number]]
        losses.append(run["loss"][last][number])
        exact = Number(100 * run["exact"][last][number])
        rows.append([task["name"], *_nats(losses), exact, Number(task["n_test"], digits=0)])

    general = run["general_loss"]
    losses = [general[0] if last else NOT_MEASURED, NOT_MEASURED, *general[-2:]]
    rows.append(["general text", *_nats(losses), Number(NOT_MEASURED), Number(NOT_MEASURED)])
    header = ["", "unlearned", "when learned", "before", "after", "exact (%)", "examples"]
    return TextTable(header, rows).without_empty_columns()


def _nats(losses: list[float]) -> list[Number]:
    return [Number(loss, digits=3) for loss in losses]


def _notes(results: Content) -> list[str]:
    general = results["general"]
    origin = general["name"] or "samples of the base model that no method has seen, since no --general was given"
    notes = [f"General text: {general['tokens']:,} tokens of {origin}."]
    for task in results["runs"][0]["tasks"]:
        if not task["held_out"]:
            notes.append(f"{task['name']} is too small to hold examples out, so it is tested on its own.")
    return notes
