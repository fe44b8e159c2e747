"""Experience replay: every step also trains on a batch of stored examples."""

import jax

from cl_jax.config.setting import AT_LEAST_ZERO, setting
from cl_jax.core.values import Batch, Context, Learner, Outputs, Rehearsal
from cl_jax.methods.replay.buffer import Replay


class ER(Replay):
    """Experience replay also trains on stored examples.

    The loss gains `strength` times the objective's loss on a batch drawn from the buffer (Dinu, 2019, section 2.1.6).
    """

    strength: float = setting(1.0, "weight of the replayed batch", AT_LEAST_ZERO)

    name = "er"

    def rehearsals(self, learner: Learner, ctx: Context) -> list[Rehearsal]:
        return [self.rehearsal(learner, ctx.key, ctx)]

    def loss(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> jax.Array:
        return self.strength * outputs.rehearsed[0].loss(ctx)
