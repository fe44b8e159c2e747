"""Memory Aware Synapses (Aljundi et al., 2018): a weight matters as much as the outputs' size depends on it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cl_jax import ops
from cl_jax.config.setting import AT_LEAST_ZERO, setting
from cl_jax.core.stages import Average, Plan
from cl_jax.core.strategy import Quadratic, Strategy
from cl_jax.core.values import Batch, Context, Learner, Problem
from cl_jax.ops.trees import Params


class State(NamedTuple):
    importance: Params
    anchor: Params


class MAS(Strategy):
    """Memory Aware Synapses anchors the most sensitive weights.

    The penalty is `strength * sum Omega (theta - anchor)^2`. Each task adds `ops.mas_importance` to Omega, which needs
    no labels (Aljundi et al., 2018).

    Examples:
        >>> import cl_jax, optax
        >>> method = cl_jax.methods.MAS(strength=0.1)
        >>> trainer = cl_jax.trainer(method, cl_jax.models.mlp(), optax.sgd(0.05), outputs=10)
    """

    strength: float = setting(0.01, "weight of the penalty", AT_LEAST_ZERO)

    name = "mas"
    acts_per_weight = True

    def init(self, learner: Learner, ctx: Context) -> Learner:
        return learner.replace(state=State(optax.tree.zeros_like(learner.shared), learner.shared))

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(after=[Average(self.sensitivity, self.consolidate)])

    def quadratics(self, learner: Learner, ctx: Context) -> list[Quadratic]:
        return [Quadratic(optax.tree.scale(2 * self.strength, learner.state.importance), learner.state.anchor)]

    def sensitivity(self, learner: Learner, batch: Batch, ctx: Context) -> Params:
        def outputs(shared: Params, inputs: Params) -> jax.Array:
            one = Batch(inputs, jax.tree.map(lambda y: y[:1], batch.labels), batch.task, batch.weight[:1])
            logits = ctx.forward(one, shared=shared).logits
            return jnp.where(logits > jnp.finfo(logits.dtype).min, logits, 0)

        return ops.mas_importance(outputs, learner.shared, batch.inputs, batch.weight)

    def consolidate(self, learner: Learner, sensitivity: Params, ctx: Context) -> Learner:
        return learner.replace(state=State(optax.tree.add(learner.state.importance, sensitivity), learner.shared))
