"""Memory Aware Synapses (Aljundi et al., 2018): a weight matters as much as the outputs' size depends on it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from cl_jax import ops
from cl_jax.config.setting import AT_LEAST_ZERO, setting
from cl_jax.core.objectives import LANGUAGE
from cl_jax.core.stages import Average, Plan
from cl_jax.core.strategy import Quadratic, Strategy
from cl_jax.core.values import Batch, Context, Learner, Problem
from cl_jax.ops.trees import Params


class MASMemory(NamedTuple):
    """The importance Omega, summed over the finished tasks, and the weights at the end of the last one."""

    importance: Params
    anchor: Params


class MAS(Strategy):
    """Memory Aware Synapses anchors the most sensitive weights.

    The penalty is `strength * sum Omega (theta - anchor)^2`. Each task adds `ops.mas_importance` to Omega, which needs
    no labels (Aljundi et al., 2018).
    """

    strength: float = setting(0.01, "weight of the penalty", AT_LEAST_ZERO)

    name = "mas"
    acts_per_weight = True

    def init(self, learner: Learner, ctx: Context) -> Learner:
        return learner.replace(state=MASMemory(optax.tree.zeros_like(learner.shared), learner.shared))

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(after=[Average(self.sensitivity, self.consolidate)])

    def quadratics(self, learner: Learner, ctx: Context) -> list[Quadratic]:
        stiffness = optax.tree.scale(2 * self.strength, learner.state.importance)
        return [Quadratic(stiffness, learner.state.anchor)]

    def sensitivity(self, learner: Learner, batch: Batch, ctx: Context) -> Params:
        """Return the importance on one batch. For a language model it is a mean over the scored tokens."""
        is_text = ctx.problem.objective == LANGUAGE

        def outputs(shared: Params, example: tuple[Any, Any]) -> jax.Array:
            inputs, labels = example
            logits = ctx.forward(Batch(inputs, labels, batch.task, batch.weight[:1]), shared=shared).logits
            if not isinstance(logits, jax.Array):
                return ravel_pytree(logits)[0][None]
            is_used = labels[..., None] >= 0 if is_text else logits > jnp.finfo(logits.dtype).min
            return jnp.where(is_used, logits, 0)

        importance = ops.mas_importance(outputs, learner.shared, (batch.inputs, batch.labels), batch.weight)
        return optax.tree.scale(1 / batch.mean_length().clip(1e-6), importance) if is_text else importance

    def consolidate(self, learner: Learner, sensitivity: Params, ctx: Context) -> Learner:
        importance = optax.tree.add(learner.state.importance, sensitivity)
        return learner.replace(state=MASMemory(importance, anchor=learner.shared))
