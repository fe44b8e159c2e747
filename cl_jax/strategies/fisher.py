"""The Fisher pass that EWC and mode-IMM share."""

import jax

from cl_jax import ops
from cl_jax.core.values import Batch, Context, Learner
from cl_jax.ops.fisher import Labels
from cl_jax.ops.trees import Params


def batch_fisher(me: Learner, batch: Batch, ctx: Context, labels: Labels) -> Params:
    """The Fisher diagonal of the shared weights on one batch, with dropout off."""

    def logits(shared: Params, inputs: jax.Array) -> jax.Array:
        return ctx.forward(Batch(inputs, batch.labels[:1], batch.task, batch.weight[:1]), shared=shared).logits

    return ops.fisher_diagonal(
        logits,
        me.shared,
        batch.inputs,
        labels=labels,
        likelihood="categorical",
        targets=batch.labels,
        key=ctx.key,
        weights=batch.weight,
        batch_size=len(batch.inputs),
    )
