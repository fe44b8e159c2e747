"""Building a model's tokenizer as transformers does.

transformers keeps the vocabulary of tokenizer.json, which is called the definition here. But each of its classes
replaces the steps around that vocabulary by its own, which follow the options of tokenizer_config.json.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from cl_jax.pretrained.hub import check_options, unsupported

Json = Mapping[str, Any]

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
MOST_CHARACTERS_A_TOKEN = 100  # No token is longer, so a far longer text is known to be too long without encoding it.
SPECIAL_TOKEN_FLAGS = {"special": True, "normalized": False, "single_word": False, "lstrip": False, "rstrip": False}


def _bert_steps(definition: Json, options: Json) -> dict[str, Any]:
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": options.get("tokenize_chinese_chars", True),
        "strip_accents": options.get("strip_accents"),
        "lowercase": options.get("do_lower_case", True),
    }
    return {"normalizer": normalizer, "pre_tokenizer": {"type": "BertPreTokenizer"}}


def _byte_level_steps(definition: Json, options: Json) -> dict[str, Any]:
    adds_space = bool(options.get("add_prefix_space"))
    split = {"type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": True, "use_regex": True}
    return {"normalizer": None, "pre_tokenizer": split}


def _xlm_roberta_steps(definition: Json, options: Json) -> dict[str, Any]:
    check_options(TOKENIZER_CONFIG, options, {"add_prefix_space": (True,)})  # tokenizers 1.0 has no other form.
    precompiled = [step for step in _normalizers(definition) if step["type"] == "Precompiled"]
    splits = [{"type": "WhitespaceSplit"}, {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}]
    return {
        "normalizer": precompiled[0] if precompiled else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
    }


def _llama_steps(definition: Json, options: Json) -> dict[str, Any]:
    if options.get("add_prefix_space") is False:
        scheme = "never"
    elif options.get("legacy"):
        scheme = "always"
    else:
        scheme = "first"
    split = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return {"normalizer": None, "pre_tokenizer": split}


class TokenizerClass(NamedTuple):
    """What one of transformers' classes makes of tokenizer.json."""

    vocabulary_type: str
    steps: Callable[[Json, Json], dict[str, Any]]  # It returns the entries of the definition that the class replaces.
    default_tokens: dict[str, str]  # Of an encoder's, the first starts every text and the second ends it.


BERT_TOKENS = {
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "unk_token": "[UNK]",
    "pad_token": "[PAD]",
    "mask_token": "[MASK]",
}
ROBERTA_TOKENS = {
    "cls_token": "<s>",
    "sep_token": "</s>",
    "unk_token": "<unk>",
    "pad_token": "<pad>",
    "mask_token": "<mask>",
}
LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
GPT2_TOKENS = dict.fromkeys(LLAMA_TOKENS, "<|endoftext|>")

ENCODER_CLASSES = {
    "BertTokenizer": TokenizerClass("WordPiece", _bert_steps, BERT_TOKENS),
    "DistilBertTokenizer": TokenizerClass("WordPiece", _bert_steps, BERT_TOKENS),
    "ElectraTokenizer": TokenizerClass("WordPiece", _bert_steps, BERT_TOKENS),
    "MPNetTokenizer": TokenizerClass("WordPiece", _bert_steps, ROBERTA_TOKENS | {"unk_token": "[UNK]"}),
    "RobertaTokenizer": TokenizerClass("BPE", _byte_level_steps, ROBERTA_TOKENS),
    "XLMRobertaTokenizer": TokenizerClass("Unigram", _xlm_roberta_steps, LLAMA_TOKENS | ROBERTA_TOKENS),
}
LANGUAGE_MODEL_CLASSES = {
    "GPT2Tokenizer": TokenizerClass("BPE", _byte_level_steps, GPT2_TOKENS),
    "LlamaTokenizer": TokenizerClass("BPE", _llama_steps, LLAMA_TOKENS),
}
GENERIC_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")  # These keep the steps of tokenizer.json.
USUAL_CLASS = {
    "bert": "BertTokenizer",
    "mpnet": "MPNetTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
    "gpt2": "GPT2Tokenizer",
    "llama": "LlamaTokenizer",
}


def encoder_definition(definition: Json, options: Json, config: Json) -> dict[str, Any]:
    """Return the definition that transformers builds for a text encoder, whose config.json is `config`."""
    check_options(TOKENIZER_CONFIG, options, {"split_special_tokens": (False,), "auto_map": ()})
    given_name = _class_name(options, config)
    name = given_name.removesuffix("Fast")
    if name in GENERIC_CLASSES:
        return _rebuild(definition, options, None, ())
    if name not in ENCODER_CLASSES:
        raise unsupported(TOKENIZER_CONFIG, "tokenizer_class", given_name, ENCODER_CLASSES)
    tokenizer_class = ENCODER_CLASSES[name]
    if not _fits_vocabulary(tokenizer_class, definition):
        option = f"tokenizer_class, for a {definition['model']['type']} vocabulary,"
        raise unsupported(TOKENIZER_CONFIG, option, given_name)

    defaults = tokenizer_class.default_tokens
    special_tokens = [_content(options.get(role) or default) for role, default in defaults.items()]
    rebuilt = _rebuild(definition, options, tokenizer_class, special_tokens)

    ids = {token["content"]: token["id"] for token in rebuilt["added_tokens"]}
    start, end = special_tokens[:2]
    if start in ids and end in ids:
        rebuilt["post_processor"] = {"type": "BertProcessing", "cls": [start, ids[start]], "sep": [end, ids[end]]}
    return rebuilt


