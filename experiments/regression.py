"""Five regression tasks: a digit's value from its pixels, which each task shuffles anew."""

from typing import Any

import numpy as np
from sklearn.datasets import load_digits

from cl_jax.report.tables import TextTable, number
from experiments.harness import Experiment, parser, per_seed

GRIDS = {
    "sgd": ("train.learning_rate", [1e-4, 3e-4, 1e-3, 3e-3]),
    "ewc": ("ewc.strength", [1, 10, 100, 1000]),
    "si": ("si.strength", [0.01, 0.1, 1, 10]),
}


def tasks() -> list[dict[str, Any]]:
    x, y = load_digits(return_X_y=True)
    shuffled = [x[:, np.random.RandomState(task).permutation(64)].reshape(-1, 8, 8) for task in range(5)]
    return [{"x_train": own[:1400], "y_train": y[:1400], "x_test": own[1400:], "y_test": y[1400:]} for own in shuffled]


def options() -> dict[str, Any]:
    return {"data": tasks(), "objective": "regression", "epochs": 20}


def measure(name: str, experiment: Experiment, method: str) -> dict[str, Any]:
    tuning = experiment.tune(f"{name}-tuning", method, *GRIDS[method], **options())
    return {"tuning": tuning} | errors(name, experiment, method, {tuning["setting"]: tuning["chosen"]})


def errors(name: str, experiment: Experiment, method: str, settings: dict[str, float]) -> dict[str, Any]:
    return {"error": per_seed(experiment.run(name, method, seeds=[0, 1, 2], **options(), **settings), "error")}


if __name__ == "__main__":
    parser(__doc__).parse_args()
    experiment = Experiment("regression")
    rows = []
    cells = [("sgd", experiment.cell("sgd-default", errors, experiment, "sgd", {}))]
    for method, cell in [*cells, *((method, experiment.cell(method, measure, experiment, method)) for method in GRIDS)]:
        error = np.array(cell["error"], float)
        tuning = cell.get("tuning")
        figures = (error[:, 0, 0], error[:, -1, 0], error[:, -1].mean(axis=1))
        chosen = f"{tuning['setting']}={tuning['chosen']:g}" if tuning else "the others' rate, 0.001"
        rows.append([method, chosen, *(number(one, 1, 2) for one in figures)])
    print(
        TextTable(
            ["method", "chosen", "first task, just learned", "first task, at the end", "all, at the end"], rows
        ).markdown()
    )
