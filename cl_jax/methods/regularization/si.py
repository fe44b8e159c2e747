"""Synaptic Intelligence (Zenke et al., 2017)."""

from typing import NamedTuple

import optax

from cl_jax import ops
from cl_jax.config.setting import AT_LEAST_ZERO, POSITIVE, setting
from cl_jax.core.stages import Apply, Plan
from cl_jax.core.strategy import Quadratic, Step, Strategy
from cl_jax.core.values import Context, Learner, Problem
from cl_jax.ops.trees import Params


class State(NamedTuple):
    path_integral: Params  # This is the paper's omega.
    importance: Params  # This is its Omega.
    anchor: Params


class SI(Strategy):
    """Synaptic Intelligence anchors weights that cut the loss.

    Each step adds `-gradient * update` to omega, and each task adds `max(omega, 0) / (displacement^2 + damping)` to
    Omega. The penalty is `strength * sum Omega (theta - anchor)^2` (Zenke et al., 2017; Dinu, 2019, eq. 3.36 to 3.40).

    Examples:
        >>> import cl_jax, optax
        >>> method = cl_jax.methods.SI(strength=0.5)
        >>> trainer = cl_jax.trainer(method, cl_jax.models.mlp(), optax.sgd(0.05), outputs=10)
    """

    strength: float = setting(0.1, "weight of the penalty", AT_LEAST_ZERO)
    damping: float = setting(1e-3, "xi, added to the squared displacement", POSITIVE)
    averaged: bool = setting(False, "average the old Omega and a task's, as the thesis's code does")
    over_integral: bool = setting(False, "divide by the squared path integral, as the thesis's code does")

    name = "si"
    acts_per_weight = True
    takes_found_boundaries = True

    def init(self, learner: Learner, ctx: Context) -> Learner:
        integral, importance = (optax.tree.zeros_like(learner.shared) for _ in range(2))
        return learner.replace(state=State(integral, importance, learner.shared))

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(after=[Apply(self.consolidate)])

    def quadratics(self, learner: Learner, ctx: Context) -> list[Quadratic]:
        return [Quadratic(optax.tree.scale(2 * self.strength, learner.state.importance), learner.state.anchor)]

    def observe(self, learner: Learner, step: Step, ctx: Context) -> Learner:
        return learner.with_state(path_integral=ops.si_accumulate(learner.state.path_integral, step.grads, step.update))

    def consolidate(self, learner: Learner, ctx: Context) -> Learner:
        integral, importance, anchor = learner.state
        displacement = integral if self.over_integral else optax.tree.sub(learner.shared, anchor)
        importance = optax.tree.add(importance, ops.si_importance(integral, displacement, self.damping))
        importance = optax.tree.scale(0.5, importance) if self.averaged else importance
        return learner.replace(state=State(optax.tree.zeros_like(learner.shared), importance, learner.shared))
