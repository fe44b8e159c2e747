"""The Vision Transformer (Dosovitskiy et al., 2021) and DINOv2 (Oquab et al., 2023), on their published weights."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Weights = Mapping[str, jax.Array]

# Within a block: the two layer norms, and the two layers of the MLP.
NAMES = {
    "vit": ("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"),
    "dinov2": ("norm1", "norm2", "mlp.fc1", "mlp.fc2"),
}


def class_token(config: Mapping[str, Any], weights: Weights, pixels: jax.Array) -> jax.Array:
    """After the last layer norm, `[examples, hidden_size]`."""
    first_norm, second_norm, expand, contract = NAMES[config["model_type"]]

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(name: str, x: jax.Array) -> jax.Array:
        standard = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=config["layer_norm_eps"])
        return standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def attend(name: str, x: jax.Array, queries: int) -> jax.Array:
        sources = {"query": x[:, :queries], "key": x, "value": x}
        q, k, v = (
            dense(f"{name}.attention.{part}", own).reshape(*own.shape[:2], config["num_attention_heads"], -1)
            for part, own in sources.items()
        )
        return dense(f"{name}.output.dense", jax.nn.dot_product_attention(q, k, v).reshape(*q.shape[:2], -1))

    x, layers = _tokens(weights, pixels), config["num_hidden_layers"]
    for index in range(layers):
        block = f"encoder.layer.{index}"
        first_scale, second_scale = (weights.get(f"{block}.layer_scale{part}.lambda1", 1) for part in (1, 2))
        kept = 1 if index == layers - 1 else x.shape[1]  # only the class token leaves the last block
        x = x[:, :kept] + first_scale * attend(f"{block}.attention", norm(f"{block}.{first_norm}", x), kept)
        hidden = jax.nn.gelu(dense(f"{block}.{expand}", norm(f"{block}.{second_norm}", x)), approximate=False)
        x += second_scale * dense(f"{block}.{contract}", hidden)
    return norm("layernorm", x[:, 0])


def _tokens(weights: Weights, pixels: jax.Array) -> jax.Array:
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
    """`[new, old]`: cubic interpolation with the kernel that the positions were published for. JAX's has a = -0.5."""
    places = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(places).astype(int) + np.arange(-1, 3)
    d = np.abs(places - taps)
    shares = np.where(d <= 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4))
    return np.einsum("nt,nto->no", shares, np.eye(old)[taps.clip(0, old - 1)]).astype(np.float32)
