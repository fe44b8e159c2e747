"""Reading fine-tuners' files. Each layout becomes texts or conversations here, so that nothing else knows it."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cl_jax.data.readers.folders import check_exists
from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.tables import FORMATS, Table, is_table, read_table
from cl_jax.data.readers.text import COMPRESSED, read_utf8
from cl_jax.errors import InputError

DOCUMENTS = (".md", ".markdown", ".rst", ".txt")
CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
ALPACA_COLUMNS = ("instruction", "input", "context", "output", "response", "history")
COLUMNS = ("prompt", "completion", "text", "system", *CONVERSATION_COLUMNS, *ALPACA_COLUMNS)
ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}
WEIGHT_KEYS = ("weight", "loss_weight", "train", "loss")

Message = dict[str, Any]


class Text(NamedTuple):
    """A completion with its prompt, or a document, which has no prompt."""

    place: str  # An error names the text by this.
    prompt: str
    completion: str

    def question(self) -> Any:
        """Return what the model is asked. Examples that share it belong on one side of a split."""
        return self.prompt or self.completion


class Conversation(NamedTuple):
    """Messages in the form that chat templates take."""

    place: str
    messages: list[Message]
    answers: list[int]  # These messages are learned, and the others are only context.
    variables: dict[str, Any]  # The template gets these too, such as `tools`.

    def question(self) -> Any:
        """Return all that comes before the last answer."""
        return self.messages[: self.answers[-1]]


Record = Text | Conversation


class NamedColumns(NamedTuple):
    """The columns that `--text` and `--label` name."""

    text: Sequence[str] = ()
    label: str = ""

    def names(self) -> list[str]:
        return [name for name in (*self.text, self.label) if name]


UNNAMED = NamedColumns()


@dataclasses.dataclass(frozen=True, eq=False)
class Records:
    name: str
    records: list[Record]
    origin: str  # It says which columns or files the records come from.
    is_instructions: bool = False  # Unlike other conversations, these suit a model that has no chat template.

    @property
    def is_chat(self) -> bool:
        return isinstance(self.records[0], Conversation)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the content. It does not depend on the file's format or on the order of the rows."""
        digests = sorted(content_digest(record[1:]) for record in self.records)
        return hashlib.sha256(b"".join(digests)).hexdigest()[:24]


def content_digest(content: Any) -> bytes:
    spelling = json.dumps(content, sort_keys=True, default=str)
    return hashlib.blake2b(spelling.encode(), digest_size=12).digest()


def read_records(
    name: str, origin: Any, encoding: str = "", named: NamedColumns = UNNAMED, remembered: NamedColumns = UNNAMED
) -> Records:
    """Read examples to learn or to score. If no columns are named, the `remembered` ones are tried first."""
    table = open_table(name, origin, encoding, [*named.names(), *remembered.names()])
    return _source_of(table, _chosen_columns(table, named, remembered), with_answers=True)


def read_prompts(table: Table, named: NamedColumns, remembered: NamedColumns) -> list[Record]:
    """Read what is to be continued. A conversation is continued from before its last answer, if it ends with one."""
    columns = _chosen_columns(table, named, remembered._replace(label=""))
    prompts: list[Record] = []
    for record in _source_of(table, columns, with_answers=False).records:
        if isinstance(record, Conversation) and record.messages[-1]["role"] == "assistant":
            record = record._replace(messages=record.messages[:-1])
        prompts.append(record)
    return prompts


def open_table(name: str, origin: Any, encoding: str, more_columns: Sequence[str] = ()) -> Table:
    """Open any source as a table. Documents, and the lines of a `.txt` file, become the rows of a column `text`."""
    if isinstance(origin, str | Path):
        path = Path(origin).expanduser()
        check_exists(path)
        if path.is_dir():
            return _text_table(name, [_read_text(file, encoding) for file in _documents_in(path)])
        if _suffix(path) == ".txt":
            return _text_table(name, _read_text(path, encoding).split("\n"))
        if _suffix(path) in DOCUMENTS:
            return _text_table(name, [_read_text(path, encoding)])
    if not is_table(origin):
        raise InputError(f"{name} is not a .txt or .md file, a folder of those, or {FORMATS}")
    columns = [*more_columns, *COLUMNS]
    return read_table(name, origin, columns, columns, encoding)


def as_conversation(place: str, turns: Any, variables: Mapping[str, Any] | None = None) -> Conversation:
    """Bring a list of turns, in OpenAI's or ShareGPT's spelling, into the form that chat templates take."""
    turns = _as_json(turns)
    if not turns or not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise InputError(f"{place} must have a list of messages, each with a role and a content")
    messages: list[Message] = []
    answers: list[int] = []
    for number, turn in enumerate(turns):
        turn_place = f"{place}, message {number + 1}"
        message = _message(turn_place, turn)
        # Nothing comes before a first message, so it cannot be learned as an answer.
        if number and message["role"] == "assistant" and _is_learned(turn_place, turn):
            answers.append(number)
        messages.append(message)
    return Conversation(place, messages, answers, dict(variables or {}))


