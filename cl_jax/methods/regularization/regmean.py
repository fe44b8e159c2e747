"""RegMean (Jin et al., 2023): tasks train one after another, and a merge by their layers' inputs predicts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cl_jax import ops
from cl_jax.config.setting import setting
from cl_jax.core.stages import Average, Plan
from cl_jax.core.strategy import Role, Strategy
from cl_jax.core.values import Batch, Context, Learner, Problem
from cl_jax.methods.regularization.layer_inputs import input_grams, kernel_inputs
from cl_jax.ops.trees import Params


class Merge(NamedTuple):
    """The merge of all finished tasks' weights, and their mean Gram matrices by each kernel's place among those."""

    weights: Params
    grams: dict[str, jax.Array]


class RegMean(Strategy):
    """RegMean merges each layer by the moments of its inputs.

    It is mode-IMM with a whole matrix as each layer's precision: `ops.regmean` finds the kernel whose outputs are
    nearest to each task's on that task's inputs (Jin et al., 2023). All other weights are averaged.
    """

    off_diagonal: float = setting(0.9, "factor on the Gram matrices outside their diagonals", "[0, 1]")
    batches: int = setting(32, "batches whose inputs are measured; 0 takes all", "[0, 1e9]")

    name = "regmean"
    claims = (Role.OLD_WEIGHTS,)

    def init(self, learner: Learner, ctx: Context) -> Learner:
        sizes = kernel_inputs(self.name, learner, ctx)
        grams = {str(place): jnp.zeros((size, size)) for place, size in sizes.items()}
        return learner.replace(state=Merge(learner.shared, grams))

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(after=[Average(self.grams, self.merge, batches=self.batches)])

    def grams(self, learner: Learner, batch: Batch, ctx: Context) -> dict[str, jax.Array]:
        return {str(place): gram for place, gram in input_grams(learner, batch, ctx).items()}

    def merge(self, learner: Learner, grams: dict[str, jax.Array], ctx: Context) -> Learner:
        """Add the finished task to the merge, which stands for all tasks before it."""
        old = learner.state
        leaves, structure = jax.tree.flatten(learner.shared)
        by_leaf = [[of_model.get(str(place)) for place in range(len(leaves))] for of_model in (old.grams, grams)]
        ratios = jnp.array([ctx.task, 1], jnp.float32)
        merged = ops.regmean([jax.tree.leaves(old.weights), leaves], by_leaf, ratios, self.off_diagonal)
        mean_grams = ops.imm_mean([old.grams, grams], ratios)
        return learner.replace(state=Merge(jax.tree.unflatten(structure, merged), mean_grams))

    def deploy(self, learner: Learner, ctx: Context) -> Learner:
        return learner.replace(shared=optax.tree.where(ctx.ended, learner.state.weights, learner.shared))
