"""Rendering a conversation with a model's chat template, as transformers does."""

import datetime
import json
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import jinja2
import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from cl_jax.data.readers.layouts import Conversation, Message
from cl_jax.errors import InputError

# A model that has no template learns instructions in Alpaca's format.
ALPACA = (
    "{% for message in messages %}"
    "{% if message.role == 'user' %}{{ '### Instruction:\\n' + message.content + '\\n\\n' }}"
    "{% elif message.role == 'assistant' %}{{ '### Response:\\n' + message.content + eos_token }}"
    "{% else %}{{ message.content + '\\n\\n' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Response:\\n' }}{% endif %}"
)
MARKER = "qzxmarker"  # No template writes this word by itself.


class Passage(NamedTuple):
    """A text that is encoded at once, and the start and end of each part of it that is scored."""

    text: str
    spans: list[tuple[int, int]]


class ChatTemplate:
    """A model's templates by name: `default`, and perhaps `tool_use`. They run in Jinja's sandbox."""

    def __init__(self, model: str, templates: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self.model = model
        self.templates = templates
        self.special_tokens = special_tokens
        self._shown: dict[str, bool] = {}

    def render(self, conversation: Conversation, now: datetime.datetime, add_generation_prompt: bool = False) -> str:
        """Return the text of a conversation. `now` is the date that the template may write."""
        has_tool_template = "tools" in conversation.variables and "tool_use" in self.templates
        variables = {"tools": None, "documents": None, **self.special_tokens, **conversation.variables}
        variables |= {"messages": conversation.messages, "add_generation_prompt": add_generation_prompt}
        try:
            template = _compile(self.templates["tool_use" if has_tool_template else "default"])
            return template.render(variables, strftime_now=now.strftime)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"the chat template of {self.model} is not valid Jinja: {error}") from error
        except Exception as error:  # A template is a program, and may raise any error.
            raise InputError(f"{conversation.place}: the chat template of {self.model} fails on it: {error}") from error

    def turn_end(self) -> str:
        """Return what the template writes after an answer."""
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": MARKER}]
        text = self.render(Conversation("a short conversation", messages, [1], {}), datetime.datetime.now())
        if MARKER not in text:
            raise InputError(f"the chat template of {self.model} does not show the assistant's answers")
        return text.rpartition(MARKER)[2]

    def around_question(self, now: datetime.datetime) -> tuple[str, str]:
        """Return what the template writes before the user's first turn, and between that and the answer."""
        conversation = Conversation("a short conversation", [{"role": "user", "content": MARKER}], [], {})
        before, _, after = self.render(conversation, now, add_generation_prompt=True).partition(MARKER)
        return before, after

    def passages(self, conversation: Conversation, now: datetime.datetime, after_stop: str) -> list[Passage]:
        """Return the conversation's text with its answers marked, each up to the `after_stop` that closes its turn.

        Some templates write an answer differently once later turns follow it, as when they drop its reasoning. Such an
        answer gets a passage of its own, so that it is learned as it will be generated.
        """
        whole = Passage(self.render(conversation, now), [])
        separate = []
        for number in conversation.answers:
            asked = self.render(_first_messages(conversation, number), now, add_generation_prompt=True)
            answered = self.render(_first_messages(conversation, number + 1), now)
            start = common_length(asked, answered)
            end = len(answered.removesuffix(after_stop))
            question = conversation.messages[number - 1]["content"].strip()
            rewrites_question = question in asked and question not in asked[:start]
            if start >= end or rewrites_question:
                raise InputError(
                    f"{conversation.place}: the chat template of {self.model} rewrites a question once it is answered, "
                    "so the answer cannot be marked. Give prompt and completion"
                )
            if whole.text.startswith(answered[:end]):
                whole.spans.append((start, end))
            else:
                separate.append(Passage(answered, [(start, end)]))
        return [*separate, whole] if whole.spans else separate

    def check_shows_tools(self, conversation: Conversation, now: datetime.datetime) -> None:
        """Refuse tools, their calls or their results if the template would drop them."""
        for part, marked in _with_marked_tools(conversation).items():
            if not self._shows(part, marked, now):
                raise InputError(
                    f"{conversation.place} has {part}, which the chat template of {self.model} cannot show. "
                    "Use a model that was made for tools, or leave such rows out"
                )

    def drops_reasoning(self, conversation: Conversation, now: datetime.datetime) -> bool:
        """Return whether an answer has reasoning that the template does not show."""
        for number in conversation.answers:
            if "reasoning_content" in conversation.messages[number]:
                marked = _with_changed_message(conversation, number, {"reasoning_content": MARKER, "thinking": MARKER})
                return not self._shows("reasoning", _first_messages(marked, number + 1), now)
        return False

    def _shows(self, part: str, marked: Conversation, now: datetime.datetime) -> bool:
        """Return whether the template writes this part of a conversation, for which `marked` has the marker."""
        if part not in self._shown:
            self._shown[part] = MARKER in self.render(marked, now)
        return self._shown[part]


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of what two texts, or two lists of tokens, both begin with."""
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(place for place in range(length) if first[place] != second[place])


def _with_marked_tools(conversation: Conversation) -> dict[str, Conversation]:
    """Return, for each way in which the conversation uses tools, a copy that has the marker in that place."""
    marked = {}
    if "tools" in conversation.variables:
        first, *others = conversation.variables["tools"]
        tools = [_with_marker_as_name(first), *others]
        marked["tools"] = conversation._replace(variables=conversation.variables | {"tools": tools})
    for number, message in enumerate(conversation.messages):
        if "tool_calls" in message and "a tool call" not in marked:
            calls = [_with_marker_as_name(call) for call in message["tool_calls"]]
            marked["a tool call"] = _with_changed_message(conversation, number, {"tool_calls": calls})
        if message["role"] == "tool" and "a tool's result" not in marked:
            marked["a tool's result"] = _with_changed_message(conversation, number, {"content": MARKER})
    return marked


def _with_marker_as_name(tool: dict[str, Any]) -> dict[str, Any]:
    return tool | {"function": {**tool["function"], "name": MARKER}}


def _with_changed_message(conversation: Conversation, number: int, changes: Message) -> Conversation:
    messages = list(conversation.messages)
    messages[number] = messages[number] | changes
    return conversation._replace(messages=messages)


def _first_messages(conversation: Conversation, count: int) -> Conversation:
    return conversation._replace(messages=conversation.messages[:count])


class _GenerationTag(jinja2.ext.Extension):
    """Render what stands in `{% generation %}`. Answers are found without the tag, which most templates lack."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


@cache
def _compile(template: str) -> jinja2.Template:
    extensions = [_GenerationTag, jinja2.ext.loopcontrols]
    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise_exception
    return sandbox.from_string(template)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Write JSON as transformers does. Jinja's own filter escapes HTML and sorts the keys."""
    known = {name: options[name] for name in ("separators", "sort_keys") if name in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **known)


def _raise_exception(message: str) -> None:
    raise jinja2.TemplateError(message)
