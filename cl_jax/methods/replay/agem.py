"""Averaged Gradient Episodic Memory (Chaudhry et al., 2019): no step may raise the loss on stored examples."""

import jax

from cl_jax import ops
from cl_jax.core.values import Batch, Context, Learner
from cl_jax.methods.replay.buffer import Replay


class AGEM(Replay):
    """Projects gradients that oppose stored examples."""

    name = "agem"

    def grads(self, grads: Learner, learner: Learner, batch: Batch, ctx: Context) -> Learner:
        reference = jax.grad(lambda shared: self.replayed_loss(learner, ctx.key, ctx, shared=shared))(learner.shared)
        return grads.replace(shared=ops.agem_project(grads.shared, reference))