def _chosen_columns(table: Table, named: NamedColumns, remembered: NamedColumns) -> NamedColumns:
    if not named.names() and all(map(table.find, remembered.names())):
        return remembered
    return named


def _source_of(table: Table, named: NamedColumns, with_answers: bool) -> Records:
    """Recognise the table's layout. A lone `prompt` or `text` often repeats other columns, so those two come last."""
    reader = _Reader(table, with_answers)
    conversation_column = reader.first_of(*CONVERSATION_COLUMNS)
    if named.names():
        return reader.named(named)
    if table.find("prompt") and table.find("completion"):
        return reader.pairs(["prompt"], "completion")
    if conversation_column:
        return reader.conversations(conversation_column)
    if table.find("instruction"):
        return reader.alpaca()
    if table.find("prompt") or table.find("completion"):
        return reader.pairs(["prompt"], "completion")
    if table.find("text"):
        return reader.documents(["text"])
    raise InputError(
        f"{table.name} needs the columns prompt and completion, instruction and output, messages, or text. It has "
        f"{reader.header()}: name the prompts' column with --text, and the completions' with --label"
    )


class _Reader:
    """A reader of one table's rows, which notes the columns that it uses. Predicting needs no answers."""

    def __init__(self, table: Table, with_answers: bool) -> None:
        self.table = table
        self.with_answers = with_answers
        self.places = [table.row(index) for index in table.frame.index]
        self.used: list[str] = []

    def named(self, columns: NamedColumns) -> Records:
        text = list(columns.text) or [self.first_of("prompt", "text") or "prompt"]
        if columns.label:
            return self.pairs(text, columns.label)
        if self._holds_turns(text[0]):
            return self.conversations(text[0])
        if self.table.find("completion") and text != ["completion"]:
            return self.pairs(text, "completion")
        return self.documents(text)

    def documents(self, columns: list[str]) -> Records:
        texts = zip(self.places, self._joined(columns), strict=True)
        if self.with_answers:
            return self._source([Text(place, "", text) for place, text in texts if text.strip()])
        return self._source([Text(place, text, "") for place, text in texts])

    def pairs(self, prompt_columns: list[str], completion_column: str) -> Records:
        self._require(*prompt_columns, flag="--text")
        if self.with_answers:
            self._require(completion_column, flag="--label")
        if self._holds_turns(prompt_columns[0]):
            return self._pairs_of_turns(prompt_columns[0], completion_column)
        prompts = self._filled(self._joined(prompt_columns), prompt_columns[0])
        completions = self._answers(completion_column)
        return self._source(self._approved(list(map(Text, self.places, prompts, completions))))

    def conversations(self, column: str) -> Records:
        rows = zip(self.places, self._filled(self._cells(column), column), strict=True)
        return self._source(self._with_context([as_conversation(place, turns) for place, turns in rows]))

    def alpaca(self) -> Records:
        """Read Alpaca's layout, whose instruction and input make the user's turn."""
        instructions = self._texts("instruction")
        inputs = self._texts(self.first_of("input", "context"))
        questions = ["\n\n".join(filter(str.strip, parts)) for parts in zip(instructions, inputs, strict=True)]
        answer_column = self.first_of("output", "response", "completion") or "output"
        if self.with_answers:
            self._require(answer_column, flag="--text and --label")
        answers = self._answers(answer_column)
        histories = self._cells("history")
        conversations = []
        for row, question in enumerate(self._filled(questions, "instruction")):
            history = _as_json(histories[row]) or []
            if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
                raise InputError(f"{self.places[row]} must have pairs of a question and its answer as its history")
            turns = []
            for asked, answered in [*history, [question, answers[row]]]:
                turns += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
            conversations.append(as_conversation(self.places[row], turns))
        return self._source(self._with_context(conversations), is_instructions=True)

    def first_of(self, *names: str) -> str:
        """Return the first of these columns that the table has, or an empty name."""
        return next((name for name in names if self.table.find(name)), "")

    def header(self) -> str:
        return ", ".join(map(repr, self.table.frame.columns[:30]))

    def _pairs_of_turns(self, prompt_column: str, completion_column: str) -> Records:
        """Read a prompt and a completion that are lists of turns. The prompt's answers are only context."""
        prompts = self._filled(self._cells(prompt_column), prompt_column)
        conversations = list(map(as_conversation, self.places, prompts))
        if self.with_answers:
            completions = self._filled(self._cells(completion_column), completion_column)
            if not self._holds_turns(completion_column):
                completions = [[{"role": "assistant", "content": text}] for text in self._texts(completion_column)]
            for row, prompt in enumerate(conversations):
                turns = _as_json(completions[row])
                if not isinstance(turns, list):
                    raise InputError(f"{prompt.place} must have a list of messages as its {completion_column}")
                whole = as_conversation(prompt.place, [*prompt.messages, *turns])
                answers = [number for number in whole.answers if number >= len(prompt.messages)]
                conversations[row] = whole._replace(answers=answers)
        return self._source(self._approved(self._with_context(conversations)))

    def _with_context(self, conversations: list[Conversation]) -> list[Record]:
        """Add what the columns `system`, `tools` and `chat_template_kwargs` hold for each row."""
        systems = self._texts("system")
        tools = self._cells(self.first_of("tools", "functions"))
        options = self._cells("chat_template_kwargs")
        completed: list[Record] = []
        for row, (place, messages, answers, _) in enumerate(conversations):
            if self.with_answers:
                _check_complete(place, messages, answers)
            if systems[row].strip() and messages[0]["role"] != "system":
                messages = [{"role": "system", "content": systems[row]}, *messages]
                answers = [number + 1 for number in answers]
            completed.append(
                Conversation(place, messages, answers, template_variables(place, tools[row], options[row]))
            )
        return completed

    def _approved(self, records: list[Record]) -> list[Record]:
        """Leave out the completions that TRL's column `label` marks as bad ones."""
        if not self.with_answers or not self.table.find("label") or self.table.find("label") in self.used:
            return records
        verdicts = [str(cell).lower() for cell in self.table.column("label")]
        if not set(verdicts) <= {"true", "false"}:
            return records
        self.used.append("label (only where it is true)")
        return [record for record, verdict in zip(records, verdicts, strict=True) if verdict == "true"]

    def _source(self, records: Sequence[Record], is_instructions: bool = False) -> Records:
        if not records:
            raise InputError(f"{self.table.name} has no example to use: it holds no text")
        columns = list(dict.fromkeys(self.used))
        origin = f"the column{'s' if len(columns) > 1 else ''} {', '.join(columns)}"
        return Records(self.table.name, list(records), origin, is_instructions)

    def _require(self, *names: str, flag: str) -> None:
        for name in names:
            if not self.table.find(name):
                raise InputError(f"{self.table.name} has no column '{name}'. It has {self.header()}: use {flag}")

    def _holds_turns(self, column: str) -> bool:
        """Return whether the column's cells are lists of messages, which a CSV spells in JSON."""
        first = _as_json(next(iter(self.table.column(column).dropna()), None))
        if not isinstance(first, list) or not first or not isinstance(first[0], dict):
            return False
        return "role" in first[0] or "from" in first[0]

    def _answers(self, column: str) -> list[str]:
        return self._filled(self._texts(column), column) if self.with_answers else [""] * len(self.places)

    def _joined(self, columns: list[str]) -> list[str]:
        self._require(*columns, flag="--text")
        return ["\n".join(filter(None, cells)) for cells in zip(*map(self._texts, columns), strict=True)]

    def _texts(self, column: str) -> list[str]:
        """Return a column's texts, which are all empty if the table lacks it."""
        header = self.table.find(column)
        if header is None:
            return [""] * len(self.places)
        self.used.append(header)
        texts = list(self.table.texts(header))
        if self.table.separator:
            return texts  # A CSV's line ends are its editor's choice, and not part of the text.
        cells = self.table.column(header)
        return [cell if isinstance(cell, str) else text for cell, text in zip(cells, texts, strict=True)]

    def _cells(self, column: str) -> list[Any]:
        """Return a column's cells as they are, with None for a missing one."""
        header = self.table.find(column)
        if header is None:
            return [None] * len(self.places)
        self.used.append(header)
        return [None if pd.isna(cell) is True else cell for cell in self.table.column(header)]

    def _filled(self, cells: list[Any], column: str) -> list[Any]:
        for place, cell in zip(self.places, cells, strict=True):
            if cell is None or (isinstance(cell, str) and not cell.strip()):
                raise InputError(f"{place} has no {column}")
        return cells


