"""Replay with an asymmetric cross-entropy (Caccia et al., 2022): new examples do not push the old classes away."""

import jax
import jax.numpy as jnp

from cl_jax.config.setting import setting
from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem, Rehearsal
from cl_jax.methods.replay.buffer import Replay, check_classes, class_of


class ERACE(Replay):
    """ER-ACE replays, and shields old classes from new examples.

    A new example's softmax leaves out the stored classes that are not in its batch. A replayed example's covers all
    classes so far (Caccia et al., 2022).

    Examples:
        >>> import cl_jax, optax
        >>> method = cl_jax.methods.ERACE(capacity=500)
        >>> trainer = cl_jax.trainer(method, cl_jax.models.mlp(), optax.sgd(0.05), outputs=10, scenario="class")
    """

    only_present: bool = setting(False, "let only the batch's own classes compete, as Avalanche does")

    name = "er_ace"
    needs_heads = True

    def check_problem(self, problem: Problem) -> None:
        check_classes(self.name, problem)

    def rehearsals(self, learner: Learner, ctx: Context) -> list[Rehearsal]:
        return [self.rehearsal(learner, ctx.key, ctx)]

    def loss(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> jax.Array:
        filled, problem = jnp.arange(self.capacity) < learner.state.offered, ctx.problem
        stored = jnp.zeros(problem.heads * problem.outputs, bool).at[class_of(learner.state.examples, ctx)].max(filled)
        known = stored.reshape(problem.heads, -1)[ctx.task * (problem.scenario == "task")]
        present = batch.mean(jax.nn.one_hot(batch.labels, problem.outputs)) > 0
        # The cross-entropy among some classes is that among all, plus the log of their probability.
        competing = present if self.only_present else present | ~known
        share = jax.nn.logsumexp(jax.nn.log_softmax(outputs.logits), axis=1, where=competing)
        return batch.mean(share) + outputs.rehearsed[0].loss(ctx)
