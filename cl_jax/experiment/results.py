"""The content of `results.json`, and writing it."""

import json
import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cl_jax import ops
from cl_jax.config.schema import Config
from cl_jax.config.setting import Settings
from cl_jax.data.tasks.corpus import Corpus
from cl_jax.data.tasks.curriculum import Task
from cl_jax.errors import InputError
from cl_jax.experiment.previews import preview
from cl_jax.experiment.references import training_settings
from cl_jax.runtime.hosts import is_leader, together
from cl_jax.storage.files import NewerFormat, read_json, write_json
from cl_jax.storage.migrations.results import current_results

log = logging.getLogger("cl_jax")


def seed_results(
    seed: int, tasks: list[Task], record: dict[str, Any], joint: list[Any], config: Config
) -> dict[str, Any]:
    """Return one entry of `runs`. It holds no timings, so a resumed run's is identical."""
    chance = _chance(tasks, config.objective, among_all=config.scenario == "class")
    before, untrained = (np.array(record[key], float) for key in ("accuracy_before", "untrained_accuracy"))
    baselines = (_square(joint), chance, before, untrained)
    figures = _figures(record["accuracy"], *baselines) | _pooled(record["accuracy"], tasks)
    if "anytime" in record:
        figures["anytime_accuracy"] = float(np.mean([entry["accuracy"] for entry in record["anytime"]]))
    tested = [t for t, row in enumerate(joint) if row is not None and None not in record["accuracy"][t]]
    undefined = [t for t in tested if figures["forgetting_ratio"][t] is None]
    if undefined := [t for t in undefined if chance[t, 0] < 1]:  # A single class leaves nothing to choose.
        log.warning(f"seed {seed}: no forgetting ratio after task {undefined[0]}: the joint model is not above chance")
    readouts = {
        name: entry
        | _figures(entry["accuracy"], *baselines, with_transfer=False)
        | _pooled(entry["accuracy"], tasks)
        | _other_metrics(entry)
        for name, entry in record.get("readouts", {}).items()
    }
    return {
        "seed": seed,
        "tasks": [_describe(task) for task in tasks],
        **{key: value for key, value in record.items() if key != "cost"},
        **figures,
        **_other_metrics(record),
        "random_accuracy": chance[-1].tolist(),
        "joint_accuracy": _nulled(_square(joint)),
        "readouts": readouts,
    }


def shown_mistakes(record: dict[str, Any], tasks: list[Task], corpus: Corpus, config: Config) -> list[dict[str, Any]]:
    """Add each example as a person would look at it. The user's own appear only if they ask for that."""
    is_shown = not config.data.sources or config.data.show_examples

    def shown(task: Task, example: int) -> dict[str, str]:
        if (row := task.test.rows[example] - corpus.starts[task.source][1]) < 0:
            return {"text": "a validation example"}
        return preview(corpus.sources[task.source], row, corpus.spec, is_shown)

    return [own | shown(tasks[own["task"]], own["example"]) for own in record.get("classes", {}).get("mistakes", [])]


def _figures(rows: list[list[float]], *baselines: np.ndarray, with_transfer: bool = True) -> dict[str, Any]:
    accuracy = _square(rows)
    metrics = {key: _nulled(value) for key, value in _metrics(accuracy, *baselines).items()}
    if not with_transfer:
        del metrics["forward_transfer"]
    return {"accuracy": _nulled(accuracy), "average_accuracy": float(accuracy[-1].mean()), **metrics}


def _pooled(rows: list[list[float]], tasks: list[Task]) -> dict[str, Any]:
    counts = np.array([len(task.test.rows) for task in tasks])
    pooled = np.asarray(jax.jit(ops.pooled_accuracy)(_square(rows), counts), float)
    return {"pooled_accuracy": _nulled(pooled[-1]), "average_incremental_accuracy": _nulled(pooled.mean())}


def _other_metrics(record: dict[str, Any]) -> dict[str, Any]:
    """Return each in the shape of the accuracy."""
    count = len(record["accuracy"])
    own = {name: _nulled(_square([*rows, *[None] * count][:count])) for name, rows in record.get("metrics", {}).items()}
    return ({"metrics": own} if own else {}) | (
        {"error": _nulled(_square(record["error"]))} if "error" in record else {}
    )


