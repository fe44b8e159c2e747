"""Three shuffled MNIST tasks at the protocol of IMM's authors (Lee et al., 2017). A run takes over 20 minutes."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

import cl_jax
from cl_jax.models.primitives import dropout
from cl_jax.report.tables import TextTable
from experiments import imm
from experiments.harness import Experiment, parser, percent

PROTOCOL = imm.PROTOCOLS["shuffled"] | {"epochs": 60, "data.valid_share": 0, "imm.l2_strength": 1e-4}
PROTOCOL |= {"train.learning_rate": 0.1, "train.batch_size": 50}
INPUT_DROPOUT = 0.2
HIDDEN_DROPOUT = 0.5


class TheirNetwork(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1)
        x = cl_jax.activation((x - x.min(1, keepdims=True)) / jnp.ptp(x, 1, keepdims=True))  # pixels from 0 to 1
        first = {"kernel_init": nn.initializers.truncated_normal(0.1), "bias_init": nn.initializers.constant(0.1)}
        for _ in range(2):
            x = cl_jax.activation(nn.Dense(800, **first)(x))
        return x


class Dropout(cl_jax.Strategy):
    """Drop-transfer is dropout towards the last task's weights, so it takes this one's place after the first task."""

    first_task_only: bool = False

    def view(self, view: cl_jax.View, learner: cl_jax.Learner, batch: cl_jax.Batch, ctx: cl_jax.Context) -> cl_jax.View:
        def activate(site: int, z: jax.Array) -> tuple[jax.Array, None]:
            h = nn.relu(z)
            dropped = dropout(jax.random.fold_in(ctx.key, site), h, HIDDEN_DROPOUT if site else INPUT_DROPOUT)
            return jnp.where(self.first_task_only & (ctx.task > 0), h, dropped), None

        return replace(view, activate=activate) if ctx.mode == "train" else view


def measure(name: str, experiment: Experiment, transfer: str, seed: int) -> dict[str, float]:
    settings = PROTOCOL | imm.TRANSFERS[transfer]
    own: dict[str, Any] = {"model": TheirNetwork(), "strategies": [Dropout("imm.drop_transfer" in settings)]}
    experiment.run(name, "imm_mode", seeds=[seed], **own, **settings)

    def mode(ratios: Any) -> Any:
        return cl_jax.load(experiment.runs / name, **own, settings={"imm.alphas": ratios})

    solutions = [mode(corner) for corner in np.eye(3).tolist()]
    test = imm.mnist_test(experiment.data_dir)
    merges = {"last": solutions[-1], "mean": imm.averaged(solutions, jnp.full(3, 1 / 3)), "mode": mode([1.0] * 3)}
    return {merge: float(imm.accuracy_and_loss(one, *test, jnp.arange(3))[0]) for merge, one in merges.items()}


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--transfers", nargs="*", default=list(imm.TRANSFERS), choices=list(imm.TRANSFERS))
    arguments.add_argument("--seeds", nargs="+", type=int, default=imm.SEEDS)
    options = arguments.parse_args()
    experiment = Experiment("imm_paper", options.data_dir)
    for seed in options.seeds:
        for transfer in options.transfers:
            experiment.cell(f"{transfer}/{seed}", measure, experiment, transfer, seed)
    rows: list[Any] = []
    for transfer in imm.TRANSFERS:
        if cells := [cell for name, cell in experiment.cells.items() if name.partition("/")[0] == transfer]:
            rows.append([transfer, str(len(cells)), *(percent([cell[merge] for cell in cells]) for merge in cells[0])])
    print(TextTable(["transfer", "seeds", "last task's weights", "mean-IMM", "mode-IMM"], rows).markdown())
