"""Reading a language model's sources into tokenised examples."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cl_jax.data.readers.folders import check_exists
from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.tables import FORMATS, Table, is_table, read_table
from cl_jax.data.readers.text import read_utf8
from cl_jax.errors import InputError
from cl_jax.language.config import LanguageConfig
from cl_jax.language.tokeniser import Messages, Piece, Tokeniser

COLUMNS = ("prompt", "completion", "text", "messages")
CHARACTERS_A_TOKEN = 100  # No token is longer, so a far longer example is known to be too long without tokenising it.


class Example(NamedTuple):
    ids: np.ndarray
    scored: np.ndarray  # It is true at the tokens that are to be predicted.

    @classmethod
    def of(cls, pieces: list[Piece]) -> "Example":
        scored = np.array([is_scored for ids, is_scored in pieces for _ in ids], bool)
        scored[:1] = False  # Nothing comes before the first token.
        return cls(np.array([token for ids, _ in pieces for token in ids], np.int32), scored)


@dataclasses.dataclass(frozen=True)
class TextTask:
    name: str
    train: list[Example]
    test: list[Example]
    too_long: int
    fingerprint: str
    is_held_out: bool  # A source with too few examples is tested on those that it trains on.

    def describe(self, longest: int) -> str:
        tested = f"{len(self.test):,} held out" if self.is_held_out else "tested on the same, with none held out"
        left_out = f"; {self.too_long:,} of more than {longest:,} tokens are left out (see backbone.size)"
        return f"{self.name}: {len(self.train):,} training examples, {tested}{left_out * bool(self.too_long)}"


def read_task(
    name: str, origin: Any, tokeniser: Tokeniser, longest: int, config: LanguageConfig, encoding: str
) -> TextTask:
    """`origin` is a path, a data frame, or a mapping of `train` and `test` to those."""
    if isinstance(origin, Mapping) and origin.keys() != {"train", "test"}:
        raise InputError(f"{name} must be a path, a data frame, or a mapping of train and test to such")
    splits = [origin["train"], origin["test"]] if isinstance(origin, Mapping) else [origin]
    (train, *given_test), counts = zip(
        *(read_examples(name, own, tokeniser, longest, encoding) for own in splits), strict=True
    )
    # The order of the rows makes no difference to what is held out, or to which source it is.
    train.sort(key=lambda example: _digest(example.ids))
    fingerprint = hashlib.sha256(b"".join(own.ids.tobytes() + own.scored.tobytes() for own in train)).hexdigest()[:24]
    train, test = (train, given_test[0]) if given_test else _held_out(train, config)
    train = train[: config.train_per_task or None]
    return TextTask(name, train, test or train[: config.test_per_task], sum(counts), fingerprint, bool(test))


def read_examples(
    name: str, origin: Any, tokeniser: Tokeniser, longest: int, encoding: str
) -> tuple[list[Example], int]:
    """Return the examples, and the number of others that are too long."""
    read = list(_examples(name, origin, tokeniser, longest, encoding))
    if not (usable := [example for example in read if example is not None]):
        reason = f"all have more than {longest:,} tokens (see backbone.size)" if read else "it holds no text"
        raise InputError(f"{name} has no example to use: {reason}")
    return usable, len(read) - len(usable)


def read_general(path: str, tokeniser: Tokeniser, longest: int, most_tokens: int, encoding: str) -> list[Example]:
    """Return the file's first passages, every token of which is scored. A passage gets no token for its end."""
    examples = list[Example]()
    for example in filter(None, _examples(path, path, tokeniser, longest, encoding, ends=False)):
        examples.append(Example(example.ids[: most_tokens + 1], example.scored[: most_tokens + 1]))
        if (most_tokens := most_tokens - examples[-1].scored.sum()) <= 0:
            break
    if not examples:
        raise InputError(f"{path} holds no text to score")
    return examples


