"""From a source's records to a task: its encoded examples, and the split into training and test."""

import dataclasses
import datetime
import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cl_jax.data.readers.layouts import Conversation, Record, Records, content_digest
from cl_jax.errors import InputError
from cl_jax.language.config import LanguageConfig
from cl_jax.pretrained.tokenizer import Example, Tokenizer
from cl_jax.runtime.terminal import printable

OPENING_TOKENS = 32  # A piece of a document has no prompt, so it is routed by so many of its first tokens.
LEAST_REPLAYED = 32
MOST_REPLAYS = 4

log = logging.getLogger("cl_jax")


class EncodedExamples(NamedTuple):
    """A source's examples, in the order of its records."""

    examples: list[Example]
    questions: list[bytes]  # Each example has a digest of what it asks, and one of all of it.
    digests: list[bytes]
    too_long: int
    open_endings: set[int]


@dataclasses.dataclass(frozen=True)
class TextTask:
    source: Records
    train: list[Example]
    test: list[Example]
    too_long: int
    is_held_out: bool  # A source with too few examples is tested on those that it trains on.
    open_endings: Collection[int] = ()
    has_own_test: bool = False  # If so, its test examples come from another source.
    replayed: Sequence[Example] = ()  # A task that is continued also trains on these earlier examples.

    @property
    def name(self) -> str:
        return self.source.name

    def examples_of(self, epoch: int) -> list[Example]:
        """Return the examples of an epoch: the task's own, and about as many of those that it replays."""
        count = min(max(len(self.train), LEAST_REPLAYED), MOST_REPLAYS * len(self.replayed))
        places = range(epoch * count, (epoch + 1) * count)
        return [*self.train, *(self.replayed[place % len(self.replayed)] for place in places)]

    def continuing(self, earlier: Sequence["TextTask"]) -> "TextTask":
        """Return the task with the `earlier` ones' examples to replay. A later answer to a prompt replaces theirs."""
        asked = {example.prompts for example in (*self.train, *self.test)}
        replayed: list[Example] = []
        for task in reversed(earlier):
            replayed += [example for example in task.train if example.prompts not in asked]
            asked |= {example.prompts for example in task.train}
        order = np.random.RandomState(0).permutation(len(replayed))
        return dataclasses.replace(self, replayed=[replayed[place] for place in order])

    def lengths(self) -> list[int]:
        """Return the lengths of the examples that make sense only whole. Any part of a plain text will do."""
        return [len(example.ids) for example in self.train if not example.is_plain_text]

    def facts(self) -> dict[str, Any]:
        """Return what a run records of it."""
        return {
            "name": Path(self.name).name,
            "fingerprint": self.source.fingerprint,
            "n_train": len(self.train),
            "n_test": len(self.test),
            "too_long": self.too_long,
            "held_out": self.is_held_out,
            "chat": self.source.is_chat,
            "open_endings": sorted(self.open_endings),
        }

    def describe(self, tokenizer: Tokenizer, longest: int) -> str:
        """Say how the source was read."""
        tested = f"{len(self.test):,} {'to validate on' if self.has_own_test else 'held out'}"
        if not self.is_held_out:
            tested = "tested on the same, since data.test_share of them is too few to hold out"
        lines = [f"{self.name}: {len(self.train):,} training examples, {tested}", f"  from {self.source.origin}"]
        if self.too_long:
            lines.append(f"  {self.too_long:,} of more than {longest:,} tokens are left out (see backbone.size)")
        if self.source.is_chat and not tokenizer.has_template:
            lines.append("  in Alpaca's format, since the model has no chat template")
        if self.open_endings:
            ending = tokenizer.decode([min(self.open_endings)]) or " "
            lines.append(
                f"  some prompts end inside a token, at {ending!r}. predict allows for that, but other servers do not: "
                "for those, end a prompt with a word or a colon, and begin its completion with a space"
            )
        return "\n".join(map(printable, lines))


def make_task(
    train: Records, test: Records | None, tokenizer: Tokenizer, longest: int, config: LanguageConfig, date: str
) -> TextTask:
    """Encode a source. Without a `test` source, part of it is held out."""
    encoded = encode_source(train, tokenizer, longest, date)
    # Sorting by content makes the task the same for any order of the rows.
    rows = sorted(range(len(encoded.examples)), key=encoded.digests.__getitem__)
    too_long = encoded.too_long
    if test is None:
        wanted = min(config.test_per_task, round(config.test_share * len(rows)))
        # Where too many examples share a prompt, at least no copy of a test example is trained on.
        held_out = _held_out(rows, encoded.questions, wanted) or _held_out(rows, encoded.digests, wanted)
        test_examples = [encoded.examples[row] for row in rows if row in held_out]
        rows = [row for row in rows if row not in held_out]
    else:
        encoded_test = encode_source(test, tokenizer, longest, date, encoded.open_endings)
        test_examples = encoded_test.examples
        too_long += encoded_test.too_long
    train_examples = [encoded.examples[row] for row in rows[: config.train_per_task or None]]
    tested = test_examples or train_examples[: config.test_per_task]
    return TextTask(train, train_examples, tested, too_long, bool(test_examples), encoded.open_endings, bool(test))


