"""Choosing and reading a model's safetensors files. No other format is read, because it could run code."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cl_jax.backbones.hub import ModelFolder
from cl_jax.errors import InputError

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
FLOATS = ("F64", "F32", "F16", "BF16")
COUNTERS = ("position_ids", "token_type_ids", "num_batches_tracked")  # These integer buffers are never used.
RENAMED = {
    r"^(vit|dinov2|resnet|bert|roberta|mpnet)\.": "",  # A model with a head has its body under this prefix.
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
    # MPNet has BERT's layers under other names.
    r"attention\.attn\.q\.": "attention.self.query.",
    r"attention\.attn\.k\.": "attention.self.key.",
    r"attention\.attn\.v\.": "attention.self.value.",
    r"attention\.attn\.o\.": "attention.output.dense.",
    r"attention\.LayerNorm\.": "attention.output.LayerNorm.",
}


def weight_files(model: ModelFolder, config: Mapping[str, Any]) -> list[Path]:
    """Return the files that transformers would read, or all that a folder has if none has a standard name."""
    chosen = config.get("transformers_weights") or next(filter(model.has, (WEIGHTS, INDEX)), "")
    if chosen.endswith(".index.json"):
        return [model.path(file) for file in sorted(set(model.read(chosen)["weight_map"].values()))]
    if files := [model.path(chosen)] if chosen else all_weight_files(model):
        return files
    raise model.unverified or InputError(
        f"the backbone {model.name} has no .safetensors file; other weights could run code"
    )


def all_weight_files(model: ModelFolder) -> list[Path]:
    return sorted(model.folder.glob("[!.]*.safetensors"))


def read_weights(files: Sequence[Path], prefix: str = "") -> dict[str, jax.Array]:
    """Return the tensors in float32, under the names that the forward passes use."""
    from safetensors import safe_open

    weights = {}
    for path in files:
        with safe_open(path, "numpy") as file:
            for key in file.keys():  # noqa: SIM118, since the file cannot be iterated
                if (dtype := file.get_slice(key).get_dtype()) not in FLOATS and not key.endswith(COUNTERS):
                    raise InputError(
                        f"the backbone stores {key} as {dtype}, and cl_jax does not support quantized weights"
                    )
                if (name := prefix + _renamed(key)) in weights:
                    raise InputError(f"the backbone has {key} twice: keep only one set of .safetensors files")
                weights[name] = file.get_tensor(key).astype(np.float32, copy=False)
    return jax.device_put(weights)


def _renamed(key: str) -> str:
    for published, usual in RENAMED.items():
        key = re.sub(published, usual, key)
    return key
