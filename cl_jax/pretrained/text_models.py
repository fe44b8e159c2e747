"""Text encoders, read as sentence-transformers reads them (Reimers and Gurevych, 2019).

A text is cut into tokens, passes through BERT's blocks, and is pooled into one vector. The families differ only in how
they mark positions. BERT (Devlin et al., 2019) counts from 0. RoBERTa (Liu et al., 2019) and XLM-RoBERTa (Conneau et
al., 2020) count on from the id of the padding token. MPNet (Song et al., 2020) also adds a bias for the distance
between two tokens to every attention score.
"""

import dataclasses
import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax import ops
from cl_jax.errors import InputError
from cl_jax.pretrained.blocks import PADDING, EncoderLayers, gelu
from cl_jax.pretrained.hub import CONFIG, WEIGHTS, ModelFolder, check_options, unsupported
from cl_jax.pretrained.tokenizer_classes import (
    MOST_CHARACTERS_A_TOKEN,
    TOKENIZER,
    TOKENIZER_CONFIG,
    compile_tokenizer,
    encoder_definition,
    lowercased,
)

SHORTEST_PADDED_LENGTH = 16
MPNET_PADDING_ID = 1  # transformers fixes this, whatever the configuration says.

MODULES = "modules.json"
MODEL_OPTIONS = "config_sentence_transformers.json"
TRANSFORMER_OPTIONS = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta")]
SUPPORTED_TRANSFORMER: dict[str, tuple[Any, ...]] = {
    "transformer_task": ("feature-extraction",),
    "modality_config": ({"text": {"method": "forward", "method_output_name": "last_hidden_state"}},),
    "module_output_name": ("token_embeddings",),
    "processing_kwargs": (),
    "tokenizer_name_or_path": (),
    "model_args": (),
    "model_kwargs": (),
    "config_args": (),
    "config_kwargs": (),
}
ON_THE_SENTENCE = {"module_input_name": ("sentence_embedding",), "module_output_name": ("sentence_embedding",)}
# Older files have a flag for each pooling mode. Their results are concatenated in this order.
POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
POOLING_MODES = tuple(POOLING_FLAGS.values())
# These are the activations of a Dense module, by their classes in torch.nn.
DENSE_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "Identity": lambda x: x,
    "Tanh": jnp.tanh,
    "ReLU": jax.nn.relu,
    "GELU": gelu,
    "Sigmoid": jax.nn.sigmoid,
}


@dataclasses.dataclass(frozen=True)
class TextProcessor:
    """The steps from a text to the token ids that its encoder takes."""

    definition: str = dataclasses.field(repr=False)  # It has the form of tokenizer.json.
    length: int  # Longer texts are cut.
    cuts_start: bool = False  # Longer texts lose their start, not their end.
    prompt: str = ""  # It goes before every text.

    @classmethod
    def of(cls, definition: Mapping[str, Any], length: int, cuts_start: bool, prompt: str) -> "TextProcessor":
        direction = "Left" if cuts_start else "Right"
        truncation = {"max_length": length, "strategy": "LongestFirst", "stride": 0, "direction": direction}
        return cls(json.dumps({**definition, "truncation": truncation, "padding": None}), length, cuts_start, prompt)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length,)

    @property
    def padded_lengths(self) -> list[int]:
        """The lengths that `fitted` gives, from the shortest."""
        powers_of_two = [1 << exponent for exponent in range(self.length.bit_length())]
        return [*(length for length in powers_of_two if SHORTEST_PADDED_LENGTH <= length < self.length), self.length]

    def fitted(self, text: str) -> np.ndarray:
        """Return the text's ids, padded to a power of two. So no other text affects their length, or its features."""
        text = self.prompt + text
        # Part of a huge text nearly always fills the model's input, and is much quicker to tokenize.
        enough = MOST_CHARACTERS_A_TOKEN * self.length
        ids = self._tokenizer.encode(text[-enough:] if self.cuts_start else text[:enough]).ids
        if len(ids) < self.length and len(text) > enough:
            ids = self._tokenizer.encode(text).ids
        padded_length = next(length for length in self.padded_lengths if length >= len(ids))
        return np.array(ids + [PADDING] * (padded_length - len(ids)), np.int32)

    def padded(self, ids: np.ndarray) -> np.ndarray:
        """Pad one text's ids to the full length."""
        return np.pad(ids, (0, self.length - len(ids)), constant_values=PADDING)

    def standardised(self, ids: jax.Array) -> jax.Array:
        """Return the ids as they are. Only images need this step."""
        return ids

    def count_tokens(self, text: str) -> int:
        return int(np.sum(self.fitted(text) != PADDING))

    def count_cut(self, texts: Iterable[str]) -> int:
        """Return how many of the texts lose a part, because they have more tokens than the backbone takes."""
        count = 0
        for text in texts:
            # A token has a byte at least, so short texts need no tokenizing. The margin is for special tokens.
            may_be_cut = 2 * len((self.prompt + text).encode(errors="replace")) > self.length
            if may_be_cut and self._one_token_longer.count_tokens(text) > self.length:
                count += 1
        return count

    @cached_property
    def _one_token_longer(self) -> "TextProcessor":
        return self.of(json.loads(self.definition), self.length + 1, self.cuts_start, self.prompt)

    @cached_property
    def _tokenizer(self) -> Any:
        return compile_tokenizer(self.definition)


