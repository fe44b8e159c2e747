"""Applying tokenizer_config.json to tokenizer.json, as transformers does.

transformers keeps the vocabulary of tokenizer.json, but each of its classes builds the other steps from the options.
"""

from collections.abc import Mapping
from typing import Any

from cl_jax.backbones.options import check_options, unsupported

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
