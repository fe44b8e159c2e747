"""Fixed filters that are whitened patches of the data itself (Coates et al., 2011; Thiry et al., 2021)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.models.primitives import unfused

SIDE = 6  # A patch has this many pixels a side.
DRAWN = 50_000  # The whitening is fitted to this many patches.
FILTERS = 256
GRID = 3  # The responses are pooled in this many cells a side.
CONTRAST_FLOOR = 10
EIGENVALUE_FLOOR = 0.1
THRESHOLD = 0.5


# A patch's variance is a small difference of large sums, which TF32 or bfloat16 products would make negative.
@jax.default_matmul_precision("highest")
def pooled_responses(
    pixels: jax.Array, weight: jax.Array, bias: jax.Array, matmul: Callable[..., jax.Array] = jnp.matmul
) -> jax.Array:
    """Return the features of square images on a scale of 0 to 255, `[examples, 2 * GRID**2 * FILTERS]`."""
    count = pixels.shape[0]
    cell = (pixels.shape[1] - SIDE + 1) // GRID
    span = GRID * cell  # Patches begin at this many places a side.

    centred = pixels - pixels.mean(axis=(1, 2, 3), keepdims=True)  # Centring keeps the squares small.
    centred = centred[:, : span + SIDE - 1]
    rows = unfused(lambda: jnp.concatenate([centred[:, :, j : j + span] for j in range(SIDE)], axis=-1), bias[0])
    patches = jnp.concatenate([rows[:, i : i + span] for i in range(SIDE)], axis=-1).reshape(count, span**2, -1)

    # Each patch's normalisation is moved out of the patches, into the filters and their products.
    average = jnp.full(patches.shape[-1], 1 / patches.shape[-1])
    inverse_contrast = jax.lax.rsqrt(patches**2 @ average - (patches @ average) ** 2 + CONTRAST_FLOOR)
    centred_filters = weight - weight.mean(axis=1, keepdims=True)
    responses = matmul(patches, centred_filters.T) * inverse_contrast[..., None] + bias

    pooling_one_axis = np.eye(GRID, dtype=np.float32).repeat(cell, axis=1) / cell
    pooling = np.kron(pooling_one_axis, pooling_one_axis)
    means = []
    for sign in (1, -1):
        means.append(jnp.broadcast_to(pooling, (count, *pooling.shape)) @ jax.nn.relu(sign * responses - THRESHOLD))
    return jnp.sqrt(jnp.concatenate(means, axis=-1)).reshape(count, -1)


@jax.default_matmul_precision("highest")
def whitened_filters(patches: Any) -> tuple[Any, Any]:
    """Return the weight and bias of a dense layer that whitens a patch, and multiplies it with each filter.

    The whitening is fitted to the flat `patches`, a NumPy or JAX array, and the first of them become the filters.
    """
    xp = patches.__array_namespace__()
    centred = patches - patches.mean(axis=-1, keepdims=True)
    normalised = centred / ((centred**2).mean(axis=-1, keepdims=True) + CONTRAST_FLOOR) ** 0.5

    mean = normalised.mean(axis=0)
    variances, axes = xp.linalg.eigh(xp.cov(normalised.T))
    whitening = (axes / xp.sqrt(variances + EIGENVALUE_FLOOR)) @ axes.T

    filters = (normalised[:FILTERS] - mean) @ whitening
    unit_filters = filters / xp.linalg.norm(filters, axis=1, keepdims=True).clip(1e-9)
    weight = unit_filters @ whitening
    return weight, -weight @ mean
