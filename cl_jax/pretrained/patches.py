"""The patch features as a backbone."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.models import patches
from cl_jax.models.patches import DRAWN, SIDE
from cl_jax.pretrained.layers import Layers, Weights

NAMES = ("filters.weight", "filters.bias")


def pooled_responses(config: Mapping[str, Any], layers: Layers, pixels: jax.Array) -> jax.Array:
    weight, bias = (layers.weights[name] for name in NAMES)
    return patches.pooled_responses(pixels, weight, bias, layers.product)


def drawn_filters(images: np.ndarray) -> Weights:
    random = np.random.RandomState(0)
    windows = np.lib.stride_tricks.sliding_window_view(images, (SIDE, SIDE, 3), axis=(1, 2, 3))
    places = tuple(random.randint(count, size=DRAWN) for count in windows.shape[:3])
    filters = patches.whitened_filters(windows[places].reshape(DRAWN, -1).astype(float))
    return {name: jnp.asarray(array, jnp.float32) for name, array in zip(NAMES, filters, strict=True)}