@jax.jit
def _metrics(accuracy: Any, joint: Any, chance: Any, before: Any, untrained: Any) -> dict[str, jax.Array]:
    return {
        "forgetting_ratio": ops.forgetting_ratio(accuracy, joint, chance),
        "forgetting": ops.forgetting(accuracy),
        "backward_transfer": ops.backward_transfer(accuracy),
        "forward_transfer": ops.forward_transfer(before, untrained),
    }


def _chance(tasks: list[Task], objective: str, among_all: bool) -> np.ndarray:
    """Return `[t, u]`, the accuracy on task u of guessing among the classes that its head offers after task t."""
    if objective == "regression":  # Predicting the mean has an R² of 0.
        return np.zeros((len(tasks), len(tasks)))
    if objective == "multilabel":
        shares = [(task.train.labels.mean(0, float), task.test.labels.mean(0, float)) for task in tasks]
        return np.tile([np.mean(p * q + (1 - p) * (1 - q)) for p, q in shares], (len(tasks), 1))
    width = 1 + max(max(task.outputs) for task in tasks)
    train, test = (
        np.array([np.bincount(getattr(task, split).labels, minlength=width) for task in tasks], float)
        for split in ("train", "test")
    )
    if not among_all:
        return np.tile(np.asarray(jax.jit(jax.vmap(ops.random_accuracy))(train, test), float), (len(tasks), 1))
    guesses, truths = (counts / counts.sum(axis=1, keepdims=True) for counts in (train.cumsum(axis=0), test))
    return guesses @ truths.T


def _describe(task: Task) -> dict[str, Any]:
    sizes = {f"n_{split}": len(getattr(task, split).rows) for split in ("train", "valid", "test")}
    return {"name": task.name, "classes": list(task.classes), "outputs": list(task.outputs), **sizes}


def _square(rows: list[Any]) -> np.ndarray:
    matrix = np.full((len(rows), len(rows)), np.nan)
    for target, row in zip(matrix, rows, strict=True):
        target[: len(row or [])] = row or []
    return matrix


def _nulled(values: Any) -> Any:
    values = np.asarray(values, float)
    return np.where(np.isfinite(values), values, np.array(None)).tolist()


RESULTS, FIGURE = "results.json", "accuracy.png"


def previous_results(folder: Path) -> dict[str, Any] | None:
    try:
        return current_results(read_json(folder / RESULTS), folder)
    except NewerFormat:
        raise
    except (InputError, KeyError):  # They are missing or damaged, and the checkpoints can write them again.
        return None


def reported_references(previous: dict[str, Any] | None, config: Config, seed: int) -> list[list[float] | None]:
    """Return the references in earlier results. None of them hold if a sweep now chooses other training settings."""
    if not previous or not _same_settings(previous["config"], training_settings(config)):
        return []
    rows: list[Any] = next((run["joint_accuracy"] for run in previous["runs"] if run["seed"] == seed), [])
    return [None if row[0] is None else row[: last + 1] for last, row in enumerate(rows)]


def _same_settings(stored: Settings, settings: Settings) -> bool:
    old, new = json.loads(json.dumps([stored, settings]))  # JSON makes lists of tuples.
    return all(old.get(key) == value for key, value in new.items())


def _agrees(old: Any, new: Any) -> bool:
    """Figures that a later release adds are no change."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(key in new and _agrees(value, new[key]) for key, value in old.items())
    return bool(old == new)


def publish(results: dict[str, Any], previous: dict[str, Any] | None, folder: Path) -> dict[str, Any]:
    """Results that have not changed stay as they were written, with the versions that made them."""
    unchanged = (
        previous
        and _same_settings(previous["config"], results["config"])
        and len(previous["runs"]) == len(results["runs"])
        and all(map(_agrees, previous["runs"], results["runs"]))
    )
    with together():  # No process leaves before the files are written.
        if is_leader() and not (unchanged and (folder / FIGURE).exists()):
            from cl_jax.report.figures import save_run_figure

            save_run_figure(results, folder / FIGURE)
            write_json(folder / RESULTS, results)
    return previous if previous and unchanged else results
