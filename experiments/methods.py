"""Every method on the default benchmark; the headline comparison; and a short check of each on the AlexNet."""

from typing import Any

import numpy as np

from cl_jax.heads import HEADS
from cl_jax.methods.names import NAMES
from cl_jax.report.figures import curves_figure
from cl_jax.report.tables import Number, TextTable, number
from experiments.harness import Experiment, parser, per_seed, percent, save_figure

# Closed-form heads train no network, and the others here have no tuned settings.
LEFT_OUT = {*HEADS, "er_ace", "gdumb", "gpm", "l2_init", "shrink_perturb", "redo", "cbp"}
# These are no methods of their own in the thesis, so they appear only with ewc and si.
ONLY_IN_PAIRS = {"ln", "1xda", "axda", "cos_axda", "mse_axda", "sxda"}
COMPARED = [name for name in NAMES if name not in LEFT_OUT | ONLY_IN_PAIRS]
KEPT = ("average_accuracy", "forgetting", "parameters")


def measure(name: str, experiment: Experiment, method: str, **options: Any) -> dict[str, Any]:
    results = experiment.run(name, method, **options)
    cell = {key: per_seed(results, key) for key in KEPT}
    cell["forgetting_ratio"] = [ratios[-1] for ratios in per_seed(results, "forgetting_ratio")]
    cell["curves"] = np.nanmean(np.array(per_seed(results, "accuracy"), float), axis=2).round(4).tolist()
    if alone := results["runs"][0]["readouts"].get("per_example"):
        cell["per_example"] = {"accuracy": alone["average_accuracy"], "identified": alone["task_identification"][-1]}
    return cell


def all_methods(experiment: Experiment) -> TextTable:
    rows = []
    for method in COMPARED:
        cell = experiment.cell(f"digits/{method}", measure, experiment, method, reference="final")
        alone = [percent([cell.get("per_example", {}).get(key)]) for key in ("accuracy", "identified")]
        ratio = number(np.array(cell["forgetting_ratio"], float), 1, 3)
        rows.append([method, percent(cell["average_accuracy"]), percent(cell["forgetting"]), ratio, *alone])
    return TextTable(
        ["method", "accuracy", "forgetting", "forgetting ratio", "per-example accuracy", "task identified"], rows
    )


def headline(experiment: Experiment) -> TextTable:
    rate = Experiment("tuning_permuted_digits").cells["baseline/sgd"]["chosen"]
    contenders = {"ewc_xda": {}, "ewc": {}, "sgd": {"train.learning_rate": rate}}
    cells = {
        method: experiment.cell(f"headline/{method}", measure, experiment, method, seeds=[0, 1, 2], **own)
        for method, own in contenders.items()
    }
    curves = {method: 100 * np.array(cell["curves"]) for method, cell in cells.items()}
    save_figure("headline", curves_figure, curves, "accuracy on all tasks so far (%)")
    rows = [[method, percent(cell["average_accuracy"]), percent(cell["forgetting"])] for method, cell in cells.items()]
    return TextTable(["method", "accuracy", "forgetting"], rows)


def alexnet(experiment: Experiment) -> TextTable:
    """Two tasks of a few steps at full width: it shows that each method runs, and ranks nothing."""
    short = {"benchmark": "cifar", "class_order": "natural", "task_order": [0, 4], "epochs": 1}
    short |= {"data.train_per_task": 384, "data.test_per_task": 128, "train.schedule": "fixed"}
    rows = []
    for method in COMPARED:
        own = {"pathnet.generations": 1} if method == "pathnet" else {}
        cell = experiment.cell(f"alexnet/{method}", measure, experiment, method, **short | own)
        rows.append([method, percent(cell["average_accuracy"]), Number(cell["parameters"][0] / 1e6, digits=2)])
    return TextTable(["method", "accuracy", "parameters for two tasks (millions)"], rows)


if __name__ == "__main__":
    parts = {"all": all_methods, "headline": headline, "alexnet": alexnet}
    arguments = parser(__doc__)
    arguments.add_argument("part", choices=list(parts))
    options = arguments.parse_args()
    print(parts[options.part](Experiment(f"methods_{options.part}", options.data_dir)).markdown())
