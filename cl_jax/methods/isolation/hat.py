"""Hard Attention to the Task (Serrà et al., 2018): each task learns which units it needs, and they are frozen."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cl_jax import ops
from cl_jax.config.charts import Chart
from cl_jax.config.setting import AT_LEAST_ZERO, SHARE, setting
from cl_jax.core.extensions import Reporter
from cl_jax.core.stages import Apply, Plan
from cl_jax.core.strategy import Role, Step
from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem, View
from cl_jax.models.stack import layer_name
from cl_jax.ops.trees import Params, Scalar, tree_row, tree_set_row


class HATState(NamedTuple):
    """The attention of finished tasks, with an array for each site. The current task's embeddings are in `own`.

    Attributes:
        attention: each task's attention, `[tasks, units]`.
        used: the highest attention of the protected tasks, `[units]`.
        exhausted: the units that the setting `exhaust` marks as used.
    """

    attention: list[jax.Array]
    used: list[jax.Array]
    exhausted: list[jax.Array]


class HAT(Reporter):
    """Hard Attention to the Task freezes the units in use.

    Each task gates every unit by `a = sigmoid(s e)`, with a learned embedding e and a slope s that rises within each
    epoch. Weights between units that earlier tasks use cannot change, and a penalty keeps the attention sparse (Serrà
    et al., 2018; Dinu, 2019, eq. 3.28 to 3.35).
    """

    strength: float = setting(0.75, "weight of the sparsity penalty", AT_LEAST_ZERO)
    max_slope: float = setting(400.0, "the sigmoid's slope at an epoch's end and at test time", "[1, 1e4]")
    slope_clip: float = setting(50.0, "bound on slope times embedding in the compensation", "(0, 60]")
    embedding_clip: float = setting(6.0, "bound on the embeddings", "(0, 60]")
    exhaust: float = setting(0.0, "stress test: share of units marked as used after the first task", SHARE)
    protect_last: int = setting(0, "stress test: number of latest tasks to protect; 0 protects all", "[0, 1e9]")

    name = "hat"
    cannot_protect = "its masks must be learned together with the weights"
    charts = (Chart("capacity", "layers", {"hat.capacity": "used (%)"}, "Share of each layer protected after a task."),)
    uses_progress = True
    needs_layers = True
    claims = (Role.OLD_WEIGHTS, Role.UNIT_INTERACTION)

    @property
    def needs_task(self) -> bool:
        return True

    def init(self, learner: Learner, ctx: Context) -> Learner:
        zeros = [jnp.zeros(shape[-1]) for shape in ctx.problem.sites]
        attention = [jnp.zeros((ctx.problem.tasks, shape[-1])) for shape in ctx.problem.sites]
        return learner.replace(own=zeros, state=HATState(attention, zeros, zeros))

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(before=[Apply(self.draw_embeddings)], after=[Apply(self.protect)])

    def draw_embeddings(self, learner: Learner, ctx: Context) -> Learner:
        keys = jax.random.split(ctx.key, len(learner.own))
        embeddings = [jax.random.normal(key, old.shape) for key, old in zip(keys, learner.own, strict=True)]
        return learner.replace(own=embeddings)

    def view(self, view: View, learner: Learner, batch: Batch, ctx: Context) -> View:
        live = self._attention(learner, ctx)
        stored = tree_row(learner.state.attention, batch.task)
        is_current = (batch.task == ctx.task)[..., None]
        gates = [jnp.where(is_current, new, old) for new, old in zip(live, stored, strict=True)]
        return replace(view, gates=(*view.gates, gates))

    def penalty(self, learner: Learner, ctx: Context) -> jax.Array:
        return self.strength * ops.hat_sparsity(self._attention(learner, ctx), learner.state.used)

    def grads(self, grads: Learner, learner: Learner, batch: Batch, ctx: Context) -> Learner:
        """Undo the effect of the annealed slope on the embeddings' gradients."""
        slope = self._slope(ctx)
        factors = [ops.hat_compensation(embedding, slope, self.max_slope, self.slope_clip) for embedding in learner.own]
        return grads.replace(own=jax.tree.map(jnp.multiply, grads.own, factors))

    def plasticity(self, learner: Learner, ctx: Context) -> Params:
        body = {}
        used_inputs = jnp.ones(1)  # Every task uses the network's input.
        for index, used in enumerate(learner.state.used):
            layer = layer_name(index)
            fan_in = learner.shared["body"][layer]["kernel"].shape[-2]
            body[layer] = {"kernel": ops.hat_plasticity(used_inputs, used, fan_in), "bias": 1 - used}
            used_inputs = used
        return {"body": body}

    def observe(self, learner: Learner, step: Step, ctx: Context) -> Learner:
        bound = self.embedding_clip
        return learner.replace(own=[jnp.clip(embedding, -bound, bound) for embedding in learner.own])

    def protect(self, learner: Learner, ctx: Context) -> Learner:
        """Store the finished task's attention, and mark the units that it attends to as used."""
        attention = tree_set_row(learner.state.attention, ctx.task, self._attention(learner, ctx))
        last_unprotected = ctx.task - self.protect_last if self.protect_last else -1
        is_protected = jnp.arange(ctx.problem.tasks) > last_unprotected
        exhausted = []
        for key, old in zip(jax.random.split(ctx.key, len(learner.own)), learner.state.exhausted, strict=True):
            drawn = 1 - ops.xdg_gate(key, len(old), self.exhaust)
            exhausted.append(jnp.where(ctx.task == 0, drawn, old))
        used = _used_units(attention, is_protected, exhausted)
        return learner.replace(state=HATState(attention, used, exhausted))

    def describe(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> dict[str, Any]:
        """Return the share of each layer that is protected once the batch's task is learned."""
        age = batch.task - jnp.arange(ctx.problem.tasks)
        is_protected = (age >= 0) & (age < (self.protect_last or ctx.problem.tasks))
        used = _used_units(learner.state.attention, is_protected, learner.state.exhausted)
        return {"capacity": jnp.stack([units.mean() for units in used])}

    def extra_parameters(self, learner: Learner, problem: Problem) -> int:
        return sum(attention.size for attention in learner.state.attention)

    def _slope(self, ctx: Context) -> Scalar:
        return ops.hat_slope(ctx.progress, self.max_slope) if ctx.mode == "train" else self.max_slope

    def _attention(self, learner: Learner, ctx: Context) -> list[jax.Array]:
        """Return the current task's attention at each site."""
        slope = self._slope(ctx)
        return [jax.nn.sigmoid(slope * embedding) for embedding in learner.own]


def _used_units(attention: list[jax.Array], is_protected: jax.Array, exhausted: list[jax.Array]) -> list[jax.Array]:
    """Return for each site how much the protected tasks use each unit."""
    highest = [(by_task * is_protected[:, None]).max(axis=0) for by_task in attention]
    return jax.tree.map(jnp.maximum, highest, exhausted)
