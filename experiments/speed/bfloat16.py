"""Times an AlexNet step in bfloat16 against float32. Run it alone, on a processor that has bfloat16 natively."""

import numpy as np

from cl_jax.report.tables import Table
from experiments.harness import Experiment, parser
from experiments.speed.steps import Stepper, alternate, ratio

ROUNDS = 6


def compare(name: str, method: str, data_dir: str) -> dict[str, list[float]]:
    sides = {
        kind: Stepper(method, data_dir, {"model.precision": kind}).step_seconds for kind in ("float32", "bfloat16")
    }
    return alternate(ROUNDS, **sides)


if __name__ == "__main__":
    experiment = Experiment("speed", parser(__doc__).parse_args().data_dir)
    table = Table(["step", "float32", "bfloat16", "times faster in bfloat16"], [])
    for method in ("si", "si_xda"):
        cell = experiment.cell(f"native_bfloat16/{method}", compare, method, experiment.data_dir)
        full, half = cell["float32"], cell["bfloat16"]
        table.rows.append([method, *(f"{1e3 * np.median(side):.0f} ms" for side in (full, half)), ratio(full, half)])
    print(table.markdown())
