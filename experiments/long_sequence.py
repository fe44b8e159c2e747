"""A hundred permuted MNIST tasks, with the settings tuned for ten: accuracy and task identification as they grow."""

from typing import Any

import numpy as np

from cl_jax.report.figures import curves_figure
from cl_jax.report.tables import TextTable
from experiments.harness import Experiment, parser, percent, save_figure

METHODS = ("sgd", "ewc", "si", "si_xda", "si_xdg", "hat", "si_cos_axda")
PROTOCOL = {"benchmark": "permuted_mnist", "tasks": 100, "data.train_per_task": 5000, "data.test_per_task": 256}
MILESTONES = (10, 25, 50, 100)


def measure(name: str, experiment: Experiment) -> dict[str, Any]:
    (run,) = experiment.run(name, name, **PROTOCOL)["runs"]
    figures = run["readouts"].get("per_example", run)
    accuracy = np.array(figures["accuracy"], float)
    cell = {"curve": np.nanmean(accuracy, axis=1), "learned": accuracy.diagonal(), "final": accuracy[-1]}
    if "task_identification" in figures:
        cell["identified"] = figures["task_identification"]
    return {key: np.round(values, 4).tolist() for key, values in cell.items()}


if __name__ == "__main__":
    experiment = Experiment("long_sequence", parser(__doc__).parse_args().data_dir)
    cells = {method: experiment.cell(method, measure, experiment) for method in METHODS}
    inferring = cells["si_cos_axda, per example"] = cells.pop("si_cos_axda")
    cells["its task identification"] = {"curve": inferring["identified"]}
    curves = {label: 100 * np.array([cell["curve"]]) for label, cell in cells.items()}
    save_figure("long_sequence", curves_figure, curves, "accuracy on all tasks so far (%)")
    rows = []
    for label, cell in cells.items():
        ends = np.mean(cell.get("final", [np.nan])[:10]), np.mean(cell.get("learned", [np.nan])[-10:])
        rows.append([label, *(percent([value]) for value in (*(cell["curve"][n - 1] for n in MILESTONES), *ends))])
    header = ["method", *(f"after {n}" for n in MILESTONES), "first ten, at the end", "last ten, just learned"]
    print(TextTable(header, rows).markdown())
