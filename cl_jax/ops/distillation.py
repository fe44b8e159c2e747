"""Keeping a network's outputs near those of its earlier self: LwF, LFL and DER++."""

import chex
import jax
import jax.numpy as jnp

from cl_jax.ops.trees import Scalar


def distillation_loss(
    logits: jax.Array, old_logits: jax.Array, classes: jax.Array, temperature: Scalar, *, among: jax.Array | None = None
) -> jax.Array:
    """Return the cross-entropy between the softened old and new predictions (eq. 3.10 to 3.12).

    It is `-sum softmax(old_logits / T) * log softmax(logits / T)`, over the last axis.

    Args:
        logits: the new network's logits, `[..., outputs]`.
        old_logits: the old network's logits, in the same shape. They get no gradient.
        classes: a mask of the outputs that take part. If it is all false, the loss is 0.
        temperature: T, which softens both predictions.
        among: a mask of further outputs for the new softmax. Their target is 0.

    Returns:
        Each example's loss, `[...]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> logits = jnp.zeros(2)  # Two uniform predictions have a cross-entropy of log 2.
        >>> round(float(ops.distillation_loss(logits, logits, jnp.array([True, True]), temperature=2.0)), 3)
        0.693
    """
    chex.assert_equal_shape([logits, old_logits])

    def soften(values: jax.Array, marked: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(jnp.where(marked, values / temperature, -1e30))

    targets = jnp.exp(soften(jax.lax.stop_gradient(old_logits), classes))
    predictions = soften(logits, classes if among is None else classes | among)
    return -jnp.sum(jnp.where(classes, targets * predictions, 0), axis=-1)


def feature_distance(features: jax.Array, old_features: jax.Array) -> jax.Array:
    """Return `|features - old_features|^2 / 2`, the loss of Less-Forgetting Learning (eq. 3.8).

    Args:
        features: the new network's features, `[examples, features]`.
        old_features: the old network's features, in the same shape. They get no gradient.

    Returns:
        Each example's distance, `[examples]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> ops.feature_distance(jnp.array([[3.0, 4.0]]), jnp.zeros((1, 2))).tolist()
        [12.5]
    """
    chex.assert_equal_shape([features, old_features])
    return jnp.sum((features - jax.lax.stop_gradient(old_features)) ** 2, axis=-1) / 2


def logit_distance(logits: jax.Array, old_logits: jax.Array, classes: jax.Array) -> jax.Array:
    """Return the mean of `(logits - old_logits)^2` over the chosen outputs (Buzzega et al., 2020).

    Args:
        logits: the network's logits, `[examples, outputs]`.
        old_logits: the stored logits, in the same shape.
        classes: a mask of the outputs that count, in that shape or `[outputs]`.

    Returns:
        Each example's distance, `[examples]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> logits, classes = jnp.array([[1.0, 3.0, 9.0]]), jnp.array([True, True, False])
        >>> ops.logit_distance(logits, jnp.zeros((1, 3)), classes).tolist()
        [5.0]
    """
    errors = jnp.where(classes, logits - old_logits, 0) ** 2
    return errors.sum(axis=-1) / jnp.maximum(classes.sum(axis=-1), 1)
