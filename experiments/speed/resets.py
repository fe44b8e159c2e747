"""How much `cbp` and `redo` add to a step. Run it with nothing else running."""

from typing import Any

import numpy as np

from cl_jax.report.tables import TextTable
from experiments.harness import Experiment, make_job, parser
from experiments.plasticity import PROTOCOL
from experiments.speed.steps import RESNETS, STEPS, Stepper
from experiments.speed.timing import alternate, ratio

ROUNDS = 15
# The few steps that are timed must reset units, as later ones do.
METHODS: dict[str, Any] = {"sgd": {}, "cbp": {"cbp.maturity": 0}, "redo": {}}
NETWORKS = ("mlp", "alexnet", "resnet18_reduced")


def stepper(network: str, method: str, data_dir: str) -> Stepper:
    if network == "mlp":
        return Stepper(make_job(method, PROTOCOL | METHODS[method] | {"tasks": 2, "data_dir": data_dir}), 600)
    # A turn is far shorter than redo's usual interval, and would miss its checks.
    settings = METHODS[method] | ({"redo.interval": STEPS} if method == "redo" else {})
    return Stepper.on_cifar(method, data_dir, settings | ({} if network == "alexnet" else RESNETS["reduced"][0]))


def compare(name: str, network: str, data_dir: str) -> dict[str, list[float]]:
    return alternate(ROUNDS, **{method: stepper(network, method, data_dir).step_seconds for method in METHODS})


if __name__ == "__main__":
    experiment = Experiment("speed", parser(__doc__).parse_args().data_dir)
    rows = []
    for network in NETWORKS:
        cell = experiment.cell(f"resets/{network}", compare, network, experiment.data_dir)
        plain = cell.pop("sgd")
        rows.append([network, f"{1e3 * np.median(plain):.2f} ms", *(ratio(own, plain) for own in cell.values())])
    print(TextTable(["network", "a plain step", "with cbp", "with redo"], rows).markdown())
