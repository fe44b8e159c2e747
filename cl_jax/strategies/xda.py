"""Context-Dependent Activations (Dinu, 2019, chapter 5): each task has its own activation thresholds."""

import math
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from cl_jax import ops
from cl_jax.core.stages import Average, Plan
from cl_jax.core.strategy import Growing, Step
from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem, View
from cl_jax.errors import InputError
from cl_jax.files import stored_as
from cl_jax.ops.trees import tree_row, tree_set_row
from cl_jax.settings.declared import Offer, setting
from cl_jax.settings.setting import AT_LEAST_ZERO, POSITIVE
from cl_jax.strategies.xda_diagnostics import CHARTS, describe_context


@stored_as("phi", "mu")
class State(NamedTuple):
    """Per site, stacked over contexts. The optimiser trains a copy of the current phi, in `own`."""

    phi: list[jax.Array]
    mu: list[jax.Array]


class XdA(Growing):
    strength: float = setting(10.0, "lambda2, the weight of the penalty that trains the thresholds", AT_LEAST_ZERO)
    gamma: float = setting(1000.0, "the distance at which that penalty halves", POSITIVE)
    momentum: float = setting(0.99, "of the running mean mu", "[0, 1]")
    scales: tuple[float, ...] = setting(
        (1.0,),
        "weight of each layer's distance; the last repeats",
        AT_LEAST_ZERO,
        on_model={"alexnet": (1.0, 1 / 2, 1 / 4, 1 / 32, 1 / 32)},
    )
    layer_norm: bool = setting(True, "normalise before the gate")
    shifted: bool = setting(False, "use max(h - phi, 0) as the gate")
    pooled: bool = setting(False, "one reciprocal of the summed distances, as in the author's code")
    single: bool = False

    name = "xda"
    offers: ClassVar[tuple[Offer, ...]] = (
        Offer("xda", "Context-Dependent Activations"),
        Offer("1xda", "XdA with one context for all tasks", {"single": True}),
    )
    affix = "suffix"
    charts = CHARTS
    needs_sites = True
    claims = ("what replaces ReLU", "whether frozen units see free ones")
    without_task = "si_cos_axda, which infers the task"

    @property
    def needs_task(self) -> bool:
        return not self.single

    def check_problem(self, problem: Problem) -> None:
        if not self.scales:
            raise InputError("xda.scales needs at least one entry")

    def init(self, me: Learner, ctx: Context) -> Learner:
        zeros = [jnp.zeros((1 if self.single else ctx.problem.tasks, *shape)) for shape in ctx.problem.sites]
        return me.replace(own=tree_row(zeros, 0), state=State(zeros, zeros))

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan() if self.single and task > 0 else Plan(before=[Average(self.first_means, self.prime, batches=1)])

    def first_means(self, me: Learner, batch: Batch, ctx: Context) -> list[jax.Array]:
        def at_own_mean(site: int, z: jax.Array) -> tuple[jax.Array, jax.Array]:
            mean = batch.mean(h := self.normalise(z))
            return self.gate(h, mean), mean

        return ctx.forward(batch, mode="train", activate=at_own_mean).notes

    def prime(self, me: Learner, means: list[jax.Array], ctx: Context) -> Learner:
        return self._store(me.replace(own=means), means, ctx)

    def view(self, view: View, me: Learner, batch: Batch, ctx: Context) -> View:
        def activate(site: int, z: jax.Array) -> tuple[jax.Array, jax.Array]:
            h = self.normalise(z)
            return self.gate(h, me.state.phi[site][self._context(batch.task)]), h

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
