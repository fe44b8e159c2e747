"""Sparse XdA: contexts that open few units, and the search among many of them."""

import jax
import jax.numpy as jnp

from cl_jax.ops.trees import Scalar


def sparse_xda(z: jax.Array, is_open: jax.Array, gain: jax.Array, bias: jax.Array, eps: float = 1e-5) -> jax.Array:
    """`max(gain * h + bias, 0)` at the open units and 0 elsewhere, where h is the layer norm of the open units alone.

    Args:
        z: `[examples, ..., units]`.
        is_open: 1 or 0, `[units]` or `[examples, units]`.
        gain: in that shape.
        bias: in that shape too.
        eps: added to the variance.

    Returns:
        An array like `z`.
    """
    is_open, gain, bias = (v.reshape(-1, *[1] * (z.ndim - 2), z.shape[-1]) for v in (is_open, gain, bias))
    axes = tuple(range(1, z.ndim))
    share = is_open.mean(axes, keepdims=True)
    centred = is_open * (z - (is_open * z).mean(axes, keepdims=True) / share)
    h = centred * jax.lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) / share + eps)
    return is_open * jax.nn.relu(gain * h + bias)


def least_used(key: jax.Array, uses: jax.Array, count: int, appeal: Scalar = 0.0) -> jax.Array:
    """The units with the lowest `uses - appeal`, with ties broken at random.

    Args:
        key: breaks the ties.
        uses: `[units]`: how many contexts have each open.
        count: how many to choose.
        appeal: `[units]`: how many uses each is excused.

    Returns:
        `[count]` indices, rising.
    """
    order = jax.random.permutation(key, len(uses))
    return jnp.sort(order[jnp.argsort((uses - appeal)[order], stable=True)[:count]])


def opened_count(width: int, share: float) -> int:
    """Layer norm leaves nothing of one unit, and only a sign of two."""
    return min(width, max(4, round(share * width)))


def largest(scores: jax.Array, count: int) -> jax.Array:
    """The places of each row's largest few, in falling order. For so few, `lax.top_k` is slower, and not exported."""
    places = []
    for _ in range(count):
        places.append(scores.argmax(axis=1))
        scores = jnp.where(jnp.arange(scores.shape[1]) == places[-1][:, None], -jnp.inf, scores)
    return jnp.stack(places, axis=1)
