"""A user's own loop over permuted digits."""

import jax
import numpy as np
import optax

import cl_jax
from tests.helpers import digits

X = digits()[0].reshape(-1, 64).astype(np.float32) / 8 - 0.6
Y = digits()[1]
TASKS = [[(np.roll(X[i : i + 32], 9 * task, 1), Y[i : i + 32]) for i in range(0, 640, 32)] for task in range(5)]


def make(method, model=None, optimizer=None, **options):
    options = {"outputs": 10, "steps_per_epoch": 20} | options
    return cl_jax.trainer(method, model or cl_jax.models.mlp([48]), optimizer or optax.sgd(0.2), **options)


def learn(trainer, tasks, state=None, epochs=1):
    state = state or trainer.init(jax.random.key(0), X[:1])
    for batches in tasks:
        # If this were the first step's batch, rounding alone would decide which way XdA's phi leaves mu.
        state = trainer.begin_task(state, batches[-1])
        for batch in batches * epochs:
            state, _ = jax.jit(trainer.step)(state, batch)
        state = trainer.end_task(state, batches)
    return state


def accuracy(trainer, state, task, given=True):
    return np.mean(
        trainer.predict(state, np.roll(X[1000:], 9 * task, 1), task if given else None).argmax(-1) == Y[1000:]
    )
