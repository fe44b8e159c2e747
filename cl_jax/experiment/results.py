"""The figures in `results.json`, and reading and writing that file."""

import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from cl_jax import ops
from cl_jax.config.schema import Config
from cl_jax.config.setting import Settings
from cl_jax.data.tasks.curriculum import Task
from cl_jax.errors import InputError
from cl_jax.runtime.hosts import is_leader, together
from cl_jax.storage.files import Content, NewerFormat, read_json, write_json
from cl_jax.storage.migrations.experiment import current_results

RESULTS = "results.json"
FIGURE = "accuracy.png"

log = logging.getLogger("cl_jax")


class _Baselines(NamedTuple):
    """What a run's accuracies are measured against. A matrix has a row for each time that a task has ended."""

    joint: np.ndarray
    chance: np.ndarray
    before_task: np.ndarray
    untrained: np.ndarray


def seed_results(seed: int, tasks: list[Task], record: Content, joint: list[Any], config: Config) -> Content:
    """Return one entry of `runs`. It holds no timings, so a resumed run's is identical."""
    baselines = _Baselines(
        joint=_square(joint),
        chance=_chance(tasks, config),
        before_task=np.array(record["accuracy_before"], float),
        untrained=np.array(record["untrained_accuracy"], float),
    )
    figures = _accuracy_figures(record["accuracy"], tasks, baselines)
    if "anytime" in record:
        figures["anytime_accuracy"] = float(np.mean([entry["accuracy"] for entry in record["anytime"]]))
    _warn_of_undefined_ratio(seed, figures["forgetting_ratio"], record["accuracy"], joint, baselines.chance)

    readouts = {}
    for name, readout in record.get("readouts", {}).items():
        readout_figures = _accuracy_figures(readout["accuracy"], tasks, baselines)
        del readout_figures["forward_transfer"]  # Only the main readout is tested before a task.
        readouts[name] = readout | readout_figures | _other_metrics(readout)
    return {
        "seed": seed,
        "tasks": [_describe_task(task) for task in tasks],
        **{key: value for key, value in record.items() if key != "cost"},
        **figures,
        **_other_metrics(record),
        "random_accuracy": baselines.chance[-1].tolist(),
        "joint_accuracy": _as_json(baselines.joint),
        "readouts": readouts,
    }


def previous_results(folder: Path) -> Content | None:
    """Return a folder's results, or None if they are missing or damaged, so that the checkpoints write them again."""
    try:
        return current_results(read_json(folder / RESULTS), folder)
    except NewerFormat:
        raise
    except (InputError, KeyError):
        return None


def has_settings(results: Content, settings: Settings) -> bool:
    """Return whether the results were made with these settings."""
    stored, wanted = json.loads(json.dumps([results["config"], settings]))  # JSON makes lists of tuples.
    return all(stored.get(key) == value for key, value in wanted.items())


def publish(results: Content, previous: Content | None, folder: Path) -> Content:
    """Write the results and their figure, and return them.

    Results that have not changed stay as they were written, with the versions that made them.
    """
    is_unchanged = (
        previous is not None
        and has_settings(previous, results["config"])
        and len(previous["runs"]) == len(results["runs"])
        and len(previous["sweep"]) == len(results["sweep"])
        and all(map(_agrees, previous["runs"], results["runs"]))
    )
    with together():  # No process leaves before the files are written.
        if is_leader() and not (is_unchanged and (folder / FIGURE).exists()):
            from cl_jax.report.figures import save_run_figure

            save_run_figure(results, folder / FIGURE)
            write_json(folder / RESULTS, results)
    return previous if previous and is_unchanged else results


