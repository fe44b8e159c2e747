"""Learning the sources that a folder has not learned yet, with the scores before and after each."""

import datetime
import hashlib
import logging
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import jax
import numpy as np

from cl_jax.config.parsing import describe_changes
from cl_jax.config.schema import section_of
from cl_jax.config.setting import Settings
from cl_jax.core.fingerprints import was_edited
from cl_jax.core.strategy import Strategy
from cl_jax.data.readers.layouts import Records, read_records
from cl_jax.errors import InputError
from cl_jax.language.config import (
    LANGUAGE,
    LanguageConfig,
    LanguageRequest,
    language_request,
    task_lengths,
)
from cl_jax.language.folder import LanguageFolder, serving_adapters
from cl_jax.language.pretrained import Pretrained
from cl_jax.language.results import base_samples, score, write_results
from cl_jax.language.task_loop import TaskLoop, check_memory, language_trainer
from cl_jax.language.tasks import TextTask, encode_general, make_task, show_example
from cl_jax.ops.trees import Params
from cl_jax.pretrained.tokenizer import Example
from cl_jax.runtime.devices import Devices
from cl_jax.runtime.progress import Display
from cl_jax.runtime.signals import deferring_signals
from cl_jax.storage.checkpoints import Checkpoint
from cl_jax.storage.files import Content
from cl_jax.storage.migrations.language import first_fingerprint, is_first_format
from cl_jax.training.loop import Saver

GENERAL = "general"

log = logging.getLogger("cl_jax")


class Gone(NamedTuple):
    """A source that no longer exists, or that a Python caller gave as None."""

    name: str
    is_none: bool


class Splits(NamedTuple):
    """A source as it was read. Only a Python caller can bring its test examples apart."""

    train: Records
    test: Records | None


class PlannedTask(NamedTuple):
    """A task that is to be learned, the model with that task's settings, and the date that its template writes."""

    task: TextTask
    pretrained: Pretrained
    date: str


def run_language(
    given: Mapping[str, Any], origins: Sequence[Any], strategies: Sequence[Strategy] = (), appends: bool = False
) -> tuple[Content, Path]:
    """Learn sources, and return the results and their folder. A dry run returns no results.

    Args:
        given: the command's settings.
        origins: paths, data frames, or mappings of `train` and `test` to those.
        strategies: the user's methods that come as objects.
        appends: whether the origins are only further sources, and not all that the folder is to hold.
    """
    if not origins:
        raise InputError("--objective language needs --data: a table of prompt and completion, JSON Lines, or a .txt")
    folder = LanguageFolder(_path(given, origins, strategies))
    request = language_request(given, folder.facts.get("settings", {}), strategies)
    learning = _Learning(folder, request)
    sources = [learning.read(number, origin) for number, origin in enumerate(origins)]
    if request.command.dry_run:
        learning.show(sources, appends)
        return {}, folder.path

    plans = learning.plan(sources, appends)
    if not folder.facts:
        learning.request = language_request(given, {}, strategies, _usual_length(plans))
    with folder.changing():
        if plans:
            learning.learn(plans)
        return write_results(folder), folder.path


def undo(path: Path) -> str:
    """Drop a task that is unfinished, or else take back the last finished one. Return what was done, in words."""
    folder = LanguageFolder(path)
    with folder.changing():
        if folder.unfinished():
            folder.drop_unfinished()
            return "Dropped the task that was begun and never finished."
        entry = folder.take_back_task()
        write_results(folder)
    return f"Took back change {entry['number']}, {entry['action']}: {entry['summary']}."


