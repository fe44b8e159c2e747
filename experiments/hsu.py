"""Split MNIST in three scenarios, beside table 2 of Hsu et al. (2018)."""

from typing import Any

import jax
import numpy as np

from cl_jax import Batch, Context, Learner, Outputs, Strategy
from cl_jax.methods import SI, LwF
from cl_jax.models.stack import within_pytorch_bound
from cl_jax.ops.trees import Scalar
from cl_jax.report.tables import TextTable
from experiments.harness import Experiment, parser, per_seed

SCENARIOS = ("task", "domain", "class")
# row -> method, settings, and the published mean and spread in each scenario
ROWS: dict[str, tuple[str, dict[str, Any], list[tuple[float, float]]]] = {
    "Adam alone": ("sgd", {}, [(93.46, 2.01), (55.16, 1.38), (19.71, 0.08)]),
    "SGD alone": (
        "sgd",
        {"train.optimizer": "sgd", "train.learning_rate": 0.01},
        [(97.98, 0.09), (63.20, 0.35), (19.46, 0.04)],
    ),
    "EWC": ("ewc", {}, [(97.70, 0.81), (58.85, 2.59), (19.80, 0.05)]),
    "online EWC": ("ewc", {"ewc.online": True}, [(98.04, 1.10), (57.33, 1.44), (19.77, 0.04)]),
    "SI": ("si", {}, [(98.56, 0.49), (64.76, 3.09), (19.67, 0.09)]),
    "LwF": ("lwf", {}, [(99.60, 0.03), (71.02, 1.26), (24.17, 0.33)]),
    "rehearsal": ("er", {"er.capacity": 1100}, [(99.40, 0.08), (95.16, 0.49), (90.78, 0.85)]),
    "joint": ("joint", {}, [(99.52, 0.16), (98.59, 0.15), (97.53, 0.30)]),
}


class UnclippedSI(SI):
    """As in Hsu et al.'s code: a negative path integral lowers the importance, even below zero."""

    def consolidate(self, learner: Learner, ctx: Context) -> Learner:
        def add(importance: jax.Array, integral: jax.Array, weight: jax.Array, anchor: jax.Array) -> jax.Array:
            return importance + integral / ((weight - anchor) ** 2 + self.damping)

        state = learner.state
        importance = jax.tree.map(add, state.importance, state.path_integral, learner.shared, state.anchor)
        return super().consolidate(learner, ctx).with_state(importance=importance)


class ClassMeanLwF(LwF):
    """As in van de Ven and Tolias's 2018 code: distillation is averaged over a head's classes, not summed."""

    def loss(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> Scalar:
        return super().loss(learner, batch, outputs, ctx) / ctx.outputs_through(ctx.task).sum(axis=1).max()


class SmallStart(Strategy):
    """Unlike `model.init=pytorch`, it leaves the tasks' own heads alone."""

    def init(self, learner: Learner, ctx: Context) -> Learner:
        shared = jax.tree.map(lambda w: within_pytorch_bound(w) if w.ndim == 2 else w, learner.shared)
        return learner.replace(shared=shared)


# Where the shipped defaults land outside the tolerance: the same row, with the published run's own choices.
KEEP_ADAM = {"train.keep_optimizer": True}
THEIR_EWC = {"ewc.strength": 1400}  # theirs is 700, with no factor 1/2
THEIR_SI = UnclippedSI(strength=3000.0, damping=0.1)
AS_REPLAY = {"lwf.as_replay": True, "lwf.strength": 4, "lwf.warm_up": 0, "lwf.weight_decay": 0}  # 4 is temperature^2
THEIR_LWF = ClassMeanLwF(strength=4.0, temperature=2.0, weight_decay=0.0, warm_up=0.0, as_replay=True)
CONTROLS: dict[str, tuple[str, dict[str, Any], tuple[str, ...]]] = {
    "EWC, their strength": ("EWC", {"ewc.strength": 200}, ("domain",)),  # theirs is 100
    "online EWC, their strength": ("online EWC", THEIR_EWC, ("domain",)),
    "online EWC, their strength, Adam never reset": ("online EWC", THEIR_EWC | KEEP_ADAM, ("domain",)),
    "SI, their strength": ("SI", {"si.strength": 3000}, ("domain",)),
    "SI, their strength, Adam never reset": ("SI", {"si.strength": 3000} | KEEP_ADAM, ("domain",)),
    "SI, their strength, Adam never reset, unclipped": (
        "SI",
        {"method": THEIR_SI} | KEEP_ADAM,
        ("domain",),
    ),
    "SI, all three, and PyTorch's initial weights": (
        "SI",
        {"method": [SmallStart(), THEIR_SI]} | KEEP_ADAM,
        ("domain",),
    ),
    "LwF as replay": ("LwF", AS_REPLAY | KEEP_ADAM, SCENARIOS),
    "LwF as replay, 2,000 steps a task": ("LwF", AS_REPLAY | KEEP_ADAM | {"epochs": 24}, ("class",)),
    "LwF as replay, mean over classes": (
        "LwF",
        {"method": THEIR_LWF} | KEEP_ADAM,
        ("domain", "class"),
    ),
    "LwF, van de Ven and Tolias's protocol": (
        "LwF",
        {"method": [SmallStart(), THEIR_LWF], "epochs": 24, "class_order": "random"} | KEEP_ADAM,
        SCENARIOS,
    ),
}


def measure(name: str, experiment: Experiment, scenario: str, options: dict[str, Any]) -> list[float]:
    results = experiment.run(name, benchmark="split_mnist", scenario=scenario, seeds=range(5), **options)
    return per_seed(results, "average_accuracy")


def compared(accuracies: list[float], published: float, spread: float) -> str:
    mean = 100 * np.mean(accuracies)
    deviation = 100 * np.std(accuracies, ddof=1)
    verdict = "" if abs(mean - published) <= max(2, 2 * spread) else ", above" if mean > published else ", below"
    return f"{mean:.2f} ± {deviation:.2f} ({published:.2f} ± {spread:.2f}{verdict})"


if __name__ == "__main__":
    experiment = Experiment("hsu", parser(__doc__).parse_args().data_dir)
    lines = []
    for label, (row, changes, scenarios) in ({row: (row, {}, SCENARIOS) for row in ROWS} | CONTROLS).items():
        method, settings, published = ROWS[row]
        cells = dict.fromkeys(SCENARIOS, "")
        options = {"method": method} | settings | changes
        for scenario in scenarios:
            measured = experiment.cell(f"{scenario}/{label}", measure, experiment, scenario, options)
            cells[scenario] = compared(measured, *published[SCENARIOS.index(scenario)])
        lines.append([label, *cells.values()])
    print(TextTable(["measured (published)", *SCENARIOS], lines).markdown())