def encode_source(
    source: Records, tokenizer: Tokenizer, longest: int, date: str, open_endings: Collection[int] = ()
) -> EncodedExamples:
    """Encode every record. `date` is the one that a chat template may write.

    `predict` draws a prompt's last token again if it is one of the open endings, so such a token is scored as well.
    """
    check_template(source, tokenizer)
    now = datetime.datetime.fromisoformat(date)
    examples: list[Example] = []
    questions: list[bytes] = []
    digests: list[bytes] = []
    endings = set(open_endings)
    too_long = 0
    for record in source.records:
        encoded = tokenizer.encode_example(record, longest, now)
        too_long += not encoded.examples
        endings |= encoded.open_endings
        question = content_digest(record.question())
        digest = content_digest(record[1:])
        is_document = not isinstance(record, Conversation) and not record.prompt
        for number, example in enumerate(encoded.examples):
            # The pieces of one document may lie on both sides of the split.
            piece = content_digest([digest.hex(), number]) if is_document else digest
            examples.append(example._replace(prompts=_prompts(record, example, tokenizer)))
            questions.append(piece if is_document else question)
            digests.append(piece)
    if not examples:
        raise InputError(
            f"{source.name} has no example to use: all have more than {longest:,} tokens (see backbone.size)"
        )
    conversations = [record for record in source.records if isinstance(record, Conversation)]
    if any(tokenizer.template.drops_reasoning(conversation, now) for conversation in conversations):
        log.warning(f"{source.name} has reasoning, which this model's chat template leaves out, so only answers count")
    if endings:
        examples = [_with_scored_endings(example, sorted(endings)) for example in examples]
    return EncodedExamples(examples, questions, digests, too_long, endings)


def encode_general(source: Records, tokenizer: Tokenizer, longest: int, most_tokens: int, date: str) -> list[Example]:
    """Return the source's first passages, up to so many scored tokens. A passage gets no token for its end."""
    check_template(source, tokenizer)
    examples: list[Example] = []
    remaining = most_tokens
    for record in source.records:
        encoded = tokenizer.encode_example(record, longest, datetime.datetime.fromisoformat(date), ends=False)
        for example in encoded.examples:
            ids, scored, _ = example
            length = np.flatnonzero(scored)[:remaining][-1] + 1
            examples.append(Example(ids[:length], scored[:length], _prompts(record, example, tokenizer)))
            remaining -= int(scored[:length].sum())
            if not remaining:
                return examples
    if not examples:
        raise InputError(f"{source.name} holds no text to score")
    return examples


def asked_text(record: Record, messages: int | None = None) -> str:
    """Return what a router reads of a record: its prompt, or all but the answers among its first `messages`."""
    if not isinstance(record, Conversation):
        return record.prompt
    return "\n".join(message["content"] for message in record.messages[:messages] if message["role"] != "assistant")


def check_template(source: Records, tokenizer: Tokenizer) -> None:
    if source.is_chat and not source.is_instructions and not tokenizer.has_template:
        raise no_template(tokenizer)


def no_template(tokenizer: Tokenizer) -> InputError:
    return InputError(f"{tokenizer.name} has no chat template: give prompt and completion, or use its chat version")


def show_example(example: Example, tokenizer: Tokenizer) -> str:
    """Return an example's text, special tokens included, with its scored tokens between « and »."""
    edges = np.flatnonzero(np.diff(example.scored, append=False)) + 1
    text = ""
    shown = 0
    for edge in edges:
        # Each part is decoded with all before it, because a token's text can depend on those.
        decoded = tokenizer.decode(example.ids[:edge].tolist(), with_specials=True)
        text += decoded[shown:] + ("»" if example.scored[edge - 1] else "«")
        shown = len(decoded)
    text += tokenizer.decode(example.ids.tolist(), with_specials=True)[shown:]
    heading = f"One example, of {len(example.ids):,} tokens. The {example.scored.sum():,} between « and » are scored:"
    return "\n".join([heading, *map(printable, text.split("\n"))])


def _prompts(record: Record, example: Example, tokenizer: Tokenizer) -> tuple[str, ...]:
    """Return the texts from which a router must recognise an example: all that comes before each of its answers."""
    if isinstance(record, Conversation):
        return tuple(asked_text(record, answer) for answer in record.answers)
    if record.prompt:
        return (record.prompt,)
    # A user may begin a document anywhere, with a few words or with many.
    starts = range(0, len(example.ids), 2 * OPENING_TOKENS)
    parts = [
        example.ids[start : start + length] for start in starts for length in (OPENING_TOKENS, OPENING_TOKENS // 4)
    ]
    return tuple(tokenizer.decode(part.tolist()) for part in reversed(parts))


def _with_scored_endings(example: Example, endings: list[int]) -> Example:
    before_answer = np.append(example.scored[1:] & ~example.scored[:-1], False)
    before_answer[0] = False
    return example._replace(scored=example.scored | (before_answer & np.isin(example.ids, endings)))


def _held_out(rows: list[int], keys: Sequence[bytes], wanted: int) -> set[int]:
    """Choose up to so many rows. Those with one key stay together, or the test would measure learning by heart."""
    groups: dict[bytes, list[int]] = {}
    for row in rows:
        groups.setdefault(keys[row], []).append(row)
    held_out: set[int] = set()
    for key in sorted(groups)[1:]:  # The first group is always left for training.
        if len(held_out) + len(groups[key]) <= wanted:
            held_out.update(groups[key])
    return held_out
