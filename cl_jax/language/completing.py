"""A run's last finished model, as a function from prompts to completions."""

import dataclasses
import datetime
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from cl_jax.config.parsing import first_values, parse_choices
from cl_jax.config.schema import section_of
from cl_jax.config.setting import settings_by_key
from cl_jax.data.readers.layouts import (
    Conversation,
    NamedColumns,
    Record,
    Text,
    as_conversation,
    read_records,
    template_variables,
)
from cl_jax.errors import InputError
from cl_jax.language import learning
from cl_jax.language.config import Generation, LanguageConfig
from cl_jax.language.folder import LanguageFolder, serving_adapters
from cl_jax.language.peft import export_adapter
from cl_jax.language.pretrained import Pretrained
from cl_jax.language.results import Score, score, write_report
from cl_jax.language.tasks import encode_source, no_template
from cl_jax.pretrained.blocks import PADDING
from cl_jax.pretrained.generation import generate
from cl_jax.pretrained.language_model import Tokens
from cl_jax.runtime.devices import Devices
from cl_jax.storage.checkpoints import Checkpoint
from cl_jax.storage.migrations.language import is_first_format

MOST_TOKENS = 4096  # Long prompts go in smaller batches, since attention grows with the square of their length.

_generate = jax.jit(lambda *arguments: generate(*arguments).ids, static_argnums=(0, 4, 7))

log = logging.getLogger("cl_jax")


