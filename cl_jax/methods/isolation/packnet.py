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

    Examples:
        >>> import cl_jax, optax
        >>> method = cl_jax.methods.PackNet(prune=0.5)
        >>> trainer = cl_jax.trainer(method, cl_jax.models.mlp(), optax.sgd(0.05), outputs=10)
    """

    prune: float = setting(0.75, "share of a task's weights handed on to the next", "(0, 1)")
    retrain: float = setting(0.5, "share of the epochs for retraining", "(0, 1]")

    name = "packnet"
    runs_alone = "each task predicts with its own weights, and already forgets nothing"

    @property
    def needs_task(self) -> bool:
        return True

    def init(self, learner: Learner, ctx: Context) -> Learner:
        return learner.replace(state=jax.tree.map(lambda w: jnp.zeros(w.shape, jnp.int16), learner.shared))

    def plan(self, task: int, problem: Problem) -> Plan:
        train, retrain = Fit(freeze_stats=task > 0), Fit("retrain", self.retrain, freeze_stats=task > 0)
        return Plan(fit=[train, Apply(self.release_smallest), retrain])

    def release_smallest(self, learner: Learner, ctx: Context) -> Learner:
        def smallest(weights: jax.Array, owner: jax.Array) -> jax.Array:
            return ops.prune_smallest(weights, owner == ctx.task, self.prune if weights.ndim > 1 else 0.0)

        pruned = jax.tree.map(smallest, learner.shared, learner.state)
        shared = jax.tree.map(lambda weights, gone: jnp.where(gone, 0, weights), learner.shared, pruned)
        return learner.replace(shared=shared, state=jax.tree.map(jnp.add, learner.state, pruned))

    def view(self, view: View, learner: Learner, batch: Batch, ctx: Context) -> View:
        shared = jax.tree.map(lambda w, owner: jnp.where(owner <= batch.task, w, 0), view.shared, learner.state)
        return replace(view, shared=shared)

    def plasticity(self, learner: Learner, ctx: Context) -> Params:
        return jax.tree.map(lambda owner: owner == ctx.task, learner.state)
