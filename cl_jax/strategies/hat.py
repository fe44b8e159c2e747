"""Hard Attention to the Task (Serrà et al., 2018): each task learns which units it needs, and they are frozen."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cl_jax import ops
from cl_jax.core.stages import Apply, Plan
from cl_jax.core.strategy import Growing, Step
from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem, View
from cl_jax.files import stored_as
from cl_jax.models.stack import layer_name
from cl_jax.ops.trees import Params, Scalar, tree_row, tree_set_row
from cl_jax.settings.declared import Chart, setting
from cl_jax.settings.setting import AT_LEAST_ZERO, SHARE


@stored_as("attention", "used", "exhausted")
class State(NamedTuple):
    """Per site. The current task's embeddings are in `own`."""

    attention: list[jax.Array]  # of finished tasks, [tasks, units]
    used: list[jax.Array]
    exhausted: list[jax.Array]


class HAT(Growing):
    strength: float = setting(0.75, "weight of the sparsity penalty", AT_LEAST_ZERO)
    max_slope: float = setting(400.0, "the sigmoid's slope at an epoch's end and at test time", "[1, 1e4]")
    slope_clip: float = setting(50.0, "bound on slope times embedding in the compensation", "(0, 60]")
    embedding_clip: float = setting(6.0, "bound on the embeddings", "(0, 60]")
    exhaust: float = setting(0.0, "stress test: share of units marked as used after the first task", SHARE)
    protect_last: int = setting(0, "stress test: protect only so many latest tasks; 0: all", "[0, 1e9]")

    name = "hat"
    summary = "Hard Attention to the Task"
    charts = (Chart("capacity", "layers", {"hat.capacity": "used (%)"}, "Share of each layer protected after a task."),)
    uses_progress = True
    needs_layers = True
    claims = ("how old weights are kept", "whether frozen units see free ones")

    @property
    def needs_task(self) -> bool:
        return True

    def init(self, me: Learner, ctx: Context) -> Learner:
        zeros = [jnp.zeros(shape[-1]) for shape in ctx.problem.sites]
        return me.replace(own=zeros, state=State([jnp.zeros((ctx.problem.tasks, len(z))) for z in zeros], zeros, zeros))

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(before=[Apply(self.draw_embeddings)], after=[Apply(self.protect)])

    def draw_embeddings(self, me: Learner, ctx: Context) -> Learner:
        keys = jax.random.split(ctx.key, len(me.own))
        return me.replace(own=[jax.random.normal(key, e.shape) for key, e in zip(keys, me.own, strict=True)])

    def view(self, view: View, me: Learner, batch: Batch, ctx: Context) -> View:
        sites = zip(self._attention(me, ctx), tree_row(me.state.attention, batch.task), strict=True)
        gates = [jnp.where((batch.task == ctx.task)[..., None], current, old) for current, old in sites]
        return replace(view, gates=(*view.gates, gates))

    def penalty(self, me: Learner, ctx: Context) -> jax.Array:
        return self.strength * ops.hat_sparsity(self._attention(me, ctx), me.state.used)

    def grads(self, grads: Learner, me: Learner, batch: Batch, ctx: Context) -> Learner:
        factors = [ops.hat_compensation(e, self._slope(ctx), self.max_slope, self.slope_clip) for e in me.own]
        return grads.replace(own=jax.tree.map(jnp.multiply, grads.own, factors))

    def plasticity(self, me: Learner, ctx: Context) -> Params:
        body, used_inputs = {}, jnp.ones(1)  # every task uses the network's input
        for index, used in enumerate(me.state.used):
            fan_in = me.shared["body"][layer_name(index)]["kernel"].shape[-2]
            body[layer_name(index)] = {"kernel": ops.hat_plasticity(used_inputs, used, fan_in), "bias": 1 - used}
            used_inputs = used
        return {"body": body}

    def observe(self, me: Learner, step: Step, ctx: Context) -> Learner:
        return me.replace(own=[jnp.clip(e, -self.embedding_clip, self.embedding_clip) for e in me.own])

    def protect(self, me: Learner, ctx: Context) -> Learner:
        attention = tree_set_row(me.state.attention, ctx.task, self._attention(me, ctx))
        protected = jnp.arange(ctx.problem.tasks) > (ctx.task - self.protect_last if self.protect_last else -1)
        exhausted = [
            jnp.where(ctx.task == 0, 1 - ops.xdg_gate(key, len(old), self.exhaust), old)
            for key, old in zip(jax.random.split(ctx.key, len(me.own)), me.state.exhausted, strict=True)
        ]
        used = jax.tree.map(lambda a, e: jnp.maximum((a * protected[:, None]).max(0), e), attention, exhausted)
        return me.replace(state=State(attention, used, exhausted))

    def describe(self, me: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> dict[str, Any]:
        """The share of each layer that is protected once the batch's task is learned."""
        age = batch.task - jnp.arange(ctx.problem.tasks)
        protected = ((age >= 0) & (age < (self.protect_last or ctx.problem.tasks)))[:, None]
        sites = zip(me.state.attention, me.state.exhausted, strict=True)
        return {"capacity": jnp.stack([jnp.maximum((a * protected).max(0), e).mean() for a, e in sites])}

    def extra_parameters(self, me: Learner, problem: Problem) -> int:
        return sum(attention.size for attention in me.state.attention)

    def _slope(self, ctx: Context) -> Scalar:
        return ops.hat_slope(ctx.progress, self.max_slope) if ctx.mode == "train" else self.max_slope

    def _attention(self, me: Learner, ctx: Context) -> list[jax.Array]:
        return [jax.nn.sigmoid(self._slope(ctx) * e) for e in me.own]
