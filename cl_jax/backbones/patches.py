"""Fixed filters that are whitened patches of the data itself (Coates et al., 2011; Thiry et al., 2021)."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.backbones.layers import Layers, Weights
from cl_jax.models.fusion import unfused

SIDE, FILTERS, GRID, DRAWN = 6, 256, 3, 50_000
CONTRAST_FLOOR, EIGENVALUE_FLOOR, THRESHOLD = 10, 0.1, 0.5


def pooled_responses(config: Mapping[str, Any], layers: Layers, pixels: jax.Array) -> jax.Array:
    """`[examples, 2 * GRID**2 * FILTERS]`, of pixels from 0 to 255."""
    count, cell = pixels.shape[0], (pixels.shape[1] - SIDE + 1) // GRID
    side, weight, bias = GRID * cell, layers.weights["filters.weight"], layers.weights["filters.bias"]
    centred = (pixels - pixels.mean(axis=(1, 2, 3), keepdims=True))[:, : side + SIDE - 1]  # so that squares stay small
    rows = unfused(lambda: jnp.concatenate([centred[:, :, j : j + side] for j in range(SIDE)], axis=-1), bias[0])
    patches = jnp.concatenate([rows[:, i : i + side] for i in range(SIDE)], axis=-1).reshape(count, side**2, -1)
    # `_normalised`, moved out of the patches and into the filters and their products.
    average = jnp.full(patches.shape[-1], 1 / patches.shape[-1])
    contrast = jax.lax.rsqrt(patches**2 @ average - (patches @ average) ** 2 + CONTRAST_FLOOR)
    z = layers.product(patches, (weight - weight.mean(axis=1, keepdims=True)).T) * contrast[..., None] + bias
    pooling = np.kron(*[np.eye(GRID, dtype=np.float32).repeat(cell, axis=1) / cell] * 2)
    means = [jnp.broadcast_to(pooling, (count, *pooling.shape)) @ jax.nn.relu(sign * z - THRESHOLD) for sign in (1, -1)]
    return jnp.sqrt(jnp.concatenate(means, axis=-1)).reshape(count, -1)


def drawn_filters(images: np.ndarray) -> Weights:
    """One dense layer that whitens a patch, and takes its products with the filters."""
    random = np.random.RandomState(0)
    windows = np.lib.stride_tricks.sliding_window_view(images, (SIDE, SIDE, 3), axis=(1, 2, 3))
    places = tuple(random.randint(count, size=DRAWN) for count in windows.shape[:3])
    patches = _normalised(windows[places].reshape(DRAWN, -1).astype(float))
    mean, (variances, axes) = patches.mean(axis=0), np.linalg.eigh(np.cov(patches.T))
    whitening = axes / np.sqrt(variances + EIGENVALUE_FLOOR) @ axes.T
    filters = (patches[:FILTERS] - mean) @ whitening
    weight = filters / np.linalg.norm(filters, axis=1, keepdims=True).clip(1e-9) @ whitening
    return {
        "filters.weight": jnp.asarray(weight, jnp.float32),
        "filters.bias": jnp.asarray(-weight @ mean, jnp.float32),
    }


def _normalised(patches: np.ndarray) -> np.ndarray:
    centred = patches - patches.mean(axis=-1, keepdims=True)
    return centred / ((centred**2).mean(axis=-1, keepdims=True) + CONTRAST_FLOOR) ** 0.5
