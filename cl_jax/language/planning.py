"""Deciding which of a command's sources a folder has yet to learn, under which names and with which settings."""

import datetime
import hashlib
import itertools
import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from cl_jax.config.parsing import describe_changes
from cl_jax.config.schema import section_of
from cl_jax.config.setting import Settings
from cl_jax.core.fingerprints import was_edited
from cl_jax.data.readers.layouts import NamedColumns, Records, read_records
from cl_jax.errors import InputError
from cl_jax.language.config import LANGUAGE, RESERVED_TASKS, LanguageConfig, LanguageRequest
from cl_jax.language.folder import LanguageFolder
from cl_jax.language.pretrained import Pretrained
from cl_jax.language.tasks import TextTask, encode_general, make_task, show_example
from cl_jax.pretrained.tokenizer import Example
from cl_jax.storage.checkpoints import Checkpoint
from cl_jax.storage.files import Content
from cl_jax.storage.migrations.language import first_fingerprint, is_first_format

log = logging.getLogger("cl_jax")


class Gone(NamedTuple):
    """A source that no longer exists, or that a Python caller gave as None."""

    name: str
    is_none: bool


class Splits(NamedTuple):
    """A source as it was read."""

    train: Records
    test: Records | None
    location: Content  # It says how to read the source again. It is empty for a data frame.


class PlannedTask(NamedTuple):
    """A source that is to be learned."""

    name: str  # This is the name of the task that it begins or continues.
    task: TextTask
    pretrained: Pretrained  # It has the task's settings.
    date: str  # The chat template may write this.
    location: Content


class LearnedSources:
    """The sources that a folder has learned. It holds none of their examples, so they are read again where they lie."""

    def __init__(self, folder: LanguageFolder, pretrained: Pretrained) -> None:
        self._folder = folder
        self._pretrained = pretrained
        self._tasks: dict[str, TextTask | None] = {}

    def add(self, task: TextTask) -> None:
        self._tasks[task.source.fingerprint] = task

    def add_source(self, source: Splits) -> None:
        """Split and encode a learned source as it was when it was learned."""
        if begun := self._folder.facts["begun"].get(source.train.fingerprint):
            config = section_of(LanguageConfig, self._folder.facts["settings"] | begun["settings"])
            pretrained = self._pretrained.with_config(config)
            self.add(
                make_task(source.train, source.test, pretrained.tokenizer, pretrained.longest, config, begun["date"])
            )

    def task(self, fingerprint: str) -> TextTask | None:
        """Return a learned source's examples, or None if it is gone or has changed."""
        if fingerprint not in self._tasks:
            self._tasks[fingerprint] = None
            location = self._folder.facts["begun"].get(fingerprint, {}).get("location")
            source = _read_again(location) if location else None
            if source and source.train.fingerprint == fingerprint:
                self.add_source(source)
        return self._tasks[fingerprint]

    def test(self, fingerprint: str) -> list[Example]:
        """Return the examples that a learned source is tested on, which are none if it is gone."""
        task = self.task(fingerprint)
        return task.test if task else self._folder.kept(fingerprint)

    def general(self, path: str, encoding: str, most_tokens: int) -> list[Example]:
        """Return the examples of `--general`, encoded as they were when the folder began."""
        stored = self._folder.facts.get("general", {})
        size = self._folder.facts.get("settings", {}).get("backbone.size", self._pretrained.config.size)
        longest = min(size, self._pretrained.model.architecture.max_positions)
        tokenizer = self._pretrained.verbatim_tokenizer if stored.get("verbatim") else self._pretrained.tokenizer
        date = stored.get("date") or today()
        examples = encode_general(read_records(path, path, encoding), tokenizer, longest, most_tokens, date)
        if stored and stored["content"] != tokens_digest(examples):
            raise InputError(
                f"{self._folder.path} scores general loss on other text: leave out --general, or give another --out"
            )
        return examples


