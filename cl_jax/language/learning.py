"""Learning the sources that a folder has not learned yet, with the figures before and after each."""

import hashlib
import logging
import re
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from pathlib import Path, PurePath
from typing import Any

import jax
import numpy as np

from cl_jax.core.strategy import Strategy
from cl_jax.errors import InputError
from cl_jax.language.answers import right_answer
from cl_jax.language.config import BASE_TASK, LanguageRequest, language_request, task_lengths
from cl_jax.language.folder import LanguageFolder
from cl_jax.language.general import General, draw_general
from cl_jax.language.planning import PlannedTask, Planner, today, tokens_digest
from cl_jax.language.pretrained import Pretrained
from cl_jax.language.results import write_results
from cl_jax.language.router import BASE, LabelledPrompts, PromptEncoder, Router, RouterFit, Share
from cl_jax.language.task_loop import Progress, TaskLoop, check_memory, language_trainer
from cl_jax.language.tasks import TextTask
from cl_jax.language.tuned_model import Adapter, TunedModel, prompt_encoder, tuned_model
from cl_jax.methods.language import Routed
from cl_jax.methods.language.adapter_regmean import measure_moments
from cl_jax.pretrained.tokenizer import Example
from cl_jax.runtime.devices import Devices
from cl_jax.runtime.progress import Display
from cl_jax.runtime.signals import deferring_signals
from cl_jax.storage.checkpoints import Checkpoint
from cl_jax.storage.files import Content
from cl_jax.storage.stored_arrays import Arrays
from cl_jax.training.loop import Saver

FREE_TEXT_WORDS = 3  # Answers with more words than this on average are seldom exact, so they get a ROUGE-L.
CONFUSED_SHARE = 0.25  # If so many of a source's prompts would go elsewhere, the user is told.
LEAST_PROMPTS_TO_JUDGE = 8

Advanced = Callable[[Progress], None]

log = logging.getLogger("cl_jax")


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
    command = request.command
    pretrained = Pretrained(request.config, Devices.first(command.devices), folder.facts.get("backbone", ()))
    planner = Planner(folder, request, pretrained)
    general_texts = []
    if command.general:
        general_texts = planner.sources.general(command.general, command.encoding, request.config.general_tokens)
    sources = planner.read(origins)
    if command.dry_run:
        planner.show(sources, appends)
        return {}, folder.path

    plans = planner.plan(sources, appends)
    if not folder.facts:
        request = language_request(given, {}, strategies, _usual_length(plans))
    with folder.changing():
        folder.note_locations(planner.locations)
        if plans:
            _Learning(planner, request, general_texts).learn(plans)
        return write_results(folder), folder.path


