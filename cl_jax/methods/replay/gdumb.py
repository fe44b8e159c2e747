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

    Examples:
        >>> import cl_jax, optax
        >>> method = cl_jax.methods.GDumb(capacity=500)
        >>> trainer = cl_jax.trainer(method, cl_jax.models.mlp(), optax.sgd(0.05), outputs=10, scenario="class")
    """

    balanced: bool = setting(True, "store equally many of each class")
    epochs: int = setting(30, "passes over a full buffer, in place of the run's epochs", COUNT)

    name = "gdumb"
    runs_alone = "it trains a new network each time, so there is nothing to protect"

    def plan(self, task: int, problem: Problem) -> Plan:
        steps = math.ceil(self.epochs * self.capacity / problem.batch_size)
        return Plan(fit=[Sweep(self.offer), Apply(self.restart), Fit(draw=self.stored_batch, steps=steps)])

    def restart(self, learner: Learner, ctx: Context) -> Learner:
        return ctx.initial(0).replace(own=learner.own, state=learner.state)

    def stored_batch(self, learner: Learner, ctx: Context) -> Batch:
        return self.sample(learner, ctx.key, ctx)[0]

    def plasticity(self, learner: Learner, ctx: Context) -> jax.Array:
        """Scale the updates by a cosine schedule."""
        return (1 + jnp.cos(jnp.pi * ctx.progress)) / 2

    def observe(self, learner: Learner, step: Step, ctx: Context) -> Learner:
        return learner
