"""Turning a text into the token ids that a backbone takes, as its files ask.

transformers keeps the vocabulary of tokenizer.json, but each of its classes builds the other steps from the options.
"""

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import jax
import numpy as np

from cl_jax.errors import InputError
from cl_jax.pretrained import bert, pooling
from cl_jax.pretrained.bert import PADDING
from cl_jax.pretrained.hub import WEIGHTS, ModelFolder, check_options, unsupported

TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
USUAL_CLASS = {
    "bert": "BertTokenizer",
    "mpnet": "MPNetTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
GENERIC_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")  # These take tokenizer.json as it is.
BERT_TOKENS = {"cls": "[CLS]", "sep": "[SEP]", "unk": "[UNK]", "pad": "[PAD]", "mask": "[MASK]"}
ROBERTA_TOKENS = {"cls": "<s>", "sep": "</s>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"}
# Each class has a kind of vocabulary and default special tokens, of which the first two start and end a text.
CLASSES = {
    "BertTokenizer": ("WordPiece", BERT_TOKENS),
    "DistilBertTokenizer": ("WordPiece", BERT_TOKENS),
    "ElectraTokenizer": ("WordPiece", BERT_TOKENS),
    "MPNetTokenizer": ("WordPiece", ROBERTA_TOKENS | {"unk": "[UNK]"}),
    "RobertaTokenizer": ("BPE", ROBERTA_TOKENS),
    "XLMRobertaTokenizer": ("Unigram", {"bos": "<s>", "eos": "</s>"} | ROBERTA_TOKENS),
}
SPECIAL = {"special": True, "normalized": False, "single_word": False, "lstrip": False, "rstrip": False}


def configured(definition: Mapping[str, Any], options: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Return tokenizer.json with the steps that `options` ask for. `config` is the model's config.json."""
    check_options(TOKENIZER_CONFIG, options, {"split_special_tokens": (False,), "auto_map": ()})
    added = {token["id"]: token for token in definition["added_tokens"]}
    added |= {int(id): token | {"id": int(id)} for id, token in options.get("added_tokens_decoder", {}).items()}
    definition = {**definition, "added_tokens": [added[id] for id in sorted(added)]}

    named = options.get("tokenizer_class") or config.get("tokenizer_class") or USUAL_CLASS[config["model_type"]]
    if (name := named.removesuffix("Fast")) in GENERIC_CLASSES:
        return definition
    if name not in CLASSES:
        raise unsupported(TOKENIZER_CONFIG, "tokenizer_class", named, CLASSES)
    kind, default_tokens = CLASSES[name]
    if definition["model"].get("type", kind) != kind:
        raise unsupported(TOKENIZER_CONFIG, f"tokenizer_class, for a {definition['model']['type']} vocabulary,", named)
    special = [_content(options.get(f"{role}_token") or default) for role, default in default_tokens.items()]
    return definition | _steps(kind, definition, options) | _special_tokens(definition, special)


def lowercased(definition: Mapping[str, Any]) -> dict[str, Any]:
    """Return tokenizer.json with sentence-transformers' `do_lower_case` ahead of its own normalizer."""
    steps = [{"type": "Lowercase"}, *_normalizers(definition)]
    return {**definition, "normalizer": {"type": "Sequence", "normalizers": steps}}


def _steps(kind: str, definition: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    if kind == "WordPiece":
        normalizer = {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": options.get("tokenize_chinese_chars", True),
            "strip_accents": options.get("strip_accents"),
            "lowercase": options.get("do_lower_case", True),
        }
        return {"normalizer": normalizer, "pre_tokenizer": {"type": "BertPreTokenizer"}}
    if kind == "BPE":
        space = bool(options.get("add_prefix_space"))
        return {
            "normalizer": None,
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": space, "trim_offsets": True},
        }
    check_options(TOKENIZER_CONFIG, options, {"add_prefix_space": (True,)})  # tokenizers 1.0 has no other form.
    splits = [{"type": "WhitespaceSplit"}, {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}]
    return {
        "normalizer": next((step for step in _normalizers(definition) if step["type"] == "Precompiled"), None),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
    }


def _special_tokens(definition: Mapping[str, Any], special: list[str]) -> dict[str, Any]:
    """Keep the special tokens whole where a text contains them, and put the first two around every text."""
    added, vocabulary = {token["content"]: token for token in definition["added_tokens"]}, definition["model"]["vocab"]
    if missing := set(special) - added.keys():
        ids = vocabulary if isinstance(vocabulary, dict) else {piece: id for id, (piece, _) in enumerate(vocabulary)}
        added |= {token: SPECIAL | {"id": ids[token], "content": token} for token in missing & ids.keys()}
    parts: dict[str, Any] = {"added_tokens": sorted(added.values(), key=lambda token: token["id"])}
    if added.keys() >= set(special[:2]):
        start, end = ([token, added[token]["id"]] for token in special[:2])
        parts["post_processor"] = {"type": "BertProcessing", "cls": start, "sep": end}
    return parts


def _normalizers(definition: Mapping[str, Any]) -> list[Any]:
    normalizer = definition.get("normalizer")
    return normalizer.get("normalizers", [normalizer]) if normalizer else []


def _content(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


CHARACTERS_A_TOKEN = 100  # This is the length of WordPiece's longest word.


@dataclasses.dataclass(frozen=True)
class Tokeniser:
    definition: str = dataclasses.field(repr=False)  # It has the form of tokenizer.json.
    length: int  # Longer texts are cut.
    cuts_start: bool = False  # Longer texts lose their start, not their end.
    prompt: str = ""  # It goes before every text.

    @classmethod
    def of(cls, definition: Mapping[str, Any], length: int, cuts_start: bool, prompt: str) -> "Tokeniser":
        direction = "Left" if cuts_start else "Right"
        cut = {"max_length": length, "strategy": "LongestFirst", "stride": 0, "direction": direction}
        return cls(json.dumps({**definition, "truncation": cut, "padding": None}), length, cuts_start, prompt)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length,)

    def fitted(self, text: str) -> np.ndarray:
        """Return the text's ids, padded to one of a few lengths. No other text affects which, or its features."""
        text, enough = self.prompt + text, CHARACTERS_A_TOKEN * self.length
        # Part of a huge text nearly always fills the model's input, and is much quicker to tokenise.
        ids = self._tokenizer.encode(text[-enough:] if self.cuts_start else text[:enough]).ids
        if len(ids) < self.length and len(text) > enough:
            ids = self._tokenizer.encode(text).ids
        padded_length = min(self.length, max(16, 1 << (len(ids) - 1).bit_length()))
        return np.array([*ids, *[PADDING] * (padded_length - len(ids))], np.int32)

    def count_cut(self, texts: Iterable[str]) -> int:
        """Return how many of the texts lose a part, because they have more tokens than the backbone takes."""
        # A token has a byte at least, so short texts need no tokenising. The margin is for special tokens.
        long_texts = (text for text in texts if 2 * len((self.prompt + text).encode(errors="replace")) > self.length)
        return sum(int(np.sum(self._with_one_more.fitted(text) != PADDING) > self.length) for text in long_texts)

    def padded(self, ids: np.ndarray) -> np.ndarray:
        return np.pad(ids, (0, self.length - len(ids)), constant_values=PADDING)

    def standardised(self, ids: jax.Array) -> jax.Array:
        return ids

    @cached_property
    def _with_one_more(self) -> "Tokeniser":
        return Tokeniser.of(json.loads(self.definition), self.length + 1, self.cuts_start, self.prompt)

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_str(self.definition)
        # transformers pins a version before 1.0, which has no `compile`.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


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
