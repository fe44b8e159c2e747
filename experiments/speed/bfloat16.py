"""Times training steps in bfloat16 against float32, with this Python's JAX. Run it with nothing else running."""

import jax
import numpy as np

from cl_jax.report.tables import TextTable
from experiments.harness import Experiment, parser
from experiments.speed.steps import RESNETS, STEPS, Stepper
from experiments.speed.timing import alternate, ratio

ROUNDS = 8
KINDS = ("float32", "bfloat16")
NETWORKS = {  # Each has its method, its settings, and the steps of one turn.
    "mlp": ("si", {"model.kind": "mlp", "model.widths": [2000, 2000]}, STEPS),
    "alexnet": ("si", {}, STEPS),
    **{f"{size} resnet": ("sgd", *job) for size, job in RESNETS.items()},
}


def compare(name: str, network: str, data_dir: str) -> dict[str, list[float]]:
    method, settings, steps = NETWORKS[network]
    steppers = {kind: Stepper.on_cifar(method, data_dir, settings | {"model.precision": kind}, steps) for kind in KINDS}
    return alternate(ROUNDS, **{kind: stepper.step_seconds for kind, stepper in steppers.items()})


if __name__ == "__main__":
    experiment = Experiment("speed", parser(__doc__).parse_args().data_dir)
    rows = []
    for network in NETWORKS:
        cell = experiment.cell(f"bfloat16/{network}/JAX {jax.__version__}", compare, network, experiment.data_dir)
        times = [cell[kind] for kind in KINDS]
        rows.append([network, *(f"{1e3 * np.median(own):.0f} ms" for own in times), ratio(*times)])
    print(TextTable(["network", *KINDS, "times faster in bfloat16"], rows).markdown())
