"""A causal language model's files: the architecture that config.json describes, and the weights."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.ops.trees import Params
from cl_jax.pretrained.blocks import ACTIVATIONS, as_bits
from cl_jax.pretrained.hub import CONFIG, StoredTensors, check_options, open_tensors, unsupported, with_defaults
from cl_jax.runtime.devices import Devices

HEAD = "lm_head"


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The sizes of a causal language model, and the names and shapes of its published weights."""

    model_type: str  # It is one of `MODEL_TYPES`.
    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int
    norm_eps: float
    hidden_act: str
    tie_word_embeddings: bool  # With it, the output layer is the embedding.
    attention_scale: float  # The products of queries and keys are multiplied by this.
    windows: tuple[int, ...]  # In each layer, a token sees so many tokens, itself included.
    rope_frequencies: tuple[tuple[float, ...], ...] = ()  # Each layer has its own, except in GPT-2.
    normalises_heads: bool = False  # With it, each head of the queries and keys passes through a norm.
    biased_layers: tuple[str, ...] = ()  # The linear layers whose names begin with one of these have a bias.

    @property
    def is_gpt2(self) -> bool:
        return self.model_type == "gpt2"

    @property
    def is_gemma(self) -> bool:
        return self.model_type == "gemma3_text"

    @property
    def linear_layers(self) -> dict[str, tuple[int, int]]:
        """The numbers of inputs and outputs of each linear layer in a block."""
        hidden = self.hidden_size
        intermediate = self.intermediate_size
        if self.is_gpt2:
            return {
                "attn.c_attn": (hidden, 3 * hidden),
                "attn.c_proj": (hidden, hidden),
                "mlp.c_fc": (hidden, intermediate),
                "mlp.c_proj": (intermediate, hidden),
            }
        queries = self.num_heads * self.head_dim
        keys = self.num_key_value_heads * self.head_dim
        return {
            "self_attn.q_proj": (hidden, queries),
            "self_attn.k_proj": (hidden, keys),
            "self_attn.v_proj": (hidden, keys),
            "self_attn.o_proj": (queries, hidden),
            "mlp.gate_proj": (hidden, intermediate),
            "mlp.up_proj": (hidden, intermediate),
            "mlp.down_proj": (intermediate, hidden),
        }

    @property
    def attention_norm(self) -> str:
        return "ln_1" if self.is_gpt2 else "input_layernorm"

    @property
    def mlp_norm(self) -> str:
        if self.is_gemma:
            return "pre_feedforward_layernorm"
        return "ln_2" if self.is_gpt2 else "post_attention_layernorm"

    @property
    def final_norm(self) -> str:
        return "ln_f" if self.is_gpt2 else "norm"

    @property
    def embedding(self) -> str:
        return "wte.weight" if self.is_gpt2 else "embed_tokens.weight"

    @property
    def block_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of one block's weights. A linear layer's is `[inputs, outputs]`, whichever way it is published."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, (inputs, outputs) in self.linear_layers.items():
            shapes[f"{name}.weight"] = (inputs, outputs)
            if name.startswith(self.biased_layers):
                shapes[f"{name}.bias"] = (outputs,)
        shapes |= self._norm_shapes(self.attention_norm) | self._norm_shapes(self.mlp_norm)
        if self.is_gemma:
            shapes |= self._norm_shapes("post_attention_layernorm") | self._norm_shapes("post_feedforward_layernorm")
        if self.normalises_heads:
            shapes["self_attn.q_norm.weight"] = (self.head_dim,)
            shapes["self_attn.k_norm.weight"] = (self.head_dim,)
        return shapes

    @property
    def outer_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the weights outside the blocks."""
        shapes = {self.embedding: (self.vocab_size, self.hidden_size)} | self._norm_shapes(self.final_norm)
        if self.is_gpt2:
            shapes["wpe.weight"] = (self.max_positions, self.hidden_size)
        if not self.tie_word_embeddings:
            shapes[f"{HEAD}.weight"] = (self.vocab_size, self.hidden_size)
        return shapes

    @property
    def num_parameters(self) -> int:
        in_block = sum(math.prod(shape) for shape in self.block_shapes.values())
        outside = sum(math.prod(shape) for shape in self.outer_shapes.values())
        return self.num_layers * in_block + outside

    @property
    def cache_bytes(self) -> int:
        """What generation keeps for each token: a key and a value in every block, in float32."""
        return 2 * self.num_layers * self.num_key_value_heads * self.head_dim * 4

    def path(self, layer: int, name: str) -> str:
        """Return a module's or a weight's full name, as transformers has it."""
        if name.startswith(HEAD):
            return name
        return f"transformer.h.{layer}.{name}" if self.is_gpt2 else f"model.layers.{layer}.{name}"

    def _norm_shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        parts = ("weight", "bias") if self.is_gpt2 else ("weight",)
        return {f"{name}.{part}": (self.hidden_size,) for part in parts}


ROPE_TYPES = ("default", "linear", "llama3")
BODY_PREFIX = r"^(transformer|model)\."  # Some files have it before the name of every weight but the output layer's.
SUPPORTED_CONFIG: dict[str, Any] = {
    "quantization_config": (),
    "auto_map": (),
    "add_cross_attention": (False,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "pruned_heads": (),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "hidden_act": ACTIVATIONS,
    "hidden_activation": ACTIVATIONS,
    "activation_function": ACTIVATIONS,
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "use_bidirectional_attention": (False,),
}
GPT2_DEFAULTS = {
    "n_layer": 12,
    "n_embd": 768,
    "n_head": 12,
    "n_positions": 1024,
    "vocab_size": 50257,
    "layer_norm_epsilon": 1e-5,
    "activation_function": "gelu_new",
    "tie_word_embeddings": True,
}
LLAMA_DEFAULTS = {
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "rope_theta": 10_000,
}
QWEN_DEFAULTS = LLAMA_DEFAULTS | {"max_position_embeddings": 32_768, "max_window_layers": 28}
GEMMA_DEFAULTS = LLAMA_DEFAULTS | {
    "max_position_embeddings": 131_072,
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window_pattern": 6,
    "rope_theta": 1_000_000,
    "rope_local_base_freq": 10_000,
}
# These are the supported models, with what transformers assumes where their config.json says nothing.
MODEL_TYPES: dict[str, dict[str, Any]] = {
    "llama": LLAMA_DEFAULTS,
    "mistral": LLAMA_DEFAULTS | {"max_position_embeddings": 131_072, "num_key_value_heads": 8},
    "qwen2": QWEN_DEFAULTS,
    "qwen3": QWEN_DEFAULTS | {"head_dim": 128},
    "gemma3_text": GEMMA_DEFAULTS,
    "gpt2": GPT2_DEFAULTS,
}
USUAL_WINDOW = 4096


def architecture_of(config: Mapping[str, Any]) -> Architecture:
    """Return the architecture that config.json describes, or refuse a model that the forward pass would get wrong."""
    model_type = config.get("model_type")
    if model_type not in MODEL_TYPES:
        raise unsupported(CONFIG, "model_type", model_type, MODEL_TYPES)
    class_names = config.get("architectures") or ()
    not_causal = [name for name in class_names if not name.endswith(("CausalLM", "LMHeadModel"))]
    if not_causal:
        raise unsupported(CONFIG, "architectures", not_causal, ("...ForCausalLM", "GPT2LMHeadModel"))
    check_options(CONFIG, config, SUPPORTED_CONFIG)
    completed = with_defaults(config, MODEL_TYPES[model_type])
    if model_type == "gpt2":
        return _gpt2_architecture(completed)
    # Unlike other options, a window that is null differs from one that is left out.
    return _llama_architecture(completed, config.get("sliding_window", USUAL_WINDOW))


def _gpt2_architecture(config: Mapping[str, Any]) -> Architecture:
    return Architecture(
        model_type="gpt2",
        num_layers=config["n_layer"],
        hidden_size=config["n_embd"],
        intermediate_size=config.get("n_inner", 4 * config["n_embd"]),
        num_heads=config["n_head"],
        num_key_value_heads=config["n_head"],
        head_dim=config["n_embd"] // config["n_head"],
        vocab_size=config["vocab_size"],
        max_positions=config["n_positions"],
        norm_eps=config["layer_norm_epsilon"],
        hidden_act=config["activation_function"],
        tie_word_embeddings=config["tie_word_embeddings"],
        attention_scale=(config["n_embd"] // config["n_head"]) ** -0.5,
        windows=(config["n_positions"],) * config["n_layer"],
        biased_layers=("attn", "mlp"),
    )


def _llama_architecture(config: Mapping[str, Any], window: int | None) -> Architecture:
    """Return a Llama, or one of the models that differ from it only in details."""
    model_type = config["model_type"]
    num_heads = config["num_attention_heads"]
    head_dim = config.get("head_dim", config["hidden_size"] // num_heads)
    max_positions = config["max_position_embeddings"]
    is_gemma = model_type == "gemma3_text"
    layer_types = _layer_types(config)
    window_of_type = {"full_attention": max_positions, "sliding_attention": window or max_positions}
    frequencies_of_type = {kind: _rope_frequencies(_rope_options(config, kind), head_dim) for kind in set(layer_types)}
    return Architecture(
        model_type=model_type,
        num_layers=config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        num_heads=num_heads,
        num_key_value_heads=config.get("num_key_value_heads", num_heads),
        head_dim=head_dim,
        vocab_size=config["vocab_size"],
        max_positions=max_positions,
        norm_eps=config["rms_norm_eps"],
        hidden_act=config["hidden_activation" if is_gemma else "hidden_act"],
        tie_word_embeddings=config["tie_word_embeddings"],
        attention_scale=(config["query_pre_attn_scalar"] if is_gemma else head_dim) ** -0.5,
        windows=tuple(window_of_type[kind] for kind in layer_types),
        rope_frequencies=tuple(tuple(frequencies_of_type[kind].tolist()) for kind in layer_types),
        normalises_heads=model_type in ("qwen3", "gemma3_text"),
        biased_layers=_biased_layers(config),
    )


def _layer_types(config: Mapping[str, Any]) -> list[str]:
    """Return for each layer whether its attention is `full_attention` or `sliding_attention`."""
    model_type = config["model_type"]
    is_windowed_qwen = model_type.startswith("qwen") and config.get("use_sliding_window")
    if "layer_types" in config and (model_type == "gemma3_text" or is_windowed_qwen):
        return config["layer_types"]

    def slides(layer: int) -> bool:
        if model_type == "gemma3_text":
            return (layer + 1) % config["sliding_window_pattern"] != 0
        if is_windowed_qwen:
            return layer >= config["max_window_layers"]
        return model_type == "mistral"

    return ["sliding_attention" if slides(layer) else "full_attention" for layer in range(config["num_hidden_layers"])]


def _biased_layers(config: Mapping[str, Any]) -> tuple[str, ...]:
    if config["model_type"] == "qwen2":
        return "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
    options = {"self_attn": "attention_bias", "mlp": "mlp_bias"}
    return tuple(layers for layers, option in options.items() if config.get(option))


def _rope_options(config: Mapping[str, Any], layer_type: str) -> dict[str, Any]:
    """Return the options of one type of layer's rotary embedding. Only Gemma's two types differ in them."""
    parameters = config.get("rope_parameters", {})
    parameters = parameters.get(layer_type, parameters)
    if config["model_type"] == "gemma3_text" and layer_type == "sliding_attention":
        return {"rope_theta": config["rope_local_base_freq"], **parameters}
    return {"rope_theta": config["rope_theta"], **(config.get("rope_scaling") or parameters)}


def _rope_frequencies(rope: Mapping[str, Any], head_dim: int) -> np.ndarray:
    """Return the angle by which each pair of a head's entries turns from one position to the next."""
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in ROPE_TYPES:
        raise unsupported(CONFIG, "rope_type", rope_type, ROPE_TYPES)
    check_options(CONFIG, rope, {"partial_rotary_factor": (1,)})

    frequencies = rope["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
    if rope_type == "default":
        return frequencies
    if rope_type == "linear":
        return frequencies / rope["factor"]
    # Llama 3 slows the frequencies that turned only a few times within its first context, and keeps the fast ones.
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
    return frequencies * np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (1 / rope["factor"], 1))


