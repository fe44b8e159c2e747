"""Reading how a text model tokenises and pools, as sentence-transformers does."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from cl_jax.backbones import bert, pooling
from cl_jax.backbones.hub import ModelFolder
from cl_jax.backbones.options import check_options, unsupported
from cl_jax.backbones.tokeniser import PADDING, Tokeniser
from cl_jax.backbones.tokeniser_config import TOKENIZER, TOKENIZER_CONFIG, configured, lowercased
from cl_jax.backbones.weights import WEIGHTS
from cl_jax.errors import InputError

MODULES, MODEL_OPTIONS = "modules.json", "config_sentence_transformers.json"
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


class TextSetup(NamedTuple):
    tokeniser: Tokeniser
    readout: dict[str, Any]  # This is what `pooling.sentence_embedding` takes.
    dense_files: dict[str, str]  # This is the weight file of each Dense module, by the prefix of its weights.


def read_text_setup(model: ModelFolder, config: Mapping[str, Any], size: int) -> TextSetup:
    """Follow modules.json. `size`, unless it is 0, replaces the number of tokens at which texts are cut."""
    modules = model.read_optional(MODULES)
    options = model.read_optional(MODEL_OPTIONS) if modules else {}
    check_options(MODEL_OPTIONS, options, {"model_type": ("SentenceTransformer",)})
    transformer = _transformer_options(model) if modules else {}
    tokeniser = _tokeniser(model, config, transformer, _default_prompt(options), size)

    is_causal = (config.get("architectures") or [""])[0].endswith("ForCausalLM") and config.get("is_causal", True)
    mode = "lasttoken" if is_causal else "mean"  # This is the pooling of a model without modules.json.
    readout: dict[str, Any] = {
        "modes": [mode],
        "skipped_tokens": 0,
        "steps": [],
        "truncate_dim": options.get("truncate_dim"),
    }
    dense_files = {}
    for index, module in enumerate(modules):
        known = re.fullmatch(r"(?:sentence_transformers\.[\w.]+|models)\.(\w+)", module["type"])
        kind = known[1] if known else None
        folder = PurePosixPath(module.get("path", f"{index}_{kind}" if index else ""))
        file = str(folder / "config.json")
        match index, kind:
            case 0, "Transformer":
                check_options(MODULES, module, {"path": ("", ".")})
            case 1, "Pooling":
                readout |= _pooling(file, model.read(file), tokeniser)
            case _, "Dense" if index > 1:
                readout["steps"].append(_dense(file, model.read(file)) | {"name": f"module.{index}.linear"})
                dense_files[f"module.{index}."] = str(folder / WEIGHTS)
            case _, "Normalize" if index > 0:
                check_options(file, model.read(file) if model.lists(file) else {}, ON_THE_SENTENCE)
                readout["steps"].append({"type": "Normalize"})
            case _, "Dropout" if index > 1:
                pass
            case _:
                raise unsupported(MODULES, f"the type of module {index}", module["type"])
    return TextSetup(tokeniser, readout, dense_files)


def _transformer_options(model: ModelFolder) -> Mapping[str, Any]:
    for file in TRANSFORMER_OPTIONS:
        if options := model.read_optional(file):
            check_options(file, options, SUPPORTED_TRANSFORMER)
            return options
    return {}


def _default_prompt(options: Mapping[str, Any]) -> str:
    if (name := options.get("default_prompt_name")) is None:
        return ""
    prompts = {"query": "", "document": ""} | options.get("prompts", {})
    if name not in prompts:
        raise InputError(f"the backbone's {MODEL_OPTIONS} sets default_prompt_name to '{name}', but has no such prompt")
    return prompts[name] or ""


def _tokeniser(
    model: ModelFolder, config: Mapping[str, Any], transformer: Mapping[str, Any], prompt: str, size: int
) -> Tokeniser:
    definition, most = model.read(TOKENIZER), bert.most_tokens(config)
    if size > most:
        raise InputError(f"backbone.size is {size}, but this backbone takes at most {most} tokens")
    overrides = transformer.get("tokenizer_args") or transformer.get("processor_kwargs") or {}
    options = model.read_optional(TOKENIZER_CONFIG) | overrides
    if options or model.has(TOKENIZER_CONFIG):
        definition = configured(definition, options, config)
    if transformer.get("do_lower_case"):
        definition = lowercased(definition)
    length = overrides.get("model_max_length") or transformer.get("max_seq_length") or options.get("model_max_length")
    side = options.get("truncation_side") or (definition.get("truncation") or {}).get("direction", "right")
    tokeniser = Tokeniser.of(definition, size or int(min(most, length or most)), side.lower() == "left", prompt)
    try:
        tokeniser.fitted("")
    except Exception as error:  # The library raises no kind of its own.
        raise ValueError(f"{TOKENIZER}: {error}") from error
    return tokeniser


def _pooling(file: str, options: Mapping[str, Any], tokeniser: Tokeniser) -> dict[str, Any]:
    named = options.get("pooling_mode") or [mode for flag, mode in POOLING_FLAGS.items() if options.get(flag)] or "mean"
    modes = [named] if isinstance(named, str) else named
    if not set(modes) <= set(pooling.MODES):
        raise unsupported(file, "pooling_mode", named, pooling.MODES)
    if options.get("include_prompt", True) or not tokeniser.prompt:
        return {"modes": modes}
    # The start token and the prompt's tokens are left out. The end token is not.
    return {"modes": modes, "skipped_tokens": int((tokeniser.fitted("") != PADDING).sum()) - 1}


def _dense(file: str, options: Mapping[str, Any]) -> dict[str, Any]:
    check_options(file, options, ON_THE_SENTENCE | {"use_residual": (False,)})
    named = options.get("activation_function", "torch.nn.Tanh")
    activation = named.rpartition(".")[2]
    if not named.startswith("torch.nn.") or activation not in pooling.ACTIVATIONS:
        raise unsupported(file, "activation_function", named, pooling.ACTIVATIONS)
    return {"type": "Dense", "activation": activation}
