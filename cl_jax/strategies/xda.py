"""Context-Dependent Activations (Dinu, 2019, chapter 5): each task has its own activation thresholds."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cl_jax import ops
from cl_jax.core.stages import Average, Plan
from cl_jax.core.strategy import Step, Strategy
from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem, View
from cl_jax.ops.trees import tree_row, tree_set_row
from cl_jax.strategies.xda_diagnostics import describe_context


class State(NamedTuple):
    """Per site, stacked over contexts. The optimiser trains a copy of the current phi, in `own`."""

    phi: list[jax.Array]
    mu: list[jax.Array]


class XdA(Strategy):
    strength: float
    gamma: float
    momentum: float
    scales: tuple[float, ...]
    layer_norm: bool
    shifted: bool
    pooled: bool
    single: bool = False  # 1-XdA: one context for all tasks

    needs_sites = True
    claims = ("what replaces ReLU", "whether frozen units see free ones")
    without_task = "si_cos_axda, which infers the task"

    @property
    def needs_task(self) -> bool:
        return not self.single

    def init(self, me: Learner, ctx: Context) -> Learner:
        zeros = [jnp.zeros((1 if self.single else ctx.problem.tasks, *shape)) for shape in ctx.problem.sites]
        return me.replace(own=tree_row(zeros, 0), state=State(zeros, zeros))

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan() if self.single and task > 0 else Plan(before=[Average(self.first_means, self.prime, batches=1)])

    def first_means(self, me: Learner, batch: Batch, ctx: Context) -> list[jax.Array]:
        return [batch.mean(h) for h in ctx.forward(batch, mode="train").notes]

    def prime(self, me: Learner, means: list[jax.Array], ctx: Context) -> Learner:
        return self._store(me.replace(own=means), means, ctx)

    def view(self, view: View, me: Learner, batch: Batch, ctx: Context) -> View:
        def activate(site: int, z: jax.Array) -> tuple[jax.Array, jax.Array]:
            h = self.normalise(z)
            priming = ctx.stage == "xda.first_means"
            return self.gate(h, batch.mean(h) if priming else me.state.phi[site][self._context(batch.task)]), h

        return replace(view, activate=activate)

    def penalty(self, me: Learner, ctx: Context) -> jax.Array:
        scales = [self.scales[min(site, len(self.scales) - 1)] for site in range(len(me.own))]
        return self.strength * ops.xda_penalty(me.own, self._mu(me, ctx), scales, self.gamma, pooled=self.pooled)

    def observe(self, me: Learner, step: Step, ctx: Context) -> Learner:
        sites = zip(self._mu(me, ctx), step.outputs.notes, strict=True)
        return self._store(me, [self.momentum * mu + (1 - self.momentum) * step.batch.mean(h) for mu, h in sites], ctx)

    def monitor(self, me: Learner, ctx: Context) -> dict[str, jax.Array]:
        sites = zip(me.own, self._mu(me, ctx), strict=True)
        return {"distance": jnp.stack([jnp.abs(phi - mu).mean() for phi, mu in sites])}

    def describe(self, me: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> dict[str, Any]:
        phi, mu = tree_row(me.state, self._context(batch.task))
        return describe_context(phi, mu, batch, outputs)

    def extra_parameters(self, me: Learner, problem: Problem) -> int:
        return sum(math.prod(phi.shape) for phi in me.state.phi)

    def normalise(self, z: jax.Array) -> jax.Array:
        return ops.layer_norm(z) if self.layer_norm else z

    def gate(self, h: jax.Array, phi: jax.Array) -> jax.Array:
        return ops.shifted_relu(h, phi) if self.shifted else ops.xda(h, phi)

    def _context(self, task: jax.Array) -> int | jax.Array:
        return 0 if self.single else task

    def _mu(self, me: Learner, ctx: Context) -> list[jax.Array]:
        return tree_row(me.state.mu, self._context(ctx.task))

    def _store(self, me: Learner, mu: list[jax.Array], ctx: Context) -> Learner:
        return me.replace(state=tree_set_row(me.state, self._context(ctx.task), State(me.own, mu)))