class _Learning:
    """One command's work on a folder. Nothing is written before `learn`."""

    def __init__(self, folder: LanguageFolder, request: LanguageRequest) -> None:
        self.folder = folder
        self.request = request
        self.today = datetime.datetime.now().isoformat(timespec="seconds")
        devices = Devices.first(request.command.devices)
        self.pretrained = Pretrained(request.config, devices, folder.facts.get("backbone", ()))
        self.general = self._read_general()
        self.start: Checkpoint | None = None  # The first new task begins or resumes here.
        self.learned: list[Content] = []
        self.tests: dict[str, list[Example]] = {}  # These belong to learned tasks whose sources are at hand.

    def read(self, number: int, origin: Any) -> Splits | Gone:
        name = origin if isinstance(origin, str) else f"data[{number}]"
        is_missing = isinstance(origin, str) and not Path(origin).expanduser().exists()
        if origin is None or (self.folder.facts and is_missing):
            return Gone(name, origin is None)
        command = self.request.command
        read = partial(
            read_records, name, encoding=command.encoding, named=command.columns, remembered=self.folder.columns
        )
        if not isinstance(origin, Mapping):
            return Splits(read(origin), None)
        if origin.keys() != {"train", "test"}:
            raise InputError(f"{name} must be a path, a data frame, or a mapping of train and test to such")
        return Splits(read(origin["train"]), read(origin["test"]))

    def show(self, sources: list[Splits | Gone], appends: bool) -> None:
        """Print how each source is read, and one of its examples."""
        for source in sources:
            if isinstance(source, Splits):
                task, pretrained, _ = self._encode(source, self.request.config, self.today)
                print(task.describe(pretrained.tokenizer, pretrained.longest))
                print(show_example(task.train[0], pretrained.tokenizer))
            elif appends:
                raise InputError(f"{source.name} does not exist")

    def plan(self, sources: list[Splits | Gone], appends: bool) -> list[PlannedTask]:
        """Return the tasks that remain to be learned, and refuse a command that contradicts the folder."""
        self.start = self.folder.latest()
        self.learned = self.start.record["record"]["tasks"] if self.start else []
        unfinished = self.folder.unfinished()
        if self.start or unfinished:
            self._check_code()
        new = self._further_sources(sources) if appends else self._later_sources(sources)
        if not new:
            self._check_nothing_is_ignored()
        plans = [self._encode(source, self.request.config, self.today) for source in new]
        if new and unfinished:
            plans[0] = self._resumed(new[0], unfinished) or plans[0]
        return plans

    def learn(self, plans: list[PlannedTask]) -> None:
        """Learn the tasks, and commit each as it ends. The caller holds the folder's lock."""
        first = len(self.learned)
        for number, plan in enumerate(plans, first):
            self._announce(plan)
            check_memory(language_trainer(self.request.method, plan.pretrained), plan.pretrained, plan.task, number)
        base = self.pretrained.weights()
        tests = [self.tests.get(task["fingerprint"]) or self.folder.kept(task["fingerprint"]) for task in self.learned]
        if self.start is None or self.start.record["serves"]:
            self.folder.drop_unfinished()
        self._record_beginning(plans, base)
        self.general = self.general or self.folder.kept(GENERAL)

        with deferring_signals() as stop, closing(Display()) as display:
            saver = Saver(self.folder.checkpoints, self.request.command.checkpoint_every, stop)
            display.expect(None, len(plans))
            for number, plan in enumerate(plans, first):
                label = f"{self.request.settings['method']}: task {number} ({number + 1}/{first + len(plans)})"
                display.show(label)
                tests.append(plan.task.test)
                progress = partial(_show_progress, display, label, number - first)
                self.start = self._learn_task(plan, number, base, tests, saver, progress)
                self.folder.commit_task(self.start, plan.task.test)
                loss = self.start.record["record"]["tasks"][-1]["after"][-1]["loss"]
                display.write_line(f"{label} done: loss {loss:.3f}")

    def _learn_task(
        self,
        plan: PlannedTask,
        number: int,
        base: Params,
        tests: list[list[Example]],
        saver: Saver,
        progress: Callable[[int, int], None],
    ) -> Checkpoint:
        """Train on one task, and return the checkpoint that ends it, with every score in its record."""
        task, pretrained, _ = plan
        record = self.start.record["record"] if self.start else {"tasks": []}
        scored = partial(score, pretrained, base)
        if self.start is None or self.start.record["serves"]:
            adapters = serving_adapters(self.start) if self.start else {}
            record["before"] = scored(adapters, task.test)._asdict()
            record["base_loss"] = record.get("base_loss") or scored({}, self.general).loss

        loop = TaskLoop(language_trainer(self.request.method, pretrained), pretrained, base, task, number, self.start)
        loop.run(saver, record, progress)
        adapters = jax.block_until_ready(loop.adapters())
        entry = task.facts() | {"settings": pretrained.config.task_settings(), "training_seconds": loop.seconds}
        entry["before"] = record.pop("before")
        entry["after"] = [scored(adapters, examples)._asdict() for examples in tests]
        entry["general_loss"] = scored(adapters, self.general).loss
        record["tasks"].append(entry)
        return loop.checkpoint(record, adapters)

    def _read_general(self) -> list[Example]:
        """Return the examples of `--general`, encoded as they were when the run began."""
        command = self.request.command
        if not command.general:
            return []
        stored = self.folder.facts.get(GENERAL, {"verbatim": False, "date": self.today})
        pretrained = self.pretrained.with_config(self._config_with({}))
        tokenizer = pretrained.verbatim_tokenizer if stored["verbatim"] else pretrained.tokenizer
        source = read_records(command.general, command.general, command.encoding)
        most_tokens = self.request.config.general_tokens
        examples = encode_general(source, tokenizer, pretrained.longest, most_tokens, stored["date"] or self.today)
        if self.folder.facts and stored["content"] != _digest(examples):
            raise InputError(
                f"{self.folder.path} scores general loss on other text: leave out --general, or give another --out"
            )
        return examples

    def _later_sources(self, sources: list[Splits | Gone]) -> list[Splits]:
        """Return what follows the learned tasks in a list of all sources. A learned one may be gone by now."""
        path = self.folder.path
        if len(sources) < len(self.learned):
            raise InputError(
                f"{path} holds a run of {len(self.learned)} tasks, not {len(sources)}: use `learn`, or another --out"
            )
        for number, (source, task) in enumerate(zip(sources, self.learned, strict=False)):
            if isinstance(source, Gone):
                if not source.is_none and PurePath(source.name).name != task["name"]:
                    raise InputError(f"{source.name} does not exist")
            elif not self._is_source_of(source, task["fingerprint"]):
                name = source.train.name
                raise InputError(f"{name} is not what {path} learned as task {number}: use `learn`, or another --out")
            else:
                self._note_test(source, task)
        return _all_present(sources[len(self.learned) :])

    def _further_sources(self, sources: list[Splits | Gone]) -> list[Splits]:
        """Return the sources that hold other examples than any task before them."""
        new: list[Splits] = []
        for source in _all_present(sources):
            matches = [self._is_source_of(source, task["fingerprint"]) for task in self.learned]
            matches += [source.train.fingerprint == other.train.fingerprint for other in new]
            if not any(matches):
                new.append(source)
                continue
            number = matches.index(True)
            log.info(f"{source.train.name} is skipped: it holds the same examples as task {number}")
            if number < len(self.learned):
                self._note_test(source, self.learned[number])
        return new

    def _is_source_of(self, source: Splits, fingerprint: str) -> bool:
        """Return whether the source is the one that the folder knows by this fingerprint."""
        if is_first_format(self.folder.facts, fingerprint):
            pretrained = self.pretrained.with_config(self._config_with({}))
            return first_fingerprint(source.train, pretrained.verbatim_tokenizer, pretrained.longest) == fingerprint
        return source.train.fingerprint == fingerprint

    def _note_test(self, source: Splits, task: Content) -> None:
        """Make a learned task's test examples from its source, so that the folder's copy of them is not needed."""
        if begun := self.folder.facts["begun"].get(task["fingerprint"]):
            plan = self._encode(source, self._config_with(task["settings"]), begun["date"])
            self.tests[task["fingerprint"]] = plan.task.test

    def _resumed(self, source: Splits, unfinished: Checkpoint) -> PlannedTask | None:
        """Go on from the checkpoint if it belongs to this source and these settings. Return None to start anew."""
        fingerprint = unfinished.record["learning"]
        if not self._is_source_of(source, fingerprint):
            log.warning("another source was begun and never finished: what was learned of it is dropped")
            return None
        begun = self.folder.facts["begun"].get(fingerprint, {"date": self.today, "settings": {}})
        old = self._config_with(begun["settings"]).task_settings()
        changed = {key: value for key, value in self._given_for_tasks().items() if value != old[key]}
        changes = describe_changes(old, changed)
        if not all(LANGUAGE[key].saves_memory for key in changed):
            raise InputError(
                f"{source.train.name} was begun with other settings: {changes}. Leave them as they were to resume it, "
                f"or drop it with `undo {self.folder.path}`"
            )
        if changed:
            log.warning(f"{source.train.name} starts again, since {changes}")
        else:
            self.start = unfinished
        return self._encode(source, self._config_with(old | changed), begun["date"])

    def _check_code(self) -> None:
        stored = self.folder.facts.get("code", {})
        edited = [name for name, code in self.request.code.items() if name in stored and was_edited(stored[name], code)]
        if edited:
            raise InputError(
                f"{self.folder.path} holds a run with other code: {' and '.join(edited)} changed since it began. "
                "Give another --out, or undo the change"
            )

    def _check_nothing_is_ignored(self) -> None:
        """Refuse training settings that no task was learned with, where nothing is left to learn."""
        given = self._given_for_tasks()
        used = [self._config_with(task.get("settings", {})).task_settings() for task in self.learned]
        changes = [describe_changes(settings, given) for settings in used]
        if all(changes):
            raise InputError(
                f"{self.folder.path} has learned all this with other settings: {changes[-1]}. Give another folder"
            )

    def _given_for_tasks(self) -> Settings:
        return {key: value for key, value in self.request.config.task_settings().items() if key in self.request.given}

    def _config_with(self, task_settings: Settings) -> LanguageConfig:
        """Return the settings of a task that has these for itself, and the folder's for the rest."""
        stored = self.folder.facts.get("settings", {})
        of_folder = {key: stored[key] for key in self.request.config.task_settings() if key in stored}
        return section_of(LanguageConfig, self.request.settings | of_folder | task_settings)

    def _encode(self, source: Splits, config: LanguageConfig, date: str) -> PlannedTask:
        pretrained = self.pretrained.with_config(config)
        task = make_task(source.train, source.test, pretrained.tokenizer, pretrained.longest, config, date)
        return PlannedTask(task, pretrained, date)

    def _announce(self, plan: PlannedTask) -> None:
        task, pretrained, _ = plan
        print(task.describe(pretrained.tokenizer, pretrained.longest), file=sys.stderr)
        for key, limit in task_lengths(self.request.settings).items():
            longer = sum(length > limit for length in task.lengths())
            if longer > len(task.train) / 2:
                log.warning(f"{longer:,} examples of {task.name} are longer than {key}, so it will be poorly protected")

    def _record_beginning(self, plans: list[PlannedTask], base: Params) -> None:
        """Record all that a later command needs to resume these tasks on the same tokens."""
        facts = self.folder.facts
        begun = dict(facts.get("begun", {}))
        for task, pretrained, date in plans:
            begun[task.source.fingerprint] = {"date": date, "settings": pretrained.config.task_settings()}
        named = self.request.command.columns
        changes = {
            "backbone": self.pretrained.identity,
            "begun": begun,
            "columns": named if named.names() else self.folder.columns,
            "code": self.request.code,
        }
        if not self.learned:  # The first task's settings are the defaults of all later ones.
            changes["settings"] = self.request.settings | plans[0].pretrained.config.task_settings()
        if not facts:
            examples = self.general or base_samples(self.pretrained, base)
            self.folder.keep(GENERAL, examples)
            changes[GENERAL] = {
                "name": PurePath(self.request.command.general).name,
                "content": _digest(self.general),
                "tokens": sum(int(example.scored.sum()) for example in examples),
                "date": self.today,
                "verbatim": False,
            }
        self.folder.record(changes)


