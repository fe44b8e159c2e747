"""Chapter 6 of the thesis: ten CIFAR tasks, and a verdict on each of its eight claims.

`full` is the thesis's own scale, and needs a GPU. `small` has a quarter of the width, up to 40 epochs a task, fewer
seeds, the general default strengths and no joint references. `tuned` is as small, with six seeds and each strength
chosen on validation data. Several processes may share the work through --variants and --seeds.
"""

import dataclasses
from typing import Any

import numpy as np

from cl_jax.methods.names import METHOD_SETTINGS
from cl_jax.report.figures import curves_figure
from cl_jax.report.tables import Number, TextTable, number
from experiments.harness import Experiment, parser, percent, save_figure

# The self-predicting variants train exactly as si_xda does, so one run with several readouts gives them all.
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (name, {}) for name in ("sgd", "sgd_f", "ewc", "ewc_xda", "si", "si_ln", "si_1xda", "hat")},
    "si_xda": ("si_axda", {"axda.compare": True}),
    "hat_exhausted": ("hat", {"hat.exhaust": 0.9}),
    "hat_released": ("hat", {"hat.protect_last": 1}),
}
READOUTS = {
    "si_xda": "task_given",
    "si_axda": "",
    "si_cos_axda": "cos",
    "si_mse_axda": "mse",
    "si_axda, per example": "per_example",
    "si_cos_axda, per example": "cos_per_example",
    "si_mse_axda, per example": "mse_per_example",
}
FULL_ONLY = ("lfl", "lwf", "imm_mean", "imm_mode", "packnet", "pnn", "pathnet", "xda", "xdg", "ewc_ln", "joint")
VARIANTS |= {name: (name, {}) for name in FULL_ONLY}
TUNED_ONLY = {"si_xda_matched": ("si_xda", {})}  # in the other forms it would have si_xda's own strength
VARIANTS |= TUNED_ONLY


@dataclasses.dataclass(frozen=True)
class Form:
    settings: dict[str, Any]
    seeds: dict[str, int]  # how many each variant gets
    tuned: bool = False


FORMS = {
    "full": Form({"reference": "all"}, {name: 6 for name in VARIANTS if name not in TUNED_ONLY}),
    "small": Form(
        {"model.widths": [16, 32, 64, 512, 512], "epochs": 40},
        {name: 1 for name in VARIANTS if name not in (*FULL_ONLY, *TUNED_ONLY)}
        | dict.fromkeys(("si", "si_ln", "si_xda", "hat", "hat_released"), 3),
    ),
}
FORMS["tuned"] = Form(FORMS["small"].settings, dict.fromkeys([*FORMS["small"].seeds, *TUNED_ONLY], 6), tuned=True)
# The general default and a weaker one. The search goes on past the better of the two, until it has turned.
STRENGTHS = {"si": [0.01, 0.1], "ewc": [10.0, 100.0], "hat": [0.25, 0.75]}
# These keep another method's strength, so that they differ from it in one thing only.
TAKES_STRENGTH_OF = {"hat_exhausted": "hat", "hat_released": "hat", "si_xda_matched": "si"}

LEVEL = 2.0  # points within which two methods count as level
# Each claim is some comparisons, all of which must hold: > is better, ~ is level.
CLAIMS = {
    "XdA improves both EWC and SI": ["ewc_xda > ewc", "si_xda > si"],
    "HAT still beats both": ["hat > ewc_xda", "hat > si_xda"],
    "HAT with 90% frozen falls to near SGD": ["hat_exhausted ~ sgd"],
    "HAT released is level with EWC+XdA and SI+XdA": ["hat_released ~ ewc_xda", "hat_released ~ si_xda"],
    "AXdA is better than plain SI": ["si_axda > si"],
    "1-XdA is better than XdA": ["si_1xda > si_xda"],
    "Cosine is best and squared error worst": ["si_cos_axda > si_axda", "si_axda > si_mse_axda"],
}
# No claims of the thesis: they tell the gate's effect from that of layer norm, and of the chosen strength.
CONTROLS = [("si_ln", "si"), ("si_xda_matched", "si"), ("si_xda_matched", "si_ln"), ("si_1xda", "si_xda_matched")]
HALF = (40.0, 60.0)  # what counts as "about half", in percent

Rows = dict[str, dict[int, dict[str, Any]]]  # row -> seed -> figures


def chosen_strength(variant: str, form: Form, data_dir: str) -> dict[str, float]:
    stem = variant.partition("_")[0]
    if stem not in STRENGTHS or form is FORMS["full"]:
        return {}
    if not form.tuned:
        return {f"{stem}.strength": METHOD_SETTINGS[f"{stem}.strength"].default}
    method = TAKES_STRENGTH_OF.get(variant, variant)
    key = f"{stem}.strength"
    tuning = Experiment("thesis_strengths", data_dir)
    return {key: tuning.tuned(method, method, key, STRENGTHS[stem], benchmark="cifar", **form.settings)}