def bert_features(config: Mapping[str, Any], layers: EncoderLayers, ids: jax.Array) -> jax.Array:
    """Return the features of each text, `[examples, features]`."""
    weights = layers.weights
    epsilon = config["layer_norm_eps"]
    num_heads = config["num_attention_heads"]
    length = ids.shape[1]
    is_real = ids != PADDING

    x = weights["embeddings.word_embeddings.weight"][ids.clip(0)] + _position_embeddings(config, layers, ids)
    bias = None
    if config["model_type"] == "mpnet":
        bias = weights["encoder.relative_attention_bias.weight"].T[:, _distance_buckets(length)]
    else:
        x += weights["embeddings.token_type_embeddings.weight"][0]
    x = layers.layer_norm("embeddings.LayerNorm", x, epsilon)

    for index in range(config["num_hidden_layers"]):
        block = f"encoder.layer.{index}"
        attended = layers.attention(f"{block}.attention.self", x, num_heads, length, is_real, bias)
        x += layers.dense(f"{block}.attention.output.dense", attended)
        x = layers.layer_norm(f"{block}.attention.output.LayerNorm", x, epsilon)
        intermediate = gelu(layers.dense(f"{block}.intermediate.dense", x))
        x += layers.dense(f"{block}.output.dense", intermediate)
        x = layers.layer_norm(f"{block}.output.LayerNorm", x, epsilon)
    return _sentence_embedding(config["readout"], layers, x, is_real)


def _padding_id(config: Mapping[str, Any]) -> int:
    return MPNET_PADDING_ID if config["model_type"] == "mpnet" else config["pad_token_id"]


def _most_tokens(config: Mapping[str, Any]) -> int:
    """Return how many tokens have a position embedding."""
    first_position = 0 if config["model_type"] == "bert" else _padding_id(config) + 1
    return config["max_position_embeddings"] - first_position


def _position_embeddings(config: Mapping[str, Any], layers: EncoderLayers, ids: jax.Array) -> jax.Array:
    table = layers.weights["embeddings.position_embeddings.weight"]
    length = ids.shape[1]
    if len(table) < config["max_position_embeddings"]:
        raise ValueError(f"it has {len(table)} position embeddings, fewer than max_position_embeddings")
    if config["model_type"] == "bert":
        return table[:length]
    # A padding token that is written in the text is not counted. The ONNX translator has no cumulative sum.
    is_counted = ids != _padding_id(config)
    counts = (is_counted[:, None] & np.tri(length, dtype=bool)).sum(axis=2)
    return table[_padding_id(config) + jnp.where(is_counted, counts, 0)]