def _path(given: Mapping[str, Any], origins: Sequence[Any], strategies: Sequence[Strategy]) -> Path:
    """Return the folder. Its default name leaves later sources out, so a command with more of them finds its run."""
    if given.get("out"):
        return Path(given["out"]).expanduser()
    settings = language_request(given, {}, strategies).settings
    asked = sorted((key, value) for key, value in settings.items() if key in given)
    digest = hashlib.sha256(repr((asked, origins[0])).encode()).hexdigest()[:8]
    name = f"language-{settings['method']}-{PurePath(origins[0]).stem}-{digest}"
    return Path("runs", re.sub(r"[^\w+-]", "_", name))


def _all_present(sources: list[Splits | Gone]) -> list[Splits]:
    present = []
    for source in sources:
        if isinstance(source, Gone):
            raise InputError(f"{source.name} does not exist")
        present.append(source)
    return present


def _usual_length(plans: list[PlannedTask]) -> int:
    """Return a length that holds nine in ten examples of each task."""
    lengths_by_task = [plan.task.lengths() for plan in plans]
    return int(max((np.quantile(lengths, 0.9) for lengths in lengths_by_task if lengths), default=0))


def _show_progress(display: Display, label: str, tasks_done: int, batch: int, batches: int) -> None:
    display.advance(None, tasks_done + batch / batches)
    display.show(f"{label}, batch {batch} of {batches}")


def _digest(examples: list[Example]) -> str:
    return hashlib.sha256(b"".join(example.ids.tobytes() for example in examples)).hexdigest()[:24]