def language_model_definition(
    definition: Json, options: Json, config: Json, token_map: Json
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the definition that transformers builds for a language model, and its special tokens by their roles.

    `token_map` is special_tokens_map.json. Its tokens win, unless the options list all added tokens.
    """
    tokenizer_class = _language_model_class(definition, options, config)
    vocabulary = definition["model"]["vocab"]
    defaults = {}
    if tokenizer_class:
        known = {*vocabulary, *(token["content"] for token in definition["added_tokens"])}
        defaults = {role: token for role, token in tokenizer_class.default_tokens.items() if token in known}

    if "added_tokens_decoder" in options:
        special_tokens = tokens_by_role({**defaults, **token_map, **options})
    else:
        special_tokens = tokens_by_role({**defaults, **options, **token_map})
    is_unigram = isinstance(vocabulary, list)  # Such a vocabulary keeps only the added tokens that its files list.
    return _rebuild(definition, options, tokenizer_class, () if is_unigram else special_tokens.values()), special_tokens


def tokens_by_role(options: Json) -> dict[str, str]:
    """Return the texts of options such as `eos_token`."""
    tokens = {}
    for role, token in options.items():
        if role.endswith("_token") and isinstance(token, str | dict):
            tokens[role] = _content(token)
    return tokens


def lowercased(definition: Json) -> dict[str, Any]:
    """Return the definition with sentence-transformers' `do_lower_case` ahead of its own normalizer."""
    steps = [{"type": "Lowercase"}, *_normalizers(definition)]
    return {**definition, "normalizer": {"type": "Sequence", "normalizers": steps}}


def compile_tokenizer(definition: str) -> Any:
    """Return the tokenizer of the `tokenizers` library for a definition in JSON."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(definition)
    # transformers pins a version before 1.0, which has no `compile`.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _class_name(options: Json, config: Json) -> str:
    usual = USUAL_CLASS.get(config["model_type"], GENERIC_CLASSES[0])
    return options.get("tokenizer_class") or config.get("tokenizer_class") or usual


def _fits_vocabulary(tokenizer_class: TokenizerClass, definition: Json) -> bool:
    expected = tokenizer_class.vocabulary_type
    return definition["model"].get("type", expected) == expected


def _language_model_class(definition: Json, options: Json, config: Json) -> TokenizerClass | None:
    """Return the class that the options name if it suits the vocabulary, or None to keep the definition's steps."""
    if config["model_type"] == "mistral":  # transformers ignores the class that these models name.
        return None
    is_byte_level = "ByteLevel" in json.dumps([definition.get("pre_tokenizer"), definition.get("decoder")])
    suitable = "GPT2Tokenizer" if is_byte_level else "LlamaTokenizer"
    tokenizer_class = LANGUAGE_MODEL_CLASSES[suitable]
    if _class_name(options, config).removesuffix("Fast") == suitable and _fits_vocabulary(tokenizer_class, definition):
        return tokenizer_class
    return None


def _rebuild(
    definition: Json, options: Json, tokenizer_class: TokenizerClass | None, special_tokens: Iterable[str]
) -> dict[str, Any]:
    """Return the definition with the steps of a class, and with all tokens that stay whole wherever a text has them."""
    added = {token["id"]: token for token in definition["added_tokens"]}
    for token_id, token in options.get("added_tokens_decoder", {}).items():
        added[int(token_id)] = token | {"id": int(token_id)}

    vocabulary = definition["model"]["vocab"]
    if isinstance(vocabulary, list):  # Unigram lists each piece with its score.
        vocabulary = {piece: token_id for token_id, (piece, _) in enumerate(vocabulary)}
    listed = {token["content"] for token in added.values()}
    for text in special_tokens:
        if text in vocabulary and text not in listed:
            added.setdefault(vocabulary[text], {"id": vocabulary[text], "content": text})

    rebuilt = {**definition, "added_tokens": [SPECIAL_TOKEN_FLAGS | added[token_id] for token_id in sorted(added)]}
    if tokenizer_class:
        rebuilt |= tokenizer_class.steps(definition, options)
    return rebuilt


def _normalizers(definition: Json) -> list[Any]:
    normalizer = definition.get("normalizer")
    return normalizer.get("normalizers", [normalizer]) if normalizer else []


def _content(token: str | Json) -> str:
    """Return the text of a token, which the files give either as such or as an object."""
    return token if isinstance(token, str) else token["content"]
