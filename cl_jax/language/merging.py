"""One adapter in the place of a folder's several, and how well it does."""

import dataclasses
import itertools
import logging
from functools import cached_property

import jax
import numpy as np

from cl_jax.core.composition import Combination
from cl_jax.errors import InputError
from cl_jax.language.config import BASE_TASK, METHODS
from cl_jax.language.folder import LanguageFolder
from cl_jax.language.general import SEED, TEXT_LENGTH, TEXTS, General, sample_general
from cl_jax.language.planning import LearnedSources
from cl_jax.language.results import percent
from cl_jax.language.task_loop import TaskLoop, language_trainer
from cl_jax.language.tuned_model import Adapter, TunedModel, find_task
from cl_jax.methods.language import SelfDistill, adapter_regmean
from cl_jax.methods.language.adapter_regmean import Candidate, Moments
from cl_jax.ops.trees import Params
from cl_jax.pretrained.generation import after_opening
from cl_jax.report.tables import Cell, Number, TextTable
from cl_jax.runtime.terminal import printable
from cl_jax.storage.files import Content

# These were chosen on validation data.
TOO_ALIKE = 0.75
REFIT_EXAMPLES = 128
REFIT_RATE = 0.25  # This is a share of the folder's learning rate.

log = logging.getLogger("cl_jax")


