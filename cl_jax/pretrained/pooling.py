"""Pooling turns a text's token vectors into one, as sentence-transformers does (Reimers and Gurevych, 2019)."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from cl_jax import ops
from cl_jax.pretrained.layers import Layers, gelu

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "Identity": lambda x: x,
    "Tanh": jnp.tanh,
    "ReLU": jax.nn.relu,
    "GELU": gelu,
    "Sigmoid": jax.nn.sigmoid,
}


def sentence_embedding(readout: Mapping[str, Any], layers: Layers, tokens: jax.Array, real: jax.Array) -> jax.Array:
    """Pool `[examples, tokens, width]`, then apply the model's later modules. `real` is false for padding."""
    x = jnp.concatenate([_pooled(mode, tokens, real, readout["skipped_tokens"]) for mode in readout["modes"]], axis=1)
    for step in readout["steps"]:
        if step["type"] == "Dense":
            x = ACTIVATIONS[step["activation"]](layers.dense(step["name"], x))
        else:
            x = ops.unit_length(x)
    return x[:, : readout["truncate_dim"]]


def _pooled(mode: str, tokens: jax.Array, real: jax.Array, skipped: int) -> jax.Array:
    places = jnp.arange(tokens.shape[1])[:, None]
    kept = real[..., None] & (places >= skipped)
    match mode:
        case "cls":
            return tokens[:, min(skipped, tokens.shape[1] - 1)]
        case "max":
            return jnp.where(kept, tokens, -jnp.inf).max(axis=1)
        case "lasttoken":
            weights = places == real.sum(axis=1)[:, None, None] - 1
        case "weightedmean":
            weights = kept * (places + 1)
        case _:
            weights = kept
    total = jnp.maximum(weights.astype(tokens.dtype).sum(axis=1), 1)
    return (tokens * weights).sum(axis=1) / (jnp.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)
