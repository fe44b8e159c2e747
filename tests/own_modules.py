"""Modules as users write them, with batch norm and dropout."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import nnx

import cl_jax


class LinenNet(nn.Module):
    rate: float = 0.1

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(32)(x.reshape(len(x), -1)))
        return nn.Dropout(self.rate, deterministic=not train)(nn.relu(x))


class Scanned(nnx.Module):
    def __init__(self, width=64):
        @nnx.split_rngs(splits=2)
        @nnx.vmap
        def block(rngs):
            return nnx.Sequential(nnx.Linear(width, width, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))

        self.first = nnx.Linear(64, width, rngs=nnx.Rngs(0))
        self.blocks = block(nnx.Rngs(1))

    def __call__(self, x):
        h = self.first(x.reshape(len(x), -1))
        self.sow(nnx.Intermediate, "hidden", h)
        return nnx.scan(lambda h, block: nnx.relu(block(h)), out_axes=nnx.Carry)(h, self.blocks)


class KeepsOutputs(cl_jax.Strategy):
    """It keeps the network's outputs on the last batch, as training saw them."""

    shape: tuple = ()

    def init(self, learner, ctx):
        return learner.replace(state=jnp.zeros(self.shape))

    def observe(self, learner, step, ctx):
        return learner.replace(state=learner.state.at[: len(step.outputs.features)].set(step.outputs.features))


def one_step(module, x, weight=None, seed=0, methods=(), task=0):
    """Take a step that changes no weight. Return the module's outputs in it, the states around it, and the trainer."""
    objective = cl_jax.Objective(lambda outputs, targets: outputs.sum(axis=1), "gaussian")
    shape = jax.eval_shape(lambda: _untrained_outputs(module, x, objective)).shape
    trainer = cl_jax.trainer([*methods, KeepsOutputs(shape=shape)], module, optax.sgd(0), objective=objective)
    batch = (x, np.zeros(shape, "f4"), np.ones(len(x), "f4") if weight is None else weight)
    before = trainer.begin_task(trainer.init(jax.random.key(0), *batch[:2]), batch)
    for _ in range(task):
        before = trainer.begin_task(trainer.end_task(before, [batch]), batch)
    after, _ = jax.jit(trainer.step)(before._replace(step=np.int32(seed)), batch)
    return np.asarray(after.learner.state["keepsoutputs"]), before, after, trainer


def _untrained_outputs(module, x, objective):
    trainer = cl_jax.trainer("sgd", module, optax.sgd(0), objective=objective)
    return trainer.predict(trainer.init(jax.random.key(0), x), x)
