"""What the command prints when a run has finished."""

from pathlib import Path
from typing import Any

import numpy as np

from cl_jax.report.protocols import as_text
from cl_jax.report.series import series_of
from cl_jax.report.tables import summary_table
from cl_jax.report.terminal import aligned

MATRIX_SIDE = 12
MEANS = """\
average: the mean over tasks, at the end. pooled: the share of all test examples, at the end.
average incremental: the mean of the pooled accuracies after each task."""
ANYTIME = " anytime: the mean at fixed intervals."


def print_summary(all_results: list[dict[str, Any]], folders: list[Path]) -> None:
    series = [series_of(results) for results in all_results]
    for results, (main, *_) in zip(all_results, series, strict=True):
        if results["sweep"]:
            print(f"\n{main.label}: validation {main.measure} (%) of each candidate")
            for candidate in results["sweep"]:
                values = " ".join(f"{key}={as_text(value)}" for key, value in candidate["settings"].items())
                score = "diverged" if candidate["diverged"] else f"{100 * candidate['validation_accuracy']:.2f}"
                print(f"  {score:>8}  {values}{'  <- chosen' * candidate['chosen']}")
        seeds = f"seed {main.seeds[0]}" if len(main.seeds) == 1 else f"mean of {len(main.seeds)} seeds"
        if "error" in main.runs[0]:
            print(f"\n{main.label}: mean squared test error on each task, {seeds}")
            _print_matrix(main.values("error").mean(axis=0), ".4g")
        else:
            print(f"\n{main.label}: test accuracy (%) on each task, {seeds}")
            _print_matrix(100 * main.values("accuracy").mean(axis=0), ".1f")
    table = summary_table([one for several in series for one in several])
    print(f"\n{table.text()}\n")
    if "pooled" in table.header:
        print(f"{MEANS}{ANYTIME * ('anytime' in table.header)}\n")
    for folder in folders:
        print(f"Results: {folder / 'results.json'}\nFigure:  {folder / 'accuracy.png'}")


def _print_matrix(matrix: np.ndarray, digits: str) -> None:
    """Print the figure of each task after each task. Of a long sequence, only evenly spaced tasks are shown."""
    shown = _spaced(np.arange(len(matrix)))
    rows = [["after task", *map(str, shown), "mean"]]
    for after in _spaced(np.flatnonzero(np.isfinite(matrix[:, 0]))):
        cells = (f"{matrix[after, task]:{digits}}" if task <= after else "" for task in shown)
        rows.append([str(after), *cells, f"{matrix[after, : after + 1].mean():{digits}}"])
    print(aligned(rows, right=[True] * len(rows[0]), gap=2))
    if len(shown) < len(matrix):
        print(f"  ({len(shown)} of {len(matrix)} tasks are shown; the means cover all)")


def _spaced(tasks: np.ndarray) -> np.ndarray:
    return tasks[np.unique(np.linspace(0, len(tasks) - 1, MATRIX_SIDE).round().astype(int))]
