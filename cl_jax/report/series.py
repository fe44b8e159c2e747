"""Stored results as series over seeds, with their statistics."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from cl_jax.config.parsing import typed
from cl_jax.storage.files import Content

CHANCE_MARGIN = 0.05  # A seed this close to chance has not learned. Where half of chance is less, that is the margin.


class Estimate(NamedTuple):
    """A mean over seeds. The `margin` is half its 95% Student-t interval, and NaN for one seed."""

    mean: Any
    margin: Any


def estimate(values: np.ndarray) -> Estimate:
    """Average over the first axis. One missing value makes the mean missing, so no seed is dropped silently."""
    count = len(values)
    if count == 1:
        return Estimate(values[0], values[0] * np.nan)
    from scipy.special import stdtrit  # SciPy is slow to import, and most runs have one seed.

    margin = stdtrit(count - 1, 0.975) * values.std(axis=0, ddof=1) / np.sqrt(count)
    return Estimate(values.mean(axis=0), margin)


@dataclasses.dataclass(frozen=True)
class Series:
    """One method's results over its seeds: a row in a table, or a line in a figure.

    Attributes:
        label: its name in tables and legends.
        results: the content of the method's `results.json`.
        runs: the scores of each seed.
        is_readout: whether it is another way to predict from the training of the series before it.
    """

    label: str
    results: Content
    runs: list[Content]
    is_readout: bool = False

    @property
    def seeds(self) -> list[int]:
        return [run["seed"] for run in self.runs]

    @property
    def num_tasks(self) -> int:
        return len(self.runs[0]["tasks"])

    @property
    def measure(self) -> str:
        """The name of the score that the results store as accuracy."""
        return "R²" if self.results["config"].get("objective") == "regression" else "accuracy"

    def values(self, key: str) -> np.ndarray:
        """Return a score with a row for each seed, and with NaN where it is missing."""
        return np.array([run.get(key) for run in self.runs], float)

    def by_task(self, key: str) -> np.ndarray:
        """Return a score of shape `[seeds, tasks]`, with NaN for a seed that lacks it."""
        missing = [None] * self.num_tasks
        return np.array([run.get(key) or missing for run in self.runs], float)

    def final_mean(self, *keys: str) -> np.ndarray:
        """Return each seed's mean over the last row of the matrix under the nested `keys`, or NaN if it has none."""
        means = []
        for run in self.runs:
            matrix: Any = run
            for key in keys:
                matrix = matrix.get(key, {})
            means.append(np.array(matrix[-1], float).mean() if matrix else np.nan)
        return np.array(means)

    def mean_cost(self, key: str) -> float:
        """Return a measure of time or memory, averaged over the seeds, or NaN if it was not taken."""
        return float(np.mean([cost.get(key, np.nan) for cost in self.results["cost"]]))

    def average_so_far(self) -> np.ndarray:
        """Return the mean accuracy on the tasks seen so far, `[seeds, tasks]`, or NaN where not all were tested."""
        accuracy = self.values("accuracy")
        is_seen = np.tri(accuracy.shape[1], dtype=bool)
        return accuracy.mean(axis=2, where=is_seen)

    def chance(self) -> np.ndarray:
        """Return the accuracy of guessing after the last task, `[seeds, tasks]`."""
        within_task = self.values("random_accuracy")
        if self.results["config"]["scenario"] != "class":
            return within_task
        num_classes = np.array([_count_classes(run) for run in self.runs])
        return np.ones_like(within_task) / num_classes[:, None]

    def seeds_at_chance(self) -> list[int]:
        """Return the seeds whose final accuracy is hardly above guessing."""
        chance = self.chance().mean(axis=1)
        are_stuck = self.values("average_accuracy") - chance < np.minimum(CHANCE_MARGIN, chance / 2)
        return [seed for seed, is_stuck in zip(self.seeds, are_stuck, strict=True) if is_stuck]


def _count_classes(run: Content) -> int:
    return len({name for task in run["tasks"] for name in task["classes"]})


def series_of(results: Content, label: str | None = None) -> list[Series]:
    """Return the series of a method, and then one for each of its other readouts."""
    label = label or results["method"]
    runs = results["runs"]
    readouts = runs[0]["readouts"]
    main_label = f"{label} (batch-wise)" if "per_example" in readouts else label
    all_series = [Series(main_label, results, runs)]
    for readout in readouts:
        name = readout.replace("per_example", "per-example").replace("_", " ")
        readout_runs = [_readout_run(run, readout) for run in runs]
        all_series.append(Series(f"{label} ({name})", results, readout_runs, is_readout=True))
    return all_series


def _readout_run(run: Content, readout: str) -> Content:
    """Return a readout's scores, together with what it shares with its run."""
    shared = {key: run[key] for key in ("seed", "tasks", "random_accuracy")}
    return shared | run["readouts"][readout]


def as_text(value: Any) -> str:
    """Return a stored setting as it would be typed on the command line."""
    return typed(tuple(value) if isinstance(value, list) else value)
