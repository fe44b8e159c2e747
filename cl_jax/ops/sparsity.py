"""Sparse XdA: contexts that open few units, and the search among many of them."""

import jax
import jax.numpy as jnp

from cl_jax.ops.gating import normalised_axes
from cl_jax.ops.trees import Scalar


def sparse_xda(
    z: jax.Array, is_open: jax.Array, gain: jax.Array, bias: jax.Array, eps: float = 1e-5, *, per_step: bool = True
) -> jax.Array:
    """Normalise the open units alone, and silence the others.

    An open unit gives `max(gain * h + bias, 0)`, where h is the layer norm over the open units.

    Args:
        z: the pre-activations, `[examples, ..., units]`.
        is_open: 1 at the open units and 0 elsewhere, `[units]` or `[examples, units]`.
        gain: each unit's gain, like `is_open`.
        bias: each unit's bias, like `is_open`.
        eps: a constant added to the variance.
        per_step: whether each step of a sequence is normalised alone, as in `layer_norm`.

    Returns:
        An array like `z`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> z, is_open = jnp.array([[2.0, 6.0, 100.0]]), jnp.array([1.0, 1.0, 0.0])
        >>> [round(h, 3) for h in ops.sparse_xda(z, is_open, gain=jnp.ones(3), bias=jnp.zeros(3))[0].tolist()]
        [0.0, 1.0, 0.0]
    """
    is_open, gain, bias = (v.reshape(-1, *[1] * (z.ndim - 2), z.shape[-1]) for v in (is_open, gain, bias))
    axes = normalised_axes(z.ndim, per_step)
    share = is_open.mean(axes, keepdims=True)
    centred = is_open * (z - (is_open * z).mean(axes, keepdims=True) / share)
    h = centred * jax.lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) / share + eps)
    return is_open * jax.nn.relu(gain * h + bias)


def least_used(key: jax.Array, uses: jax.Array, count: int, appeal: Scalar = 0.0) -> jax.Array:
    """Choose the units with the lowest `uses - appeal`, and break ties at random.

    Args:
        key: the random key that breaks ties.
        uses: how many contexts have opened each unit, `[units]`.
        count: how many units to choose.
        appeal: a bonus that is subtracted from each unit's uses, `[units]`.

    Returns:
        The indices of the units in rising order, `[count]`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from cl_jax import ops
        >>> ops.least_used(jax.random.key(0), uses=jnp.array([2, 0, 3, 1]), count=2).tolist()
        [1, 3]
    """
    order = jax.random.permutation(key, len(uses))
    return jnp.sort(order[jnp.argsort((uses - appeal)[order], stable=True)[:count]])


def opened_count(width: int, share: float) -> int:
    """Return how many units a context opens. It is at least 4, because layer norm leaves little of fewer."""
    return min(width, max(4, round(share * width)))


def largest(scores: jax.Array, count: int) -> jax.Array:
    """Return the indices of each row's `count` largest scores, in falling order.

    For so few, `lax.top_k` is slower, and the ONNX export lacks it.
    """
    places = []
    for _ in range(count):
        places.append(scores.argmax(axis=1))
        scores = jnp.where(jnp.arange(scores.shape[1]) == places[-1][:, None], -jnp.inf, scores)
    return jnp.stack(places, axis=1)
