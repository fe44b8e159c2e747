"""From texts and conversations to token ids, and back. The ids are those that transformers gives."""

import datetime
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cl_jax.data.readers.layouts import Conversation, Record
from cl_jax.errors import InputError
from cl_jax.pretrained.chat_template import ALPACA, ChatTemplate, Passage, common_length
from cl_jax.pretrained.hub import CONFIG, ModelFolder

TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
CLASS_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
}
CHARACTERS_A_TOKEN = 100  # No token is longer, so a far longer text is known to be too long without encoding it.


class Example(NamedTuple):
    ids: np.ndarray
    scored: np.ndarray  # It is true at the tokens that are to be predicted.

    @classmethod
    def plain(cls, ids: Sequence[int]) -> "Example":
        """Score every token but the first, which nothing comes before."""
        return cls(np.array(ids, np.int32), np.arange(len(ids)) > 0)

    @property
    def is_plain_text(self) -> bool:
        return bool(self.scored[1:].all())


class Encoded(NamedTuple):
    """What one record becomes. It has no example if it is too long."""

    examples: list[Example]
    open_endings: set[int]  # A prompt alone ends with such a token, but its answer joins that into another.


class TurnEnd(NamedTuple):
    """What a chat template writes after an answer: a text, a token that stops generation, and more text."""

    before: str
    stop: int | None
    after: str