class _Learning:
    """The training and the measuring of one command. The caller holds the folder's lock.

    Attributes:
        version: the folder's latest version, if it has one.
        record: all figures so far.
        model: the model that predicts.
    """

    def __init__(self, planner: Planner, request: LanguageRequest, general_texts: list[Example]) -> None:
        self.folder = planner.folder
        self.pretrained = planner.pretrained
        self.sources = planner.sources
        self.request = request
        self.version = planner.latest
        self.record: Content = self.version.record["record"] if self.version else {"tasks": []}
        self.model = TunedModel(self.pretrained)
        self._resumed = planner.resumed
        self._given_texts = general_texts
        self._preparation: Arrays = {}  # This waits to be stored with the task that made it.
        self._display = Display()

    def learn(self, plans: list[PlannedTask]) -> None:
        """Learn the tasks, and commit each as it ends."""
        first = len(self.record["tasks"])
        for number, plan in enumerate(plans, first):
            self._announce(plan)
            trainer = language_trainer(self.request.method, plan.pretrained)
            check_memory(trainer, plan.pretrained, plan.task, 0 if self.request.is_routed else number)
        self.pretrained.weights()
        if self.version:
            self.model = tuned_model(self.folder, self.version, self.pretrained)
        if self._resumed:
            self.record = self._resumed.record["record"]
        else:
            self.folder.drop_unfinished()
        self._record_beginning(plans)

        with closing(self._display):
            self._display.expect(None, len(plans))
            self._draw_general()
            with deferring_signals() as stop:
                saver = Saver(self.folder.checkpoints, self.request.command.checkpoint_every, stop)
                for number, plan in enumerate(plans, first):
                    label = f"{plan.name} ({number + 1}/{first + len(plans)})"
                    self._display.show(label)
                    self._learn_task(plan, saver, partial(self._show_progress, label, number - first))
                    loss = self.record["tasks"][-1]["after"][-1]["loss"]
                    self._display.write_line(f"{label} done: loss {loss:.3f} on its test examples")

    def _learn_task(self, plan: PlannedTask, saver: Saver, advanced: Advanced) -> None:
        self.sources.add(plan.task)
        if not self._resumed:
            self.record["before"] = self._score(plan.task.test)
        train = self._train_own_adapter if self.request.is_routed else self._train_shared_adapter
        seconds, arrays = train(plan, saver, advanced)
        self._resumed = None

        entry = plan.task.facts() | {"task": plan.name, "settings": plan.pretrained.config.task_settings()}
        entry |= {"training_seconds": seconds, "before": self.record.pop("before")}
        earlier = self.record["tasks"][-1] if self.record["tasks"] else {"after": [], "general": self.record["base"]}
        tasks = zip([*self.record["tasks"], entry], [*earlier["after"], None], strict=True)
        entry["after"] = [self._measure_task(task, known) for task, known in tasks]
        entry["general"] = self._measure_general(earlier["general"])
        self.record["tasks"].append(entry)
        self.version = Checkpoint(arrays, {"serves": True, "record": self.record})
        self.folder.commit_task(self.version)

    # Training.

    def _train_shared_adapter(self, plan: PlannedTask, saver: Saver, advanced: Advanced) -> tuple[float, Arrays]:
        """Train the one adapter of all tasks further. Return the seconds that it took, and the version's arrays."""
        tasks = self.record["tasks"]
        trainer = language_trainer(self.request.method, plan.pretrained)
        start = self._resumed or self.version
        loop = TaskLoop(trainer, plan.pretrained, plan.task, len(tasks), start, saver, self.record)
        loop.run(advanced)
        weights = jax.block_until_ready(loop.adapters())
        fingerprints = [*(task["fingerprint"] for task in tasks), plan.task.source.fingerprint]
        self.model = TunedModel(self.pretrained, [Adapter("", fingerprints, weights)])
        return loop.seconds, loop.checkpoint(weights).arrays

    def _train_own_adapter(self, plan: PlannedTask, saver: Saver, advanced: Advanced) -> tuple[float, Arrays]:
        """Train an adapter for this task alone. Return the seconds that it took, and the router's arrays.

        A task that is continued starts from its latest adapter. If that one's sources are at hand, they are replayed
        and it is replaced. Otherwise it stays, and goes on answering the prompts that are like its own.
        """
        entries = list(self.record.get("adapters", []))
        adapters = list(self.model.adapters)
        places = [place for place, adapter in enumerate(adapters) if adapter.task == plan.name]
        previous = adapters[places[-1]] if places else None
        earlier = self._earlier_tasks(previous) if previous else []
        if earlier:
            del entries[places[-1]]
            del adapters[places[-1]]
        task = plan.task.continuing(earlier)
        prompts = self._encoder.labelled([*task.replayed, *task.train])
        share = self._encoder.share(plan.name, prompts)
        router = self._new_router([*map(self.folder.read_share, entries), share], prompts, plan)

        if self._resumed and self.record["replayed"] != len(task.replayed):
            log.warning(f"{task.name} starts again, since an earlier source of {plan.name} has come or gone")
            self._resumed = None
        self.record["replayed"] = len(task.replayed)
        trainer = language_trainer(self.request.method, plan.pretrained)
        loop = TaskLoop(trainer, plan.pretrained, task, 0, self._resumed, saver, self.record)
        if not self._resumed:
            self._prepare(loop)
            if previous:
                loop.start_from(previous.weights)
        loop.run(advanced)
        weights = jax.block_until_ready(loop.adapters())
        seconds = loop.seconds
        (routed,) = self.request.method.of_kind(Routed)
        moments = measure_moments(plan.pretrained.model, weights, loop.base, loop.first_batches(routed.batches))

        fingerprints = [source.source.fingerprint for source in (*earlier, task)]
        file = self.folder.write_adapter(weights, moments, share.sums)
        entry = {"task": plan.name, "sources": fingerprints, "answers": share.answers, "file": file}
        self.record["adapters"] = [*entries, entry]
        if self._preparation and "prepared" not in self.record:
            self.record["prepared"] = self.folder.write_arrays(self._preparation)
        self.model = TunedModel(self.pretrained, [*adapters, Adapter(plan.name, fingerprints, weights)], router)
        return seconds, router.arrays()

    def _earlier_tasks(self, adapter: Adapter) -> list[TextTask]:
        """Return all that an adapter has learned, or nothing if one of its sources is gone."""
        tasks = [task for task in map(self.sources.task, adapter.sources) if task]
        if len(tasks) == len(adapter.sources):
            return tasks
        log.info(f"an earlier source of {adapter.task} is gone, so its adapter is kept beside the new one")
        return []

    def _prepare(self, loop: TaskLoop) -> None:
        """Give a new adapter's method what it takes from the base model, such as samples. That is made only once."""
        if "prepared" in self.record:
            loop.prepare(self.folder.read_arrays(self.record["prepared"]))
        else:
            self._preparation = loop.prepare(None)

    def _new_router(self, shares: list[Share], prompts: LabelledPrompts, plan: PlannedTask) -> Router:
        """Return the router with the last share, and say so if it cannot recognise that one's `prompts`."""
        fit = RouterFit(self._encoder, self._general.prompts, shares)
        if len(prompts.classes) < LEAST_PROMPTS_TO_JUDGE:
            return fit.router
        destinations = [BASE_TASK if place == BASE else shares[place].task for place in fit.destinations(prompts)]
        for name, count in Counter(destinations).items():
            share = count / len(destinations)
            if name == plan.name or share < CONFUSED_SHARE:
                continue
            if name == BASE_TASK:
                log.warning(
                    f"{share:.0%} of prompts like those of {plan.task.name} look like ordinary ones, and will go to "
                    f"the base model. Begin each with an instruction, or predict with --task {plan.name}"
                )
            else:
                log.warning(
                    f"{plan.task.name} cannot be told from the task {name}, which will get {share:.0%} of such "
                    f"prompts. If it is more of that task, take it back with `undo`, and learn it with --task {name}"
                )
        return fit.router

    @cached_property
    def _encoder(self) -> PromptEncoder:
        return self.model.router.encoder if self.model.router else prompt_encoder(self.folder, self.pretrained)

    # Measuring.

    def _score(self, examples: list[Example]) -> Content:
        return self.model.score(examples, self.model.choose_for(examples)).mean()._asdict()

    def _measure_task(self, task: Content, known: Content | None) -> Content | None:
        """Return a task's figures, or None if its source is gone. The `known` ones hold while its adapters do."""
        examples = self.sources.test(task["fingerprint"])
        if not examples:
            return None
        model = self.model
        chosen = model.choose_for(examples)
        if known and known.get("signature") == model.signature(chosen):
            return known
        scored = model.score(examples, chosen)
        figures: Content = scored.mean()._asdict() | {"signature": model.signature(chosen)}
        words = [len(right_answer(example, self.pretrained.tokenizer).split()) for example in examples]
        if np.mean(words) > FREE_TEXT_WORDS:
            figures["rouge_l"] = model.rouge_l(examples, chosen, scored.is_exact, self.request.config.answers_per_task)
        if model.router:
            figures["routed"] = float(np.mean([model.task_of(number) == task["task"] for number in chosen]))
        return figures

    def _measure_general(self, known: Content) -> Content:
        """Return the loss on general text, and the share of general prompts that get the base model's answer."""
        model = self.model
        figures: Content = {"loss": None, "signature": None, "same": 1.0}
        if texts := self._general_texts:
            chosen = model.choose_for(texts)
            figures["signature"] = model.signature(chosen)
            is_known = known.get("signature") == figures["signature"]
            figures["loss"] = known["loss"] if is_known else model.score(texts, chosen).mean().loss
        answers = self._general.answers
        chosen = model.choose_for(answers)
        if rows := np.flatnonzero(chosen != BASE).tolist():
            is_same = model.score([answers[row] for row in rows], chosen[rows]).is_exact
            figures["same"] = 1 - int(np.sum(~is_same)) / len(answers)
        return figures

    def _draw_general(self) -> None:
        """Let the base model write its samples, and measure it, unless that was done for this folder."""
        if "samples" not in self.record:
            self._say("drawing the base model's own samples, once for this folder")
            needs_texts = not self.folder.facts["general"]["name"] and not self.folder.kept("general")
            self.record["samples"] = draw_general(self.pretrained, needs_texts, self.request.is_routed).stored()
        if "base" not in self.record:
            self.record["base"] = self._measure_general({})

    @cached_property
    def _general(self) -> General:
        return General.restored(self.record["samples"])

    @cached_property
    def _general_texts(self) -> list[Example]:
        """The texts of the general loss, which are none if the file of `--general` is gone."""
        stored = self.folder.facts["general"]
        if stored["path"] and not self._given_texts:
            with suppress(InputError):
                return self.sources.general(stored["path"], stored["encoding"], self.request.config.general_tokens)
        return self._given_texts or self._general.texts or self.folder.kept("general")

    # Telling the user, and later commands.

    def _announce(self, plan: PlannedTask) -> None:
        task = plan.task
        print(task.describe(plan.pretrained.tokenizer, plan.pretrained.longest), file=sys.stderr)
        for key, limit in task_lengths(self.request.settings).items():
            longer = sum(length > limit for length in task.lengths())
            if longer > len(task.train) / 2:
                log.warning(f"{longer:,} examples of {task.name} are longer than {key}, so it will be poorly protected")

    def _say(self, status: str) -> None:
        self._display.show(status)
        self._display.write_line(status)

    def _show_progress(self, label: str, tasks_done: int, progress: Progress) -> None:
        if progress.loss is None:
            self._say(f"{label}: compiling the first step, which takes a while")
            return
        self._display.advance(None, tasks_done + progress.step / progress.steps)
        status = f"{label}: step {progress.step + 1} of {progress.steps}, training loss {progress.loss:.3f}"
        self._display.show(status)
        if progress.is_last:
            self._display.write_line(status)

    def _record_beginning(self, plans: list[PlannedTask]) -> None:
        """Record all that a later command needs to resume these tasks on the same tokens, or to read them again."""
        facts = self.folder.facts
        begun = dict(facts.get("begun", {}))
        for plan in plans:
            begun[plan.task.source.fingerprint] = {
                "task": plan.name,
                "date": plan.date,
                "settings": plan.pretrained.config.task_settings(),
                "location": plan.location,
                "has_valid": plan.task.has_own_test,
            }
        command = self.request.command
        changes = {
            "backbone": self.pretrained.identity,
            "begun": begun,
            "columns": command.columns if command.columns.names() else self.folder.columns,
            "code": self.request.code,
        }
        if not self.record["tasks"]:  # The first task's settings are the defaults of all later ones.
            changes["settings"] = self.request.settings | plans[0].pretrained.config.task_settings()
        if not facts:
            changes["general"] = {
                "name": PurePath(command.general).name,
                "path": command.general and str(Path(command.general).expanduser().absolute()),
                "encoding": command.encoding,
                "content": tokens_digest(self._given_texts),
                "tokens": sum(int(example.scored.sum()) for example in self._given_texts),
                "date": today(),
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


def _usual_length(plans: list[PlannedTask]) -> int:
    """Return a length that holds nine in ten examples of each task."""
    lengths_by_task = [plan.task.lengths() for plan in plans]
    return int(max((np.quantile(lengths, 0.9) for lengths in lengths_by_task if lengths), default=0))
