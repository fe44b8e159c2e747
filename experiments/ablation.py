"""What brings XdA's gain? EWC with several activations on permuted images, with equal tuning and paired seeds."""

from typing import Any

import numpy as np

from cl_jax.report.tables import TextTable
from experiments.harness import Experiment, parser, per_seed, percent
from experiments.tune import BENCHMARKS

VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "none": ("ewc", {}),
    "layer norm": ("ewc_ln", {}),
    "gate without layer norm": ("ewc_xda", {"xda.layer_norm": False}),
    "XdA without its penalty": ("ewc_xda", {"xda.strength": 0}),
    "full XdA": ("ewc_xda", {}),
}
FURTHER_ON_DIGITS: dict[str, tuple[str, dict[str, Any]]] = {
    "XdA, shifted gate": ("ewc_xda", {"xda.shifted": True}),
}
FORMS = {"mnist": ("ablation", VARIANTS), "digits": ("ablation_digits", VARIANTS | FURTHER_ON_DIGITS)}


def measure(name: str, experiment: Experiment, method: str, **options: Any) -> dict[str, Any]:
    results = experiment.run(name, method, seeds=range(5), **options)
    diagnostics = per_seed(results, "diagnostics")
    overlaps = [np.array(found["overlap"]) for found in diagnostics]
    return {
        "accuracy": per_seed(results, "average_accuracy"),
        "active": [np.mean(found["share_active"]) for found in diagnostics],
        "overlap": [overlap[np.triu_indices_from(overlap, 1)].mean() for overlap in overlaps],
    }


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("images", nargs="?", default="mnist", choices=list(FORMS))
    options = arguments.parse_args()
    (name, variants) = FORMS[options.images]
    benchmark = f"permuted_{options.images}"
    experiment = Experiment(name, options.data_dir)
    (grids, sample) = BENCHMARKS[benchmark]
    cells = {}
    strengths = {}
    for variant, (method, own) in variants.items():
        settings = {"benchmark": benchmark} | sample | own
        strengths[variant] = experiment.tuned(
            f"tuning/{variant}", method, "ewc.strength", grids["ewc.strength"], **settings
        )
        cells[variant] = experiment.cell(
            variant, measure, experiment, method, **settings | {"ewc.strength": strengths[variant]}
        )
    rows = []
    for variant, cell in cells.items():
        gains = [percent(np.subtract(cell["accuracy"], cells[other]["accuracy"])) for other in ("none", "layer norm")]
        units = percent(cell["active"]), percent(cell["overlap"])
        rows.append([variant, f"{strengths[variant]:g}", percent(cell["accuracy"]), *gains, *units])
    header = ["activation", "strength", "accuracy", "over none", "over layer norm", "units active", "overlap"]
    print(TextTable(header, rows).markdown())
