"""PPO on a hundred cart-poles in turn, with and without the method that kept permuted MNIST most plastic.

There is one head, Adam is never reset, and each cart-pole gets a quarter of the steps that `experiments.control` gives.
It needs the extra `rl`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import cl_jax
from cl_jax.report.series import estimate
from cl_jax.report.tables import Number, TextTable
from experiments import control, plasticity
from experiments.harness import TUNING_SEED, Experiment, parser

TASKS = 100
ITERATIONS = 8
WINDOW = 20


def returns(name: str, method: str, settings: dict[str, float], seed: int) -> list[int]:
    """Return what each cart-pole's episodes earn just after it was learned. Each seed has its own cart-poles."""
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(3e-3))
    model = cl_jax.models.mlp([64, 64])
    options: Any = {"outputs": 3, "objective": control.PPO, "scenario": "domain", "tasks": 1}
    trainer = cl_jax.trainer(method, model, optimizer, settings=settings, **options)
    state = trainer.init(jax.random.key(seed), jnp.zeros((1, 4)))
    found = []
    for number in range(seed * TASKS, (seed + 1) * TASKS):
        # The learner is never told that its world has changed.
        task = control.make_task(number)._replace(number=0)
        keys = jax.random.split(jax.random.key(number))
        state = control.learn(trainer, state, task, keys[0], ITERATIONS)
        found.append(round(float(control.mean_return(trainer, state, task, keys[1]))))
    return found


if __name__ == "__main__":
    parser(__doc__).parse_args()
    experiment = Experiment("control_long")
    best = plasticity.best_for_learning(Experiment("plasticity"))
    key, values = plasticity.LEARNING[best]

    def score(value: float) -> float:
        return np.mean(experiment.cell(f"tuning/{best}/{value:g}", returns, best, {key: value}, TUNING_SEED))

    rows = []
    for method, settings in {"sgd": {}, best: {key: max(values, key=score)}}.items():
        seeds = [experiment.cell(f"{method}/{seed}", returns, method, settings, seed) for seed in control.SEEDS]
        windows = zip(*estimate(np.reshape(seeds, (len(seeds), -1, WINDOW)).mean(axis=2)), strict=True)
        rows.append([method, str(settings or ""), *(Number(mean, margin, digits=0) for mean, margin in windows)])
    spans = [f"{start + 1} to {start + WINDOW}" for start in range(0, TASKS, WINDOW)]
    print(TextTable(["method", "setting", *spans], rows).markdown())
