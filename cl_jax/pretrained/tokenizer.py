"""A language model's tokenizer: from texts and conversations to the token ids that transformers gives, and back."""

import datetime
import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cl_jax.data.readers.layouts import Conversation, Record
from cl_jax.errors import InputError
from cl_jax.pretrained.chat_template import ALPACA, ChatTemplate, Passage, common_length
from cl_jax.pretrained.hub import CONFIG, ModelFolder
from cl_jax.pretrained.language_model import ChatFormat
from cl_jax.pretrained.tokenizer_classes import (
    MOST_CHARACTERS_A_TOKEN,
    TOKENIZER,
    TOKENIZER_CONFIG,
    compile_tokenizer,
    language_model_definition,
    tokens_by_role,
)

TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
SPECIAL_TOKENS_FILE = "special_tokens_map.json"


class Example(NamedTuple):
    """One text to learn or to test."""

    ids: np.ndarray
    scored: np.ndarray  # It is true at the tokens that are to be predicted.
    prompts: tuple[str, ...] = ()  # A router learns these texts, and chooses the example's adapter by the last.

    @classmethod
    def plain(cls, ids: Sequence[int]) -> "Example":
        """Score every token but the first, which nothing comes before."""
        return cls(np.array(ids, np.int32), np.arange(len(ids)) > 0)

    @property
    def is_plain_text(self) -> bool:
        return bool(self.scored[1:].all())


class EncodedRecord(NamedTuple):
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

    Attributes:
        prefix: the tokens that come before every text.
        start: the token that comes before a document.
        ends: the tokens that end a text. Examples end with the first.
    """

    def __init__(self, files: ModelFolder, verbatim: bool = False) -> None:
        self.name = files.name
        self.verbatim = verbatim
        config = files.read(CONFIG)
        options = files.read_optional(TOKENIZER_CONFIG)
        generation_config = files.read_optional("generation_config.json")
        definition = files.read(TOKENIZER) | {"truncation": None, "padding": None}
        texts = _read_texts(files, [SPECIAL_TOKENS_FILE, *TEMPLATE_FILES.values()])
        # The checksum of the weights covers the JSON files above, and this one covers the others.
        self.checksum = hashlib.sha256(json.dumps(texts, sort_keys=True).encode()).hexdigest()

        if verbatim:
            special_tokens = tokens_by_role(options)
        else:
            token_map = json.loads(texts.get(SPECIAL_TOKENS_FILE, "{}"))
            definition, special_tokens = language_model_definition(definition, options, config, token_map)
        self._tokenizer = compile_tokenizer(json.dumps(definition))
        self._added_ids = {token["id"] for token in definition["added_tokens"] if token["content"].strip()}

        self.ends = self._find_ends(special_tokens.get("eos_token", ""), [config, generation_config])
        self._end_texts = [text for text in map(self._tokenizer.id_to_token, self.ends) if text]
        if not verbatim:
            special_tokens.setdefault("eos_token", self._tokenizer.id_to_token(self.ends[0]))

        self.prefix = self._find_prefix()
        possible_starts = (*self.prefix, config.get("bos_token_id"), self.ends[0])
        self.start: int = next(token for token in possible_starts if token is not None)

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

    def encode_example(self, record: Record, longest: int, now: datetime.datetime, ends: bool = True) -> EncodedRecord:
        """Encode a record as a whole, and mark what is scored. A document longer than `longest` is cut up."""
        if isinstance(record, Conversation):
            return self._encode_conversation(record, longest, now)
        completion = self._without_end(record.completion)
        if not record.prompt:
            ids = self.encode_text(completion)
            if ends:
                ids.append(self.ends[0])
            # Neighbouring pieces share a token, since a piece's first is not scored.
            starts = range(0, len(ids) - 1, longest - 1)
            return EncodedRecord([Example.plain(ids[start : start + longest]) for start in starts], set())
        text = record.prompt + completion
        if len(text) > MOST_CHARACTERS_A_TOKEN * longest:
            return EncodedRecord([], set())
        completion_span = (len(record.prompt), len(text))
        example, open_endings = self._mark(Passage(text, [completion_span]), self.encode_text)
        example = self._with_end(example)
        return EncodedRecord([example] if len(example.ids) <= longest else [], open_endings)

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

    def chat_format(self, now: datetime.datetime) -> ChatFormat | None:
        """Return the tokens around the user's first turn, or None if the model cannot hold a conversation."""
        if not self.has_template:
            return None
        try:
            before, after = self.template.around_question(now)
        except InputError:  # A template that cannot render a conversation is no obstacle to plain prompts.
            return None
        # A last space belongs to the question's first token.
        opening = self.encode(before.rstrip(" ")) or [self.start]
        handover = self.encode(after)
        return ChatFormat(tuple(opening), tuple(handover)) if handover else None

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

    def _find_ends(self, eos_token: str, configs: list[dict[str, Any]]) -> tuple[int, ...]:
        ends = self.encode(eos_token)
        for config in configs:
            given = config.get("eos_token_id")
            if isinstance(given, list):
                ends += [token for token in given if token is not None]
            elif given is not None:
                ends.append(given)
        if not ends:
            raise InputError(f"the backbone {self.name} names no token that ends a text")
        return tuple(dict.fromkeys(ends))

    def _find_prefix(self) -> list[int]:
        """Return the tokens that the tokenizer itself puts before a text."""
        with_specials = self._tokenizer.encode("a").ids
        first_plain = self.encode("a")[0]
        return with_specials[: with_specials.index(first_plain)]

    def _encode_conversation(self, conversation: Conversation, longest: int, now: datetime.datetime) -> EncodedRecord:
        messages = list(conversation.messages)
        for number in conversation.answers:
            messages[number] = messages[number] | {"content": self._without_end(messages[number]["content"])}
        conversation = conversation._replace(messages=messages)
        self.template.check_shows_tools(conversation, now)
        text = self.template.render(conversation, now)
        if len(text) > MOST_CHARACTERS_A_TOKEN * longest or len(self.encode(text)) > longest:
            return EncodedRecord([], set())

        # If the template has no token that ends a turn, each answer must end the text, or the model would never stop.
        needs_end = self._turn_end.stop is None
        encoded = EncodedRecord([], set())
        for passage in self.template.passages(conversation, now, self._turn_end.after):
            if needs_end:
                _, last_answer_end = passage.spans[-1]
                passage = passage._replace(text=passage.text[:last_answer_end])
            example, open_endings = self._mark(passage, self.encode)
            if needs_end:
                example = self._with_end(example)
            if len(example.ids) > longest:
                return EncodedRecord([], set())
            encoded.examples.append(example)
            encoded.open_endings.update(open_endings)
        return encoded

    def _mark(self, passage: Passage, encode: Callable[[str], list[int]]) -> tuple[Example, set[int]]:
        """Encode a passage, and score each token that overlaps a span. Also return the open endings before the spans.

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
            stop = min(len(through), common_length(through, ids) + 1)
            scored[max(first, 1) : stop] = True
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
