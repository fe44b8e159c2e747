"""Context-Dependent Activations (Dinu, 2019, chapter 5): each task has its own activation thresholds."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from cl_jax import ops
from cl_jax.config.charts import Chart
from cl_jax.config.setting import AT_LEAST_ZERO, POSITIVE, setting
from cl_jax.core.extensions import Reporter
from cl_jax.core.model import model_activation
from cl_jax.core.objectives import LANGUAGE
from cl_jax.core.stages import Apply, Average, Plan
from cl_jax.core.strategy import Role, Step, Variant
from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem, View
from cl_jax.errors import InputError
from cl_jax.ops.gating import has_steps, mean_over_steps, threshold_shape
from cl_jax.ops.trees import per_layer, tree_row, tree_set_row

HISTOGRAM_BINS = 32
HISTOGRAM_BOUND = 4.0
# The thesis draws these as its figures 5.4, 5.5 and 6.15.
CHARTS = (
    Chart(
        "distance",
        "history",
        {"xda.distance": "mean |φ − μ|"},
        "Mean distance between the thresholds φ and the means μ, while training.",
    ),
    Chart(
        "distributions",
        "histograms",
        {"xda.phi": "φ", "xda.mu": "μ", "xda.activations": "forwarded"},
        "φ, μ and the forwarded activations, averaged over tasks.",
    ),
    Chart("forwarded", "layers", {"share_active": "forwarded (%)"}, "Share of the activations forwarded."),
    Chart(
        "overlap",
        "matrix",
        {"overlap": "overlap of active units (%)"},
        "Overlap between tasks: the weighted Jaccard index of the units' activity rates.",
    ),
    Chart(
        "maps",
        "maps",
        {"xda.image": "input", "xda.map_before": "before the gate", "xda.map_after": "after the gate"},
        "One test image a task, and the first convolution's first channel.",
    ),
)


class XdAState(NamedTuple):
    """The thresholds phi and mean activations mu: for each site, an array with a row for each context.

    The optimiser trains a copy of the current context's phi, in `own`.
    """

    phi: list[jax.Array]
    mu: list[jax.Array]


class XdA(Reporter):
    """Context-Dependent Activations give each task thresholds.

    Each ReLU becomes `h * (h >= phi[task])`, where `h = layer_norm(z)`. A task's thresholds phi start at its mean
    activations mu, and only `ops.xda_penalty` trains them (Dinu, 2019, eq. 5.1, 5.2 and 5.6). Combine it with `EWC` or
    `SI`, which protect the shared weights.

    In a sequence, each step is normalised alone, and all steps share the thresholds. A task that `Trainer.protect` has
    made keeps the model's own activation, which infinite thresholds stand for.
    """

    strength: float = setting(10.0, "lambda2, the weight of the penalty that trains the thresholds", AT_LEAST_ZERO)
    gamma: float = setting(1000.0, "the distance at which that penalty halves", POSITIVE)
    momentum: float = setting(0.99, "momentum of the running mean mu", "[0, 1]")
    scales: tuple[float, ...] = setting(
        (1.0,),
        "weight of each layer's distance; the last repeats",
        AT_LEAST_ZERO,
        by_model={"alexnet": (1.0, 1 / 2, 1 / 4, 1 / 32, 1 / 32)},
    )
    layer_norm: bool = setting(True, "normalise before the gate")
    shifted: bool = setting(False, "use max(h - phi, 0) as the gate")
    pooled: bool = setting(False, "take one reciprocal of the summed distances, as the thesis's code does")
    per_step: bool = setting(True, "treat each step of a sequence alone, so that none sees a later one")
    single: bool = False  # If true, all tasks share one context.

    name = "xda"
    keeps_tasks = False
    variants: ClassVar[Mapping[str, Variant]] = {
        "xda": Variant("Context-Dependent Activations give each task thresholds"),
        "1xda": Variant("XdA shares one set of thresholds among all tasks", {"single": True}, title="1-XdA"),
    }
    charts = CHARTS
    needs_sites = True
    claims = (Role.ACTIVATION, Role.UNIT_INTERACTION)

    @property
    def needs_task(self) -> bool:
        return not self.single

    def check_problem(self, problem: Problem) -> None:
        if not self.scales:
            raise InputError("xda.scales needs at least one entry")

    def init(self, learner: Learner, ctx: Context) -> Learner:
        contexts = 1 if self.single else ctx.problem.tasks
        zeros = [jnp.zeros((contexts, *threshold_shape(shape, self.per_step))) for shape in ctx.problem.sites]
        return learner.replace(own=tree_row(zeros, 0), state=XdAState(zeros, zeros))

    def plan(self, task: int, problem: Problem) -> Plan:
        if self.single and task > 0:
            return Plan()
        return Plan(before=[Average(self.first_means, self.prime, batches=1)])

    def plan_protection(self, problem: Problem) -> Plan:
        if self.single:
            raise InputError("1xda cannot protect pretrained weights: it would change their activations. Use xda")
        return Plan(before=[Apply(self.leave_ungated)])

    def leave_ungated(self, learner: Learner, ctx: Context) -> Learner:
        return learner.with_state(phi=[phi.at[ctx.task].set(jnp.inf) for phi in learner.state.phi])

    def first_means(self, learner: Learner, batch: Batch, ctx: Context) -> list[jax.Array]:
        """Return each site's mean activations on a batch, while every site is gated at its own mean."""

        def gate_at_mean(site: int, z: jax.Array) -> tuple[jax.Array, jax.Array]:
            h = self.normalise(z)
            mean = self._batch_mean(h, batch, ctx)
            return self.gate(h, mean), mean

        return ctx.forward(batch, mode="train", activate=gate_at_mean).notes

    def prime(self, learner: Learner, means: list[jax.Array], ctx: Context) -> Learner:
        """Start the task's phi and mu at its first `means`."""
        return self._store(learner.replace(own=means), means, ctx)

    def view(self, view: View, learner: Learner, batch: Batch, ctx: Context) -> View:
        def activate(site: int, z: jax.Array) -> tuple[jax.Array, jax.Array]:
            h = self.normalise(z)
            phi = learner.state.phi[site][self._context(batch.task)]
            gated = self.gate(h, phi)
            if ctx.problem.own_model:  # Only such a model can be pretrained.
                gated = jnp.where(jnp.isposinf(phi), model_activation(z), gated)
            return gated, h

        return replace(view, activate=activate)

    def penalty(self, learner: Learner, ctx: Context) -> jax.Array:
        scales = per_layer(self.scales, len(learner.own))
        mu = self._mu(learner, ctx)
        return self.strength * ops.xda_penalty(learner.own, mu, scales, self.gamma, pooled=self.pooled)

    def observe(self, learner: Learner, step: Step, ctx: Context) -> Learner:
        """Move the running mean mu towards the step's activations, and store the thresholds that it trained."""
        means = []
        for mu, h in zip(self._mu(learner, ctx), step.outputs.notes, strict=True):
            means.append(self.momentum * mu + (1 - self.momentum) * self._batch_mean(h, step.batch, ctx))
        return self._store(learner, means, ctx)

    def monitor(self, learner: Learner, ctx: Context) -> dict[str, jax.Array]:
        sites = zip(learner.own, self._mu(learner, ctx), strict=True)
        return {"distance": jnp.stack([jnp.abs(phi - mu).mean() for phi, mu in sites])}

    def describe(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> dict[str, Any]:
        """Return each site's histograms, and for a convolution the first activation map of one example."""
        phis, mus = tree_row(learner.state, self._context(batch.task))
        description = {
            "phi": jnp.stack([_histogram(phi, jnp.ones_like(phi)) for phi in phis]),
            "mu": jnp.stack([_histogram(mu, jnp.ones_like(mu)) for mu in mus]),
            "activations": jnp.stack([_histogram(h, _is_forwarded(h, batch)) for h in outputs.activations]),
        }
        if outputs.activations[0].ndim == 4 and getattr(batch.inputs, "ndim", 0) == 4:
            description["image"] = batch.inputs[0]
            description["map_before"] = outputs.notes[0][0, ..., 0]
            description["map_after"] = outputs.activations[0][0, ..., 0]
        return description

    def extra_parameters(self, learner: Learner, problem: Problem) -> int:
        return sum(math.prod(phi.shape) for phi in learner.state.phi)

    def normalise(self, z: jax.Array) -> jax.Array:
        return ops.layer_norm(z, per_step=self.per_step) if self.layer_norm else z

    def gate(self, h: jax.Array, phi: jax.Array) -> jax.Array:
        return ops.shifted_relu(h, phi) if self.shifted else ops.xda(h, phi)

    def _batch_mean(self, h: jax.Array, batch: Batch, ctx: Context) -> jax.Array:
        """Return the mean activations in the shape of the thresholds. A text's padding does not count."""
        if h.shape[0] != batch.weight.shape[0]:
            raise InputError(
                f"xda needs the examples on the first axis of cl_jax.activation's input, not shape {h.shape}"
            )
        is_text = ctx.problem.objective == LANGUAGE and h.shape[:2] == batch.labels.shape
        if is_text and has_steps(h.ndim, self.per_step):
            return batch.replace(token_count=None).token_mean(h)[None]
        return batch.mean(mean_over_steps(h, self.per_step))

    def _context(self, task: jax.Array) -> int | jax.Array:
        return 0 if self.single else task

    def _mu(self, learner: Learner, ctx: Context) -> list[jax.Array]:
        return tree_row(learner.state.mu, self._context(ctx.task))

    def _store(self, learner: Learner, mu: list[jax.Array], ctx: Context) -> Learner:
        """Write the trained thresholds and `mu` into the current context's row of the state."""
        row = XdAState(learner.own, mu)
        return learner.replace(state=tree_set_row(learner.state, self._context(ctx.task), row))


def _is_forwarded(h: jax.Array, batch: Batch) -> jax.Array:
    """Return 1 where a real example's activation has passed the gate, and 0 elsewhere."""
    return (h != 0) * jnp.expand_dims(batch.weight, range(1, h.ndim))


def _histogram(values: jax.Array, weights: jax.Array) -> jax.Array:
    """Return the share of the `weights` in each bin. The outer bins take all values beyond the bound."""
    positions = (values + HISTOGRAM_BOUND) * (HISTOGRAM_BINS / (2 * HISTOGRAM_BOUND))
    bins = jnp.clip(positions, 0, HISTOGRAM_BINS - 1).astype(int)
    totals = jnp.zeros(HISTOGRAM_BINS).at[bins.ravel()].add(weights.ravel())
    return totals / jnp.maximum(weights.sum(), 1)