def _message(place: str, turn: dict[str, Any]) -> Message:
    """Return one turn with a known role, a text as its content, and its tool calls in transformers' form."""
    message = {key: value for key, value in turn.items() if value is not None and key not in WEIGHT_KEYS}
    speaker = str(message.pop("role", message.pop("from", ""))).strip().lower()
    content = message.pop("content", message.pop("value", ""))
    if speaker not in ROLES:
        raise InputError(f"{place} has the role '{speaker}', which is not system, user, assistant or tool")
    if speaker == "function_call":
        content = [{"type": "tool_call", "value": content}]
    parts = _parts_by_type(place, content)

    calls = []
    for given in (*parts["tool_call"], message.pop("tool_calls", []), message.pop("function_call", [])):
        given = _as_json(given)
        calls += given if isinstance(given, list) else [given]
    if calls:
        message["tool_calls"] = [_tool_call(place, call) for call in calls]
    reasoning = "".join(parts["reasoning"]) or message.get("reasoning_content") or message.get("thinking")
    reasoning = reasoning or message.get("reasoning")
    if reasoning:
        message |= {"reasoning_content": reasoning, "thinking": reasoning}  # Templates read it by either name.
    return {"role": ROLES[speaker], "content": "".join(parts["text"])} | message


def _parts_by_type(place: str, content: Any) -> dict[str, list[Any]]:
    """Sort a content into its texts, its reasoning and its tool calls."""
    parts: dict[str, list[Any]] = {"text": [], "reasoning": [], "tool_call": []}
    if not isinstance(content, list):
        parts["text"].append(content if isinstance(content, str) else json.dumps(content, ensure_ascii=False))
        return parts
    for part in content:
        part = part if isinstance(part, dict) else {"text": part}
        kind = str(part.get("type") or "text").removeprefix("input_").removeprefix("output_")
        if kind not in parts:
            raise InputError(f"{place} has a part of the type '{kind}', but the model reads only text")
        value = next((part[key] for key in ("text", "value", "content") if part.get(key) is not None), None)
        if kind != "tool_call" and not isinstance(value, str):
            raise InputError(f"{place} has a part with no text")
        parts[kind].append(value)
    return parts


