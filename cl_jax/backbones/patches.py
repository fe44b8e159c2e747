"""Fixed filters that are whitened patches of the data itself (Coates et al., 2011; Thiry et al., 2021)."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.backbones.layers import Layers, Weights
from cl_jax.models.primitives import image_patches

SIDE, FILTERS, GRID, DRAWN = 6, 256, 3, 50_000
CONTRAST_FLOOR, EIGENVALUE_FLOOR, THRESHOLD = 10, 0.1, 0.5


def pooled_responses(config: Mapping[str, Any], layers: Layers, pixels: jax.Array) -> jax.Array:
    """`[examples, 2 * GRID**2 * FILTERS]`, of pixels from 0 to 255."""
    cell = (pixels.shape[1] - SIDE + 1) // GRID
    used = GRID * cell + SIDE - 1
    z = layers.dense("filters", _normalised(image_patches(pixels[:, :used, :used], SIDE)))
    cells = z.reshape(len(z), GRID, cell, GRID, cell, FILTERS)
    means = [jax.nn.relu(sign * cells - THRESHOLD).mean(axis=(2, 4)) for sign in (1, -1)]
    return jnp.sqrt(jnp.concatenate(means, axis=-1)).reshape(len(z), -1)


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


def _normalised(patches: Any) -> Any:
    centred = patches - patches.mean(axis=-1, keepdims=True)
    return centred / ((centred**2).mean(axis=-1, keepdims=True) + CONTRAST_FLOOR) ** 0.5
