"""A folder's latest model, as a function from prompts to completions."""

import datetime
import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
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
from cl_jax.language import editing
from cl_jax.language.answers import continuations
from cl_jax.language.config import MERGED_TASK, Generation
from cl_jax.language.exporting import export_model
from cl_jax.language.folder import LanguageFolder
from cl_jax.language.learning import run_language
from cl_jax.language.merging import REFIT_EXAMPLES, Merger
from cl_jax.language.planning import today
from cl_jax.language.reporting import write_report
from cl_jax.language.router import BASE
from cl_jax.language.tasks import asked_text, encode_source, no_template
from cl_jax.language.tuned_model import Score, TunedModel, open_pretrained, tuned_model
from cl_jax.ops.trees import Params
from cl_jax.pretrained.language_model import Tokens
from cl_jax.pretrained.tokenizer import Example
from cl_jax.storage.files import Content
from cl_jax.storage.migrations.language import is_first_format

MOST_ANSWERED = 256  # `evaluate` generates answers to so many examples, for their ROUGE-L.

log = logging.getLogger("cl_jax")


class Completer:
    """What `cl_jax.load` returns for a language model. Call it with prompts, and it returns their completions.

    Wherever a method takes a `task`, that is a task's name, `"base"` for the base model, or `"merged"` for the one
    adapter that `export` writes. Without one, the router chooses for each prompt.

    Attributes:
        tasks: the tasks' names, in the order in which they were first learned.
    """

    def __init__(self, path: Path, settings: Mapping[str, Any], seed: int | None = None) -> None:
        choices = parse_choices(settings, settings_by_key(Generation))
        for key, values in choices.items():
            if len(values) > 1:
                raise InputError(f"{key} takes one value")
        self._options: Generation = section_of(Generation, first_values(choices))
        self._key = jax.random.key(seed or 0) if self._options.temperature else None
        self._path = path
        self._reload()

    def __call__(self, prompts: Sequence[Any], task: str | None = None) -> list[str]:
        """Return a completion of each of the `prompts`, with the adapter of the `task` if one is given.

        A prompt is a text, a list of messages, or a mapping with `messages` and `tools`. A text is a user's turn for an
        adapter that has learned only conversations, and for a base model that has a chat template.
        """
        records = self._as_records(prompts)
        model, chosen = self._choose(records, task)
        completions = [""] * len(records)
        cut_off = 0
        for number in np.unique(chosen):
            rows = np.flatnonzero(chosen == number)
            of_adapter = self._complete(model, number, [records[row] for row in rows])
            for row, (completion, is_cut_off) in zip(rows, of_adapter, strict=True):
                completions[row] = completion
                cut_off += is_cut_off
        if cut_off:
            log.warning(f"{cut_off:,} completion(s) were cut off before their end: see the setting generate.tokens")
        return completions

    @property
    def is_routed(self) -> bool:
        """Whether each task has its own adapter."""
        return self._model.router is not None

    def route(self, prompts: Sequence[Any]) -> list[str]:
        """Return the task of each of the `prompts`, or `"base"`. This loads none of the model's blocks."""
        if not self.is_routed:
            raise InputError(f"{self._path} has one adapter for all tasks, and so no router")
        model, chosen = self._choose(self._as_records(prompts), None)
        return [model.task_of(number) for number in chosen]

    def score(
        self,
        source: Any,
        encoding: str = "",
        *,
        text: str | Sequence[str] = (),
        label: str = "",
        task: str | None = None,
    ) -> Score:
        """Return the `loss` in nats per token on a `source`, and the share of its completions that are `exact`.

        `encoding`, `text`, `label` and `task` are the command's flags of those names.
        """
        examples = self._read_examples(source, encoding, text, label)
        model, forced = self._model_for(task)
        return model.score(examples, model.choose_for(examples, forced)).mean()

    def evaluate(
        self,
        source: Any,
        encoding: str = "",
        *,
        text: str | Sequence[str] = (),
        label: str = "",
        task: str | None = None,
    ) -> dict[str, Any]:
        """Return what `evaluate --json` prints for a `source`. `encoding`, `text`, `label` and `task` are its flags."""
        examples = self._read_examples(source, encoding, text, label)
        model, forced = self._model_for(task)
        chosen = model.choose_for(examples, forced)
        scored = model.score(examples, chosen)
        figures: Content = scored.mean()._asdict()
        figures["rouge_l"] = model.rouge_l(examples, chosen, scored.is_exact, MOST_ANSWERED)
        figures["examples"] = len(examples)
        if model.router:
            figures["tasks"] = dict(Counter(map(model.task_of, chosen)).most_common())
        return figures

    @property
    def adapters(self) -> Params:
        """The adapter that `export` writes: each adapted layer's `"down"` and `"up"`, stacked over the blocks."""
        return self._merged_model.adapters[0].weights

    def logits(self, ids: Any, task: str | None = None) -> jax.Array:
        """Return the next token's logits after each of the `ids`, `[texts, tokens, vocabulary]`.

        They are those of `adapters`, or of a `task`'s latest adapter.
        """
        model, forced = self._model_for(task or MERGED_TASK)
        name = model.task_of(model.choose([""], forced)[0])
        latest = max((number for number, adapter in enumerate(model.adapters) if adapter.task == name), default=BASE)
        pretrained = model.pretrained
        inputs = Tokens.whole(jax.numpy.asarray(ids))
        adapters = model.weights_of(latest)
        (hidden,) = pretrained.model.hidden(adapters, pretrained.weights(), [inputs])
        return pretrained.model.logits(adapters, pretrained.weights(), hidden)

    def learn(
        self, source: Any, method: Any = None, *, settings: Mapping[str, Any] | None = None, **flags: Any
    ) -> Self:
        """Learn a `source`, and store it in the folder.

        `settings` and `flags`, such as `epochs=3` or `task="tickets"`, are those of the command, and hold for this
        source alone. Give the `method` again only if it is your own object, or a list of those.
        """
        strategies = method if isinstance(method, list | tuple) else [method]
        strategies = [strategy for strategy in strategies if strategy is not None]
        origin = os.fspath(source) if isinstance(source, os.PathLike) else source
        run_language({**(settings or {}), **flags, "out": self._path}, [origin], strategies, appends=True)
        return self._reload()

    def drop(self, task: str | Sequence[str], erase: bool = False) -> Self:
        """Take a `task` or several out, in the folder too. With `erase`, no older version keeps them for `undo`."""
        log.info(editing.drop_tasks(self._path, [task] if isinstance(task, str) else task, erase))
        return self._reload()

    def history(self) -> list[dict[str, Any]]:
        """Return the folder's changes, oldest first. Each has its `number`, `time`, `action` and `summary`."""
        return LanguageFolder(self._path).history()

    def undo(self) -> Self:
        """Drop a task that is unfinished, or else take back the last change, in the folder too."""
        log.info(editing.undo(self._path))
        return self._reload()

    def report(self, out: str | os.PathLike[str] | None = None) -> Path:
        """Write `report.html` into the folder `out`, or into the model's own, and return its path."""
        return write_report(self._path, None if out is None else Path(out).expanduser())[0]

    def export(
        self,
        folder: str | os.PathLike[str],
        task: str | None = None,
        *,
        rank: int = 0,
        refit: int = REFIT_EXAMPLES,
        merged: bool = False,
    ) -> str:
        """Write an adapter into a `folder` that `peft.PeftModel.from_pretrained` loads, and say how well it does.

        It is one for all tasks or a `task`'s own, of at most this `rank`. A merge of several trains once more on
        `refit` examples of each source. If it is `merged` into the published weights, the folder is a whole model.
        """
        task = None if _is_merged(task) else task
        return "\n".join(export_model(self._merger, Path(folder).expanduser(), task, rank, refit, merged))

    def _reload(self) -> Self:
        """Take the folder's latest model. The base model's blocks are read when they are first needed."""
        folder = LanguageFolder(self._path)
        version = folder.finished()
        record = version.record["record"]
        pretrained = open_pretrained(folder)
        if is_first_format(folder.facts, record["tasks"][-1]["fingerprint"]):
            pretrained.tokenizer = pretrained.verbatim_tokenizer
        self._columns = folder.columns
        self._sources: list[Content] = record["tasks"]
        self._model = tuned_model(folder, version, pretrained)
        self._merger = Merger(folder, record, self._model)
        vars(self).pop("_merged_model", None)
        self.tasks = list(dict.fromkeys(source["task"] for source in self._sources))
        return self

    @cached_property
    def _merged_model(self) -> TunedModel:
        return self._merger.with_only(self._merger.adapters()) if self.is_routed else self._model

    def _model_for(self, task: str | None) -> tuple[TunedModel, str | None]:
        """Return the model that answers for a `task`, and the task that it must then be told."""
        if task is not None and not isinstance(task, str):
            raise InputError(f"a language model's task is a name, not {task!r}: the folder has {', '.join(self.tasks)}")
        return (self._merged_model, None) if _is_merged(task) else (self._model, task)

    def _choose(self, records: list[Record], task: str | None) -> tuple[TunedModel, np.ndarray]:
        model, forced = self._model_for(task)
        return model, model.choose([asked_text(record) for record in records], forced)

    def _complete(self, model: TunedModel, number: int, records: list[Record]) -> list[tuple[str, bool]]:
        """Return one adapter's completion of each record, and whether it was cut off."""
        pretrained = model.pretrained
        tokenizer = pretrained.tokenizer
        task = model.task_of(number)
        sources = [] if number == BASE else [source for source in self._sources if task in ("", source["task"])]
        takes_turns = all(source["chat"] for source in sources) if sources else tokenizer.has_template
        if takes_turns:
            records = [_as_turn(record) for record in records]
        prompts = [self._encode(record) for record in records]
        # A prompt's last token may be only the start of one in the answer. It is then drawn again, with its text kept.
        open_endings = _open_endings(sources)
        endings = [ids[-1] if len(ids) > 1 and ids[-1] in open_endings else None for ids in prompts]
        given = [ids if ending is None else ids[:-1] for ids, ending in zip(prompts, endings, strict=True)]

        limit = self._options.tokens
        sampling = (self._options, self._key, endings)
        written = continuations(pretrained, model.weights_of(number), given, limit, tokenizer.stops, *sampling)
        completions = []
        for record, prompt_ids, given_ids, new_ids in zip(records, prompts, given, written, strict=True):
            all_ids = [*given_ids, *new_ids]
            is_cut_off = len(new_ids) == limit or len(all_ids) == pretrained.model.architecture.max_positions
            is_chat = isinstance(record, Conversation)
            completions.append((tokenizer.decode_completion(prompt_ids, all_ids, is_chat), is_cut_off))
        return completions

    def _read_examples(self, source: Any, encoding: str, text: str | Sequence[str], label: str) -> list[Example]:
        name = str(source) if isinstance(source, str | Path) else "the source"
        named = NamedColumns([text] if isinstance(text, str) else text, label)
        records = read_records(name, source, encoding, named, self._columns)
        pretrained = self._model.pretrained
        encoded = encode_source(
            records, pretrained.tokenizer, pretrained.longest, today(), _open_endings(self._sources)
        )
        if encoded.too_long:
            log.warning(f"{encoded.too_long:,} example(s) of more than {pretrained.longest:,} tokens are left out")
        return encoded.examples

    def _as_records(self, prompts: Sequence[Any]) -> list[Record]:
        if isinstance(prompts, str | Mapping):
            raise InputError("the prompts must be a list of texts, or of lists of messages")
        return [self._as_record(prompt, f"prompt {number}") for number, prompt in enumerate(prompts, start=1)]

    def _as_record(self, prompt: Any, place: str) -> Record:
        if isinstance(prompt, str):
            return Text(place, prompt, "")
        if isinstance(prompt, Text):
            return prompt
        tokenizer = self._model.pretrained.tokenizer
        if not tokenizer.has_template and not any(source["chat"] for source in self._sources):
            raise no_template(tokenizer)
        if isinstance(prompt, Conversation):
            return prompt
        if isinstance(prompt, Mapping):
            return as_conversation(place, prompt.get("messages"), template_variables(place, prompt.get("tools")))
        return as_conversation(place, prompt)

    def _encode(self, record: Record) -> list[int]:
        pretrained = self._model.pretrained
        ids = pretrained.tokenizer.encode_prompt(record, datetime.datetime.now())
        most = pretrained.model.architecture.max_positions - 1
        if len(ids) > most:
            raise InputError(f"{record.place} has {len(ids):,} tokens; the model takes {most:,}")
        return ids


def _is_merged(task: str | None) -> bool:
    return task is not None and task.casefold() == MERGED_TASK


def _open_endings(sources: list[Content]) -> set[int]:
    return {token for source in sources for token in source.get("open_endings", ())}


def _as_turn(record: Record) -> Record:
    if isinstance(record, Conversation):
        return record
    return as_conversation(record.place, [{"role": "user", "content": record.prompt}])
