"""Incremental Moment Matching (Lee et al., 2017): tasks train one after another, and their merge predicts."""

from dataclasses import replace
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cl_jax import ops
from cl_jax.config.setting import AT_LEAST_ZERO, POSITIVE, SHARE, setting
from cl_jax.core.stages import Apply, Average, Plan
from cl_jax.core.strategy import Quadratic, Role, Strategy, Variant
from cl_jax.core.values import Batch, Context, Learner, Problem, View
from cl_jax.errors import InputError
from cl_jax.methods.regularization.fisher import BATCHES, LABELS, batch_fisher, check_likelihood
from cl_jax.ops.fisher import Labels
from cl_jax.ops.trees import Params, tree_repeat, tree_row, tree_set_row


class Moments(NamedTuple):
    """The tasks' weights and Fisher diagonals, in stacks. Without `keep_tasks`, one row holds the merge so far."""

    means: Params
    fishers: Params | None


class IMM(Strategy):
    """Incremental Moment Matching merges the tasks' weights.

    Each task trains on from the previous one's unmerged weights, and the merge only predicts. It is `ops.imm_mean`, or
    with `mode` the Fisher-weighted `ops.imm_mode` (Lee et al., 2017; Dinu, 2019, section 3.5).
    """

    alphas: tuple[float, ...] = setting((), "each task's mixing ratio; equal if empty", AT_LEAST_ZERO)
    keep_tasks: bool = setting(True, "keep each task's moments, so that the ratios can change afterwards")
    weight_transfer: bool = setting(True, "start each task from the previous one's weights")
    l2_transfer: bool = setting(False, "penalise the distance from the previous task's weights")
    l2_strength: float = setting(1e-4, "weight of the L2 transfer's penalty", AT_LEAST_ZERO)
    drop_transfer: bool = setting(False, "drop units to the previous task's weights")
    drop_rate: float = setting(0.5, "share of the units that drop transfer drops", SHARE)
    labels: Labels = LABELS
    batches: int = BATCHES
    eps: float = setting(1e-8, "constant added to the Fisher", POSITIVE)
    mode: bool = False  # If true, the merge is weighted by the Fisher information.

    name = "imm"
    variants: ClassVar = {
        "imm_mean": Variant("Incremental Moment Matching averages the tasks' weights", title="Mean-IMM"),
        "imm_mode": Variant("Mode-IMM merges them by their Fisher information", {"mode": True}, title="Mode-IMM"),
    }
    claims = (Role.OLD_WEIGHTS,)

    @property
    def anchors_weights(self) -> bool:
        return self.l2_transfer

    @property
    def adjustable(self) -> tuple[str, ...]:
        return ("alphas", "eps") if self.keep_tasks else ()

    def check_problem(self, problem: Problem) -> None:
        if self.mode:
            check_likelihood("imm_mode", problem, self.labels)
        if self.alphas and (len(self.alphas) != problem.tasks or not any(self.alphas)):
            tasks = f"{problem.tasks} tasks" if problem.tasks else "tasks, whose number you must give"
            raise InputError(f"imm.alphas needs one ratio for each of the {tasks}, not all 0")

    def init(self, learner: Learner, ctx: Context) -> Learner:
        means = tree_repeat(learner.shared, ctx.problem.tasks if self.keep_tasks else 1)
        moments = Moments(means, optax.tree.zeros_like(means) if self.mode else None)
        return learner.replace(state={"moments": moments, "last": learner.shared})

    def plan(self, task: int, problem: Problem) -> Plan:
        restart = [Apply(self.restart)] if task > 0 and not self.weight_transfer else []
        record = Average(self.fisher, self.record, batches=self.batches) if self.mode else Apply(self.record_mean)
        return Plan(before=restart, after=[record])

    def restart(self, learner: Learner, ctx: Context) -> Learner:
        """Draw new shared weights for the task."""
        return learner.replace(shared=ctx.initial(ctx.task).shared)

    def view(self, view: View, learner: Learner, batch: Batch, ctx: Context) -> View:
        if not self.drop_transfer or ctx.mode != "train":
            return view
        rate = jnp.where(ctx.task > 0, self.drop_rate, 0)
        return replace(view, shared=ops.drop_transfer(ctx.key, view.shared, learner.state["last"], rate))

    def quadratics(self, learner: Learner, ctx: Context) -> list[Quadratic]:
        if not self.l2_transfer:
            return []
        strength = jnp.where(ctx.task > 0, self.l2_strength, 0)
        stiffness = jax.tree.map(lambda weights: jnp.full_like(weights, 2 * strength), learner.shared)
        return [Quadratic(stiffness, anchor=learner.state["last"])]

    def fisher(self, learner: Learner, batch: Batch, ctx: Context) -> Params:
        return batch_fisher(learner, batch, ctx, self.labels)

    def record_mean(self, learner: Learner, ctx: Context) -> Learner:
        return self.record(learner, None, ctx)

    def record(self, learner: Learner, fisher: Params | None, ctx: Context) -> Learner:
        """Store the finished task's moments in its row, or merge them into the only row."""
        stacks = learner.state["moments"]
        moments = Moments(learner.shared, fisher)
        if self.keep_tasks:
            stacks = tree_set_row(stacks, ctx.task, moments)
        else:
            share = self._ratios(ctx)[ctx.task]
            merged = self._merge([tree_row(stacks, 0), moments], jnp.stack([1 - share, share]))
            stacks = tree_set_row(stacks, 0, merged)
        return learner.replace(state={"moments": stacks, "last": learner.shared})

    def deploy(self, learner: Learner, ctx: Context) -> Learner:
        stacks = learner.state["moments"]
        if self.keep_tasks:
            rows = [tree_row(stacks, task) for task in range(ctx.problem.tasks)]
            merged = self._merge(rows, self._ratios(ctx))
        else:
            merged = tree_row(stacks, 0)
        return learner.replace(shared=optax.tree.where(ctx.ended, merged.means, learner.shared))

    def _ratios(self, ctx: Context) -> jax.Array:
        """Return the mixing ratios of the tasks so far, which sum to 1. If all are 0, the latest task stands alone."""
        tasks = jnp.arange(ctx.problem.tasks)
        alphas = jnp.asarray(self.alphas[: len(tasks)] or 1.0) * (tasks <= ctx.task)
        return jnp.where(alphas.sum() > 0, alphas / alphas.sum(), tasks == ctx.task)

    def _merge(self, rows: list[Moments], ratios: jax.Array) -> Moments:
        means = [row.means for row in rows]
        if not self.mode:
            return Moments(ops.imm_mean(means, ratios), None)
        fishers = [row.fishers for row in rows]
        return Moments(ops.imm_mode(means, fishers, ratios, self.eps), ops.imm_mean(fishers, ratios))
