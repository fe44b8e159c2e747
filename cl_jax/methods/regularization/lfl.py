"""Less-Forgetting Learning (Jung et al., 2016): the features stay near the old network's, under frozen old heads."""

import jax
import jax.numpy as jnp

from cl_jax import ops
from cl_jax.config.setting import AT_LEAST_ZERO, setting
from cl_jax.core.stages import Apply, Plan
from cl_jax.core.strategy import Strategy
from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem
from cl_jax.ops.trees import Params


class LFL(Strategy):
    """Less-Forgetting Learning keeps the old features.

    The loss gains `strength / 2 * |features - old features|^2` on the new task's examples, and the old heads are frozen
    (Jung et al., 2016; Dinu, 2019, eq. 3.6 to 3.8).
    """

    strength: float = setting(0.05, "weight of the feature distance", AT_LEAST_ZERO)

    name = "lfl"
    takes_positions = False
    needs_heads = True

    def init(self, learner: Learner, ctx: Context) -> Learner:
        return self.remember(learner, ctx)

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(after=[Apply(self.remember)])

    def remember(self, learner: Learner, ctx: Context) -> Learner:
        """Store the network as the old one for the next task."""
        return learner.replace(state={"shared": learner.shared, "stats": learner.stats})

    def loss(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> jax.Array:
        # The old network drops the same units, so an unchanged network has no loss.
        old = ctx.forward(batch, **learner.state)
        distance = batch.mean(ops.feature_distance(outputs.features, old.features))
        return jnp.where(ctx.task > 0, self.strength, 0) * distance

    def plasticity(self, learner: Learner, ctx: Context) -> Params | None:
        """Freeze the earlier tasks' outputs in a shared head. Separate heads get no gradient in any case."""
        if "head" not in learner.shared:
            return None
        is_old_output = ctx.outputs_through(ctx.task - 1)[0]
        return {"body": 1, "head": ~is_old_output}
