"""Shrink and perturb (Ash and Adams, 2020): the weights keep drifting towards a new initialisation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cl_jax.config.setting import AT_LEAST_ZERO, setting
from cl_jax.core.strategy import Rewrite, Step, Strategy
from cl_jax.core.values import Context, Learner, Problem
from cl_jax.errors import InputError
from cl_jax.ops.plasticity import shrunk_and_perturbed, spread_of
from cl_jax.ops.trees import Params


class ShrinkPerturbState(NamedTuple):
    spread: Params  # Each array of weights began with this mean and deviation.
    steps: jax.Array
    task: jax.Array  # The last step belonged to this task.


class ShrinkPerturb(Strategy):
    """Shrink and perturb decays the weights, and adds noise.

    Each weight becomes `(1 - shrink) * theta + perturb * fresh`, where `fresh` is drawn like the initial weights (Ash
    and Adams, 2020). An array that did not start around 0, such as a norm's gain, shrinks towards its first mean.
    """

    shrink: float = setting(1e-4, "share that each weight loses", "[0, 1]")
    perturb: float = setting(1e-3, "size of the noise, relative to the initial weights", AT_LEAST_ZERO)
    interval: int = setting(1, "steps from one time to the next; with 0, once as each new task begins", "[0, 1e9]")

    name = "shrink_perturb"
    title = "Shrink and Perturb"
    keeps_tasks = False
    takes_streams = True
    acts_per_weight = True

    def check_problem(self, problem: Problem) -> None:
        if problem.stream and not self.interval:
            raise InputError("shrink_perturb.interval=0 waits for a new task, which a stream never announces")

    def init(self, learner: Learner, ctx: Context) -> Learner:
        state = ShrinkPerturbState(spread_of(learner.shared), steps=jnp.int32(0), task=jnp.int32(0))
        return learner.replace(state=state)

    def observe(self, learner: Learner, step: Step, ctx: Context) -> Rewrite:
        state = learner.state
        steps = state.steps + 1
        is_due = steps % self.interval == 0 if self.interval else ctx.task != state.task
        shrink = jnp.where(is_due, self.shrink, 0)
        perturb = jnp.where(is_due, self.perturb, 0)
        shared = shrunk_and_perturbed(ctx.key, learner.shared, state.spread, shrink, perturb)
        return Rewrite(learner.replace(shared=shared).with_state(steps=steps, task=ctx.task))
