"""The second moments of each layer's inputs, which GPM and RegMean share."""

from typing import Any

import jax
import jax.numpy as jnp

from cl_jax.core.objectives import LANGUAGE
from cl_jax.core.values import Batch, Context, Learner
from cl_jax.errors import InputError
from cl_jax.models.wiring import Wiring, layer_inputs, trace_wiring
from cl_jax.ops.trees import Params


def kernel_inputs(name: str, learner: Learner, ctx: Context) -> dict[int, int]:
    """Return each dense or convolutional kernel's number of inputs, by its place among the shared weights."""
    leaves = jax.tree.leaves(learner.shared)
    sizes = {place: leaves[place][..., 0].size for place in _wiring(learner, ctx).products}
    if not sizes:
        raise InputError(f"{name} found no dense or convolutional layer in the model. Use ewc or si")
    return sizes


def input_grams(learner: Learner, batch: Batch, ctx: Context) -> dict[int, jax.Array]:
    """Return the Gram matrix of each kernel's inputs, as a mean over the batch's examples or scored tokens."""
    wiring = _wiring(learner, ctx)

    def inputs_of(example: Any) -> dict[int, jax.Array]:
        return layer_inputs(wiring, learner.shared, jax.tree.map(lambda leaf: leaf[None], example))

    def gram(rows: jax.Array) -> jax.Array:
        if ctx.problem.objective == LANGUAGE and rows.shape[:2] == batch.labels.shape:
            weights = batch.weight[:, None] * (batch.labels >= 0)
            return jnp.einsum("bp,bpi,bpj->ij", weights / weights.sum(), rows, rows, precision="highest")
        return jnp.einsum("b,bpi,bpj->ij", batch.weight / batch.weight.sum(), rows, rows, precision="highest")

    return jax.tree.map(gram, jax.vmap(inputs_of)(batch.inputs))


def _wiring(learner: Learner, ctx: Context) -> Wiring:
    """Trace the network, to find which of the shared weights are kernels and what they multiply."""
    blank = ctx.problem.blank_batch().replace(task=ctx.task)

    def logits(shared: Params, inputs: Any) -> jax.Array:
        return ctx.forward(blank.replace(inputs=inputs), mode="measure", shared=shared).logits

    return trace_wiring(logits, learner.shared, blank.inputs)
