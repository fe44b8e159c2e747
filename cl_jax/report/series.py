"""One method's results over seeds, and their statistics."""

import dataclasses
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

CHANCE_MARGIN = 0.05  # Where half of chance is less, that is the margin.


class Estimate(NamedTuple):
    mean: Any
    margin: Any  # It is half the 95% Student-t interval, and NaN for one seed.


def estimate(values: np.ndarray) -> Estimate:
    """Average over the first axis. One missing value makes the mean missing, so no seed is dropped silently."""
    count = len(values)
    if count == 1:
        return Estimate(values[0], values[0] * np.nan)
    from scipy.special import stdtrit

    return Estimate(values.mean(axis=0), stdtrit(count - 1, 0.975) * values.std(axis=0, ddof=1) / np.sqrt(count))


@dataclasses.dataclass(frozen=True)
class Series:
    label: str
    results: dict[str, Any]
    runs: list[dict[str, Any]]
    is_readout: bool = False  # A readout is another way to predict from the same training.

    @property
    def seeds(self) -> list[int]:
        return [run["seed"] for run in self.runs]

    @property
    def measure(self) -> str:
        """The name of the figure that the results store as accuracy."""
        return "R²" if self.results["config"].get("objective") == "regression" else "accuracy"

    def final_mean(self, *keys: str) -> np.ndarray:
        """Return each seed's mean over tasks of a matrix's last row, or NaN without the matrix."""
        matrices: Any = (reduce(lambda found, key: found.get(key, {}), keys, run) for run in self.runs)
        return np.array([np.array(matrix[-1] if matrix else [None], float).mean() for matrix in matrices])

    def values(self, key: str) -> np.ndarray:
        """Return a row for each seed, with NaN for null."""
        return np.array([run.get(key) for run in self.runs], float)

    def by_task(self, key: str) -> np.ndarray:
        """Return `[seeds, tasks]`, with NaN for a run that was stored without this figure."""
        return np.array([run.get(key) or [None] * len(run["tasks"]) for run in self.runs], float)

    def average_so_far(self) -> np.ndarray:
        """Return the mean accuracy on the tasks seen so far, `[seeds, tasks]`, or NaN where not all were tested."""
        accuracy = self.values("accuracy")
        return accuracy.mean(axis=2, where=np.tri(accuracy.shape[1], dtype=bool))

    def chance(self) -> np.ndarray:
        """Return the accuracy of guessing after the last task, `[seeds, tasks]`."""
        if self.results["config"]["scenario"] != "class":
            return self.values("random_accuracy")
        classes = [len({name for task in run["tasks"] for name in task["classes"]}) for run in self.runs]
        return np.ones_like(self.values("random_accuracy")) / np.array(classes)[:, None]

    def seeds_at_chance(self) -> list[int]:
        chance = self.chance().mean(axis=1)
        stuck = self.values("average_accuracy") - chance < np.minimum(CHANCE_MARGIN, chance / 2)
        return [seed for seed, is_stuck in zip(self.seeds, stuck, strict=True) if is_stuck]


def series_of(results: dict[str, Any], label: str | None = None) -> list[Series]:
    """Return the method's own figures, and then those of its other readouts."""
    label, runs = label or results["method"], results["runs"]
    readouts = list(runs[0]["readouts"])
    series = [Series(f"{label} (batch-wise)" if "per_example" in readouts else label, results, runs)]
    for name in readouts:
        inherited = [
            {key: run[key] for key in ("seed", "tasks", "random_accuracy")} | run["readouts"][name] for run in runs
        ]
        series.append(
            Series(
                f"{label} ({name.replace('per_example', 'per-example').replace('_', ' ')})", results, inherited, True
            )
        )
    return series
