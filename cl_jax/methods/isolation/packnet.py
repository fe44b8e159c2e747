"""PackNet (Mallya and Lazebnik, 2018): train the free weights, prune, retrain, and freeze what is left."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from cl_jax import ops
from cl_jax.config.setting import setting
from cl_jax.core.stages import Apply, Fit, Plan
from cl_jax.core.strategy import Strategy
from cl_jax.core.values import Batch, Context, Learner, Problem, View
from cl_jax.ops.trees import Params


class PackNet(Strategy):
    """PackNet prunes each task's weights and freezes the rest.

    A task trains the free weights, releases the smallest share of them in each layer, and retrains. Task t predicts
    with the weights of the tasks up to t (Mallya and Lazebnik, 2018; Dinu, 2019, section 3.7). The state holds each
    weight's task, and biases stay with the first.
    """

    prune: float = setting(0.75, "share of a task's weights handed on to the next", "(0, 1)")
    retrain: float = setting(0.5, "share of the epochs for retraining", "(0, 1]")

    name = "packnet"
    mixes_tasks = False
    cannot_protect = "it would have to prune and retrain them"
    runs_alone = "each task predicts with its own weights, and already forgets nothing"

    @property
    def needs_task(self) -> bool:
        return True

    def init(self, learner: Learner, ctx: Context) -> Learner:
        owners = jax.tree.map(lambda weights: jnp.zeros(weights.shape, jnp.int16), learner.shared)
        return learner.replace(state=owners)

    def plan(self, task: int, problem: Problem) -> Plan:
        train = Fit(freeze_stats=task > 0)
        retrain = Fit("retrain", epoch_share=self.retrain, freeze_stats=task > 0)
        return Plan(fit=[train, Apply(self.release_smallest), retrain])

    def release_smallest(self, learner: Learner, ctx: Context) -> Learner:
        """Zero the task's smallest weights, and hand them on to the next task."""

        def smallest(weights: jax.Array, owner: jax.Array) -> jax.Array:
            share = self.prune if weights.ndim > 1 else 0.0
            return ops.prune_smallest(weights, owner == ctx.task, share)

        pruned = jax.tree.map(smallest, learner.shared, learner.state)
        shared = jax.tree.map(lambda weights, is_pruned: jnp.where(is_pruned, 0, weights), learner.shared, pruned)
        owners = jax.tree.map(jnp.add, learner.state, pruned)
        return learner.replace(shared=shared, state=owners)

    def view(self, view: View, learner: Learner, batch: Batch, ctx: Context) -> View:
        def visible(weights: jax.Array, owner: jax.Array) -> jax.Array:
            return jnp.where(owner <= batch.task, weights, 0)

        return replace(view, shared=jax.tree.map(visible, view.shared, learner.state))

    def plasticity(self, learner: Learner, ctx: Context) -> Params:
        return jax.tree.map(lambda owner: owner == ctx.task, learner.state)
