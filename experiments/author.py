"""The thesis's CIFAR tasks at full width, in the order of its author's one public run.

`eight` trains eight epochs a task, and changes one thing at a time. `full` has his whole schedule, for all of CIFAR: it
takes hours, and stores its figures as each task ends.
"""

from pathlib import Path
from typing import Any

import numpy as np

from cl_jax.config.parsing import first_values
from cl_jax.experiment.request import make_request
from cl_jax.report.tables import TextTable
from experiments.harness import Experiment, parser, percent

FILE = make_request({}, Path(__file__).with_name("protocols") / "dinu2019.toml")
HIS = {key: value for key, value in first_values(FILE.common).items() if key != "method"}
ORDER = {key: HIS[key] for key in ("benchmark", "class_order", "task_order")}
EWC = ORDER | {"ewc.strength": 100}  # All forms of EWC get one strength, so that they differ in the gate alone.
WITHOUT_XDA = {key: value for key, value in HIS.items() if not key.startswith("xda.")}
EIGHT: dict[str, tuple[str, dict[str, Any]]] = {
    "si_xda, his settings": ("si_xda", HIS),
    **{f"si_xda, his settings, seed {seed}": ("si_xda", HIS | {"seeds": [seed]}) for seed in (1, 2, 3, 4)},
    "si_xda, his settings, twice the strength": ("si_xda", HIS | {"si.strength": 0.2}),
    "sgd, his settings": ("sgd", {key: value for key, value in WITHOUT_XDA.items() if not key.startswith("si.")}),
    "ewc_xda": ("ewc_xda", EWC),
    "ewc_xda, strength 1000": ("ewc_xda", EWC | {"ewc.strength": 1000}),
    "ewc_xda, pooled penalty": ("ewc_xda", EWC | {"xda.pooled": True}),
    "ewc_xda, PyTorch's first weights": ("ewc_xda", EWC | {"model.init": "pytorch"}),
    "ewc_ln": ("ewc_ln", EWC),
    "ewc": ("ewc", EWC),
}
FULL = {
    "si_xda": ("si_xda", HIS),
    "si_xda, four rates": ("si_xda", HIS | {"train.min_rate": 1e-3}),  # without the last two of his six
    "si_ln": ("si_ln", WITHOUT_XDA),
    "si_sxda": ("si_sxda", WITHOUT_XDA),
    "slda": ("slda", ORDER | {"backbone": "patches", "scenario": "task"}),
}
MOMENTS = {"learned": "just learned", "final": "at the end"}


def measure(name: str, experiment: Experiment, folder: str, method: str, settings: dict[str, Any]) -> dict[str, Any]:
    (run,) = experiment.run(folder, method, **settings)["runs"]
    accuracy = np.array(run["accuracy"], float)
    throughout = run["average_incremental_accuracy"]
    return {"learned": accuracy.diagonal().tolist(), "final": accuracy[-1].tolist(), "throughout": throughout}


def eight(experiment: Experiment, label: str) -> None:
    method, settings = EIGHT[label]
    experiment.cell(f"eight/{label}", measure, experiment, f"eight/{label}", method, settings | {"epochs": 8})


def full(experiment: Experiment, label: str) -> None:
    """A longer task order continues the run."""
    method, settings = FULL[label]
    for tasks in range(1, len(HIS["task_order"]) + 1):
        so_far = settings | {"task_order": HIS["task_order"][:tasks]}
        experiment.cell(f"full/{label}/{tasks}", measure, experiment, f"full/{label}", method, so_far)


def eight_table(cells: dict[str, Any]) -> TextTable:
    stored = {label: cells[f"eight/{label}"] for label in EIGHT if f"eight/{label}" in cells}
    columns = MOMENTS | {"throughout": "throughout"}
    rows: Any = [
        [label, *(percent([np.mean(cell.get(key, np.nan))]) for key in columns)] for label, cell in stored.items()
    ]
    return TextTable(["run", *columns.values()], rows)


def full_table(cells: dict[str, Any]) -> TextTable:
    """Each run as far as it came. The cells are in the order of their ending."""
    latest = {name.split("/")[1]: cell for name, cell in cells.items() if name.startswith("full/")}
    count = len(HIS["task_order"])
    rows = list[Any]()
    for label, cell in latest.items():
        for key, moment in MOMENTS.items():
            each = [*cell[key], *[None] * (count - len(cell[key])), np.mean(cell[key])]
            rows.append([f"{label}, {moment}", *(percent([value]) for value in each)])
    return TextTable(["position", *map(str, range(1, count + 1)), "mean"], rows)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("part", choices=["eight", "full"])
    arguments.add_argument("--only", nargs="*", help="these rows; none prints what is stored")
    options = arguments.parse_args()
    experiment = Experiment("author", options.data_dir)
    part, labels = (eight, EIGHT) if options.part == "eight" else (full, FULL)
    for label in labels if options.only is None else options.only:
        part(experiment, label)
    print((eight_table if options.part == "eight" else full_table)(experiment.cells).markdown())
