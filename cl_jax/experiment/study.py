"""Running a prepared study: every candidate on every seed, the choice between them, and the results."""

import dataclasses
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from rich.progress import Progress

from cl_jax.classifier.heads.choosing import HEADS
from cl_jax.config.code import is_code
from cl_jax.config.parsing import Choices, typed
from cl_jax.config.schema import Config
from cl_jax.config.setting import Settings
from cl_jax.core.extensions import Reporter
from cl_jax.errors import InputError, RunError
from cl_jax.experiment.custom import Custom
from cl_jax.experiment.evaluation.publishing import previous_results, publish, reported_references
from cl_jax.experiment.evaluation.results import seed_results, shown_mistakes, versions
from cl_jax.experiment.folder import RunFolder
from cl_jax.experiment.inputs.backbone import keep_filters
from cl_jax.experiment.inputs.eval_cache import keep_sources
from cl_jax.experiment.job.job import Job
from cl_jax.experiment.job.session import Diverged, FitFunction, Listener, Session
from cl_jax.experiment.job.signals import StopRequest, deferring_signals
from cl_jax.experiment.launch.launcher import spread
from cl_jax.experiment.launch.threads import beside, spare_cores
from cl_jax.experiment.loop import learn_only, learn_sequence
from cl_jax.experiment.prepare import Study, prepare
from cl_jax.experiment.progress import JobProgress, progress_bars
from cl_jax.experiment.references import JOINT, References, training_settings
from cl_jax.experiment.request.defaults import candidates
from cl_jax.experiment.request.request import Request
from cl_jax.experiment.stacking import run_stacked
from cl_jax.files import sealed
from cl_jax.storage.checkpoints import Checkpoints
from cl_jax.storage.hosts import is_leader, together
from cl_jax.storage.lock import locked

MAX_LANES = 16

Cell = tuple[str, int, int]  # a method, and the places of a candidate and a seed

log = logging.getLogger("cl_jax")


@dataclasses.dataclass
class Trial:
    """One candidate on one seed."""

    label: str
    job: Job
    place: Path  # of its checkpoints, within the method's folder
    record: dict[str, Any] = dataclasses.field(default_factory=dict)
    failure: Diverged | None = None


def run_study(study: Study, tune_process: Callable[[], None] | None = None) -> list[dict[str, Any]]:
    """Each method's results, which are also written to its folder. Any process that it starts calls `tune_process`."""
    try:
        with ExitStack() as held, deferring_signals() as stop, progress_bars() as bars:
            with together():
                previous = [previous_results(study.method_folder(method)) for method in study.choices]
                if is_leader():
                    held.enter_context(locked(study.folder.path))
                    _begin(study, previous)
            runner = _Runner(study, stop, bars)
            if (study.request.launch.jobs or study.request.launch.slurm) and (cells := _cells(study, previous)):
                spread(partial(train_cells, tune_process), cells, study.request, study.folder.path, stop)
            return [runner.run_method(method, old) for method, old in zip(study.choices, previous, strict=True)]
    except OSError as error:
        cause = error.strerror or error
        raise RunError(
            f"cannot write to {study.folder.path}: {cause}. Fix that, and the same command resumes"
        ) from error


def train_cells(tune_process: Callable[[], None] | None, request: Request, cells: list[Cell]) -> None:
    """One job of `spread`. The process that started it holds the folder's lock, and reports divergence."""
    if tune_process:
        tune_process()
    study = prepare(request, Custom())
    with deferring_signals() as stop, progress_bars() as bars:
        for cell in cells:
            _Runner(study, stop, bars).run_cell(*cell)


def _cells(study: Study, previous: list[dict[str, Any] | None]) -> list[Cell]:
    return [
        (method, number, seed)
        for (method, choices), results in zip(study.choices.items(), previous, strict=True)
        if not _is_finished(results, study)
        for number in range(len(candidates(method, choices)))
        for seed in range(len(study.config.seeds))
    ]


def _is_finished(results: dict[str, Any] | None, study: Study) -> bool:
    return bool(results and results["config"]["tasks"] == study.config.tasks)


def _begin(study: Study, previous: list[dict[str, Any] | None]) -> None:
    folder = study.folder
    if RunFolder(folder.path).manifest != folder.manifest:
        raise InputError(f"another process has just changed {folder.path}: try again")
    if not all(_is_finished(results, study) for results in previous):
        print(study.describe(), file=sys.stderr, flush=True)
    keep_filters(folder.path, study.config, study.backbone)
    folder.record(study.choices, study.custom.describe(), study.measured, study.corpus, study.curricula)
    if study.config.data.sources:
        keep_sources(folder.path, study.corpus, study.config)


