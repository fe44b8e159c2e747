"""Experience replay: every step also trains on a batch of stored examples."""

import jax

from cl_jax.core.values import Batch, Context, Learner, Outputs, Rehearsal
from cl_jax.settings.declared import setting
from cl_jax.settings.setting import AT_LEAST_ZERO
from cl_jax.strategies.replay import Replay


class ER(Replay):
    strength: float = setting(1.0, "weight of the replayed batch", AT_LEAST_ZERO)

    name = "er"
    summary = "experience replay"

    def rehearsals(self, me: Learner, ctx: Context) -> list[Rehearsal]:
        return [self.rehearsal(me, ctx.key, ctx)]

    def loss(self, me: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> jax.Array:
        return self.strength * outputs.rehearsed[0].loss(ctx)