class Completer:
    """What `cl_jax.load` returns for a language model. Call it with prompts, and it returns their completions.

    Attributes:
        adapters: for each adapted layer, its `"down"` and `"up"`, stacked over the blocks.
    """

    def __init__(self, path: Path, settings: Mapping[str, Any], seed: int | None = None) -> None:
        choices = parse_choices(settings, settings_by_key(Generation))
        for key, values in choices.items():
            if len(values) > 1:
                raise InputError(f"{key} takes one value")
        self._options: Generation = section_of(Generation, first_values(choices))
        self._key = jax.random.key(seed or 0) if self._options.temperature else None

        self._path = path
        folder = LanguageFolder(path)
        checkpoint = folder.finished()
        config = section_of(LanguageConfig, folder.facts["settings"])
        self._pretrained = Pretrained(config, Devices.first(0), folder.facts["backbone"])
        self._base = self._pretrained.weights()
        self._use(folder, checkpoint)

    def __call__(self, prompts: Sequence[Any]) -> list[str]:
        """Return a completion of each of the `prompts`.

        A prompt is a text, a list of messages, or a mapping with `messages` and `tools`. If the model has learned only
        conversations, a text is a user's turn.
        """
        if isinstance(prompts, str | Mapping):
            raise InputError("the prompts must be a list of texts, or of lists of messages")
        records = [self._as_record(prompt, f"prompt {number + 1}") for number, prompt in enumerate(prompts)]
        prompt_ids = [self._encode(record) for record in records]
        # A prompt's last token may be only the start of one in the answer. It is then drawn again, with its text kept.
        given_ids = [ids[:-1] if len(ids) > 1 and ids[-1] in self._open_endings else ids for ids in prompt_ids]

        model = self._pretrained.model
        context = model.architecture.max_positions
        steps = min(self._options.tokens, context)
        completions = [""] * len(records)
        cut_off = 0
        for rows, batch in _batches(given_ids, self._options.batch_size, context):
            key = None if self._key is None else jax.random.fold_in(self._key, rows[0])
            first_tokens = self._first_tokens([prompt_ids[row][len(given_ids[row]) :] for row in rows], len(batch))
            sampling = (key, self._options.temperature, self._tokenizer.stops, first_tokens)
            generated = np.asarray(_generate(model, self.adapters, self._base, batch, steps, *sampling))
            for row, new_ids in zip(rows, generated, strict=False):
                new_ids = new_ids[: context - len(given_ids[row])]
                cut_off += int(new_ids[-1] != PADDING)
                all_ids = [*given_ids[row], *new_ids[new_ids != PADDING]]
                is_chat = isinstance(records[row], Conversation)
                completions[row] = self._tokenizer.decode_completion(prompt_ids[row], all_ids, is_chat)
        if cut_off:
            log.warning(f"{cut_off:,} completion(s) were cut off before their end: see the setting generate.tokens")
        return completions

    def score(self, source: Any, encoding: str = "", *, text: str | Sequence[str] = (), label: str = "") -> Score:
        """Return the `loss` in nats per token on a `source`, and the share of its completions that are `exact`.

        `encoding`, `text` and `label` are the command's flags of those names.
        """
        name = str(source) if isinstance(source, str | Path) else "the source"
        named = NamedColumns([text] if isinstance(text, str) else text, label)
        read = read_records(name, source, encoding, named, self._columns)
        longest = self._pretrained.longest
        encoded = encode_source(read, self._tokenizer, longest, datetime.datetime.now().isoformat(), self._open_endings)
        if encoded.too_long:
            log.warning(f"{encoded.too_long:,} example(s) of more than {longest:,} tokens are left out")
        return score(self._pretrained, self._base, self.adapters, encoded.examples)

    def logits(self, ids: Any) -> jax.Array:
        """Return the logits of the next token after each of the `ids`, `[texts, tokens, vocabulary]`."""
        inputs = Tokens.whole(jax.numpy.asarray(ids))
        return self._pretrained.model.apply(self.adapters, self._base, inputs, None, None, False)[0]

    def learn(
        self, source: Any, method: Any = None, *, settings: Mapping[str, Any] | None = None, **flags: Any
    ) -> Self:
        """Learn a `source` as one more task, and store it in the folder.

        `settings` and `flags`, such as `epochs=3`, are those of the command, and hold for this task alone. Give the
        `method` again only if it is your own object, or a list of those.
        """
        strategies = method if isinstance(method, list | tuple) else [method]
        strategies = [strategy for strategy in strategies if strategy is not None]
        origin = os.fspath(source) if isinstance(source, os.PathLike) else source
        learning.run_language({**(settings or {}), **flags, "out": self._path}, [origin], strategies, appends=True)
        return self._reload()

    def history(self) -> list[dict[str, Any]]:
        """Return the folder's changes, oldest first. Each has its `number`, `time`, `action` and `summary`."""
        return LanguageFolder(self._path).history()

    def undo(self) -> Self:
        """Drop a task that is unfinished, or else take back the last one, in the folder too."""
        log.info(learning.undo(self._path))
        return self._reload()

    def report(self, out: str | os.PathLike[str] | None = None) -> Path:
        """Write `report.html` into the folder `out`, or into the model's own, and return its path."""
        return write_report(self._path, None if out is None else Path(out).expanduser())

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write the adapter into a `folder` that `peft.PeftModel.from_pretrained` loads."""
        export_adapter(self._path, Path(folder).expanduser())

    def _reload(self) -> Self:
        folder = LanguageFolder(self._path)
        self._use(folder, folder.finished())
        return self

    def _use(self, folder: LanguageFolder, checkpoint: Checkpoint) -> None:
        """Take the adapters of the folder's latest model, and what its tasks tell about prompts."""
        tasks = checkpoint.record["record"]["tasks"]
        self.adapters = jax.device_put(serving_adapters(checkpoint))
        self._columns = folder.columns
        self._chats = [task["chat"] for task in tasks]
        self._open_endings = {token for task in tasks for token in task.get("open_endings", ())}
        # Any example that a task was long enough to learn can be scored.
        size = max(task.get("settings", folder.facts["settings"])["backbone.size"] for task in tasks)
        self._pretrained = self._pretrained.with_config(dataclasses.replace(self._pretrained.config, size=size))
        self._tokenizer = self._pretrained.tokenizer
        if is_first_format(folder.facts, tasks[-1]["fingerprint"]):
            self._tokenizer = self._pretrained.verbatim_tokenizer

    def _as_record(self, prompt: Any, place: str) -> Record:
        if isinstance(prompt, str):
            prompt = Text(place, prompt, "")
        if isinstance(prompt, Text):
            if not all(self._chats):
                return prompt
            return as_conversation(prompt.place, [{"role": "user", "content": prompt.prompt}])
        if not self._tokenizer.has_template and not any(self._chats):
            raise no_template(self._tokenizer)
        if isinstance(prompt, Conversation):
            return prompt
        if isinstance(prompt, Mapping):
            return as_conversation(place, prompt.get("messages"), template_variables(place, prompt.get("tools")))
        return as_conversation(place, prompt)

    def _encode(self, record: Record) -> list[int]:
        ids = self._tokenizer.encode_prompt(record, datetime.datetime.now())
        most = self._pretrained.model.architecture.max_positions - 1
        if len(ids) > most:
            raise InputError(f"{record.place} has {len(ids):,} tokens; the model takes {most:,}")
        return ids

    def _first_tokens(self, endings: list[list[int]], rows: int) -> np.ndarray | None:
        """Return the tokens that each completion may begin with, given what was taken off its prompt."""
        if not any(endings):
            return None
        allowed = np.ones((rows, self._pretrained.model.architecture.vocab_size), bool)
        for ending in {token for tokens in endings for token in tokens}:
            continues = np.isin(np.arange(allowed.shape[1]), self._tokenizer.tokens_continuing(ending))
            allowed[[row for row, tokens in enumerate(endings) if tokens == [ending]]] = continues
        return allowed


def _batches(prompts: list[list[int]], most: int, context: int) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yield the places of some prompts, and those prompts padded to a power of two, so that few shapes are compiled."""
    by_length: dict[int, list[int]] = {}
    for row, prompt in enumerate(prompts):
        power_of_two = 1 << (len(prompt) - 1).bit_length()
        by_length.setdefault(min(max(32, power_of_two), context), []).append(row)
    for length, all_rows in by_length.items():
        size = min(most, len(all_rows), max(1, MOST_TOKENS // length))
        for start in range(0, len(all_rows), size):
            rows = all_rows[start : start + size]
            batch = np.full((size, length), PADDING, np.int32)
            for place, row in enumerate(np.resize(rows, size)):  # A short last batch is filled with repeats.
                batch[place, : len(prompts[row])] = prompts[row]
            yield rows, batch
