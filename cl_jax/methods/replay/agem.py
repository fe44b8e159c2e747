"""Averaged Gradient Episodic Memory (Chaudhry et al., 2019): no step may raise the loss on stored examples."""

import jax

from cl_jax import ops
from cl_jax.core.values import Batch, Context, Learner
from cl_jax.methods.replay.buffer import Replay
from cl_jax.ops.trees import Params


class AGEM(Replay):
    """A-GEM projects gradients that oppose stored examples.

    With r the gradient on a replayed batch, a step's gradient g becomes `g - min(g . r, 0) / (r . r) * r` (Chaudhry et
    al., 2019).
    """

    name = "agem"
    title = "A-GEM"

    def grads(self, grads: Learner, learner: Learner, batch: Batch, ctx: Context) -> Learner:
        def replayed_loss(shared: Params) -> jax.Array:
            return self.replayed_loss(learner, ctx.key, ctx, shared=shared)

        reference = jax.grad(replayed_loss)(learner.shared)
        return grads.replace(shared=ops.agem_project(grads.shared, reference))
