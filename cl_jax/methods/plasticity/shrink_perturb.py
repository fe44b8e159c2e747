"""Shrink and perturb (Ash and Adams, 2020): the weights keep drifting towards a new initialisation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cl_jax.config.setting import AT_LEAST_ZERO, setting
from cl_jax.core.strategy import Rewrite, Step, Strategy
from cl_jax.core.values import Context, Learner, Problem
from cl_jax.errors import InputError
from cl_jax.ops.resets import shrunk_and_perturbed, spread_of
from cl_jax.ops.trees import Params


class State(NamedTuple):
    spread: Params
    steps: jax.Array
    task: jax.Array  # The last step belonged to it.


class ShrinkPerturb(Strategy):
    """Shrink and perturb decays the weights, and adds noise.

    Each weight becomes `(1 - shrink) * theta + perturb * fresh`, where `fresh` is drawn like the initial weights (Ash
    and Adams, 2020). An array that did not start around 0, such as a norm's gain, shrinks towards its first mean.

    Examples:
        >>> import cl_jax, optax
        >>> method = cl_jax.methods.ShrinkPerturb(shrink=0.4, perturb=0.1, interval=0)
        >>> trainer = cl_jax.trainer(method, cl_jax.models.mlp(), optax.adam(0.001), outputs=10)
    """

    shrink: float = setting(1e-4, "share that each weight loses", "[0, 1]")
    perturb: float = setting(1e-3, "size of the noise, relative to the initial weights", AT_LEAST_ZERO)
    interval: int = setting(1, "steps from one time to the next; with 0, once as each new task begins", "[0, 1e9]")

    name = "shrink_perturb"
    takes_streams = True
    acts_per_weight = True

    def check_problem(self, problem: Problem) -> None:
        if problem.stream and not self.interval:
            raise InputError("shrink_perturb.interval=0 waits for a new task, which a stream never announces")

    def init(self, learner: Learner, ctx: Context) -> Learner:
        return learner.replace(state=State(spread_of(learner.shared), jnp.int32(0), jnp.int32(0)))

    def observe(self, learner: Learner, step: Step, ctx: Context) -> Rewrite:
        spread, steps, task = learner.state
        is_due = (steps + 1) % self.interval == 0 if self.interval else ctx.task != task
        shared = shrunk_and_perturbed(ctx.key, learner.shared, spread, is_due * self.shrink, is_due * self.perturb)
        return Rewrite(learner.replace(shared=shared, state=State(spread, steps + 1, ctx.task)))
