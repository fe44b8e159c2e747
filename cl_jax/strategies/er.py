"""Experience replay: every step also trains on a batch of stored examples."""

import jax

from cl_jax.core.values import Batch, Context, Learner, Outputs
from cl_jax.settings.declared import setting
from cl_jax.settings.setting import AT_LEAST_ZERO
from cl_jax.strategies.replay import Replay


class ER(Replay):
    strength: float = setting(1.0, "weight of the replayed batch", AT_LEAST_ZERO)

    name = "er"
    summary = "experience replay"

    def loss(self, me: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> jax.Array:
        return self.strength * self.replayed_loss(me, ctx.key, ctx)
