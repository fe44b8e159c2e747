"""GDumb (Prabhu et al., 2020): stores equally many of each class, and trains a new network on those alone."""

import math

import jax
import jax.numpy as jnp

from cl_jax.config.setting import COUNT, setting
from cl_jax.core.stages import Apply, Fit, Plan, Sweep
from cl_jax.core.strategy import Step
from cl_jax.core.values import Batch, Context, Learner, Problem
from cl_jax.methods.replay.buffer import Replay


class GDumb(Replay):
    """GDumb trains a new network on a balanced buffer alone.

    A task's examples only fill the buffer. The network then starts anew, and trains on the stored examples with a
    cosine schedule (Prabhu et al., 2020).
    """

    balanced: bool = setting(True, "store equally many of each class")
    epochs: int = setting(30, "passes over a full buffer, in place of the run's epochs", COUNT)

    name = "gdumb"
    cannot_protect = "it starts again for every task"
    runs_alone = "it trains a new network each time, so there is nothing to protect"

    def plan(self, task: int, problem: Problem) -> Plan:
        steps = math.ceil(self.epochs * self.capacity / problem.batch_size)
        return Plan(fit=[Sweep(self.offer), Apply(self.restart), Fit(draw=self.stored_batch, steps=steps)])

    def restart(self, learner: Learner, ctx: Context) -> Learner:
        """Return to the weights that the run began with."""
        return ctx.initial(0).replace(own=learner.own, state=learner.state)

    def stored_batch(self, learner: Learner, ctx: Context) -> Batch:
        batch, _ = self.sample(learner, ctx.key, ctx)
        return batch

    def plasticity(self, learner: Learner, ctx: Context) -> jax.Array:
        """Scale the updates by a cosine schedule."""
        return (1 + jnp.cos(jnp.pi * ctx.progress)) / 2

    def observe(self, learner: Learner, step: Step, ctx: Context) -> Learner:
        """Offer nothing after a step, because its batch came from the buffer."""
        return learner
