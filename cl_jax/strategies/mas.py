"""Memory Aware Synapses (Aljundi et al., 2018): a weight matters as much as the outputs' size depends on it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cl_jax import ops
from cl_jax.core.stages import Average, Plan
from cl_jax.core.strategy import Growing, Quadratic
from cl_jax.core.values import Batch, Context, Learner, Problem
from cl_jax.files import stored_as
from cl_jax.ops.trees import Params
from cl_jax.settings.declared import setting
from cl_jax.settings.setting import AT_LEAST_ZERO


@stored_as("importance", "anchor")
class State(NamedTuple):
    importance: Params
    anchor: Params


class MAS(Growing):
    strength: float = setting(0.01, "weight of the penalty", AT_LEAST_ZERO)

    name = "mas"
    summary = "Memory Aware Synapses"
    acts_per_weight = True

    def init(self, me: Learner, ctx: Context) -> Learner:
        return me.replace(state=State(optax.tree.zeros_like(me.shared), me.shared))

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(after=[Average(self.sensitivity, self.consolidate)])

    def quadratics(self, me: Learner, ctx: Context) -> list[Quadratic]:
        return [Quadratic(optax.tree.scale(2 * self.strength, me.state.importance), me.state.anchor)]

    def sensitivity(self, me: Learner, batch: Batch, ctx: Context) -> Params:
        def outputs(shared: Params, inputs: Params) -> jax.Array:
            one = Batch(inputs, jax.tree.map(lambda y: y[:1], batch.labels), batch.task, batch.weight[:1])
            logits = ctx.forward(one, shared=shared).logits
            return jnp.where(logits > jnp.finfo(logits.dtype).min, logits, 0)

        return ops.mas_importance(outputs, me.shared, batch.inputs, batch.weight)

    def consolidate(self, me: Learner, sensitivity: Params, ctx: Context) -> Learner:
        return me.replace(state=State(optax.tree.add(me.state.importance, sensitivity), me.shared))
