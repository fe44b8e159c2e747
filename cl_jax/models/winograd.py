"""A 3×3 convolution in a quarter of the multiplications (Lavin and Gray, 2016).

Each 6×6 tile and the kernel are taken as polynomials, and evaluated at six points an axis. There they multiply point by
point, which over the channels is 36 matrix products. The rounding error is about 1e-6 of the outputs' size.
"""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.models.fusion import unfused

POINTS = (0, 0.6, -0.6, 1.5, -1.5)  # The sixth point is infinity.
SIDE, TILE, STEP = 3, 6, 4
FEWEST_CHANNELS = 16


def suits(x: jax.Array, kernel: jax.Array, margin: int = 0) -> bool:
    """Return whether the transforms cost less than they save.

    A single example never suits, because under `vmap` it may be many, each with a gradient of its own.
    """
    count = x.shape[0]
    if not isinstance(count, int) or count == 1 or len(kernel) != SIDE or x.dtype != jnp.float32:
        return False
    tiles = count * _tiles(x.shape[1] + 2 * margin) * _tiles(x.shape[2] + 2 * margin)
    return min(kernel.shape[2:]) >= FEWEST_CHANNELS and 2 * tiles >= kernel.shape[3]


def convolve(x: jax.Array, kernel: jax.Array, margin: int = 0) -> jax.Array:
    """Convolve `[B, H, W, in]`, padded by a `margin` of zeros, with `[3, 3, in, out]`."""
    count, height, width, channels = np.add(x.shape, (0, 2 * margin, 2 * margin, 0)).tolist()
    (of_tile, of_kernel, to_outputs), rows, columns = _transforms(), _tiles(height), _tiles(width)
    edges = [(margin, tiles * STEP + SIDE - 1 - side + margin) for tiles, side in ((rows, height), (columns, width))]
    if np.any(edges):  # A gather would pad one value at a time.
        x = unfused(partial(jnp.pad, x, ((0, 0), *edges, (0, 0))), jax.lax.stop_gradient(kernel[0, 0, 0, 0]))
    down, across = (np.arange(TILE)[:, None] + STEP * np.arange(tiles) for tiles in (rows, columns))
    pixels = down[:, None, None, :, None] * x.shape[2] + across[:, None, None, :]
    places = (pixels + x.shape[1] * x.shape[2] * np.arange(count)[:, None, None]).astype(np.int32)
    tiles = x.reshape(-1, channels).at[places.ravel()].get(mode="promise_in_bounds").reshape(TILE**2, -1)
    at_points = (of_tile @ tiles).reshape(TILE**2, -1, channels)
    products = at_points @ (of_kernel @ kernel.reshape(SIDE**2, -1)).reshape(TILE**2, channels, -1)
    outputs = (to_outputs @ products.reshape(TILE**2, -1)).reshape(STEP, STEP, count, rows, columns, -1)
    outputs = outputs.transpose(2, 3, 0, 4, 1, 5).reshape(count, rows * STEP, columns * STEP, -1)
    return outputs[:, : height - SIDE + 1, : width - SIDE + 1]


def _tiles(length: int) -> int:
    return -(-(length - SIDE + 1) // STEP)


@cache
def _transforms() -> list[np.ndarray]:
    """Return the transforms of the tile, the kernel and the products, each for both axes at once."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS, terms, increasing=True), np.eye(terms)[-1]])

    one_axis = np.linalg.inv(evaluation(TILE)).T, evaluation(SIDE), evaluation(STEP).T
    return [np.kron(matrix, matrix).astype(np.float32) for matrix in one_axis]
