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
from cl_jax.engine.job import Job, Listener, StopRequest, deferring_signals
from cl_jax.engine.lockstep import drive
from cl_jax.engine.scheduler import Training
from cl_jax.engine.sequence import learn_prefix, learn_sequence
from cl_jax.engine.session import Diverged, Session
from cl_jax.errors import InputError, RunError
from cl_jax.files import sealed
from cl_jax.runs.backbone import keep_filters
from cl_jax.runs.custom import Custom
from cl_jax.runs.folder import RunFolder
from cl_jax.runs.kept import keep_sources
from cl_jax.runs.prepare import Study, prepare
from cl_jax.runs.progress import JobProgress, progress_bars
from cl_jax.runs.publishing import previous_results, publish, reported_references
from cl_jax.runs.references import JOINT, References, training_keys
from cl_jax.runs.results import seed_results, shown_mistakes, versions
from cl_jax.runs.spare_cores import beside, spare_cores
from cl_jax.runs.spreading import spread
from cl_jax.settings.code import is_code
from cl_jax.settings.request import Request
from cl_jax.settings.resolve import candidates
from cl_jax.settings.setting import Settings
from cl_jax.settings.writing import typed
from cl_jax.storage.checkpoints import Checkpoints
from cl_jax.storage.hosts import is_leader, together
from cl_jax.storage.lock import locked
from cl_jax.training.building import build_method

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
            if (study.request.get("jobs") or study.request.get("slurm")) and (cells := _cells(study, previous)):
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
        for number in range(len(candidates(choices)))
        for seed in range(len(study.common["seeds"]))
    ]


def _is_finished(results: dict[str, Any] | None, study: Study) -> bool:
    return bool(results and results["config"]["tasks"] == study.common["tasks"])


def _begin(study: Study, previous: list[dict[str, Any] | None]) -> None:
    folder = study.folder
    if RunFolder(folder.path).manifest != folder.manifest:
        raise InputError(f"another process has just changed {folder.path}: try again")
    if not all(_is_finished(results, study) for results in previous):
        print(study.describe(), file=sys.stderr, flush=True)
    keep_filters(folder.path, study.common, study.backbone)
    folder.record(study.choices, study.custom.describe(), study.measured, study.corpus, study.curricula)
    if "data" in study.common:
        keep_sources(folder.path, study.corpus, study.common)


