"""Averaged Gradient Episodic Memory (Chaudhry et al., 2019): no step may raise the loss on stored examples."""

import jax

from cl_jax import ops
from cl_jax.core.values import Batch, Context, Learner
from cl_jax.strategies.replay import Replay


class AGEM(Replay):
    name = "agem"
    summary = "projects gradients that oppose stored examples"

    def grads(self, grads: Learner, me: Learner, batch: Batch, ctx: Context) -> Learner:
        reference = jax.grad(lambda shared: self.replayed_loss(me, ctx.key, ctx, shared=shared))(me.shared)
        return grads.replace(shared=ops.agem_project(grads.shared, reference))
