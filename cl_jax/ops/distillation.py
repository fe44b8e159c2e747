"""Keeping a network's outputs near those of its earlier self: LwF, LFL and DER++."""

import chex
import jax
import jax.numpy as jnp

from cl_jax.ops.trees import Scalar


def distillation_loss(
    logits: jax.Array, old_logits: jax.Array, classes: jax.Array, temperature: Scalar, *, among: jax.Array | None = None
) -> jax.Array:
    """`-sum softmax(old_logits / T) * log softmax(logits / T)`, over the last axis (eq. 3.10 to 3.12).

    Args:
        logits: `[..., outputs]`.
        old_logits: the same shape; they get no gradient.
        classes: marks the outputs that take part; with none marked the loss is 0.
        temperature: T.
        among: widens the new softmax to more outputs, whose target is 0.

    Returns:
        `[...]`, one loss an example.
    """
    chex.assert_equal_shape([logits, old_logits])

    def soften(values: jax.Array, marked: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(jnp.where(marked, values / temperature, -1e30))

    targets = jnp.exp(soften(jax.lax.stop_gradient(old_logits), classes))
    predictions = soften(logits, classes if among is None else classes | among)
    return -jnp.sum(jnp.where(classes, targets * predictions, 0), axis=-1)


def feature_distance(features: jax.Array, old_features: jax.Array) -> jax.Array:
    """`|features - old_features|^2 / 2` (eq. 3.8).

    Args:
        features: `[examples, features]`.
        old_features: the same shape; they get no gradient.

    Returns:
        `[examples]`.
    """
    chex.assert_equal_shape([features, old_features])
    return jnp.sum((features - jax.lax.stop_gradient(old_features)) ** 2, axis=-1) / 2


def logit_distance(logits: jax.Array, old_logits: jax.Array, classes: jax.Array) -> jax.Array:
    """The mean of `(logits - old_logits)^2` over the marked outputs (Buzzega et al., 2020).

    Args:
        logits: `[examples, outputs]`.
        old_logits: the same shape.
        classes: marks the outputs that count, in that shape or `[outputs]`.

    Returns:
        `[examples]`.
    """
    errors = jnp.where(classes, logits - old_logits, 0) ** 2
    return errors.sum(axis=-1) / jnp.maximum(classes.sum(axis=-1), 1)