@dataclasses.dataclass(frozen=True)
class _Runner:
    study: Study
    stop: StopRequest
    bars: Progress
    opened: Callable[[], None] = lambda: None  # called once a trial's checkpoints have proved fit to go on from

    def run_method(self, method: str, previous: dict[str, Any] | None) -> dict[str, Any]:
        study, choices = self.study, self.study.choices[method]
        folder, options = study.method_folder(method), candidates(method, choices)
        swept = [_swept(config, choices) for config in options]
        trials = [self._trials(*option, number) for number, option in enumerate(zip(options, swept, strict=True))]
        references = {seed: self._references(options[0], seed, previous) for seed in study.config.seeds}
        settled = (
            not swept[0].keys() & training_settings(options[0]).keys()
        )  # or the sweep decides what the references are
        chores = [partial(self._train_aside, own, last) for own in references.values() for last in own.wanted]
        chores = [] if self._needs_no_reference else chores
        threads = spare_cores(trials[0][0].job) if settled and trials[0][0].job.method != JOINT else 0
        with beside(chores, threads, self.stop) as start:
            best, scores = dataclasses.replace(self, opened=start)._train_candidates(trials, options, folder)
            if not settled:
                references = {seed: self._references(options[best], seed, previous) for seed in references}
            runs = [self._seed_results(trial, references[trial.job.seed]) for trial in trials[best]]
        results = {
            "method": self._name(method),
            "config": options[best].flat(),
            "versions": versions(),
            "runs": runs,
            "sweep": [
                {"settings": values, "validation_accuracy": score, "diverged": score is None, "chosen": number == best}
                for number, (values, score) in enumerate(zip(swept, scores, strict=True))
                if values
            ],
            "charts": [
                chart._asdict() for part in trials[best][0].job.method.of_kind(Reporter) for chart in part.charts
            ],
            "mistakes": shown_mistakes(trials[best][0].record, trials[best][0].job.tasks, study.corpus, study.config),
            "custom": study.custom.describe(),
            "preprocessing": study.corpus.spec.to_stored(),
            "sources": study.corpus.fingerprints,
            "checkpoints": [trial.place.as_posix() for trial in trials[best]],
            "cost": [trial.record["cost"] for trial in trials[best]],
        }
        return publish(sealed(results), previous, folder)

    def _train_candidates(
        self, trials: list[list[Trial]], options: list[Config], folder: Path
    ) -> tuple[int, list[float | None]]:
        """The best one, and each one's validation accuracy."""
        for group in self._groups([trial for seeds in trials for trial in seeds], options[0]):
            run_stacked([partial(self._train, trial, folder) for trial in group])
            for trial in (trial for trial in group if trial.failure and len(options) == 1):
                raise RunError(_advice(trial))
        scores = [_validation_accuracy(seeds) for seeds in trials]
        if all(score is None for score in scores):
            raise RunError("every candidate failed; " + _advice(next(t for t in trials[0] if t.failure)))
        return int(np.argmax([-1 if score is None else score for score in scores])), scores

    def run_cell(self, method: str, number: int, seed: int) -> None:
        """The first method's cells also train the joint references, unless a sweep has yet to choose their settings."""
        choices = self.study.choices[method]
        config = candidates(method, choices)[number]
        swept = _swept(config, choices)
        trial = self._trials(config, swept, number)[seed]
        run_stacked([partial(self._train, trial, self.study.method_folder(method))])
        is_first = (method, number) == (next(iter(self.study.choices)), 0)
        if is_first and not trial.failure and not swept.keys() & training_settings(config).keys():
            self._seed_results(trial, self._references(config, trial.job.seed, None))

    @property
    def _needs_no_reference(self) -> bool:
        """A closed-form head on frozen features is its own joint model, so only a comparison needs the network's."""
        return not self.study.custom.model and all(method in HEADS for method in self.study.choices)

    def _name(self, method: str) -> str:
        own = [strategy.name for strategy in self.study.custom.strategies]
        return "+".join(own if own and method == "sgd" else [method, *own])

    def _trials(self, config: Config, swept: Settings, number: int) -> list[Trial]:
        label = " ".join([self._name(config.method), *(f"{key}={typed(value)}" for key, value in swept.items())])
        place = Path("checkpoints", f"candidate-{number}" if swept else "")
        return [
            Trial(f"{label} seed {seed}", self.study.job(config, seed), place / f"seed-{seed}") for seed in config.seeds
        ]

    def _groups(self, trials: list[Trial], config: Config) -> Iterator[list[Trial]]:
        """Trials that can share one program go together, where an accelerator would otherwise idle."""
        wish, small = (
            self.study.request.launch.vectorize,
            config.model.kind == "mlp" and not self.study.custom.model,
        )
        together = wish == "on" or (wish == "auto" and small and jax.default_backend() != "cpu")
        together &= self.study.feed.resident is not None  # lanes share their pool
        programs: dict[Any, list[Trial]] = {}
        for trial in trials:
            programs.setdefault(jax.tree.structure(trial.job.trainer), []).append(trial)
        width = MAX_LANES if together else 1
        return (group[i : i + width] for group in programs.values() for i in range(0, len(group), width))

    def _train(self, trial: Trial, folder: Path, fit: FitFunction) -> None:
        wanted = self.study.request.launch.tensorboard
        tensorboard = folder.joinpath("tensorboard", *trial.place.parts[1:]) if wanted else None
        with closing(self._listener(trial.label, trial.job, [1] * len(trial.job.tasks), tensorboard)) as listener:
            session = self._session(trial.job, folder / trial.place, listener, fit)
            if gone := [task.name for task in trial.job.tasks[session.cursor.task :] if not task.has_training_data]:
                raise InputError(f"{gone[0]} is gone, but {trial.label} has not finished learning it")
            if session.record and session.cursor.task < len(trial.job.tasks) and is_leader():
                log.info(f"{trial.label} resumes at task {session.cursor.task}, epoch {session.cursor.epoch + 1}")
            self.opened()
            try:
                learn_sequence(session)
            except Diverged as failure:
                trial.failure = failure
        trial.record = session.record

    def _references(self, config: Config, seed: int, previous: dict[str, Any] | None) -> References:
        study, custom = self.study, self.study.custom
        shareable = not (custom.model or custom.optimizer or custom.augment or any(map(is_code, config.augment)))
        job = dataclasses.replace(study.job(config.changed({"stream": "none"}), seed, JOINT), metrics=())
        return References(job, study.folder.path, shareable, reported_references(previous, config, seed))

    def _seed_results(self, trial: Trial, references: References) -> dict[str, Any]:
        if trial.job.method == JOINT and not trial.job.config.train.keep_optimizer:
            for last, accuracy in enumerate(trial.record["accuracy"]):
                references.store(last, accuracy)
        joint = references.rows(self._train_reference, trial.record["accuracy"] if self._needs_no_reference else None)
        return seed_results(trial.job.seed, trial.job.tasks, trial.record, joint, trial.job.config)

    def _train_aside(self, references: References, last: int, stop: StopRequest) -> None:
        references.row(last, dataclasses.replace(self, stop=stop)._train_reference)

    def _train_reference(self, job: Job, folder: Path, last: int) -> list[float]:
        workloads = [int(task == last) for task in range(len(job.tasks))]
        with closing(self._listener(f"joint reference seed {job.seed}", job, workloads)) as listener:
            session = self._session(job, folder, listener)
            try:
                learn_only(session, last)
            except Diverged as failure:
                raise RunError(
                    f"{failure} of the joint reference: lower train.learning_rate, in another --out"
                ) from None
        return session.record["accuracy"]

    def _session(self, job: Job, folder: Path, listener: Listener, *fit: FitFunction) -> Session:
        return Session(job, Checkpoints(folder), self.study.request.launch.checkpoint_every, self.stop, listener, *fit)

    def _listener(self, label: str, job: Job, workloads: list[int], tensorboard: Path | None = None) -> Listener:
        tested = [len(task.test.rows) for task in job.tasks]
        return JobProgress(self.bars, label, workloads, tested, tensorboard) if is_leader() else Listener()


def _validation_accuracy(trials: list[Trial]) -> float | None:
    if any(trial.failure for trial in trials):
        return None
    return float(np.mean([trial.record["validation_accuracy"] or 0 for trial in trials]))


def _swept(config: Config, choices: Choices) -> Settings:
    return {key: config.flat()[key] for key, values in choices.items() if len(values) > 1}


def _advice(trial: Trial) -> str:
    suspects = [
        f"{key} ({typed(value)})"
        for key, value in trial.job.config.flat().items()
        if key.endswith(("learning_rate", "strength")) and value
    ]
    if trial.job.trainer.optimizer.custom:
        suspects[0] = "the optimiser's learning rate"
    return (
        f"{trial.label}: {trial.failure}. Lower {' or '.join(suspects)}, in another --out. Saved checkpoints are kept"
    )
