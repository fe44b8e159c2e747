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


class State(NamedTuple):
    """Each list has an array for each activation site. The current task's embeddings are in `own`."""

    attention: list[jax.Array]  # It holds the finished tasks' attention, `[tasks, units]`.
    used: list[jax.Array]
    exhausted: list[jax.Array]


class HAT(Reporter):
    """Hard Attention to the Task freezes the units in use.

    Each task gates every unit by `a = sigmoid(s e)`, with a learned embedding e and a slope s that rises within each
    epoch. Weights between units that earlier tasks use cannot change, and a penalty keeps the attention sparse (Serrà
    et al., 2018; Dinu, 2019, eq. 3.28 to 3.35).

    Examples:
        >>> import cl_jax, optax
        >>> method = cl_jax.methods.HAT(strength=0.5)
        >>> trainer = cl_jax.trainer(method, cl_jax.models.mlp(), optax.sgd(0.05), outputs=10, steps_per_epoch=100)
    """

    strength: float = setting(0.75, "weight of the sparsity penalty", AT_LEAST_ZERO)
    max_slope: float = setting(400.0, "the sigmoid's slope at an epoch's end and at test time", "[1, 1e4]")
    slope_clip: float = setting(50.0, "bound on slope times embedding in the compensation", "(0, 60]")
    embedding_clip: float = setting(6.0, "bound on the embeddings", "(0, 60]")
    exhaust: float = setting(0.0, "stress test: share of units marked as used after the first task", SHARE)
    protect_last: int = setting(0, "stress test: number of latest tasks to protect; 0 protects all", "[0, 1e9]")

    name = "hat"
    charts = (Chart("capacity", "layers", {"hat.capacity": "used (%)"}, "Share of each layer protected after a task."),)
    uses_progress = True
    needs_layers = True
    claims = (Role.OLD_WEIGHTS, Role.UNIT_INTERACTION)

    @property
    def needs_task(self) -> bool:
        return True

    def init(self, learner: Learner, ctx: Context) -> Learner:
        zeros = [jnp.zeros(shape[-1]) for shape in ctx.problem.sites]
        attention = [jnp.zeros((ctx.problem.tasks, len(z))) for z in zeros]
        return learner.replace(own=zeros, state=State(attention, zeros, zeros))

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(before=[Apply(self.draw_embeddings)], after=[Apply(self.protect)])

    def draw_embeddings(self, learner: Learner, ctx: Context) -> Learner:
        keys = jax.random.split(ctx.key, len(learner.own))
        return learner.replace(own=[jax.random.normal(key, e.shape) for key, e in zip(keys, learner.own, strict=True)])

    def view(self, view: View, learner: Learner, batch: Batch, ctx: Context) -> View:
        sites = zip(self._attention(learner, ctx), tree_row(learner.state.attention, batch.task), strict=True)
        gates = [jnp.where((batch.task == ctx.task)[..., None], current, old) for current, old in sites]
        return replace(view, gates=(*view.gates, gates))

    def penalty(self, learner: Learner, ctx: Context) -> jax.Array:
        return self.strength * ops.hat_sparsity(self._attention(learner, ctx), learner.state.used)

    def grads(self, grads: Learner, learner: Learner, batch: Batch, ctx: Context) -> Learner:
        factors = [ops.hat_compensation(e, self._slope(ctx), self.max_slope, self.slope_clip) for e in learner.own]
        return grads.replace(own=jax.tree.map(jnp.multiply, grads.own, factors))

    def plasticity(self, learner: Learner, ctx: Context) -> Params:
        body, used_inputs = {}, jnp.ones(1)  # Every task uses the network's input.
        for index, used in enumerate(learner.state.used):
            fan_in = learner.shared["body"][layer_name(index)]["kernel"].shape[-2]
            body[layer_name(index)] = {"kernel": ops.hat_plasticity(used_inputs, used, fan_in), "bias": 1 - used}
            used_inputs = used
        return {"body": body}

    def observe(self, learner: Learner, step: Step, ctx: Context) -> Learner:
        return learner.replace(own=[jnp.clip(e, -self.embedding_clip, self.embedding_clip) for e in learner.own])

    def protect(self, learner: Learner, ctx: Context) -> Learner:
        attention = tree_set_row(learner.state.attention, ctx.task, self._attention(learner, ctx))
        protected = jnp.arange(ctx.problem.tasks) > (ctx.task - self.protect_last if self.protect_last else -1)
        exhausted = [
            jnp.where(ctx.task == 0, 1 - ops.xdg_gate(key, len(old), self.exhaust), old)
            for key, old in zip(jax.random.split(ctx.key, len(learner.own)), learner.state.exhausted, strict=True)
        ]
        used = jax.tree.map(lambda a, e: jnp.maximum((a * protected[:, None]).max(0), e), attention, exhausted)
        return learner.replace(state=State(attention, used, exhausted))

    def describe(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> dict[str, Any]:
        """Return the share of each layer that is protected once the batch's task is learned."""
        age = batch.task - jnp.arange(ctx.problem.tasks)
        protected = ((age >= 0) & (age < (self.protect_last or ctx.problem.tasks)))[:, None]
        sites = zip(learner.state.attention, learner.state.exhausted, strict=True)
        return {"capacity": jnp.stack([jnp.maximum((a * protected).max(0), e).mean() for a, e in sites])}

    def extra_parameters(self, learner: Learner, problem: Problem) -> int:
        return sum(attention.size for attention in learner.state.attention)

    def _slope(self, ctx: Context) -> Scalar:
        return ops.hat_slope(ctx.progress, self.max_slope) if ctx.mode == "train" else self.max_slope

    def _attention(self, learner: Learner, ctx: Context) -> list[jax.Array]:
        return [jax.nn.sigmoid(self._slope(ctx) * e) for e in learner.own]