@dataclasses.dataclass(frozen=True, eq=False)
class Merger:
    """The merges of one version of a folder, whose `record` and `model` are given."""

    folder: LanguageFolder
    record: Content
    model: TunedModel

    def adapters(self, task: str | None = None, rank: int = 0, refit: int = REFIT_EXAMPLES) -> Params:
        """Return one adapter for all tasks, or a `task`'s own. A `rank` above 0 is the most that it may have.

        A merge of several adapters then trains once on `refit` examples of each source, if none of those is gone.
        """
        if min(rank, refit) < 0:
            raise InputError("--rank and --refit cannot be negative")
        if not self.model.router:
            if task:
                raise InputError("--task has no effect on a folder that has one adapter for all tasks")
            return adapter_regmean.reduce_rank(self.model.adapters[0].weights, {}, rank)
        places = self._places(task)
        candidates = [self._candidates[place] for place in places]
        if task and len(places) == 1:
            return adapter_regmean.reduce_rank(*candidates[0], rank)
        merged = adapter_regmean.merge(candidates, self._general_moments, rank)
        return self._refitted(merged, places, refit) if refit and len(places) > 1 else merged

    def with_only(self, adapters: Params) -> TunedModel:
        """Return the model that gives every prompt to these adapters."""
        pretrained = self.model.pretrained
        return TunedModel(pretrained, [Adapter("", (), pretrained.devices.put(adapters))])

    def assess(self, adapters: Params, task: str | None = None) -> list[str]:
        """Say how the `adapters` do beside the tasks' own, for all tasks or for one. Say nothing if they are those."""
        own = [self.model.adapters[place].weights for place in self._places(task)]
        is_unchanged = len(own) == 1 and (task or not self.model.router) and _rank(own[0]) == _rank(adapters)
        if is_unchanged:
            return []
        exported = self.with_only(adapters)
        names = {self.model.task_of(place) for place in self._places(task)}
        entries = [entry for entry in self.record["tasks"] if not self.model.router or entry["task"] in names]
        lines = self._figures(exported, entries)
        if "samples" in self.record:
            answers = General.restored(self.record["samples"]).answers
            same = exported.score(answers, np.zeros(len(answers), int)).is_exact.sum()
            lines.append(f"{same} of {len(answers)} general prompts are answered word for word as the base model does.")
        return lines + self._too_alike(self._places(task))

    def _refitted(self, merged: Params, places: list[int], examples: int) -> Params:
        """Mend what the merge has lost, by a short training on all of its tasks at once."""
        fingerprints = [fingerprint for place in places for fingerprint in self.model.adapters[place].sources]
        tasks = [task for task in map(self._sources.task, fingerprints) if task]
        if len(tasks) < len(fingerprints):
            log.info("a source is gone, so the merge is not refitted, which would make it forget that one")
            return merged
        mixed = dataclasses.replace(tasks[0], train=[example for task in tasks for example in task.train[:examples]])
        log.info(f"refitting the merge on {len(mixed.train):,} examples; --refit 0 leaves that out")

        settings = self.folder.facts["settings"]
        distils = SelfDistill.name in settings["method"].split("+")
        method = Combination((METHODS[SelfDistill.name].build(settings),) if distils else ())
        config = self.model.pretrained.config
        rate = REFIT_RATE * config.learning_rate
        config = dataclasses.replace(config, rank=_rank(merged), epochs=1, max_steps=0, learning_rate=rate)
        pretrained = self.model.pretrained.with_config(config)
        loop = TaskLoop(language_trainer(method, pretrained), pretrained, mixed, 0)
        loop.prepare(self.folder.read_arrays(self.record["prepared"]) if "prepared" in self.record else None)
        loop.start_from(merged)
        loop.run(lambda progress: None)
        return jax.device_get(loop.adapters())

    def _figures(self, exported: TunedModel, entries: list[Content]) -> list[str]:
        rows: list[list[Cell]] = []
        lines = []
        for entry in entries:
            examples = self._sources.test(entry["fingerprint"])
            if not examples:
                lines.append(printable(f"{entry['name']} is gone or has changed, so it was not tested."))
                continue
            chosen = self.model.choose_for(examples, entry["task"] if self.model.router else None)
            own = self.model.score(examples, chosen).mean()
            merged = exported.score(examples, np.zeros(len(examples), int)).mean()
            losses = [Number(own.loss, digits=3), Number(merged.loss, digits=3)]
            rows.append([entry["task"], entry["name"], *losses, percent(own.exact), percent(merged.exact)])
        header = ["task", "source", "own loss", "exported loss", "own exact (%)", "exported exact (%)"]
        return [TextTable(header, rows).text(), *lines] if rows else lines

    def _too_alike(self, places: list[int]) -> list[str]:
        lines = []
        for first, second in itertools.combinations(places, 2):
            likeness = adapter_regmean.likeness(self._candidates[first], self._candidates[second])
            if likeness < TOO_ALIKE:
                continue
            names = [self.model.task_of(first), self.model.task_of(second)]
            if names[0] != names[1]:
                lines.append(f"{names[0]} and {names[1]} look too alike to merge: export each with --task.")
        return [printable(line) for line in dict.fromkeys(lines)]

    def _places(self, task: str | None) -> list[int]:
        """Return the numbers of a task's adapters, or of all, in an order that does not depend on that of learning."""
        tasks = [adapter.task for adapter in self.model.adapters]
        if task and task.casefold() == BASE_TASK:
            raise InputError("the base model has no adapter to export")
        places = [place for place, name in enumerate(tasks) if not task or name == find_task(task, tasks)]
        return sorted(places, key=tasks.__getitem__)

    @cached_property
    def _sources(self) -> LearnedSources:
        return LearnedSources(self.folder, self.model.pretrained)

    @cached_property
    def _candidates(self) -> list[Candidate]:
        pairs = zip(self.model.adapters, self.record["adapters"], strict=True)
        return [Candidate(adapter.weights, self.folder.read_moments(entry)) for adapter, entry in pairs]

    @cached_property
    def _general_moments(self) -> dict[str, Moments]:
        """The moments on what the base model writes by itself. No figure is measured on these samples."""
        pretrained = self.model.pretrained
        model = pretrained.model
        base = pretrained.weights()
        ids, _ = sample_general(model, base, jax.random.key(SEED - 1), TEXTS, model.fitting_length(TEXT_LENGTH))
        return adapter_regmean.measure_moments(model, {}, base, [after_opening(model, ids)])


def _rank(adapters: Params) -> int:
    return max(adapter["up"].shape[1] for adapter in adapters.values())