def _distance_buckets(length: int) -> np.ndarray:
    """Return MPNet's bucket of each `[query, key]`. Buckets 0 to 15 look back, and 16 to 31 look ahead.

    Each distance below 8 has its own bucket. From there on, every doubling spans two.
    """
    offsets = np.arange(length) - np.arange(length)[:, None]
    near_starts = list(range(1, 8))
    far_starts = [8 * 2 ** (step / 2) for step in range(8)]
    return np.digitize(np.abs(offsets), near_starts + far_starts) + 16 * (offsets > 0)


def _sentence_embedding(
    readout: Mapping[str, Any], layers: EncoderLayers, tokens: jax.Array, is_real: jax.Array
) -> jax.Array:
    """Pool `[examples, tokens, hidden_size]`, and then apply the model's later modules."""
    pooled = [_pool(mode, tokens, is_real, readout["skipped_tokens"]) for mode in readout["modes"]]
    x = jnp.concatenate(pooled, axis=1)
    for step in readout["steps"]:
        if step["type"] == "Dense":
            x = DENSE_ACTIVATIONS[step["activation"]](layers.dense(step["name"], x))
        else:
            x = ops.unit_length(x)
    return x[:, : readout["truncate_dim"]]


def _pool(mode: str, tokens: jax.Array, is_real: jax.Array, skipped: int) -> jax.Array:
    """Turn each text's token vectors into one, leaving out the padding and the first `skipped` tokens."""
    positions = jnp.arange(tokens.shape[1])[:, None]
    is_kept = is_real[..., None] & (positions >= skipped)
    match mode:
        case "cls":
            return tokens[:, min(skipped, tokens.shape[1] - 1)]
        case "max":
            return jnp.where(is_kept, tokens, -jnp.inf).max(axis=1)
        case "lasttoken":
            weights = positions == is_real.sum(axis=1)[:, None, None] - 1
        case "weightedmean":
            weights = is_kept * (positions + 1)
        case _:
            weights = is_kept
    total = jnp.maximum(weights.astype(tokens.dtype).sum(axis=1), 1)
    return (tokens * weights).sum(axis=1) / (jnp.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)


class TextSetup(NamedTuple):
    """What the files of sentence-transformers put before and after the transformer."""

    preprocessing: TextProcessor
    readout: dict[str, Any]  # It has the pooling modes, and the steps that follow them.
    dense_files: dict[str, str]  # It has the weight file of each Dense module, by the prefix of its weights.


def read_text_setup(model: ModelFolder, config: Mapping[str, Any], size: int) -> TextSetup:
    """Follow modules.json. `size`, unless it is 0, replaces the number of tokens at which texts are cut."""
    modules = model.read_optional(MODULES)
    options = model.read_optional(MODEL_OPTIONS) if modules else {}
    check_options(MODEL_OPTIONS, options, {"model_type": ("SentenceTransformer",)})
    transformer = _read_transformer_options(model) if modules else {}
    preprocessing = _read_text_processor(model, config, transformer, _default_prompt(options), size)

    readout: dict[str, Any] = {
        "modes": [_default_pooling_mode(config)],
        "skipped_tokens": 0,
        "steps": [],
        "truncate_dim": options.get("truncate_dim"),
    }
    dense_files = {}
    for index, module in enumerate(modules):
        kind = _module_kind(module["type"])
        folder = PurePosixPath(module.get("path", f"{index}_{kind}" if index else ""))
        file = str(folder / CONFIG)
        if kind == "Transformer" and index == 0:
            check_options(MODULES, module, {"path": ("", ".")})
        elif kind == "Pooling" and index == 1:
            readout |= _pooling(file, model.read(file), preprocessing)
        elif kind == "Dense" and index > 1:
            activation = _dense_activation(file, model.read(file))
            readout["steps"].append({"type": "Dense", "activation": activation, "name": f"module.{index}.linear"})
            dense_files[f"module.{index}."] = str(folder / WEIGHTS)
        elif kind == "Normalize" and index > 0:
            if model.is_known_to_have(file):
                check_options(file, model.read(file), ON_THE_SENTENCE)
            readout["steps"].append({"type": "Normalize"})
        elif kind == "Dropout" and index > 1:
            continue  # It acts only in training.
        else:
            raise unsupported(MODULES, f"the type of module {index}", module["type"])
    return TextSetup(preprocessing, readout, dense_files)


