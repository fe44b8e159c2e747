"""The Vision Transformer (Dosovitskiy et al., 2021) and DINOv2 (Oquab et al., 2023), on their published weights."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.pretrained.layers import Layers, gelu

# Within a block: the two layer norms, and the two layers of the MLP.
NAMES = {
    "vit": ("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"),
    "dinov2": ("norm1", "norm2", "mlp.fc1", "mlp.fc2"),
}


def class_token(config: Mapping[str, Any], layers: Layers, pixels: jax.Array) -> jax.Array:
    """Return the class token after the last layer norm, `[examples, hidden_size]`."""
    first_norm, second_norm, expand, contract = NAMES[config["model_type"]]
    x, depth, epsilon = _tokens(layers, pixels), config["num_hidden_layers"], config["layer_norm_eps"]
    for index in range(depth):
        block = f"encoder.layer.{index}"
        first_scale, second_scale = (
            layers.weights.get(f"{block}.layer_scale{part}.lambda1", config.get("layerscale_value", 1))
            for part in (1, 2)
        )
        kept = 1 if index == depth - 1 else x.shape[1]  # Only the class token leaves the last block.
        h = layers.norm(f"{block}.{first_norm}", x, epsilon)
        h = layers.attention(f"{block}.attention.attention", h, config["num_attention_heads"], kept)
        x = x[:, :kept] + first_scale * layers.dense(f"{block}.attention.output.dense", h)
        h = gelu(layers.dense(f"{block}.{expand}", layers.norm(f"{block}.{second_norm}", x, epsilon)))
        x += second_scale * layers.dense(f"{block}.{contract}", h)
    return layers.norm("layernorm", x[:, 0], epsilon)


def _tokens(layers: Layers, pixels: jax.Array) -> jax.Array:
    weights = layers.weights
    kernel, bias = (weights[f"embeddings.patch_embeddings.projection.{name}"] for name in ("weight", "bias"))
    (width, channels, side, _), count = kernel.shape, pixels.shape[0]
    rows, columns = pixels.shape[1] // side, pixels.shape[2] // side
    patches = pixels[:, : rows * side, : columns * side].reshape(count, rows, side, columns, side, channels)
    positions = weights["embeddings.position_embeddings"][0]
    trained = round((len(positions) - 1) ** 0.5)
    grid = positions[1:].reshape(trained, trained, width)
    grid = jnp.einsum("rh,cw,hwd->rcd", _cubic(trained, rows), _cubic(trained, columns), grid)
    x = (jnp.einsum("brhcwi,dihw->brcd", patches, kernel) + bias + grid).reshape(count, rows * columns, width)
    first = jnp.broadcast_to(weights["embeddings.cls_token"] + positions[0], (count, 1, width))
    return jnp.concatenate([first, x], axis=1)


def _cubic(old: int, new: int, a: float = -0.75) -> np.ndarray:
    """Return the matrix `[new, old]` of the cubic interpolation that the positions were published for.

    JAX's own has a = -0.5, and so would give other features.
    """
    places = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(places).astype(int) + np.arange(-1, 3)
    d = np.abs(places - taps)
    shares = np.where(d <= 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4))
    return np.einsum("nt,nto->no", shares, np.eye(old)[taps.clip(0, old - 1)]).astype(np.float32)