def _agrees(old: Any, new: Any) -> bool:
    """Return whether all the old figures still stand. Figures that a later release adds are no change."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(key in new and _agrees(value, new[key]) for key, value in old.items())
    return bool(old == new)


def _accuracy_figures(rows: list[list[float]], tasks: list[Task], baselines: _Baselines) -> Content:
    """Return the matrix of accuracies, and all that follows from it."""
    accuracy = _square(rows)
    num_tested = np.array([len(task.test.rows) for task in tasks])
    pooled = np.asarray(jax.jit(ops.pooled_accuracy)(accuracy, num_tested), float)
    return {
        "accuracy": _as_json(accuracy),
        "average_accuracy": float(accuracy[-1].mean()),
        **{name: _as_json(value) for name, value in _forgetting_and_transfer(accuracy, baselines).items()},
        "pooled_accuracy": _as_json(pooled[-1]),
        "average_incremental_accuracy": _as_json(pooled.mean()),
    }


@jax.jit
def _forgetting_and_transfer(accuracy: Any, baselines: Any) -> dict[str, jax.Array]:
    return {
        "forgetting_ratio": ops.forgetting_ratio(accuracy, baselines.joint, baselines.chance),
        "forgetting": ops.forgetting(accuracy),
        "backward_transfer": ops.backward_transfer(accuracy),
        "forward_transfer": ops.forward_transfer(baselines.before_task, baselines.untrained),
    }


def _warn_of_undefined_ratio(
    seed: int, ratios: list[Any], accuracy: list[Any], joint: list[Any], chance: np.ndarray
) -> None:
    for task, ratio in enumerate(ratios):
        was_tested = joint[task] is not None and None not in accuracy[task]
        has_choice = chance[task, 0] < 1  # A single class leaves nothing to choose.
        if ratio is None and was_tested and has_choice:
            log.warning(f"seed {seed}: no forgetting ratio after task {task}: the joint model is not above chance")
            return


def _other_metrics(record: Content) -> Content:
    """Return the user's own metrics and a regression's error, each in the shape of the accuracy."""
    num_tasks = len(record["accuracy"])
    figures: Content = {}
    for name, rows in record.get("metrics", {}).items():
        padded = rows + [None] * (num_tasks - len(rows))
        figures.setdefault("metrics", {})[name] = _as_json(_square(padded[:num_tasks]))
    if "error" in record:
        figures["error"] = _as_json(_square(record["error"]))
    return figures


def _chance(tasks: list[Task], config: Config) -> np.ndarray:
    """Return `[t, u]`, the accuracy on task u of guessing among the classes that its head offers after task t."""
    if config.objective == "regression":  # Predicting the mean has an R² of 0.
        return np.zeros((len(tasks), len(tasks)))
    if config.objective == "multilabel":
        return np.tile([_multilabel_chance(task) for task in tasks], (len(tasks), 1))

    num_outputs = 1 + max(max(task.outputs) for task in tasks)
    train_counts = np.array([np.bincount(task.train.labels, minlength=num_outputs) for task in tasks], float)
    test_counts = np.array([np.bincount(task.test.labels, minlength=num_outputs) for task in tasks], float)
    if config.scenario == "class":
        return _shares(train_counts.cumsum(axis=0)) @ _shares(test_counts).T
    by_task = jax.jit(jax.vmap(ops.random_accuracy))(train_counts, test_counts)
    return np.tile(np.asarray(by_task, float), (len(tasks), 1))


def _multilabel_chance(task: Task) -> float:
    guessed = task.train.labels.mean(0, float)
    present = task.test.labels.mean(0, float)
    return np.mean(guessed * present + (1 - guessed) * (1 - present))


def _shares(counts: np.ndarray) -> np.ndarray:
    return counts / counts.sum(axis=1, keepdims=True)


def _describe_task(task: Task) -> Content:
    sizes = {"n_train": len(task.train.rows), "n_valid": len(task.valid.rows), "n_test": len(task.test.rows)}
    return {"name": task.name, "classes": list(task.classes), "outputs": list(task.outputs), **sizes}


def _square(rows: list[Any]) -> np.ndarray:
    """Return rows of any length, some of them None, as a square matrix that is filled up with NaN."""
    matrix = np.full((len(rows), len(rows)), np.nan)
    for number, row in enumerate(rows):
        if row:
            matrix[number, : len(row)] = row
    return matrix


def _as_json(values: Any) -> Any:
    """Return a number or an array as plain Python, with None for what is not finite."""
    values = np.asarray(values, float)
    return np.where(np.isfinite(values), values, np.array(None)).tolist()