def _module_kind(class_path: str) -> str | None:
    """Return the name of a class of sentence-transformers, or None for anybody else's."""
    match = re.fullmatch(r"(?:sentence_transformers\.[\w.]+|models)\.(\w+)", class_path)
    return match[1] if match else None


def _default_pooling_mode(config: Mapping[str, Any]) -> str:
    """Return the pooling of a model that has no Pooling module."""
    class_names = config.get("architectures") or [""]
    is_causal = class_names[0].endswith("ForCausalLM") and config.get("is_causal", True)
    return "lasttoken" if is_causal else "mean"


def _read_transformer_options(model: ModelFolder) -> Mapping[str, Any]:
    for file in TRANSFORMER_OPTIONS:
        if options := model.read_optional(file):
            check_options(file, options, SUPPORTED_TRANSFORMER)
            return options
    return {}


def _default_prompt(options: Mapping[str, Any]) -> str:
    name = options.get("default_prompt_name")
    if name is None:
        return ""
    prompts = {"query": "", "document": ""} | options.get("prompts", {})
    if name not in prompts:
        raise InputError(f"the backbone's {MODEL_OPTIONS} sets default_prompt_name to '{name}', but has no such prompt")
    return prompts[name] or ""


def _read_text_processor(
    model: ModelFolder, config: Mapping[str, Any], transformer: Mapping[str, Any], prompt: str, size: int
) -> TextProcessor:
    """Read the tokenizer's files. The options of the `transformer` module override them."""
    definition = model.read(TOKENIZER)
    most = _most_tokens(config)
    if size > most:
        raise InputError(f"backbone.size is {size}, but this backbone takes at most {most} tokens")
    overrides = transformer.get("tokenizer_args") or transformer.get("processor_kwargs") or {}
    options = model.read_optional(TOKENIZER_CONFIG) | overrides
    if options or model.has(TOKENIZER_CONFIG):
        definition = encoder_definition(definition, options, config)
    if transformer.get("do_lower_case"):
        definition = lowercased(definition)

    stated = overrides.get("model_max_length") or transformer.get("max_seq_length") or options.get("model_max_length")
    length = size or int(min(most, stated or most))
    truncation = definition.get("truncation") or {}
    side = options.get("truncation_side") or truncation.get("direction", "right")
    preprocessing = TextProcessor.of(definition, length, side.lower() == "left", prompt)
    try:
        preprocessing.fitted("")
    except Exception as error:  # The library raises no kind of its own.
        raise ValueError(f"{TOKENIZER}: {error}") from error
    return preprocessing


def _pooling(file: str, options: Mapping[str, Any], preprocessing: TextProcessor) -> dict[str, Any]:
    """Return the entries of the readout that a Pooling module decides."""
    flagged = [mode for flag, mode in POOLING_FLAGS.items() if options.get(flag)]
    named = options.get("pooling_mode") or flagged or "mean"
    modes = [named] if isinstance(named, str) else named
    if not set(modes) <= set(POOLING_MODES):
        raise unsupported(file, "pooling_mode", named, POOLING_MODES)
    if options.get("include_prompt", True) or not preprocessing.prompt:
        return {"modes": modes}
    # The start token and the prompt's tokens are left out. The end token is not.
    return {"modes": modes, "skipped_tokens": preprocessing.count_tokens("") - 1}


def _dense_activation(file: str, options: Mapping[str, Any]) -> str:
    """Check a Dense module's options, and return the name of its activation."""
    check_options(file, options, ON_THE_SENTENCE | {"use_residual": (False,)})
    class_path = options.get("activation_function", "torch.nn.Tanh")
    activation = class_path.rpartition(".")[2]
    if not class_path.startswith("torch.nn.") or activation not in DENSE_ACTIVATIONS:
        raise unsupported(file, "activation_function", class_path, DENSE_ACTIVATIONS)
    return activation
