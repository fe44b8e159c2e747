"""Convolution, pooling and dropout in the forms that XLA runs fastest.

On a CPU, a 3×3 convolution takes Winograd's form, which needs a quarter of the multiplications (Lavin and Gray, 2016).
Each 6×6 tile and the kernel are taken as polynomials, and evaluated at six points an axis. There they multiply point by
point, which over the channels is 36 matrix products. The rounding error is about 1e-6 of the outputs' size.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.ops.plasticity import hashed_bits

LARGEST_AS_PRODUCT = 5  # The patches of a larger kernel take longer to make than XLA's convolution takes.

WINOGRAD_POINTS = (0, 0.6, -0.6, 1.5, -1.5)  # The sixth point is infinity.
KERNEL_SIDE = 3
TILE_SIDE = 6
TILE_STEP = 4  # Tiles begin this far apart, and each gives this many outputs an axis.
FEWEST_CHANNELS = 16
FEWEST_TILES = 16


def unfused(compute: Callable[[], Any], traced: jax.Array) -> Any:
    """Return `compute()`, and keep XLA from repeating it inside each of its consumers, as it does despite a barrier.

    XLA cannot fuse across a conditional. This one's condition is always true, but XLA cannot tell that, because it
    depends on `traced`, which is any 32-bit scalar.
    """

    def zeros() -> Any:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(compute))

    always = (jax.lax.bitcast_convert_type(traced, jnp.uint32) | 1) > 0
    return jax.lax.cond(always, compute, zeros)


def dropout(key: jax.Array, x: jax.Array, rate: float) -> jax.Array:
    """Drop elements by a hash of their position, which is several times cheaper than `random.bernoulli`.

    An example's mask does not depend on the padding after it, and so not on the number of devices.
    """
    is_kept = hashed_bits(key, x.shape) >= jnp.uint32(rate * 2**32)
    return jnp.where(is_kept, x * (1 / (1 - rate)), 0)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def dropout_and_pool(key: jax.Array, x: jax.Array, rate: float) -> jax.Array:
    """Apply dropout, and then 2x2 max-pooling that drops an odd last row or column.

    The backward pass reads one byte a window, and never recomputes the mask: a window whose maximum is 0 holds only
    units that were dropped or inactive, and passes no gradient.
    """
    return _pool_forward(key, x, rate)[0]


def _pool_forward(key: jax.Array, x: jax.Array, rate: float) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Return the pooled values, and save which corner won each window, or -1 if none did."""

    def pool() -> tuple[jax.Array, jax.Array]:
        kept = dropout(key, x, rate) if rate else x
        count, height, width, channels = x.shape
        ends = (count, height // 2 * 2, width // 2 * 2, channels)
        offsets = ((0, 0), (0, 1), (1, 0), (1, 1))
        a, b, c, d = (jax.lax.slice(kept, (0, row, column, 0), ends, (1, 2, 2, 1)) for row, column in offsets)
        pooled = jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))
        winner = jnp.where(a == pooled, 0, jnp.where(b == pooled, 1, jnp.where(c == pooled, 2, 3)))
        return pooled, jnp.where(pooled == 0, -1, winner).astype(jnp.int8)

    if rate and jax.default_backend() == "cpu":
        pooled, winner = unfused(pool, jax.random.key_data(key)[0])
    else:
        pooled, winner = pool()
    return pooled, (winner, x[:0])  # The empty slice carries the input's shape.


