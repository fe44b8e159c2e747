"""Synaptic Intelligence (Zenke et al., 2017)."""

from typing import NamedTuple

import optax

from cl_jax import ops
from cl_jax.config.setting import AT_LEAST_ZERO, POSITIVE, setting
from cl_jax.core.stages import Apply, Plan
from cl_jax.core.strategy import Quadratic, Step, Strategy
from cl_jax.core.values import Context, Learner, Problem
from cl_jax.ops.trees import Params


class SIMemory(NamedTuple):
    """What SI remembers of each shared weight.

    Attributes:
        path_integral: the paper's omega, summed over the current task's steps.
        importance: its Omega, summed over the finished tasks.
        anchor: the weights at the end of the last finished task.
    """

    path_integral: Params
    importance: Params
    anchor: Params


class SI(Strategy):
    """Synaptic Intelligence anchors weights that cut the loss.

    Each step adds `-gradient * update` to omega, and each task adds `max(omega, 0) / (displacement^2 + damping)` to
    Omega. The penalty is `strength * sum Omega (theta - anchor)^2` (Zenke et al., 2017; Dinu, 2019, eq. 3.36 to 3.40).
    """

    strength: float = setting(0.1, "weight of the penalty", AT_LEAST_ZERO)
    damping: float = setting(1e-3, "xi, added to the squared displacement", POSITIVE)
    averaged: bool = setting(False, "average the old Omega and a task's, as the thesis's code does")
    over_integral: bool = setting(False, "divide by the squared path integral, as the thesis's code does")

    name = "si"
    cannot_protect = "it measures importance along the path of training, which is gone"
    acts_per_weight = True
    takes_found_boundaries = True

    def init(self, learner: Learner, ctx: Context) -> Learner:
        path_integral = optax.tree.zeros_like(learner.shared)
        importance = optax.tree.zeros_like(learner.shared)
        return learner.replace(state=SIMemory(path_integral, importance, anchor=learner.shared))

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(after=[Apply(self.consolidate)])

    def quadratics(self, learner: Learner, ctx: Context) -> list[Quadratic]:
        stiffness = optax.tree.scale(2 * self.strength, learner.state.importance)
        return [Quadratic(stiffness, learner.state.anchor)]

    def observe(self, learner: Learner, step: Step, ctx: Context) -> Learner:
        path_integral = ops.si_accumulate(learner.state.path_integral, step.grads, step.update)
        return learner.with_state(path_integral=path_integral)

    def consolidate(self, learner: Learner, ctx: Context) -> Learner:
        """Turn the finished task's path integral into importance, and anchor the weights where they are."""
        path_integral, importance, anchor = learner.state
        displacement = path_integral if self.over_integral else optax.tree.sub(learner.shared, anchor)
        importance = optax.tree.add(importance, ops.si_importance(path_integral, displacement, self.damping))
        if self.averaged:
            importance = optax.tree.scale(0.5, importance)
        return learner.replace(state=SIMemory(optax.tree.zeros_like(learner.shared), importance, learner.shared))