@dataclasses.dataclass(frozen=True)
class _Runner:
    study: Study
    stop: StopRequest
    bars: Progress
    opened: Callable[[], None] = lambda: None  # called once a trial's checkpoints have proved fit to go on from

    def run_method(self, method: str, previous: dict[str, Any] | None) -> dict[str, Any]:
        study, choices = self.study, self.study.choices[method]
        folder, options = study.method_folder(method), candidates(choices)
        swept = [{key: settings[key] for key, values in choices.items() if len(values) > 1} for settings in options]
        trials = [
            self._trials(method, *option, number) for number, option in enumerate(zip(options, swept, strict=True))
        ]
        references = {seed: self._references(options[0], seed, previous) for seed in study.common["seeds"]}
        settled = not swept[0].keys() & {*training_keys(options[0])}  # or the sweep decides what the references are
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
            "config": {"method": method} | options[best],
            "versions": versions(),
            "runs": runs,
            "sweep": [
                {"settings": values, "validation_accuracy": score, "diverged": score is None, "chosen": number == best}
                for number, (values, score) in enumerate(zip(swept, scores, strict=True))
                if values
            ],
            "charts": [chart._asdict() for part in trials[best][0].job.method.parts for chart in part.charts],
            "mistakes": shown_mistakes(trials[best][0].record, trials[best][0].job.tasks, study.corpus, study.common),
            "custom": study.custom.describe(),
            "preprocessing": study.corpus.spec.to_stored(),
            "sources": study.corpus.fingerprints,
            "checkpoints": [trial.place.as_posix() for trial in trials[best]],
            "cost": [trial.record["cost"] for trial in trials[best]],
        }
        return publish(sealed(results), previous, folder)

    def _train_candidates(
        self, trials: list[list[Trial]], options: list[Settings], folder: Path
    ) -> tuple[int, list[float | None]]:
        """The best one, and each one's validation accuracy."""
        for group in self._groups([trial for seeds in trials for trial in seeds], options[0]):
            for trial, failure in zip(group, drive([self._train(trial, folder) for trial in group]), strict=True):
                trial.failure = failure
                if failure and len(options) == 1:
                    raise RunError(_advice(trial, options[0]))
        scores = [_validation_accuracy(seeds) for seeds in trials]
        if all(score is None for score in scores):
            raise RunError("every candidate failed; " + _advice(next(t for t in trials[0] if t.failure), options[0]))
        return int(np.argmax([-1 if score is None else score for score in scores])), scores

    def run_cell(self, method: str, number: int, seed: int) -> None:
        """The first method's cells also train the joint references, unless a sweep has yet to choose their settings."""
        choices = self.study.choices[method]
        settings = candidates(choices)[number]
        swept = {key: settings[key] for key, values in choices.items() if len(values) > 1}
        trial = self._trials(method, settings, swept, number)[seed]
        (failure,) = drive([self._train(trial, self.study.method_folder(method))])
        if (
            not failure
            and (method, number) == (next(iter(self.study.choices)), 0)
            and not swept.keys() & {*training_keys(settings)}
        ):
            self._seed_results(trial, self._references(settings, trial.job.seed, None))

    @property
    def _needs_no_reference(self) -> bool:
        """A closed-form head on frozen features is its own joint model, so only a comparison needs the network's."""
        return not self.study.custom.model and all(method in HEADS for method in self.study.choices)

    def _name(self, method: str) -> str:
        own = [strategy.name for strategy in self.study.custom.strategies]
        return "+".join(own if own and method == "sgd" else [method, *own])

    def _trials(self, method: str, settings: Settings, swept: Settings, number: int) -> list[Trial]:
        built = build_method(method, settings, self.study.custom.strategies)
        label = " ".join([self._name(method), *(f"{key}={typed(value)}" for key, value in swept.items())])
        place = Path("checkpoints", f"candidate-{number}" if swept else "")
        return [
            Trial(
                f"{label} seed {seed}",
                self.study.job(built, {"method": method} | settings, seed),
                place / f"seed-{seed}",
            )
            for seed in settings["seeds"]
        ]

    def _groups(self, trials: list[Trial], settings: Settings) -> Iterator[list[Trial]]:
        """Trials that can share one program go together, where an accelerator would otherwise idle."""
        wish, small = (
            self.study.request.get("vectorize"),
            settings["model.kind"] == "mlp" and not self.study.custom.model,
        )
        together = wish == "on" or (wish == "auto" and small and jax.default_backend() != "cpu")
        together &= self.study.feed.resident is not None  # lanes share their pool
        programs: dict[Any, list[Trial]] = {}
        for trial in trials:
            job = trial.job
            programs.setdefault((job.network, job.optimizer, jax.tree.structure(job.method)), []).append(trial)
        width = MAX_LANES if together else 1
        return (group[i : i + width] for group in programs.values() for i in range(0, len(group), width))

    def _train(self, trial: Trial, folder: Path) -> Training:
        wanted = self.study.request.get("tensorboard")
        tensorboard = folder.joinpath("tensorboard", *trial.place.parts[1:]) if wanted else None
        with closing(self._listener(trial.label, trial.job, [1] * len(trial.job.tasks), tensorboard)) as listener:
            session = self._session(trial.job, folder / trial.place, listener)
            if gone := [task.name for task in trial.job.tasks[session.cursor.task :] if not task.has_training_data]:
                raise InputError(f"{gone[0]} is gone, but {trial.label} has not finished learning it")
            if session.record and session.cursor.task < len(trial.job.tasks) and is_leader():
                log.info(f"{trial.label} resumes at task {session.cursor.task}, epoch {session.cursor.epoch + 1}")
            self.opened()
            yield from learn_sequence(session)
        trial.record = session.record

    def _references(self, settings: Settings, seed: int, previous: dict[str, Any] | None) -> References:
        study, custom = self.study, self.study.custom
        shareable = not (custom.model or custom.optimizer or custom.augment or any(map(is_code, settings["augment"])))
        job = dataclasses.replace(study.job(JOINT, settings | {"stream": "none"}, seed), metrics=())
        return References(job, settings, study.folder.path, shareable, reported_references(previous, settings, seed))

    def _seed_results(self, trial: Trial, references: References) -> dict[str, Any]:
        if trial.job.method == JOINT and not references.settings["train.keep_optimizer"]:
            for last, accuracy in enumerate(trial.record["accuracy"]):
                references.store(last, accuracy)
        joint = references.rows(self._train_reference, trial.record["accuracy"] if self._needs_no_reference else None)
        return seed_results(trial.job.seed, trial.job.tasks, trial.record, joint, references.settings)

    def _train_aside(self, references: References, last: int, stop: StopRequest) -> None:
        references.row(last, dataclasses.replace(self, stop=stop)._train_reference)

    def _train_reference(self, job: Job, folder: Path, last: int) -> list[float]:
        workloads = [int(task == last) for task in range(len(job.tasks))]
        with closing(self._listener(f"joint reference seed {job.seed}", job, workloads)) as listener:
            session = self._session(job, folder, listener)
            if failure := drive([learn_prefix(session, last)])[0]:
                raise RunError(f"{failure} of the joint reference: lower train.learning_rate, in another --out")
        return session.record["accuracy"]

    def _session(self, job: Job, folder: Path, listener: Listener) -> Session:
        return Session(job, Checkpoints(folder), self.study.request.get("checkpoint_every"), self.stop, listener)

    def _listener(self, label: str, job: Job, workloads: list[int], tensorboard: Path | None = None) -> Listener:
        tested = [len(task.test.rows) for task in job.tasks]
        return JobProgress(self.bars, label, workloads, tested, tensorboard) if is_leader() else Listener()


def _validation_accuracy(trials: list[Trial]) -> float | None:
    if any(trial.failure for trial in trials):
        return None
    return float(np.mean([trial.record["validation_accuracy"] or 0 for trial in trials]))


def _advice(trial: Trial, settings: Settings) -> str:
    suspects = [
        f"{key} ({typed(value)})"
        for key, value in settings.items()
        if key.endswith(("learning_rate", "strength")) and value
    ]
    if trial.job.optimizer.custom:
        suspects[0] = "the optimiser's learning rate"
    return (
        f"{trial.label}: {trial.failure}. Lower {' or '.join(suspects)}, in another --out. Saved checkpoints are kept"
    )
