"""Less-Forgetting Learning (Jung et al., 2016): the features stay near the old network's, under frozen old heads."""

import jax

from cl_jax import ops
from cl_jax.core.stages import Apply, Plan
from cl_jax.core.strategy import Growing
from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem
from cl_jax.ops.trees import Params
from cl_jax.settings.declared import setting
from cl_jax.settings.setting import AT_LEAST_ZERO


class LFL(Growing):
    strength: float = setting(0.05, "weight of the feature distance", AT_LEAST_ZERO)

    name = "lfl"
    summary = "Less-Forgetting Learning"

    def init(self, me: Learner, ctx: Context) -> Learner:
        return self.remember(me, ctx)

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(after=[Apply(self.remember)])

    def remember(self, me: Learner, ctx: Context) -> Learner:
        return me.replace(state={"shared": me.shared, "stats": me.stats})

    def loss(self, me: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> jax.Array:
        # The old network drops the same units, so an unchanged network has no loss.
        old = ctx.forward(batch, **me.state)
        return (ctx.task > 0) * self.strength * batch.mean(ops.feature_distance(outputs.features, old.features))

    def plasticity(self, me: Learner, ctx: Context) -> Params | None:
        return {"body": 1, "head": ~ctx.outputs_through(ctx.task - 1)[0]} if "head" in me.shared else None