def _pool_backward(rate: float, saved: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple[None, jax.Array]:
    winner, empty_input = saved
    count, height, width, channels = cotangent.shape
    corners = jnp.arange(4, dtype=jnp.int8).reshape(2, 1, 2, 1)
    has_won = winner[:, :, None, :, None] == corners
    windows = jnp.where(has_won, (cotangent / (1 - rate))[:, :, None, :, None], 0)
    odd_edges = ((0, 0), (0, empty_input.shape[1] % 2), (0, empty_input.shape[2] % 2), (0, 0))
    return None, jnp.pad(windows.reshape(count, 2 * height, 2 * width, channels), odd_edges)


dropout_and_pool.defvjp(_pool_forward, _pool_backward)


def convolve(x: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    """Convolve `[B, H, W, in]` with `[k, k, in, out]`, without padding."""
    if jax.default_backend() != "cpu" or len(kernel) > LARGEST_AS_PRODUCT:
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (stride, stride), "VALID", dimension_numbers=layout)
    if stride == 1 and suits_winograd(x, kernel):
        return convolve_by_winograd(x, kernel)
    return convolve_as_product(x, kernel, stride)


def convolve_padded(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Convolve with the margin of zeros that keeps the size at a stride of 1."""
    margin = len(kernel) // 2
    if jax.default_backend() == "cpu" and stride == 1 and suits_winograd(x, kernel, margin):
        return convolve_by_winograd(x, kernel, margin)
    return convolve(jnp.pad(x, ((0, 0), (margin, margin), (margin, margin), (0, 0))), kernel, stride)


def convolve_as_product(x: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    """Multiply the image's patches by the kernel. XLA's own CPU convolution is over ten times slower inside a loop."""
    side = len(kernel)
    patches = x
    for axis in (2, 1):
        span = patches.shape[axis] - side + 1
        shifted = [jax.lax.slice_in_dim(patches, offset, offset + span, stride, axis) for offset in range(side)]
        patches = jnp.concatenate(shifted, axis=-1)
    product = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
    return product.reshape(*patches.shape[:3], -1)


def _evaluation_matrix(terms: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial of so many terms at the six points."""
    return np.vstack([np.vander(WINOGRAD_POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _kernel_transform() -> np.ndarray:
    """Return the matrix that transforms both axes of a kernel. The width's point comes first, as in the tiles."""
    one_axis = _evaluation_matrix(KERNEL_SIDE)
    return np.einsum("ah,bw->bahw", one_axis, one_axis).reshape(TILE_SIDE**2, -1).astype(np.float32)


INPUT_TRANSFORM = np.linalg.inv(_evaluation_matrix(TILE_SIDE)).T
OUTPUT_TRANSFORM = _evaluation_matrix(TILE_STEP)
KERNEL_TRANSFORM = _kernel_transform()


def suits_winograd(x: jax.Array, kernel: jax.Array, margin: int = 0) -> bool:
    """Return whether Winograd's transforms cost less than they save.

    A single example never suits, because under `vmap` it may be many, each with a gradient of its own.
    """
    count = x.shape[0]
    if not isinstance(count, int) or count == 1 or len(kernel) != KERNEL_SIDE or x.dtype != jnp.float32:
        return False
    height, width = _output_size(x, margin)
    tiles = count * _count_tiles(height) * _count_tiles(width)
    return min(kernel.shape[2:]) >= FEWEST_CHANNELS and tiles >= FEWEST_TILES


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve_by_winograd(x: jax.Array, kernel: jax.Array, margin: int = 0) -> jax.Array:
    """Convolve `[B, H, W, in]`, padded by a `margin` of zeros, with `[3, 3, in, out]`."""
    return _winograd_forward(x, kernel, margin)[0]


@partial(jax.jit, static_argnums=2)  # Layers of one shape are then traced once.
def _winograd_forward(x: jax.Array, kernel: jax.Array, margin: int) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Return the outputs, and save the transformed tiles and kernel."""
    height, width = _output_size(x, margin)
    rows = _count_tiles(height)
    columns = _count_tiles(width)
    traced = kernel[0, 0, 0, 0]

    tiles = _transform_tiles(INPUT_TRANSFORM, x, margin, traced)
    kernel = (KERNEL_TRANSFORM @ kernel.reshape(KERNEL_SIDE**2, -1)).reshape(TILE_SIDE**2, *kernel.shape[2:])
    products = (tiles @ kernel).reshape(TILE_SIDE, TILE_SIDE, len(x), rows, columns, -1)

    by_row = unfused(lambda: _combine(OUTPUT_TRANSFORM.T, jnp.unstack(products, axis=1), axis=3), traced)
    outputs = unfused(lambda: _combine(OUTPUT_TRANSFORM.T, jnp.unstack(by_row), axis=4), traced)
    outputs = outputs.reshape(len(x), rows * TILE_STEP, columns * TILE_STEP, -1)
    return outputs[:, :height, :width], (tiles, kernel)


@partial(jax.jit, static_argnums=0)
def _winograd_backward(
    margin: int, saved: tuple[jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Take the forward pass's steps backwards. JAX's own derivative of them pads and sums far more."""
    tiles, kernel = saved
    count, height, width, _ = cotangent.shape
    rows = _count_tiles(height)
    columns = _count_tiles(width)
    channels = kernel.shape[1]
    traced = kernel[0, 0, 0]

    products_grad = _transform_tiles(OUTPUT_TRANSFORM, cotangent, 0, traced)
    kernel_grad = KERNEL_TRANSFORM.T @ (tiles.mT @ products_grad).reshape(TILE_SIDE**2, -1)
    tiles_grad = (products_grad @ kernel.mT).reshape(TILE_SIDE, TILE_SIDE, count, rows, -1)

    def to_pixels(points: Sequence[jax.Array]) -> jax.Array:
        return _add_overlaps(_combine(INPUT_TRANSFORM.T, points, axis=3))

    by_row = unfused(lambda: to_pixels(jnp.unstack(tiles_grad, axis=1)), traced)
    by_row = by_row.reshape(TILE_SIDE, count, -1, columns, channels)
    padded_grad = unfused(lambda: to_pixels(jnp.unstack(by_row)), traced)
    padded_grad = padded_grad.reshape(count, (rows + 1) * TILE_STEP, -1, channels)

    bottom = height + KERNEL_SIDE - 1 - margin
    right = width + KERNEL_SIDE - 1 - margin
    return padded_grad[:, margin:bottom, margin:right], kernel_grad.reshape(KERNEL_SIDE, KERNEL_SIDE, *kernel.shape[1:])


convolve_by_winograd.defvjp(_winograd_forward, _winograd_backward)


def _transform_tiles(transform: np.ndarray, x: jax.Array, margin: int, traced: jax.Array) -> jax.Array:
    """Transform the tiles that begin at every fourth pixel, into `[36, tiles, channels]`.

    Each axis is a pass of its own. Fused, the first would be repeated for every term of the second.
    """
    size = transform.shape[1]
    edges = [(margin, margin + (size - side - 2 * margin) % TILE_STEP) for side in x.shape[1:3]]
    padded = unfused(lambda: jnp.pad(x, ((0, 0), *edges, (0, 0))), traced) if np.any(edges) else x

    def along_third_axis(values: jax.Array) -> jax.Array:
        span = values.shape[2] - size + 1
        pixels = [values[:, :, offset : offset + span : TILE_STEP] for offset in range(size)]
        return _combine(transform, pixels, axis=1)

    across = unfused(lambda: along_third_axis(padded), traced)
    down = unfused(lambda: along_third_axis(across.reshape(*across.shape[:3], -1).swapaxes(0, 1)), traced)
    return down.reshape(TILE_SIDE**2, -1, x.shape[-1])


def _combine(matrix: np.ndarray, parts: Sequence[jax.Array], axis: int) -> jax.Array:
    """Return `matrix @ parts` along a new axis. As a plain sum, XLA does it in one pass with the slicing."""
    later_axes = [1] * (parts[0].ndim - axis)
    columns = matrix.T.astype(np.float32).reshape(len(parts), -1, *later_axes)
    terms = [jnp.expand_dims(part, axis) * column for part, column in zip(parts, columns, strict=True)]
    return sum(terms[1:], start=terms[0])


def _add_overlaps(pixels: jax.Array) -> jax.Array:
    """Add each tile's last two pixels to the next tile's first, in `[:, :, tiles, pixels, :]`."""
    first_pixels = jnp.pad(pixels[:, :, :, :TILE_STEP], ((0, 0), (0, 0), (0, 1), (0, 0), (0, 0)))
    last_pixels = jnp.pad(pixels[:, :, :, TILE_STEP:], ((0, 0), (0, 0), (1, 0), (0, 2 * TILE_STEP - TILE_SIDE), (0, 0)))
    return first_pixels + last_pixels


def _output_size(x: jax.Array, margin: int) -> tuple[int, int]:
    growth = 2 * margin - KERNEL_SIDE + 1
    return x.shape[1] + growth, x.shape[2] + growth


def _count_tiles(outputs: int) -> int:
    return math.ceil(outputs / TILE_STEP)
