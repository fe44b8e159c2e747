"""Reading a language model's sources into tokenised examples."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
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

    @property
    def is_plain_text(self) -> bool:
        return bool(self.scored[1:].all())


@dataclasses.dataclass(frozen=True)
class TextTask:
    name: str
    train: list[Example]
    test: list[Example]
    too_long: int
    fingerprint: str
    is_held_out: bool  # A source with too few examples is tested on those that it trains on.
    is_chat: bool = False

    def lengths(self) -> list[int]:
        """Return the lengths of the examples that make sense only whole. Any part of a plain text will do."""
        return [len(example.ids) for example in self.train if not example.is_plain_text]

    def facts(self) -> dict[str, Any]:
        """Return what a run records of it."""
        counts = {"n_train": len(self.train), "n_test": len(self.test), "too_long": self.too_long}
        kind = {"held_out": self.is_held_out, "chat": self.is_chat}
        return {"name": Path(self.name).name, "fingerprint": self.fingerprint} | counts | kind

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
    tables = [text_table(name, own, encoding) for own in splits]
    (train, *given_test), counts = zip(*(read_examples(table, tokeniser, longest) for table in tables), strict=True)
    # The order of the rows makes no difference to what is held out, or to which source it is.
    train.sort(key=lambda example: _digest(example.ids))
    fingerprint = hashlib.sha256(b"".join(own.ids.tobytes() + own.scored.tobytes() for own in train)).hexdigest()[:24]
    train, test = (train, given_test[0]) if given_test else _held_out(train, config)
    train = train[: config.train_per_task or None]
    tested = test or train[: config.test_per_task]
    return TextTask(name, train, tested, sum(counts), fingerprint, bool(test), _is_chat(tables[0]))


def read_examples(table: Table, tokeniser: Tokeniser, longest: int) -> tuple[list[Example], int]:
    """Return the examples, and the number of others that are too long."""
    read = list(_examples(table, tokeniser, longest))
    if not (usable := [example for example in read if example is not None]):
        reason = f"all have more than {longest:,} tokens (see backbone.size)" if read else "it holds no text"
        raise InputError(f"{table.name} has no example to use: {reason}")
    return usable, len(read) - len(usable)


def read_general(path: str, tokeniser: Tokeniser, longest: int, most_tokens: int, encoding: str) -> list[Example]:
    """Return the file's first passages, every token of which is scored. A passage gets no token for its end."""
    examples = list[Example]()
    for example in filter(None, _examples(text_table(path, path, encoding), tokeniser, longest, ends=False)):
        examples.append(Example(example.ids[: most_tokens + 1], example.scored[: most_tokens + 1]))
        if (most_tokens := most_tokens - examples[-1].scored.sum()) <= 0:
            break
    if not examples:
        raise InputError(f"{path} holds no text to score")
    return examples


def read_prompts(table: Table) -> list[str | Messages]:
    """A conversation is continued from before its last answer, if it ends with one."""
    if _is_chat(table):
        return [own[: len(own) - (own[-1]["role"] == "assistant")] for own in _conversations(table)]
    return list(table.texts("text" if table.find("text") and not table.find("prompt") else "prompt"))


def _is_chat(table: Table) -> bool:
    return bool(table.find("messages")) and not (table.find("prompt") or table.find("completion"))


def _examples(table: Table, tokeniser: Tokeniser, longest: int, ends: bool = True) -> Iterator[Example | None]:
    """None stands for an example that is too long. A plain text is never too long, because it can be cut anywhere."""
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
        raise InputError(f"{table.name} needs the columns prompt and completion, or text, or messages; it has {header}")


def text_table(name: str, origin: Any, encoding: str, keep: Sequence[str] = ()) -> Table:
    """Each line of a `.txt` file is a text."""
    if isinstance(origin, str | Path):
        check_exists(path := Path(origin).expanduser())
        if ".txt" in map(str.lower, path.suffixes[-2:]) and path.is_file():
            text = str(read_utf8(path, encoding, Limits()), "utf-8")
            lines = pd.Series(text.replace("\r\n", "\n").split("\n"), dtype=object)
            return Table(name, pd.DataFrame({"text": lines[lines.str.strip() != ""]}))
    if not is_table(origin):
        raise InputError(f"{name} is not a .txt file, nor {FORMATS}")
    return read_table(name, origin, COLUMNS, [*COLUMNS, *keep], encoding)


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
        prompt = example.ids if example.is_plain_text else example.ids[: example.scored.argmax()]
        groups.setdefault(_digest(prompt), []).append(example)
    wanted, test = min(config.test_per_task, round(config.test_share * len(examples))), list[Example]()
    for _, group in sorted(groups.items())[1:]:
        if len(test) + len(group) <= wanted:
            test += group
    held = {*map(id, test)}
    return [example for example in examples if id(example) not in held], test


def _digest(ids: np.ndarray) -> bytes:
    return hashlib.blake2b(ids.tobytes(), digest_size=8).digest()