def measure(name: str, experiment: Experiment, variant: str, seed: int, form: Form) -> dict[str, dict[str, Any]]:
    method, own = VARIANTS[variant]
    chosen = chosen_strength(variant, form, experiment.data_dir)
    untuned = Experiment("thesis_small").cells
    if form.tuned and name in untuned and all(METHOD_SETTINGS[key].default == chosen[key] for key in chosen):
        return untuned[name]  # the same run
    settings = form.settings | own | chosen
    (run,) = experiment.run(name, method, benchmark="cifar", seeds=[seed], **settings)["runs"]
    rows = {}
    for row, readout in (READOUTS if variant == "si_xda" else {variant: ""}).items():
        figures = run["readouts"][readout] if readout else run
        accuracy = np.array(figures["accuracy"], float)
        rows[row] = {
            "curve": np.nanmean(accuracy, axis=1).round(5).tolist(),
            "learned": accuracy.diagonal().mean(),
            "final": figures["average_accuracy"],
            "ratio": figures["forgetting_ratio"][-1],
            "identified": figures.get("task_identification", [None])[-1],
        }
    rows[variant] |= {"active": np.mean(run["diagnostics"]["share_active"]), "epochs": len(run["history"])}
    if capacity := run["diagnostics"].get("capacity"):
        rows[variant]["capacity"] = capacity[-1]
    return rows


def stored_rows(experiment: Experiment) -> Rows:
    rows: Rows = {}
    cells = experiment.cells
    for variant in VARIANTS:
        for name in sorted(name for name in cells if name.startswith(f"{variant}/")):
            for row, figures in cells[name].items():
                rows.setdefault(row, {})[int(name.partition("/")[2])] = figures
    return rows


def methods_table(rows: Rows) -> TextTable:
    lines: list[list[str | Number]] = []
    for row, seeds in rows.items():
        learned, final, identified, ratio = (
            np.array([figures[key] for figures in seeds.values()], float)
            for key in ("learned", "final", "identified", "ratio")
        )
        first = percent([seeds.get(0, {}).get("final")])
        lines.append(
            [row, str(len(seeds)), percent(learned), percent(final), first, percent(identified), number(ratio, 1, 3)]
        )
    header = ["method", "seeds", "just learned", "after all ten", "seed 0 alone", "task identified", "forgetting ratio"]
    return TextTable(header, lines).without_empty_columns()


def verdict(estimate: Number, low: float, high: float) -> str:
    """Whether the 95% interval lies inside the range or outside it. One seed gives no interval, and so no verdict."""
    least = estimate.mean - estimate.margin
    most = estimate.mean + estimate.margin
    return "held" if low < least and most < high else "not held" if most <= low or least >= high else "undecided"


def paired_gap(rows: Rows, one: str, other: str) -> Number:
    paired = sorted(rows.get(one, {}).keys() & rows.get(other, {}).keys())
    return percent([rows[one][seed]["final"] - rows[other][seed]["final"] for seed in paired] or [None])


def claims_table(rows: Rows) -> TextTable:
    lines: list[list[str | Number]] = []
    for claim, comparisons in CLAIMS.items():
        evidence = []
        verdicts = set()
        for one, relation, other in map(str.split, comparisons):
            gap = paired_gap(rows, one, other)
            evidence.append(f"{one} − {other}: {gap}")
            verdicts.add(verdict(gap, *((0, np.inf) if relation == ">" else (-LEVEL, LEVEL))))
        lines.append([claim, "; ".join(evidence), min(verdicts, key=["not held", "undecided", "held"].index)])
    share = percent([figures["active"] for figures in rows.get("si_xda", {}).values()] or [None])
    lines.append(["About half of the activations are forwarded", f"si_xda: {share}%", verdict(share, *HALF)])
    return TextTable(["claim", "paired differences, in points", "verdict"], lines)


def controls_table(rows: Rows) -> TextTable:
    header = ["control", "paired difference, in points"]
    return TextTable(header, [[f"{one} − {other}", paired_gap(rows, one, other)] for one, other in CONTROLS])


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("form", choices=list(FORMS))
    arguments.add_argument("--variants", nargs="*", choices=list(VARIANTS), help="only these")
    arguments.add_argument("--seeds", nargs="+", type=int, help="in place of the form's")
    options = arguments.parse_args()
    experiment = Experiment(f"thesis_{options.form}", options.data_dir)
    form = FORMS[options.form]
    for variant in form.seeds if options.variants is None else options.variants:
        for seed in options.seeds or range(form.seeds.get(variant, 1)):
            experiment.cell(f"{variant}/{seed}", measure, experiment, variant, seed, form)
    rows = stored_rows(experiment)
    # Seeds draw other task orders, so only one seed's curves can be compared across all methods.
    curves = {row: 100 * np.array([seeds[0]["curve"]]) for row, seeds in rows.items() if row in VARIANTS and 0 in seeds}
    save_figure(f"thesis_{options.form}", curves_figure, curves, "accuracy on all tasks so far, seed 0 (%)")
    print(methods_table(rows).markdown(), claims_table(rows).markdown(), sep="\n")
    if form.tuned:
        print(controls_table(rows).markdown())
