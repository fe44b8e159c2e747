"""Fixed filters that are whitened patches of the data itself (Coates et al., 2011; Thiry et al., 2021)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.models.fusion import unfused

SIDE, FILTERS, GRID, DRAWN = 6, 256, 3, 50_000
CONTRAST_FLOOR, EIGENVALUE_FLOOR, THRESHOLD = 10, 0.1, 0.5


# A patch's variance is a small difference of large sums, which TF32 or bfloat16 products would make negative.
@jax.default_matmul_precision("highest")
def pooled_responses(
    pixels: jax.Array, weight: jax.Array, bias: jax.Array, product: Callable[..., jax.Array] = jnp.matmul
) -> jax.Array:
    """Return the features of square images on a scale of 0 to 255, `[examples, 2 * GRID**2 * FILTERS]`."""
    count, cell = pixels.shape[0], (pixels.shape[1] - SIDE + 1) // GRID
    side = GRID * cell
    # Centring keeps the squares small.
    centred = (pixels - pixels.mean(axis=(1, 2, 3), keepdims=True))[:, : side + SIDE - 1]
    rows = unfused(lambda: jnp.concatenate([centred[:, :, j : j + side] for j in range(SIDE)], axis=-1), bias[0])
    patches = jnp.concatenate([rows[:, i : i + side] for i in range(SIDE)], axis=-1).reshape(count, side**2, -1)
    # Each patch's normalisation is moved out of the patches, into the filters and their products.
    average = jnp.full(patches.shape[-1], 1 / patches.shape[-1])
    contrast = jax.lax.rsqrt(patches**2 @ average - (patches @ average) ** 2 + CONTRAST_FLOOR)
    z = product(patches, (weight - weight.mean(axis=1, keepdims=True)).T) * contrast[..., None] + bias
    pooling = np.kron(*[np.eye(GRID, dtype=np.float32).repeat(cell, axis=1) / cell] * 2)
    means = [jnp.broadcast_to(pooling, (count, *pooling.shape)) @ jax.nn.relu(sign * z - THRESHOLD) for sign in (1, -1)]
    return jnp.sqrt(jnp.concatenate(means, axis=-1)).reshape(count, -1)


@jax.default_matmul_precision("highest")
def whitened_filters(patches: Any) -> tuple[Any, Any]:
    """Return the weight and bias of a dense layer that whitens a patch, and multiplies it with each filter.

    The whitening is fitted to the flat `patches`, a NumPy or JAX array, and the first of them become the filters.
    """
    xp, centred = patches.__array_namespace__(), patches - patches.mean(axis=-1, keepdims=True)
    patches = centred / ((centred**2).mean(axis=-1, keepdims=True) + CONTRAST_FLOOR) ** 0.5
    mean, (variances, axes) = patches.mean(axis=0), xp.linalg.eigh(xp.cov(patches.T))
    whitening = axes / xp.sqrt(variances + EIGENVALUE_FLOOR) @ axes.T
    filters = (patches[:FILTERS] - mean) @ whitening
    weight = filters / xp.linalg.norm(filters, axis=1, keepdims=True).clip(1e-9) @ whitening
    return weight, -weight @ mean
