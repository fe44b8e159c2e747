"""Times an AlexNet step in bfloat16 against float32. Run it with nothing else running."""

import numpy as np

from cl_jax.report.tables import Table
from experiments.harness import Experiment, parser
from experiments.speed.steps import Stepper, alternate, ratio

ROUNDS, KINDS = 6, ("float32", "bfloat16")


def compare(name: str, method: str, data_dir: str) -> dict[str, list[float]]:
    steppers = {kind: Stepper.on_cifar(method, data_dir, {"model.precision": kind}) for kind in KINDS}
    return alternate(ROUNDS, **{kind: stepper.step_seconds for kind, stepper in steppers.items()})


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("processor", choices=["native", "emulated"], help="how this processor computes bfloat16")
    options = arguments.parse_args()
    experiment = Experiment("speed", options.data_dir)
    cell = experiment.cell(f"{options.processor}_bfloat16/si", compare, "si", experiment.data_dir)
    row = [*(f"{1e3 * np.median(cell[kind]):.0f} ms" for kind in KINDS), ratio(*(cell[kind] for kind in KINDS))]
    print(Table([*KINDS, "times faster in bfloat16"], [row]).markdown())
