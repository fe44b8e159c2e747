"""Incremental Moment Matching (Lee et al., 2017): tasks train one after another, and their merge predicts."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cl_jax import ops
from cl_jax.core.stages import Apply, Average, Plan
from cl_jax.core.strategy import Quadratic, Strategy
from cl_jax.core.values import Batch, Context, Learner, Problem, View
from cl_jax.ops.fisher import Labels
from cl_jax.ops.trees import Params, tree_repeat, tree_row, tree_set_row, tree_zeros
from cl_jax.strategies.fisher import batch_fisher


class Moments(NamedTuple):
    """Stacks with a row per task; or, without `keep_tasks`, one row that holds the merge so far."""

    means: Params
    fishers: Params | None


class IMM(Strategy):
    alphas: tuple[float, ...]
    keep_tasks: bool
    weight_transfer: bool
    l2_transfer: bool
    l2_strength: float
    drop_transfer: bool
    drop_rate: float
    labels: Labels
    batches: int
    eps: float
    mode: bool = False

    claims = ("how old weights are kept",)

    @property
    def anchors_weights(self) -> bool:
        return self.l2_transfer

    def init(self, me: Learner, ctx: Context) -> Learner:
        means = tree_repeat(me.shared, ctx.problem.tasks if self.keep_tasks else 1)
        return me.replace(
            state={"moments": Moments(means, tree_zeros(means) if self.mode else None), "last": me.shared}
        )

    def plan(self, task: int, problem: Problem) -> Plan:
        restart = [Apply(self.restart)] if task > 0 and not self.weight_transfer else []
        record = Average(self.fisher, self.record, batches=self.batches) if self.mode else Apply(self.record_mean)
        return Plan(before=restart, after=[record])

    def restart(self, me: Learner, ctx: Context) -> Learner:
        return me.replace(shared=ctx.initial(ctx.task).shared)

    def view(self, view: View, me: Learner, batch: Batch, ctx: Context) -> View:
        if not self.drop_transfer or ctx.mode != "train":
            return view
        rate = self.drop_rate * (ctx.task > 0)
        return replace(view, shared=ops.drop_transfer(ctx.key, view.shared, me.state["last"], rate))

    def quadratics(self, me: Learner, ctx: Context) -> list[Quadratic]:
        stiffness = jax.tree.map(lambda w: jnp.full_like(w, 2 * self.l2_strength * (ctx.task > 0)), me.shared)
        return [Quadratic(stiffness, me.state["last"])] if self.l2_transfer else []

    def fisher(self, me: Learner, batch: Batch, ctx: Context) -> Params:
        return batch_fisher(me, batch, ctx, self.labels)

    def record_mean(self, me: Learner, ctx: Context) -> Learner:
        return self.record(me, None, ctx)

    def record(self, me: Learner, fisher: Params | None, ctx: Context) -> Learner:
        moments = Moments(me.shared, fisher)
        if not self.keep_tasks:
            share = self._ratios(ctx)[ctx.task]
            moments = self._merge([tree_row(me.state["moments"], 0), moments], jnp.stack([1 - share, share]))
        stacks = tree_set_row(me.state["moments"], ctx.task if self.keep_tasks else 0, moments)
        return me.replace(state={"moments": stacks, "last": me.shared})

    def deploy(self, me: Learner, ctx: Context) -> Learner:
        rows = [tree_row(me.state["moments"], row) for row in range(ctx.problem.tasks if self.keep_tasks else 1)]
        return me.replace(shared=(self._merge(rows, self._ratios(ctx)) if self.keep_tasks else rows[0]).means)

    def _ratios(self, ctx: Context) -> jax.Array:
        """The mixing ratios of the tasks so far, summing to 1. If all are 0, the latest task stands alone."""
        tasks = jnp.arange(ctx.problem.tasks)
        alphas = jnp.asarray(self.alphas or 1.0) * (tasks <= ctx.task)
        return jnp.where(alphas.sum() > 0, alphas / alphas.sum(), tasks == ctx.task)

    def _merge(self, rows: list[Moments], ratios: jax.Array) -> Moments:
        means, fishers = [row.means for row in rows], [row.fishers for row in rows]
        if self.mode:
            return Moments(ops.imm_mode(means, fishers, ratios, self.eps), ops.imm_mean(fishers, ratios))
        return Moments(ops.imm_mean(means, ratios), None)
