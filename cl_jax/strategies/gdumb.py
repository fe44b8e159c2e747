"""GDumb (Prabhu et al., 2020): stores equally many of each class, and trains a new network on those alone."""

import math

import jax
import jax.numpy as jnp

from cl_jax.core.stages import Apply, Fit, Plan, Sweep
from cl_jax.core.strategy import Step
from cl_jax.core.values import Batch, Context, Learner, Problem
from cl_jax.settings.declared import setting
from cl_jax.settings.setting import COUNT
from cl_jax.strategies.replay import Replay


class GDumb(Replay):
    balanced: bool = setting(True, "store equally many of each class")
    epochs: int = setting(30, "passes over a full buffer, in place of the run's epochs", COUNT)

    name = "gdumb"
    summary = "a new network on a balanced buffer alone"
    runs_alone = "it trains a new network each time, so there is nothing to protect"

    def plan(self, task: int, problem: Problem) -> Plan:
        steps = math.ceil(self.epochs * self.capacity / (problem.batch_size or 1))  # `trainer` knows none yet
        return Plan(fit=[Sweep(self.offer), Apply(self.restart), Fit(steps=steps)])

    def restart(self, me: Learner, ctx: Context) -> Learner:
        return ctx.initial(0).replace(own=me.own, state=me.state)

    def training_batch(self, batch: Batch, me: Learner, ctx: Context) -> Batch:
        return self.sample(me, ctx.key, ctx)[0]

    def plasticity(self, me: Learner, ctx: Context) -> jax.Array:
        """A cosine schedule."""
        return (1 + jnp.cos(jnp.pi * ctx.progress)) / 2

    def observe(self, me: Learner, step: Step, ctx: Context) -> Learner:
        return me