class Tokenizer:
    """A model's tokenizer with its chat template.

    A `verbatim` one takes tokenizer.json as it is, and has only the special tokens of tokenizer_config.json.
    """

    def __init__(self, files: ModelFolder, verbatim: bool = False) -> None:
        import tokenizers

        self.name = files.name
        self.verbatim = verbatim
        config = files.read(CONFIG)
        options = files.read_optional("tokenizer_config.json")
        generation = files.read_optional("generation_config.json")
        definition = files.read("tokenizer.json") | {"truncation": None, "padding": None}
        texts = _read_texts(files, [SPECIAL_TOKENS_FILE, *TEMPLATE_FILES.values()])
        # The checksum of the weights covers the JSON files above, and this one covers the others.
        self.checksum = hashlib.sha256(json.dumps(texts, sort_keys=True).encode()).hexdigest()

        special_tokens = _named_tokens(options)
        if not verbatim:
            kind = _tokenizer_class(definition, options, config)
            special_tokens = _special_tokens(
                definition, options, kind, json.loads(texts.get(SPECIAL_TOKENS_FILE, "{}"))
            )
            definition |= _steps(kind, options)
            definition["added_tokens"] = _added_tokens(definition, options, special_tokens)
        self._added_ids = {token["id"] for token in definition["added_tokens"] if token["content"].strip()}
        tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(definition))
        # transformers pins a version before 1.0, which has no `compile`.
        self._tokenizer: Any = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

        ends = self.encode(special_tokens.get("eos_token", ""))
        for given in (config.get("eos_token_id"), generation.get("eos_token_id")):
            ends += given if isinstance(given, list) else [given]
        self.ends = tuple(dict.fromkeys(token for token in ends if token is not None))
        if not self.ends:
            raise InputError(f"the backbone {self.name} names no token that ends a text")
        self._end_texts = [text for text in map(self._tokenizer.id_to_token, self.ends) if text]
        if not verbatim:
            special_tokens.setdefault("eos_token", self._tokenizer.id_to_token(self.ends[0]))

        marked = self._tokenizer.encode("a").ids
        self.prefix: list[int] = marked[: marked.index(self.encode("a")[0])]  # These come before every text.
        starts = (*self.prefix, config.get("bos_token_id"), self.ends[0])
        self.start: int = next(token for token in starts if token is not None)

        templates = _templates(options, texts)
        self.has_template = "default" in templates
        if not self.has_template:
            templates = {"default": self.decode(self.prefix, with_specials=True) + ALPACA}
        self.template = ChatTemplate(self.name, templates, special_tokens)

    def encode(self, text: str) -> list[int]:
        """Return the ids of a text, with nothing put around them."""
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int], with_specials: bool = False) -> str:
        return self._tokenizer.decode([int(token) for token in ids], skip_special_tokens=not with_specials)

    def encode_text(self, text: str) -> list[int]:
        """Return the ids of a text with the tokens that begin every text, unless it has those already."""
        ids = self.encode(text)
        if ids[: len(self.prefix)] != self.prefix:
            ids = [*self.prefix, *ids]
        return ids or [self.start]

    def encode_prompt(self, record: Record, now: datetime.datetime) -> list[int]:
        """Return the ids that generation continues."""
        if isinstance(record, Conversation):
            self.template.check_shows_tools(record, now)
            return self.encode(self.template.render(record, now, add_generation_prompt=True))
        return self.encode_text(record.prompt)

    def encode_example(self, record: Record, longest: int, now: datetime.datetime, ends: bool = True) -> Encoded:
        """Encode a record as a whole, and mark what is scored. A document longer than `longest` is cut up."""
        if isinstance(record, Conversation):
            return self._encode_conversation(record, longest, now)
        completion = self._without_end(record.completion)
        if not record.prompt:
            ids = self.encode_text(completion) + list(self.ends[:1] if ends else ())
            starts = range(0, len(ids) - 1, longest - 1)
            return Encoded([Example.plain(ids[start : start + longest]) for start in starts], set())
        text = record.prompt + completion
        if len(text) > CHARACTERS_A_TOKEN * longest:
            return Encoded([], set())
        example, open_endings = self._mark(Passage(text, [(len(record.prompt), len(text))]), self.encode_text)
        example = self._with_end(example)
        return Encoded([example] if len(example.ids) <= longest else [], open_endings)

    def decode_completion(self, prompt_ids: Sequence[int], all_ids: Sequence[int], is_chat: bool) -> str:
        """Return what `all_ids` add to the prompt. Alone, the new tokens would lose a SentencePiece's leading space."""
        if self.verbatim:
            return self.decode(all_ids[len(prompt_ids) :])
        whole = self.decode(all_ids)
        completion = whole[common_length(self.decode(prompt_ids), whole) :]
        if is_chat:
            return completion.removesuffix(self._turn_end.before).strip(" ")
        return completion

    def tokens_continuing(self, ending: int) -> list[int]:
        """Return the tokens that may take the place of a prompt's last token without changing the prompt's text."""
        text = self._tokenizer.id_to_token(ending)
        vocabulary = self._tokenizer.get_vocab()
        return [number for token, number in vocabulary.items() if token.startswith(text) or text.startswith(token)]

    @cached_property
    def stops(self) -> tuple[int, ...]:
        """The tokens that end generation: those that end a text, and the one that ends the assistant's turn."""
        with suppress(InputError):  # A template that cannot render a conversation is no obstacle to plain prompts.
            if self._turn_end.stop is not None:
                return tuple(dict.fromkeys((*self.ends, self._turn_end.stop)))
        return self.ends

    @cached_property
    def _turn_end(self) -> TurnEnd:
        text = self.template.turn_end()
        for token in self.encode(text):
            if token in self._added_ids or token in self.ends:
                before, _, after = text.partition(self._tokenizer.id_to_token(token))
                return TurnEnd(before, token, after)
        return TurnEnd(text, None, "")

    def _encode_conversation(self, conversation: Conversation, longest: int, now: datetime.datetime) -> Encoded:
        messages = list(conversation.messages)
        for number in conversation.answers:
            messages[number] = messages[number] | {"content": self._without_end(messages[number]["content"])}
        conversation = conversation._replace(messages=messages)
        self.template.check_shows_tools(conversation, now)
        text = self.template.render(conversation, now)
        if len(text) > CHARACTERS_A_TOKEN * longest or len(self.encode(text)) > longest:
            return Encoded([], set())

        encoded = Encoded([], set())
        for passage in self.template.passages(conversation, now, self._turn_end.after):
            if self._turn_end.stop is None:  # Unless it learns to end the text here, the model would never stop.
                passage = passage._replace(text=passage.text[: passage.spans[-1][1]])
            example, open_endings = self._mark(passage, self.encode)
            encoded.examples.append(self._with_end(example) if self._turn_end.stop is None else example)
            encoded.open_endings.update(open_endings)
        is_too_long = any(len(example.ids) > longest for example in encoded.examples)
        return Encoded([], set()) if is_too_long else encoded

    def _mark(self, passage: Passage, encode: Callable[[str], list[int]]) -> tuple[Example, set[int]]:
        """Encode a passage, and score each token that overlaps a span.

        tokenizers 1.0 gives no offsets. A place in the text lies where the tokens of the text up to it stop agreeing
        with those of the whole.
        """
        ids = encode(passage.text)
        scored = np.zeros(len(ids), bool)
        open_endings = set()
        for start, end in passage.spans:
            before = encode(passage.text[:start])
            through = ids if end == len(passage.text) else encode(passage.text[:end])
            first = common_length(before, ids)
            if first < len(before):
                open_endings.add(before[-1])
            scored[max(first, 1) : min(len(through), common_length(through, ids) + 1)] = True
        return Example(np.array(ids, np.int32), scored), open_endings

    def _without_end(self, text: str) -> str:
        """Remove an end token that the user has written, since each example gets one."""
        for end in self._end_texts:
            if text.rstrip().endswith(end):
                return text.rstrip().removesuffix(end)
        return text

    def _with_end(self, example: Example) -> Example:
        return Example(np.append(example.ids, np.int32(self.ends[0])), np.append(example.scored, True))


