"""Low-rank adapters where frozen features are weak: ResNet-18 on MNIST, as two tasks of five digits.

It takes 100 training and 100 test images a digit, resized to 48 pixels. Each trained method has its best of three
values on validation data.
"""

from pathlib import Path
from typing import Any

import numpy as np

from cl_jax.data.readers.benchmarks import read_mnist
from cl_jax.report.tables import TextTable
from cl_jax.storage.files import cache_folder
from experiments.harness import Experiment, parser, percent

COMMON = {"backbone": "timm/resnet18.a1_in1k", "backbone.size": 48, "scenario": "task", "class_order": "natural"}
ADAPTED = {"backbone.rank": 8, "epochs": 5}
RATES = [3e-4, 1e-3, 3e-3]


def sample(data_dir: str) -> dict[str, np.ndarray]:
    source = read_mnist("mnist", Path(data_dir or cache_folder() / "data"))
    arrays = {}
    for split in ("train", "test"):
        x = getattr(source, f"x_{split}")
        y = getattr(source, f"y_{split}")
        rows = np.concatenate([np.flatnonzero(y == digit)[:100] for digit in range(10)])
        arrays |= {f"x_{split}": x[rows], f"y_{split}": y[rows]}
    return arrays


def measure(name: str, experiment: Experiment, method: str, settings: dict[str, Any]) -> dict[str, Any]:
    results = experiment.run(name, method, data=sample(experiment.data_dir), tasks=2, settings=COMMON | settings)
    chosen = next((candidate["settings"] for candidate in results["sweep"] if candidate["chosen"]), {})
    return {key: results["runs"][0][key] for key in ("accuracy", "average_accuracy", "forgetting")} | {"chosen": chosen}


if __name__ == "__main__":
    experiment = Experiment("adapters", parser(__doc__).parse_args().data_dir)
    cells = {"frozen, slda": experiment.cell("frozen", measure, experiment, "slda", {})}
    cells["adapters, sgd"] = experiment.cell(
        "sgd", measure, experiment, "sgd", ADAPTED | {"train.learning_rate": RATES}
    )
    tuned = ADAPTED | cells["adapters, sgd"]["chosen"]
    cells["adapters, ewc"] = experiment.cell(
        "ewc", measure, experiment, "ewc", tuned | {"ewc.strength": [10, 100, 1000]}
    )
    cells["adapted on the first task, slda"] = experiment.cell("slda", measure, experiment, "slda", tuned)
    rows: Any = [
        [name, percent([c["average_accuracy"]]), percent([c["forgetting"]]), str(c["chosen"])]
        for name, c in cells.items()
    ]
    print(TextTable(["backbone and method", "accuracy", "forgetting", "chosen"], rows).markdown())