def read_base(files: Sequence[Path], architecture: Architecture, precision: str, devices: Devices) -> Params:
    """Read the published weights onto the devices. Those of the blocks are stacked by layer, under `"blocks"`.

    Only one stack is on the host at a time, so the host needs far less memory than the model.
    """

    def converted(values: np.ndarray, is_matrix: bool) -> np.ndarray:
        return np.ascontiguousarray(values, jnp.dtype(precision if is_matrix else "float32"))

    base: Params = {"blocks": {}}
    with open_tensors(files, {BODY_PREFIX: ""}) as tensors:
        for name, shape in architecture.block_shapes.items():
            is_matrix = len(shape) > 1
            stack = as_bits(converted(_read_stack(tensors, architecture, name), is_matrix))
            base["blocks"][name] = jax.device_put(stack, _sharding(stack.shape, devices, is_matrix))
        for name, shape in architecture.outer_shapes.items():
            is_matrix = len(shape) > 1
            weight = converted(tensors.read(name, shape), is_matrix)
            base[name] = jax.device_put(weight, _sharding(shape, devices, is_matrix))
    return base


def read_embedding(files: Sequence[Path], architecture: Architecture) -> np.ndarray:
    """Read only the tokens' embeddings, `[vocab_size, hidden_size]`, in the type in which they are stored."""
    with open_tensors(files, {BODY_PREFIX: ""}) as tensors:
        return tensors.read(architecture.embedding, architecture.outer_shapes[architecture.embedding])


def _read_stack(tensors: StoredTensors, architecture: Architecture, name: str) -> np.ndarray:
    """Return one weight of every block, `[num_layers, ...]`."""
    shape = architecture.block_shapes[name]
    weights = []
    for layer in range(architecture.num_layers):
        path = re.sub(BODY_PREFIX, "", architecture.path(layer, name))
        if architecture.is_gpt2:
            weights.append(tensors.read(path, shape))
        else:  # A Llama publishes its linear layers as `[outputs, inputs]`.
            weights.append(tensors.read(path, shape[::-1]).T)
    return np.stack(weights)


def _sharding(shape: tuple[int, ...], devices: Devices, is_matrix: bool) -> jax.NamedSharding | None:
    """Cut a matrix along an axis that divides evenly. XLA gathers each block's as the scan reaches it."""
    if devices.mesh is None:
        return None
    if is_matrix:
        for axis in (len(shape) - 1, len(shape) - 2):
            if shape[axis] % devices.mesh.size == 0:
                whole_axes = [None] * axis
                return jax.NamedSharding(devices.mesh, jax.P(*whole_axes, "batch"))
    return jax.NamedSharding(devices.mesh, jax.P())