def read_prompts(path: Path, tokeniser: Tokeniser, encoding: str, keep: list[str]) -> tuple[Table, list[list[int]]]:
    """A conversation is continued from before its last answer, if it ends with one."""
    table = _table(str(path), path, encoding, keep)
    if table.find("messages"):
        turns = (own[: len(own) - (own[-1]["role"] == "assistant")] for own in _conversations(table))
        return table, [tokeniser.chat_prompt(own) for own in turns]
    column = "text" if table.find("text") and not table.find("prompt") else "prompt"
    return table, [tokeniser.prompt(text) for text in table.texts(column)]


def _examples(
    name: str, origin: Any, tokeniser: Tokeniser, longest: int, encoding: str, ends: bool = True
) -> Iterator[Example | None]:
    """None stands for an example that is too long. A plain text is never too long, because it can be cut anywhere."""
    table = _table(name, origin, encoding)
    if table.find("completion") or table.find("prompt"):
        for row, prompt, completion in zip(
            table.frame.index, table.texts("prompt"), table.texts("completion"), strict=True
        ):
            if not completion.strip():
                raise InputError(f"{table.row(row)} has no completion")
            is_huge = len(prompt) + len(completion) > CHARACTERS_A_TOKEN * longest
            yield None if is_huge else _if_short(Example.of(tokeniser.pair(prompt, completion)), longest)
    elif table.find("messages"):
        for row, messages in zip(table.frame.index, _conversations(table), strict=True):
            if not (pieces := tokeniser.conversation(messages)):
                raise InputError(f"{table.row(row)} has no answer by the assistant to learn")
            yield _if_short(Example.of(pieces), longest)
    elif table.find("text"):
        for text in filter(str.strip, table.texts("text")):
            ids = [*tokeniser.prompt(text), *tokeniser.stops[:ends]]
            yield from (
                Example.of([(ids[start : start + longest], True)]) for start in range(0, len(ids) - 1, longest - 1)
            )
    else:
        header = ", ".join(map(repr, table.frame.columns[:30]))
        raise InputError(
            f"{name} needs the columns prompt and completion, or text, or messages. Its header has {header}"
        )


def _table(name: str, origin: Any, encoding: str, keep: list[str] | None = None) -> Table:
    """Each line of a `.txt` file is a text."""
    if isinstance(origin, str | Path):
        check_exists(path := Path(origin).expanduser())
        if ".txt" in map(str.lower, path.suffixes[-2:]) and path.is_file():
            lines = pd.Series(
                str(read_utf8(path, encoding, Limits()), "utf-8").replace("\r\n", "\n").split("\n"), dtype=object
            )
            return Table(name, pd.DataFrame({"text": lines[lines.str.strip() != ""]}))
    if not is_table(origin):
        raise InputError(f"{name} is not a .txt file, nor {FORMATS}")
    return read_table(name, origin, COLUMNS, [*COLUMNS, *(keep or ())], encoding)


def _conversations(table: Table) -> Iterator[Messages]:
    for row, cell in table.column("messages").items():
        try:
            messages = [dict(message) for message in (json.loads(cell) if isinstance(cell, str) else cell)]
            if not messages or not all(isinstance(own["content"], str) for own in messages):
                raise ValueError
            yield [own | {"role": own["role"].lower()} for own in messages]
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(
                f"{table.row(row)} must be a list of messages, each with a role and a text as content"
            ) from error


def _if_short(example: Example, longest: int) -> Example | None:
    return example if len(example.ids) <= longest else None


def _held_out(examples: list[Example], config: LanguageConfig) -> tuple[list[Example], list[Example]]:
    """Examples with one prompt stay on one side, or the test would only measure what was learned by heart."""
    groups: dict[bytes, list[Example]] = {}
    for example in examples:
        is_plain_text = example.scored[1:].all()
        groups.setdefault(_digest(example.ids if is_plain_text else example.ids[: example.scored.argmax()]), []).append(
            example
        )
    wanted, test, held = (
        min(config.test_per_task, round(config.test_share * len(examples))),
        list[Example](),
        set[int](),
    )
    for _, group in sorted(groups.items())[1:]:
        if len(test) + len(group) <= wanted:
            test += group
            held |= {*map(id, group)}
    return [example for example in examples if id(example) not in held], test


def _digest(ids: np.ndarray) -> bytes:
    return hashlib.blake2b(ids.tobytes(), digest_size=8).digest()
