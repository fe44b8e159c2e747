"""BERT (Devlin et al., 2019) as a sentence encoder (Reimers and Gurevych, 2019), on its published weights."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from cl_jax import ops
from cl_jax.backbones.layers import Layers, gelu
from cl_jax.backbones.tokeniser import PADDING
from cl_jax.errors import InputError

MODULES, POOLING, LENGTH = "modules.json", "1_Pooling/config.json", "sentence_bert_config.json"


def sentence(config: Mapping[str, Any], layers: Layers, ids: jax.Array) -> jax.Array:
    """`[examples, hidden_size]`."""
    real, epsilon, length = ids != PADDING, config["layer_norm_eps"], ids.shape[1]
    words, places, kinds = (
        layers.weights[f"embeddings.{n}_embeddings.weight"] for n in ("word", "position", "token_type")
    )
    x = layers.norm("embeddings.LayerNorm", words[ids.clip(0)] + places[:length] + kinds[0], epsilon)
    for block in (f"encoder.layer.{index}" for index in range(config["num_hidden_layers"])):
        attended = layers.attention(f"{block}.attention.self", x, config["num_attention_heads"], length, real)
        x += layers.dense(f"{block}.attention.output.dense", attended)
        x = layers.norm(f"{block}.attention.output.LayerNorm", x, epsilon)
        x += layers.dense(f"{block}.output.dense", gelu(layers.dense(f"{block}.intermediate.dense", x)))
        x = layers.norm(f"{block}.output.LayerNorm", x, epsilon)
    pooled = x[:, 0] if config["pooling"] == "cls" else jnp.mean(x, axis=1, where=real[..., None])
    return ops.unit_length(pooled) if config["unit_length"] else pooled


def readout(files: Mapping[str, Any]) -> dict[str, Any]:
    """What sentence-transformers' files add to the configuration. Without them, it is the mean over tokens."""
    modules = {module["type"].rpartition(".")[2] for module in files.get(MODULES, [])}
    pooling = files.get(POOLING, {"pooling_mode": "mean"} if "Pooling" not in modules else None)
    if pooling is None:
        raise InputError(f"the backbone lacks the file {POOLING}")
    modes = [key.split("pooling_mode_")[1] for key, on in pooling.items() if "pooling_mode_" in key and on]
    mode = "+".join(modes) or str(pooling["pooling_mode"])
    if others := modules - {"Transformer", "Pooling", "Normalize"} or {mode} - {
        "mean",
        "mean_tokens",
        "cls",
        "cls_token",
    }:
        raise InputError(
            f"the backbone ends in '{min(others)}', and cl_jax has the mean over tokens, or the first token"
        )
    return {"pooling": mode.partition("_")[0], "unit_length": "Normalize" in modules}