class Planner:
    """One command's plan for a folder. It writes nothing.

    Attributes:
        learned: the record of each source that the folder has learned.
        resumed: the checkpoint from which the first planned task goes on, if there is one.
        locations: where the command found sources that were already learned, by their fingerprints.
    """

    def __init__(self, folder: LanguageFolder, request: LanguageRequest, pretrained: Pretrained) -> None:
        self.folder = folder
        self.request = request
        self.pretrained = pretrained
        self.sources = LearnedSources(folder, pretrained)
        self.latest = folder.latest()
        self.learned: list[Content] = self.latest.record["record"]["tasks"] if self.latest else []
        self.resumed: Checkpoint | None = None
        self.locations: dict[str, Content] = {}
        self._today = today()

    def read(self, origins: Sequence[Any]) -> list[Splits | Gone]:
        valid = self.request.command.valid
        if valid and len(valid) != len(origins):
            raise InputError(f"--valid takes one file for each source, but has {len(valid)} for {len(origins)}")
        if valid:
            origins = [{"train": train, "test": test} for train, test in zip(origins, valid, strict=True)]
        return [self._read(number, origin) for number, origin in enumerate(origins)]

    def show(self, sources: list[Splits | Gone], appends: bool) -> None:
        """Print how each source is read, and one of its examples."""
        for source in sources:
            if isinstance(source, Splits):
                plan = self._encode("", source, self.request.config, self._today)
                print(plan.task.describe(plan.pretrained.tokenizer, plan.pretrained.longest))
                print(show_example(plan.task.train[0], plan.pretrained.tokenizer))
            elif appends:
                raise InputError(f"{source.name} does not exist")

    def plan(self, sources: list[Splits | Gone], appends: bool) -> list[PlannedTask]:
        """Return the tasks that remain to be learned, and refuse a command that contradicts the folder."""
        unfinished = self.folder.unfinished()
        if self.latest or unfinished:
            self._check_code()
        new = self._further_sources(sources) if appends else self._later_sources(sources)
        if not new:
            self._check_nothing_is_ignored()
        plans: list[PlannedTask] = []
        for source in new:
            taken = [*(task["task"] for task in self.learned), *(plan.name for plan in plans)]
            name = self._task_name(source, taken)
            resumed = self._resume(name, source, unfinished) if unfinished and not plans else None
            plans.append(resumed or self._encode(name, source, self.request.config, self._today))
        return plans

    def _read(self, number: int, origin: Any) -> Splits | Gone:
        parts = origin if isinstance(origin, Mapping) else {"train": origin}
        train = parts.get("train")
        name = str(train) if isinstance(train, str | Path) else f"data[{number}]"
        if isinstance(origin, Mapping) and origin.keys() != {"train", "test"}:
            raise InputError(f"{name} must be a path, a data frame, or a mapping of train and test to such")
        is_missing = isinstance(train, str) and not Path(train).expanduser().exists()
        if train is None or (self.folder.facts and is_missing):
            return Gone(name, train is None)

        command = self.request.command
        read = partial(read_records, encoding=command.encoding, named=command.columns, remembered=self.folder.columns)
        records = {key: read(str(part) if isinstance(part, str | Path) else name, part) for key, part in parts.items()}
        location: Content = {}
        if all(isinstance(part, str | Path) for part in parts.values()):
            location = {key: str(Path(part).expanduser().absolute()) for key, part in parts.items()}
            columns = command.columns if command.columns.names() else self.folder.columns
            location |= {"encoding": command.encoding, "columns": [list(columns.text), columns.label]}
        return Splits(records["train"], records.get("test"), location)

    def _task_name(self, source: Splits, taken: list[str]) -> str:
        """Return the name that was given, as an earlier task spells it, or else the file's, which must be new."""
        spellings = {name.casefold(): name for name in taken}
        if given := self.request.command.task:
            if given.casefold() in RESERVED_TASKS:
                raise InputError(f"a task cannot be called {given}, since --task {given.lower()} means something else")
            return spellings.get(given.casefold(), given)
        path = Path(source.train.name).expanduser()
        stem = path.resolve().name if path.is_dir() else PurePath(path.name.removesuffix(".gz")).stem
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return next(name for name in names if name.casefold() not in (*spellings, *RESERVED_TASKS))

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
                self._note_learned(source)
        return _all_present(sources[len(self.learned) :])

    def _further_sources(self, sources: list[Splits | Gone]) -> list[Splits]:
        """Return the sources that hold other examples than any task before them."""
        new: list[Splits] = []
        for source in _all_present(sources):
            same = [task["name"] for task in self.learned if self._is_source_of(source, task["fingerprint"])]
            if same:
                self._note_learned(source)
            same += [other.train.name for other in new if other.train.fingerprint == source.train.fingerprint]
            if same:
                log.info(f"{source.train.name} is skipped: it holds the same examples as the earlier {same[0]}")
            else:
                new.append(source)
        return new

    def _is_source_of(self, source: Splits, fingerprint: str) -> bool:
        """Return whether the source is the one that the folder knows by this fingerprint."""
        if is_first_format(self.folder.facts, fingerprint):
            pretrained = self.pretrained.with_config(self._config_with({}))
            return first_fingerprint(source.train, pretrained.verbatim_tokenizer, pretrained.longest) == fingerprint
        return source.train.fingerprint == fingerprint

    def _note_learned(self, source: Splits) -> None:
        """Use a learned source that the command gives, unless it lacks the validation file that it once had."""
        fingerprint = source.train.fingerprint
        begun = self.folder.facts["begun"].get(fingerprint)
        if begun and begun["has_valid"] == bool(source.test):
            self.sources.add_source(source)
            if source.location not in ({}, begun["location"]):
                self.locations[fingerprint] = source.location

    def _resume(self, name: str, source: Splits, unfinished: Checkpoint) -> PlannedTask | None:
        """Go on from the checkpoint if it belongs to this source and these settings. Return None to start anew."""
        fingerprint = unfinished.record["learning"]
        if not self._is_source_of(source, fingerprint):
            log.warning("another source was begun and never finished: what was learned of it is dropped")
            return None
        blank = {"date": self._today, "settings": {}, "task": name, "has_valid": bool(source.test)}
        begun = self.folder.facts["begun"].get(fingerprint, blank)
        name = name if self.request.command.task else begun["task"]
        old = self._config_with(begun["settings"]).task_settings()
        changed = {key: value for key, value in self._given_for_tasks().items() if value != old[key]}
        changes = describe_changes(
            old | {"--task": begun["task"], "--valid": begun["has_valid"]},
            changed | {"--task": name, "--valid": bool(source.test)},
        )
        if changes != describe_changes(old, {key: changed[key] for key in changed if LANGUAGE[key].saves_memory}):
            raise InputError(
                f"{source.train.name} was begun with other settings: {changes}. Leave them as they were to resume it, "
                f"or drop it with `undo {self.folder.path}`"
            )
        if changed:
            log.warning(f"{source.train.name} starts again, since {changes}")
        else:
            self.resumed = unfinished
        return self._encode(name, source, self._config_with(old | changed), begun["date"])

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

    def _encode(self, name: str, source: Splits, config: LanguageConfig, date: str) -> PlannedTask:
        pretrained = self.pretrained.with_config(config)
        task = make_task(source.train, source.test, pretrained.tokenizer, pretrained.longest, config, date)
        return PlannedTask(name, task, pretrained, date, source.location)


def today() -> str:
    return datetime.datetime.now().isoformat(timespec="seconds")


def tokens_digest(examples: list[Example]) -> str:
    return hashlib.sha256(b"".join(example.ids.tobytes() for example in examples)).hexdigest()[:24]


def _read_again(location: Content) -> Splits | None:
    """Read a source where it was learned from, or return None if nothing that can be read lies there."""
    read = partial(read_records, encoding=location["encoding"], remembered=NamedColumns(*location["columns"]))
    try:
        records = {key: read(location[key], location[key]) for key in ("train", "test") if key in location}
    except InputError:
        return None
    return Splits(records["train"], records.get("test"), location)


def _all_present(sources: list[Splits | Gone]) -> list[Splits]:
    present = []
    for source in sources:
        if isinstance(source, Gone):
            raise InputError(f"{source.name} does not exist")
        present.append(source)
    return present
