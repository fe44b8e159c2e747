"""A 3×3 convolution in a quarter of the multiplications (Lavin and Gray, 2016).

Each 6×6 tile and the kernel are taken as polynomials, and evaluated at six points an axis. There they multiply point by
point, which over the channels is 36 matrix products. The rounding error is about 1e-6 of the outputs' size.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.models.fusion import unfused

POINTS = (0, 0.6, -0.6, 1.5, -1.5)  # The sixth point is infinity.
SIDE, TILE, STEP = 3, 6, 4
FEWEST_CHANNELS, FEWEST_TILES = 16, 16


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(POINTS, terms, increasing=True), np.eye(terms)[-1]])


# The first two transform one axis. The kernel's transforms both, and puts the width's point first, as the tiles do.
OF_INPUTS, OF_OUTPUTS = np.linalg.inv(_evaluation(TILE)).T, _evaluation(STEP)
OF_KERNEL = np.einsum("ah,bw->bahw", *[_evaluation(SIDE)] * 2).reshape(TILE**2, -1).astype(np.float32)


def suits(x: jax.Array, kernel: jax.Array, margin: int = 0) -> bool:
    """Return whether the transforms cost less than they save.

    A single example never suits, because under `vmap` it may be many, each with a gradient of its own.
    """
    count = x.shape[0]
    if not isinstance(count, int) or count == 1 or len(kernel) != SIDE or x.dtype != jnp.float32:
        return False
    rows, columns = (_tiles(side + 2 * margin - SIDE + 1) for side in x.shape[1:3])
    return min(kernel.shape[2:]) >= FEWEST_CHANNELS and count * rows * columns >= FEWEST_TILES


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve(x: jax.Array, kernel: jax.Array, margin: int = 0) -> jax.Array:
    """Convolve `[B, H, W, in]`, padded by a `margin` of zeros, with `[3, 3, in, out]`."""
    return _forward(x, kernel, margin)[0]


@partial(jax.jit, static_argnums=2)  # Layers of one shape are then traced once.
def _forward(x: jax.Array, kernel: jax.Array, margin: int) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    height, width = (side + 2 * margin - SIDE + 1 for side in x.shape[1:3])
    word, rows, columns = kernel[0, 0, 0, 0], _tiles(height), _tiles(width)
    tiles = _at_points(OF_INPUTS, x, margin, word)
    kernel = (OF_KERNEL @ kernel.reshape(SIDE**2, -1)).reshape(TILE**2, *kernel.shape[2:])
    products = (tiles @ kernel).reshape(TILE, TILE, len(x), rows, columns, -1)
    down = unfused(lambda: _combined(OF_OUTPUTS.T, jnp.unstack(products, axis=1), axis=3), word)
    outputs = unfused(lambda: _combined(OF_OUTPUTS.T, jnp.unstack(down), axis=4), word)
    return outputs.reshape(len(x), rows * STEP, columns * STEP, -1)[:, :height, :width], (tiles, kernel)


@partial(jax.jit, static_argnums=0)
def _backward(margin: int, saved: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Take the forward pass's steps backwards. JAX's own derivative of them pads and sums far more."""
    (tiles, kernel), (count, height, width, _) = saved, cotangent.shape
    word, rows, columns, channels = kernel[0, 0, 0], _tiles(height), _tiles(width), kernel.shape[1]
    of_products = _at_points(OF_OUTPUTS, cotangent, 0, word)
    of_kernel = OF_KERNEL.T @ (tiles.mT @ of_products).reshape(TILE**2, -1)
    of_tiles = (of_products @ kernel.mT).reshape(TILE, TILE, count, rows, -1)
    down = unfused(lambda: _overlapped(_combined(OF_INPUTS.T, jnp.unstack(of_tiles, axis=1), axis=3)), word)
    down = down.reshape(TILE, count, -1, columns, channels)
    of_input = unfused(lambda: _overlapped(_combined(OF_INPUTS.T, jnp.unstack(down), axis=3)), word)
    bottom, right = (side + SIDE - 1 - margin for side in (height, width))
    of_input = of_input.reshape(count, (rows + 1) * STEP, -1, channels)[:, margin:bottom, margin:right]
    return of_input, of_kernel.reshape(SIDE, SIDE, *kernel.shape[1:])


convolve.defvjp(_forward, _backward)


def _at_points(transform: np.ndarray, x: jax.Array, margin: int, word: jax.Array) -> jax.Array:
    """Transform the tiles that begin at every fourth pixel, into `[36, tiles, channels]`.

    Each axis is a pass of its own. Fused, the first would be repeated for every term of the second.
    """
    size = transform.shape[1]
    edges = [(margin, margin + (size - side - 2 * margin) % STEP) for side in x.shape[1:3]]
    padded = unfused(lambda: jnp.pad(x, ((0, 0), *edges, (0, 0))), word) if np.any(edges) else x

    def along_third_axis(x: jax.Array) -> jax.Array:
        return _combined(transform, [x[:, :, i : x.shape[2] - size + i + 1 : STEP] for i in range(size)], axis=1)

    across = unfused(lambda: along_third_axis(padded), word)
    down = unfused(lambda: along_third_axis(across.reshape(*across.shape[:3], -1).swapaxes(0, 1)), word)
    return down.reshape(TILE**2, -1, x.shape[-1])


def _combined(matrix: np.ndarray, parts: Sequence[jax.Array], axis: int) -> jax.Array:
    """Return `matrix @ parts` along a new axis. As a plain sum, XLA does it in one pass with the slicing."""
    columns = matrix.T.astype(np.float32).reshape(len(parts), -1, *[1] * (parts[0].ndim - axis))
    first, *others = (jnp.expand_dims(part, axis) * column for part, column in zip(parts, columns, strict=True))
    return sum(others, first)


def _overlapped(pixels: jax.Array) -> jax.Array:
    """Add each tile's last two pixels to the next tile's first, in `[:, :, tiles, pixels, :]`."""
    own = jnp.pad(pixels[:, :, :, :STEP], ((0, 0), (0, 0), (0, 1), (0, 0), (0, 0)))
    return own + jnp.pad(pixels[:, :, :, STEP:], ((0, 0), (0, 0), (1, 0), (0, 2 * STEP - TILE), (0, 0)))


def _tiles(outputs: int) -> int:
    return -(-outputs // STEP)
