"""What the command prints when a run has finished."""

from pathlib import Path
from typing import Any

import numpy as np

from cl_jax.report.protocols import as_text
from cl_jax.report.series import series_of
from cl_jax.report.tables import summary_table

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
            _print_matrix(main.values("error").mean(axis=0), 10, ".4g")
        else:
            print(f"\n{main.label}: test accuracy (%) on each task, {seeds}")
            _print_matrix(100 * main.values("accuracy").mean(axis=0), 6, ".1f")
    table = summary_table([one for several in series for one in several])
    print(f"\n{table.text()}\n")
    if "pooled" in table.header:
        print(f"{MEANS}{ANYTIME * ('anytime' in table.header)}\n")
    for folder in folders:
        print(f"Results: {folder / 'results.json'}\nFigure:  {folder / 'accuracy.png'}")


def _print_matrix(accuracy: np.ndarray, width: int, digits: str) -> None:
    shown = np.unique(np.linspace(0, len(accuracy) - 1, MATRIX_SIDE).round().astype(int))
    print(f"{'after task':>12}" + "".join(f"{task:>{width}}" for task in shown) + f"{'mean':>{width + 1}}")
    tested = np.flatnonzero(np.isfinite(accuracy[:, 0]))
    for after in tested[np.unique(np.linspace(0, len(tested) - 1, MATRIX_SIDE).round().astype(int))]:
        cells = "".join(f"{accuracy[after, task]:>{width}{digits}}" if task <= after else " " * width for task in shown)
        print(f"{after:>12}{cells}{accuracy[after, : after + 1].mean():>{width + 1}{digits}}")
    if len(shown) < len(accuracy):
        print(f"  ({len(shown)} of {len(accuracy)} tasks are shown; the means cover all)")
