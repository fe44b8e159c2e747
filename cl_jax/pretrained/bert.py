"""BERT and the encoders that share its blocks, on their published weights.

They differ in how they mark positions: BERT (Devlin et al., 2019) counts from 0, RoBERTa (Liu et al., 2019) and
XLM-RoBERTa (Conneau et al., 2020) count on from the id of the padding token, and MPNet (Song et al., 2020) also adds a
bias for the distance between two tokens to every attention score.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.pretrained.layers import Layers, gelu
from cl_jax.pretrained.pooling import sentence_embedding

PADDING = -1

MPNET_PADDING_ID = 1  # transformers fixes this, whatever the configuration says.


def sentence(config: Mapping[str, Any], layers: Layers, ids: jax.Array) -> jax.Array:
    """Return the features of each text, `[examples, features]`."""
    real, epsilon, length, weights = ids != PADDING, config["layer_norm_eps"], ids.shape[1], layers.weights
    x = weights["embeddings.word_embeddings.weight"][ids.clip(0)] + _position_embeddings(config, layers, ids)
    if config["model_type"] == "mpnet":
        bias = weights["encoder.relative_attention_bias.weight"].T[:, _distance_buckets(length)]
    else:
        x, bias = x + weights["embeddings.token_type_embeddings.weight"][0], None
    x = layers.norm("embeddings.LayerNorm", x, epsilon)
    for block in (f"encoder.layer.{index}" for index in range(config["num_hidden_layers"])):
        attended = layers.attention(f"{block}.attention.self", x, config["num_attention_heads"], length, real, bias)
        x += layers.dense(f"{block}.attention.output.dense", attended)
        x = layers.norm(f"{block}.attention.output.LayerNorm", x, epsilon)
        x += layers.dense(f"{block}.output.dense", gelu(layers.dense(f"{block}.intermediate.dense", x)))
        x = layers.norm(f"{block}.output.LayerNorm", x, epsilon)
    return sentence_embedding(config["readout"], layers, x, real)


def most_tokens(config: Mapping[str, Any]) -> int:
    """Return how many tokens have a position embedding."""
    return config["max_position_embeddings"] - (0 if config["model_type"] == "bert" else _padding_id(config) + 1)


def _padding_id(config: Mapping[str, Any]) -> int:
    return MPNET_PADDING_ID if config["model_type"] == "mpnet" else config["pad_token_id"]


def _position_embeddings(config: Mapping[str, Any], layers: Layers, ids: jax.Array) -> jax.Array:
    table, length = layers.weights["embeddings.position_embeddings.weight"], ids.shape[1]
    if len(table) < config["max_position_embeddings"]:
        raise ValueError(f"it has {len(table)} position embeddings, fewer than max_position_embeddings")
    if config["model_type"] == "bert":
        return table[:length]
    # A padding token that is written in the text is not counted. The ONNX translator has no cumulative sum.
    counted = ids != _padding_id(config)
    so_far = (counted[:, None] & np.tri(length, dtype=bool)).sum(axis=2)
    return table[_padding_id(config) + jnp.where(counted, so_far, 0)]


def _distance_buckets(length: int) -> np.ndarray:
    """Return the bucket of each `[query, key]`. Buckets 0 to 15 look back, and 16 to 31 look ahead.

    Each distance below 8 has its own bucket. From there on, every doubling spans two.
    """
    offsets = np.arange(length) - np.arange(length)[:, None]
    starts = [*range(1, 8), *(8 * 2 ** (step / 2) for step in range(8))]
    return np.digitize(np.abs(offsets), starts) + 16 * (offsets > 0)
