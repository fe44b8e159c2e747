"""Reading a causal language model's `config.json` and weights."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.errors import InputError
from cl_jax.ops.trees import Params
from cl_jax.pretrained.decoder import ACTIVATIONS
from cl_jax.pretrained.decoder_config import Architecture
from cl_jax.pretrained.hub import CONFIG, FLOATS, check_options, unsupported, with_defaults
from cl_jax.runtime.devices import Devices

SUPPORTED: dict[str, Any] = {
    "quantization_config": (),
    "auto_map": (),
    "add_cross_attention": (False,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "pruned_heads": (),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "hidden_act": ACTIVATIONS,
    "activation_function": ACTIVATIONS,
}
GPT2: dict[str, Any] = {"n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": 1024, "vocab_size": 50257}
GPT2 |= {"layer_norm_epsilon": 1e-5, "activation_function": "gelu_new", "tie_word_embeddings": True}
LLAMA: dict[str, Any] = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "hidden_act": "silu"}
LLAMA |= {"tie_word_embeddings": False, "rope_theta": 10_000}


def architecture_of(config: Mapping[str, Any]) -> Architecture:
    if (kind := config.get("model_type")) not in ("llama", "gpt2"):
        raise unsupported(CONFIG, "model_type", kind, ("llama", "gpt2"))
    if others := [name for name in config.get("architectures") or () if not name.endswith(("CausalLM", "LMHeadModel"))]:
        raise unsupported(CONFIG, "architectures", others, ("LlamaForCausalLM", "GPT2LMHeadModel"))
    check_options(CONFIG, config, SUPPORTED)
    return _gpt2(with_defaults(config, GPT2)) if kind == "gpt2" else _llama(with_defaults(config, LLAMA))


def _gpt2(config: Mapping[str, Any]) -> Architecture:
    return Architecture(
        "gpt2",
        depth=config["n_layer"],
        width=config["n_embd"],
        inner=config.get("n_inner", 4 * config["n_embd"]),
        heads=config["n_head"],
        key_heads=config["n_head"],
        head_size=config["n_embd"] // config["n_head"],
        vocabulary=config["vocab_size"],
        context=config["n_positions"],
        epsilon=config["layer_norm_epsilon"],
        activation=config["activation_function"],
        is_tied=config["tie_word_embeddings"],
        biased=("attn", "mlp"),
    )


def _llama(config: Mapping[str, Any]) -> Architecture:
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim", config["hidden_size"] // heads)
    return Architecture(
        "llama",
        depth=config["num_hidden_layers"],
        width=config["hidden_size"],
        inner=config["intermediate_size"],
        heads=heads,
        key_heads=config.get("num_key_value_heads", heads),
        head_size=head_size,
        vocabulary=config["vocab_size"],
        context=config["max_position_embeddings"],
        epsilon=config["rms_norm_eps"],
        activation=config["hidden_act"],
        is_tied=config["tie_word_embeddings"],
        frequencies=tuple(_frequencies(config, head_size).tolist()),
        biased=tuple(
            name for name, key in {"self_attn": "attention_bias", "mlp": "mlp_bias"}.items() if config.get(key)
        ),
    )


def _frequencies(config: Mapping[str, Any], head_size: int) -> np.ndarray:
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = {"rope_theta": config["rope_theta"], **config.get(key, {})}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "linear", "llama3"):
        raise unsupported(CONFIG, f"{key}.rope_type", kind, ("default", "linear", "llama3"))
    check_options(CONFIG, rope, {"partial_rotary_factor": (1,)})
    plain = rope["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
    if kind != "llama3":
        return plain / (rope["factor"] if kind == "linear" else 1)
    # Llama 3 slows the frequencies that turned only a few times within its first context, and keeps the fast ones.
    turns = plain * rope["original_max_position_embeddings"] / (2 * math.pi)
    return plain * np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (1 / rope["factor"], 1))


def read_base(files: Sequence[Path], sizes: Architecture, precision: str, devices: Devices) -> Params:
    """Only one stack is on the host at a time, so the host needs far less memory than the model."""
    from safetensors import safe_open

    with ExitStack() as stack:
        opened = [stack.enter_context(safe_open(path, "numpy")) for path in files]
        places = {_unprefixed(key): (file, key) for file in opened for key in file.keys()}  # noqa: SIM118

        def tensor(name: str, shape: tuple[int, ...], transposed: bool = False) -> np.ndarray:
            if name not in places:
                raise InputError(f"the backbone's weights lack {name}")
            file, key = places[name]
            if (dtype := file.get_slice(key).get_dtype()) not in FLOATS:
                raise InputError(f"the backbone stores {key} as {dtype}, and cl_jax does not support quantized weights")
            values = file.get_tensor(key).T if transposed else file.get_tensor(key)
            if values.shape != shape:
                raise InputError(f"the backbone's {key} does not have the shape that its config.json gives")
            return values

        def stacked(name: str, shape: tuple[int, ...]) -> np.ndarray:
            names = [_unprefixed(sizes.path(layer, name)) for layer in range(sizes.depth)]
            return np.stack([tensor(own, shape, transposed=sizes.kind == "llama") for own in names])

        def placed(values: np.ndarray, is_matrix: bool) -> jax.Array:
            values = np.ascontiguousarray(values, jnp.dtype(precision if is_matrix else "float32"))
            return jax.device_put(values, _sharding(values.shape, devices, is_matrix))

        blocks = {name: placed(stacked(name, shape), len(shape) > 1) for name, shape in sizes.block_shapes.items()}
        outer = {name: placed(tensor(name, shape), len(shape) > 1) for name, shape in sizes.outer_shapes.items()}
    return outer | {"blocks": blocks}


def _unprefixed(name: str) -> str:
    return re.sub(r"^(transformer|model)\.", "", name)


def _sharding(shape: tuple[int, ...], devices: Devices, is_matrix: bool) -> Any:
    """A matrix is cut along an axis that divides evenly. XLA gathers each block's as the scan reaches it."""
    if devices.mesh is None:
        return None
    axes = [axis for axis in range(len(shape))[:-3:-1] if is_matrix and shape[axis] % devices.mesh.size == 0]
    return jax.NamedSharding(devices.mesh, jax.P(*[None] * axes[0], "batch") if axes else jax.P())
