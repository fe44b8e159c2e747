"""The Fisher pass that EWC and mode-IMM share."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from cl_jax import ops
from cl_jax.config.setting import setting
from cl_jax.core.objectives import LANGUAGE, token_cross_entropy
from cl_jax.core.values import Batch, Context, Learner, Problem
from cl_jax.errors import InputError
from cl_jax.ops.fisher import Labels
from cl_jax.ops.trees import Params

LABELS = setting("sampled", "which labels the Fisher is computed with", ("exact", "sampled", "empirical"))
BATCHES = setting(0, "number of batches to estimate the Fisher on; 0 uses all", "[0, 1e9]")


def check_likelihood(name: str, problem: Problem, labels: Labels) -> None:
    """Refuse a `problem` on which the method of that `name` cannot take a Fisher information."""
    if problem.objective == LANGUAGE and labels == "exact":
        raise InputError(f"{name} cannot sum over a whole vocabulary at each token: use sampled or empirical labels")
    if problem.objective.likelihood is None:
        raise InputError(f"{name} takes a Fisher information, so its objective needs a likelihood")


def batch_fisher(learner: Learner, batch: Batch, ctx: Context, labels: Labels) -> Params:
    """Return the Fisher diagonal of the shared weights on one batch, with dropout off."""
    likelihood = ctx.problem.objective.likelihood
    targets = batch.labels
    scale = jnp.ones(())
    if ctx.problem.objective == LANGUAGE:
        likelihood = _text_likelihood
        # A text's log-likelihood is a sum over its tokens, while the loss is their mean.
        scale = 1 / batch.mean_length().clip(1e-6)
        if labels == "sampled":
            sampled = jax.random.categorical(ctx.key, ctx.forward(batch).logits)
            targets = jnp.where(targets >= 0, sampled, targets)

    def outputs(shared: Params, inputs: Params) -> jax.Array:
        """Run one example. Its labels are placeholders, because the outputs do not depend on them."""
        placeholders = jax.tree.map(lambda leaf: leaf[:1], batch.labels)
        example = Batch(inputs, placeholders, batch.task, batch.weight[:1])
        return ctx.forward(example, shared=shared).logits

    apply_fn = outputs
    shapes = jax.eval_shape(outputs, learner.shared, jax.tree.map(lambda leaf: leaf[:1], batch.inputs))
    if not isinstance(shapes, jax.ShapeDtypeStruct):
        apply_fn, likelihood = _with_flat_outputs(outputs, likelihood, shapes)
    fisher = ops.fisher_diagonal(
        apply_fn,
        learner.shared,
        batch.inputs,
        labels="empirical" if callable(likelihood) else labels,
        likelihood=likelihood,
        targets=targets,
        key=ctx.key,
        weights=batch.weight,
        batch_size=len(batch.weight),
    )
    return optax.tree.scale(scale, fisher)


def _with_flat_outputs(apply_fn: Any, likelihood: Any, shapes: Any) -> tuple[Any, Any]:
    """Return both functions for a model whose outputs, a pytree of these `shapes` for one example, lie in one row."""
    _, unravel = ravel_pytree(jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes))

    def as_row(shared: Params, inputs: Params) -> jax.Array:
        return ravel_pytree(apply_fn(shared, inputs))[0][None]

    def of_row(row: jax.Array, targets: Any) -> jax.Array:
        return jnp.sum(likelihood(unravel(row), jax.tree.map(lambda target: target[None], targets)))

    return as_row, jax.vmap(of_row)


def _text_likelihood(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return -token_cross_entropy(logits, targets).sum(axis=1)
