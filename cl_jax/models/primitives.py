"""Convolution, pooling and dropout in the forms that XLA runs fastest."""

from functools import partial

import jax
import jax.numpy as jnp

from cl_jax.models import winograd
from cl_jax.models.fusion import unfused
from cl_jax.ops.noise import hashed_bits

LARGEST_AS_PRODUCT = 5  # The patches of a larger kernel take longer to make than XLA's convolution takes.


def convolve(x: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    """Convolve `[B, H, W, in]` with `[k, k, in, out]`, without padding."""
    if jax.default_backend() == "cpu" and len(kernel) <= LARGEST_AS_PRODUCT:
        use_winograd = stride == 1 and winograd.suits(x, kernel)
        return winograd.convolve(x, kernel) if use_winograd else convolve_as_product(x, kernel, stride)
    return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def convolve_padded(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    margin = len(kernel) // 2
    if jax.default_backend() == "cpu" and stride == 1 and winograd.suits(x, kernel, margin):
        return winograd.convolve(x, kernel, margin)
    return convolve(jnp.pad(x, ((0, 0), (margin, margin), (margin, margin), (0, 0))), kernel, stride)


def convolve_as_product(x: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    """Multiply the image's patches by the kernel. XLA's own CPU convolution is over ten times slower inside a loop."""
    patches = image_patches(x, len(kernel), stride)
    product = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
    return product.reshape(*patches.shape[:3], -1)


def image_patches(x: jax.Array, size: int, stride: int = 1) -> jax.Array:
    """Return each window of `[B, H, W, channels]`, flattened along the last axis."""
    for axis in (2, 1):
        span = x.shape[axis] - size + 1
        x = jnp.concatenate([jax.lax.slice_in_dim(x, i, i + span, stride, axis) for i in range(size)], axis=-1)
    return x


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def dropout_and_pool(key: jax.Array, x: jax.Array, rate: float) -> jax.Array:
    """Apply dropout, and then 2x2 max-pooling that drops an odd last row or column.

    The backward pass reads one byte a window, and never recomputes the mask: a window whose maximum is 0 holds only
    units that were dropped or inactive, and passes no gradient.
    """
    return _pool_forward(key, x, rate)[0]


def _pool_forward(key: jax.Array, x: jax.Array, rate: float) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    def pool() -> tuple[jax.Array, jax.Array]:
        kept = dropout(key, x, rate) if rate else x
        ends = (x.shape[0], x.shape[1] // 2 * 2, x.shape[2] // 2 * 2, x.shape[3])
        a, b, c, d = (jax.lax.slice(kept, (0, i, j, 0), ends, (1, 2, 2, 1)) for i in range(2) for j in range(2))
        pooled = jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))
        winner = jnp.where(a == pooled, 0, jnp.where(b == pooled, 1, jnp.where(c == pooled, 2, 3)))
        return pooled, jnp.where(pooled == 0, -1, winner).astype(jnp.int8)

    pooled, winner = unfused(pool, jax.random.key_data(key)[0]) if rate and jax.default_backend() == "cpu" else pool()
    return pooled, (winner, x[:0])  # The empty slice carries the input's shape.


def _pool_backward(rate: float, saved: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple[None, jax.Array]:
    winner, like = saved
    batch, height, width, channels = cotangent.shape
    corners = jnp.arange(4, dtype=jnp.int8).reshape(2, 1, 2, 1)
    windows = jnp.where(winner[:, :, None, :, None] == corners, (cotangent / (1 - rate))[:, :, None, :, None], 0)
    odd_edges = ((0, 0), (0, like.shape[1] % 2), (0, like.shape[2] % 2), (0, 0))
    return None, jnp.pad(windows.reshape(batch, 2 * height, 2 * width, channels), odd_edges)


dropout_and_pool.defvjp(_pool_forward, _pool_backward)


def dropout(key: jax.Array, x: jax.Array, rate: float) -> jax.Array:
    """Drop elements by a hash of their position, which is several times cheaper than `random.bernoulli`.

    An example's mask does not depend on the padding after it, and so not on the number of devices.
    """
    return jnp.where(hashed_bits(key, x.shape) >= jnp.uint32(rate * 2**32), x * (1 / (1 - rate)), 0)
