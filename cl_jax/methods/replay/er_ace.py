"""Replay with an asymmetric cross-entropy (Caccia et al., 2022): new examples do not push the old classes away."""

import jax
import jax.numpy as jnp

from cl_jax.config.setting import setting
from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem, Rehearsal
from cl_jax.methods.replay.buffer import Replay, check_classes, class_of, head_of


class ERACE(Replay):
    """ER-ACE replays, and shields old classes from new examples.

    A new example's softmax leaves out the stored classes that are not in its batch. A replayed example's covers all
    classes so far (Caccia et al., 2022).
    """

    only_present: bool = setting(False, "let only the batch's own classes compete, as Avalanche does")

    name = "er_ace"
    title = "ER-ACE"
    needs_heads = True

    def check_problem(self, problem: Problem) -> None:
        check_classes(self.name, problem)

    def rehearsals(self, learner: Learner, ctx: Context) -> list[Rehearsal]:
        return [self.rehearsal(learner, ctx.key, ctx)]

    def loss(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> jax.Array:
        is_present = batch.mean(jax.nn.one_hot(batch.labels, ctx.problem.outputs)) > 0
        competes = is_present if self.only_present else is_present | ~self._is_stored(learner, ctx)
        # The cross-entropy among some classes is that among all, plus the log of their probability.
        log_share = jax.nn.logsumexp(jax.nn.log_softmax(outputs.logits), axis=1, where=competes)
        return batch.mean(log_share) + outputs.rehearsed[0].loss(ctx)

    def _is_stored(self, learner: Learner, ctx: Context) -> jax.Array:
        """Return which classes of the current head have an example in the buffer."""
        heads = ctx.problem.heads
        is_filled = jnp.arange(self.capacity) < learner.state.offered
        classes = class_of(learner.state.examples, ctx)
        is_stored = jnp.zeros(heads * ctx.problem.outputs, bool).at[classes].max(is_filled)
        return is_stored.reshape(heads, -1)[head_of(ctx.task, ctx)]
