"""Gradient Projection Memory on ten permuted MNIST tasks, with the settings of Saha et al. (2021).

Their network has no biases, so it is a module of its own, trained through `trainer`.
"""

from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from flax import linen as nn

import cl_jax
from cl_jax.methods import GPM
from cl_jax.models.resnet import like_pytorch
from cl_jax.report.tables import TextTable
from experiments.harness import Experiment, make_job, parser, percent

SEEDS = (0, 1, 2)
EPOCHS = 5
BATCH = 10
RATE = 0.01
SAMPLED = 300
METHODS = {"sgd": "sgd", "gpm": GPM(shares=(0.95, 0.99, 0.99), batches=0)}


class Network(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        dense = partial(nn.Dense, use_bias=False, kernel_init=like_pytorch)
        return dense(10)(nn.relu(dense(100)(nn.relu(dense(100)(x)))))


def measure(name: str, method: str, seed: int, data_dir: str) -> dict[str, Any]:
    job = make_job("sgd", {"benchmark": "permuted_mnist", "scenario": "domain", "seeds": seed, "data_dir": data_dir})

    def examples(task: int, split: str, epoch: int = 0) -> tuple[jax.Array, jax.Array]:
        rows = job.batches([task], split, (seed, task, epoch), BATCH).reshape(-1, 4)
        batch = job.data.batch(job.feed.resident, rows, mixed=False)
        return batch.inputs.reshape(len(rows), -1), batch.labels

    trainer = cl_jax.trainer(METHODS[method], Network(), optax.sgd(RATE), sgd_rate=RATE, tasks=len(job.tasks))
    one_epoch = jax.jit(lambda state, batches: jax.lax.scan(trainer.step, state, batches)[0])
    state = trainer.init(jax.random.key(seed), np.zeros((1, 784), np.float32))
    learned = []

    def accuracy(task: int) -> float:
        x, y = examples(task, "test")
        return round(float(np.mean(trainer.predict(state, x).argmax(axis=1) == y)), 4)

    for task in range(len(job.tasks)):
        sample = jax.tree.map(lambda own: own[:SAMPLED], examples(task, "train"))
        state = trainer.begin_task(state, sample)
        for epoch in range(EPOCHS):
            x, y = examples(task, "train", epoch)
            state = one_epoch(state, (x.reshape(-1, BATCH, 784), y.reshape(-1, BATCH)))
        state = trainer.end_task(state, [sample])
        learned.append(accuracy(task))
    sizes = [int(basis.size) for basis in state.learner.state.get("gpm", {}).values()]
    return {"learned": learned, "final": [accuracy(task) for task in range(len(job.tasks))], "basis_sizes": sizes}


if __name__ == "__main__":
    experiment = Experiment("gpm", parser(__doc__).parse_args().data_dir)
    rows = []
    for method in METHODS:
        cells = [experiment.cell(f"{method}/{seed}", measure, method, seed, experiment.data_dir) for seed in SEEDS]
        means = (percent([np.mean(cell[key]) for cell in cells]) for key in ("learned", "final"))
        rows.append([method, *means, ", ".join(f"{100 * np.mean(cell['final']):.2f}" for cell in cells)])
    print(TextTable(["method", "just learned", "after all ten", "each seed"], rows).markdown())
