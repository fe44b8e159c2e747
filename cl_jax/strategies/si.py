"""Synaptic Intelligence (Zenke et al., 2017)."""

from typing import NamedTuple

import optax

from cl_jax import ops
from cl_jax.core.stages import Apply, Plan
from cl_jax.core.strategy import Growing, Quadratic, Step
from cl_jax.core.values import Context, Learner, Problem
from cl_jax.files import stored_as
from cl_jax.ops.trees import Params
from cl_jax.settings.declared import setting
from cl_jax.settings.setting import AT_LEAST_ZERO, POSITIVE


@stored_as("path_integral", "importance", "anchor")
class State(NamedTuple):
    path_integral: Params  # omega
    importance: Params  # Omega
    anchor: Params


class SI(Growing):
    strength: float = setting(0.1, "weight of the penalty", AT_LEAST_ZERO)
    damping: float = setting(1e-3, "xi, added to the squared displacement", POSITIVE)
    averaged: bool = setting(False, "average the old Omega and a task's, as the thesis's code does", before=False)
    over_integral: bool = setting(False, "divide by the squared integral, not displacement, as it does", before=False)

    name = "si"
    summary = "Synaptic Intelligence"
    affix = "stem"
    acts_per_weight = True
    takes_found_boundaries = True

    def init(self, me: Learner, ctx: Context) -> Learner:
        return me.replace(state=State(optax.tree.zeros_like(me.shared), optax.tree.zeros_like(me.shared), me.shared))

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(after=[Apply(self.consolidate)])

    def quadratics(self, me: Learner, ctx: Context) -> list[Quadratic]:
        return [Quadratic(optax.tree.scale(2 * self.strength, me.state.importance), me.state.anchor)]

    def observe(self, me: Learner, step: Step, ctx: Context) -> Learner:
        return me.with_state(path_integral=ops.si_accumulate(me.state.path_integral, step.grads, step.update))

    def consolidate(self, me: Learner, ctx: Context) -> Learner:
        integral, importance, anchor = me.state
        displacement = integral if self.over_integral else optax.tree.sub(me.shared, anchor)
        importance = optax.tree.add(importance, ops.si_importance(integral, displacement, self.damping))
        importance = optax.tree.scale(0.5, importance) if self.averaged else importance
        return me.replace(state=State(optax.tree.zeros_like(me.shared), importance, me.shared))