def _read_texts(files: ModelFolder, names: list[str]) -> dict[str, str]:
    return {name: files.path(name).read_text("utf-8") for name in names if files.has(name)}


def _templates(options: dict[str, Any], texts: dict[str, str]) -> dict[str, str]:
    """Return the chat templates by name. Those in files of their own replace those of tokenizer_config.json."""
    in_files = {name: texts[file] for name, file in TEMPLATE_FILES.items() if file in texts}
    in_options = options.get("chat_template")
    if in_files or not in_options:
        return in_files
    if isinstance(in_options, str):
        return {"default": in_options}
    return {entry["name"]: entry["template"] for entry in in_options}


def _tokenizer_class(definition: dict[str, Any], options: dict[str, Any], config: dict[str, Any]) -> str:
    """Return the class whose own steps transformers puts around the vocabulary, or nothing if it keeps the file's."""
    usual = "GPT2Tokenizer" if config["model_type"] == "gpt2" else "LlamaTokenizer"
    named = (options.get("tokenizer_class") or config.get("tokenizer_class") or usual).removesuffix("Fast")
    if definition["model"].get("type", "BPE") != "BPE":
        return ""
    is_byte_level = "ByteLevel" in json.dumps([definition.get("pre_tokenizer"), definition.get("decoder")])
    return named if named == ("GPT2Tokenizer" if is_byte_level else "LlamaTokenizer") else ""


def _steps(kind: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of tokenizer.json that this class of transformers replaces."""
    if kind == "GPT2Tokenizer":
        adds_space = bool(options.get("add_prefix_space"))
        split = {"type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": True, "use_regex": True}
        return {"normalizer": None, "pre_tokenizer": split}
    if kind == "LlamaTokenizer":
        scheme = "always" if options.get("legacy") else "first"
        if options.get("add_prefix_space") is False:
            scheme = "never"
        split = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        return {"normalizer": None, "pre_tokenizer": split}
    return {}


def _named_tokens(entries: dict[str, Any]) -> dict[str, str]:
    """Return entries such as `eos_token`, each of which is a text or an object with the text as its content."""
    tokens = {}
    for name, token in entries.items():
        if name.endswith("_token") and isinstance(token, str | dict):
            tokens[name] = token if isinstance(token, str) else token["content"]
    return tokens


def _special_tokens(
    definition: dict[str, Any], options: dict[str, Any], kind: str, token_map: dict[str, Any]
) -> dict[str, str]:
    """Return the tokens that a template gets by name. The map's win, unless the options list all added tokens."""
    known = {*definition["model"]["vocab"], *_contents(definition["added_tokens"])} if kind else set()
    defaults = {name: token for name, token in CLASS_TOKENS.get(kind, {}).items() if token in known}
    if "added_tokens_decoder" in options:
        return _named_tokens(defaults | token_map | options)
    return _named_tokens(defaults | options | token_map)


def _added_tokens(
    definition: dict[str, Any], options: dict[str, Any], special_tokens: dict[str, str]
) -> list[dict[str, Any]]:
    """Return the tokens that stay whole wherever a text has them."""
    added = {token["id"]: token for token in definition["added_tokens"]}
    for number, token in options.get("added_tokens_decoder", {}).items():
        added[int(number)] = token | {"id": int(number)}
    vocabulary = definition["model"]["vocab"]
    flags = {"special": True, "normalized": False, "single_word": False, "lstrip": False, "rstrip": False}
    for token in special_tokens.values():
        if isinstance(vocabulary, dict) and token in vocabulary:
            added.setdefault(vocabulary[token], {"id": vocabulary[token], "content": token})
    return [flags | added[number] for number in sorted(added)]


def _contents(tokens: list[dict[str, Any]]) -> Iterator[str]:
    return (token["content"] for token in tokens)