def _tool_call(place: str, call: Any) -> dict[str, Any]:
    """Return a call with its arguments as an object, which templates need. OpenAI spells them as a JSON text."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"{place} has a tool call that is not an object with a name and arguments")
    arguments = _as_json(function.get("arguments") or {})
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _is_learned(place: str, turn: dict[str, Any]) -> bool:
    weight = next((turn[key] for key in WEIGHT_KEYS if turn.get(key) is not None), 1)
    if weight not in (0, 1):
        raise InputError(f"{place} has the weight {weight!r}. All scored tokens weigh the same, so it must be 0 or 1")
    return bool(weight)


def _check_complete(place: str, messages: list[Message], answers: list[int]) -> None:
    if not answers:
        raise InputError(f"{place} has no answer by the assistant to learn")
    for number, message in enumerate(messages):
        if message["content"].strip() or "tool_calls" in message:
            continue
        if number in answers or message["role"] == "user":
            raise InputError(f"{place}, message {number + 1} has no content")


def template_variables(place: str, tools: Any, options: Any = None) -> dict[str, Any]:
    """Return what a row gives to the template beside its messages."""
    tools = _as_json(tools) or []
    options = _as_json(options) or {}
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"{place} must have a list of JSON schemas as its tools")
    if not isinstance(options, dict):
        raise InputError(f"{place} must have an object as its chat_template_kwargs")
    if not tools:
        return options
    # ShareGPT gives only each function's schema.
    schemas = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return options | {"tools": schemas}


def _as_json(value: Any) -> Any:
    """Return the lists and dictionaries that a cell holds, or spells in JSON. Any other text stays as it is."""
    if not isinstance(value, str):
        return _without_arrays(value)
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _without_arrays(value: Any) -> Any:
    """Turn Parquet's NumPy arrays into lists, since a template must not reach an array's methods."""
    if isinstance(value, Mapping):
        return {key: _without_arrays(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_without_arrays(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _documents_in(folder: Path) -> Iterator[Path]:
    """Yield the documents below a folder. A table there is refused, because leaving it out would lose examples."""
    for path in sorted(folder.rglob("*")):
        if not path.is_file() or any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts):
            continue
        if _suffix(path) in DOCUMENTS:
            yield path
        elif is_table(path):
            raise InputError(f"{folder} is read as a folder of documents, but has the table {path}: give that itself")


def _read_text(path: Path, encoding: str) -> str:
    try:
        return str(read_utf8(path, encoding, Limits()), "utf-8").replace("\r\n", "\n")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error


def _text_table(name: str, texts: list[str]) -> Table:
    column = pd.Series(texts, dtype=object)
    filled = column[[bool(text.strip()) for text in texts]]
    if filled.empty:
        raise InputError(f"{name} holds no text. A document's name must end in {', '.join(DOCUMENTS)}")
    return Table(name, pd.DataFrame({"text": filled}))


def _suffix(path: Path) -> str:
    """Return the suffix that names the format, which a compressed file has before its last."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED else path).suffix.lower()
