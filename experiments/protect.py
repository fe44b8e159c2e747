"""Does EWC keep what pretrained weights know, and does a floor under its Fisher information help?

A network of 64-256-10 knows the digits, and then learns them upside down. Each variant gets the settings with the best
mean validation accuracy on both skills.
"""

import itertools
from typing import Any

import jax
import numpy as np
import optax
from flax import linen as nn
from sklearn.datasets import load_digits

import cl_jax
from cl_jax.methods import ER, EWC
from cl_jax.report.tables import TextTable
from experiments.harness import Experiment, parser, percent

SEEDS = (0, 1, 2)
EPOCHS = 20
STRENGTHS = (0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)
FLOORS = (0, 0.01, 0.1, 1, 10, 100)
ACTIVATIONS = {"relu": nn.relu, "tanh": nn.tanh}
SPLITS = {"train": slice(0, 1120), "valid": slice(1120, 1450), "test": slice(1450, None)}


@jax.jit
def learn(trainer: cl_jax.Trainer, state: cl_jax.TrainerState, epoch: Any) -> cl_jax.TrainerState:
    return jax.lax.fori_loop(0, EPOCHS, lambda _, state: jax.lax.scan(trainer.step, state, epoch)[0], state)


def measure(name: str, activation: str, seed: int) -> dict[str, Any]:
    """Return the accuracies on the old skill and the new, by the variant and then by the split."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(labels))
    upright = images[order].astype("float32") / 16
    skills = [upright, upright[:, ::-1]]
    labels = labels[order]
    old_epoch, new_epoch = (
        (x[SPLITS["train"]].reshape(-1, 32, 64), labels[SPLITS["train"]].reshape(-1, 32)) for x in skills
    )
    old_batches = list(zip(*old_epoch, strict=True))
    network = nn.Sequential([nn.Dense(256), ACTIVATIONS[activation], nn.Dense(10)])

    def accuracies(state: cl_jax.TrainerState) -> dict[str, list[float]]:
        right = [network.apply({"params": state.learner.shared["body"]}, x).argmax(axis=1) == labels for x in skills]
        return {split: [float(hits[SPLITS[split]].mean()) for hits in right] for split in ("valid", "test")}

    plain = cl_jax.trainer("sgd", network, optax.adam(0.003), tasks=2)
    state = learn(plain, plain.begin_task(plain.init(jax.random.key(seed), upright), old_batches[0]), old_epoch)
    cell = {"before": accuracies(state), "unprotected": accuracies(learn(plain, state, new_epoch))}

    pretrained = network.bind({"params": state.learner.shared["body"]})
    template = cl_jax.trainer("sgd", pretrained, optax.adam(0.003), tasks=2)
    methods: dict[str, Any] = {"er": ER()}
    for strength, floor in itertools.product(STRENGTHS, FLOORS):
        methods[f"{floor} {strength}"] = EWC(strength=strength, pretrained_floor=floor)
    for label, method in methods.items():
        # Trainers that share their model and optimiser share their compiled code.
        trainer = template.replace(method=cl_jax.trainer(method, pretrained, optax.sgd(0)).method)
        state = trainer.protect(trainer.init(jax.random.key(seed), upright), old_batches)
        cell[label] = accuracies(learn(trainer, trainer.begin_task(state, old_batches[0]), new_epoch))
    return cell


def row(cells: list[dict[str, Any]], variants: list[str]) -> list[Any]:
    """Return the best variant's strength, its mean validation accuracy, and its test accuracy on each skill."""
    best = max(variants, key=lambda variant: np.mean([cell[variant]["valid"] for cell in cells]))
    valid, test = (np.array([cell[best][split] for cell in cells]) for split in ("valid", "test"))
    return [best.partition(" ")[2], percent(valid.mean(axis=1)), percent(test[:, 0]), percent(test[:, 1])]


if __name__ == "__main__":
    parser(__doc__).parse_args()
    experiment = Experiment("protect")
    rows = []
    for activation in ACTIVATIONS:
        cells = [experiment.cell(f"{activation}/{seed}", measure, activation, seed) for seed in SEEDS]
        rows += [[activation, variant, *row(cells, [variant])] for variant in ("before", "unprotected", "er")]
        for floor in FLOORS:
            rows.append([activation, f"floor {floor}", *row(cells, [f"{floor} {value}" for value in STRENGTHS])])
    print(TextTable(["activation", "variant", "strength", "validation", "old skill", "new skill"], rows).markdown())
