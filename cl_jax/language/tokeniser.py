"""From prompts, completions and conversations to token ids, and back."""

import datetime
import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from cl_jax.backbones.hub import CONFIG, ModelFolder
from cl_jax.errors import InputError

TEMPLATE = "chat_template.jinja"
Messages = Sequence[dict[str, Any]]
Piece = tuple[list[int], bool]  # These are token ids, and whether they are scored.


class Tokeniser:
    def __init__(self, files: ModelFolder) -> None:
        from tokenizers import Tokenizer

        self.name, self._options = files.name, files.read_optional("tokenizer_config.json")
        definition = files.read("tokenizer.json") | {"truncation": None, "padding": None}
        tokenizer = Tokenizer.from_str(json.dumps(definition))
        self._tokenizer: Any = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        self._template_text = files.path(TEMPLATE).read_text("utf-8") if files.has(TEMPLATE) else None

        config, generation = files.read(CONFIG), files.read_optional("generation_config.json")
        ends = [self.ids(self._special("eos_token")), config.get("eos_token_id"), generation.get("eos_token_id")]
        self.stops = tuple(
            dict.fromkeys(n for own in ends for n in (own if isinstance(own, list) else [own]) if n is not None)
        )
        if not self.stops:
            raise InputError(f"the backbone {self.name} names no token that ends a text")
        marked, plain = self.ids("a", with_specials=True), self.ids("a")
        self.prefix: list[int] = marked[: marked.index(plain[0])]  # The tokeniser puts these before every text.
        self.start: int = next(n for n in (*self.prefix, config.get("bos_token_id"), self.stops[0]) if n is not None)

    def ids(self, text: str, with_specials: bool = False) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=with_specials).ids

    def text(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=True)

    def prompt(self, text: str) -> list[int]:
        return [*self.prefix, *self.ids(text)] or [self.start]

    def pair(self, prompt: str, completion: str) -> list[Piece]:
        """The two are tokenised apart, because a prompt will be tokenised alone when it is continued."""
        return [(self.prompt(prompt), False), ([*self.ids(completion), self.stops[0]], True)]

    def chat_prompt(self, messages: Messages) -> list[int]:
        return self.ids(self._rendered(messages, is_prompt=True))

    def conversation(self, messages: Messages) -> list[Piece]:
        """Only what the assistant writes is scored."""
        pieces, written = list[Piece](), ""
        for turn in (turn for turn, message in enumerate(messages) if message["role"] == "assistant" and turn):
            asked, answered = self._rendered(messages[:turn], is_prompt=True), self._rendered(messages[: turn + 1])
            if not (asked.startswith(written) and answered.startswith(asked)):
                raise InputError(f"the chat template of {self.name} rewrites earlier turns: give prompt and completion")
            answer = self.ids(answered[len(asked) :])
            end = next((place + 1 for place, token in enumerate(answer) if token in self.stops), len(answer))
            pieces += [(self.ids(asked[len(written) :]), False), (answer[:end], True), (answer[end:], False)]
            written = answered
        return pieces

    def _special(self, name: str) -> str:
        token = self._options.get(name) or ""
        return token["content"] if isinstance(token, dict) else token

    def _rendered(self, messages: Messages, is_prompt: bool = False) -> str:
        specials = {name: self._special(name) for name in ("bos_token", "eos_token", "unk_token", "pad_token")}
        try:
            return self._template.render(messages=messages, add_generation_prompt=is_prompt, **specials)
        except jinja2.TemplateError as error:
            raise InputError(f"the chat template of {self.name} refuses these messages: {error}") from error

    @cached_property
    def _template(self) -> jinja2.Template:
        """It runs in Jinja's sandbox, with the functions that transformers gives it."""
        text = self._template_text or self._options.get("chat_template")
        if isinstance(text, list):
            text = {own["name"]: own["template"] for own in text}.get("default")
        if not text:
            raise InputError(f"{self.name} has no chat template: give prompt and completion, or use its chat version")
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": datetime.datetime.now().strftime}
        return sandbox.from_string(text)


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)
