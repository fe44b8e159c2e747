"""Training one method of a study: its trials, the joint references beside them, and its results."""

import dataclasses
import logging
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from cl_jax.config.code import is_code
from cl_jax.config.schema import Config
from cl_jax.core.extensions import Reporter
from cl_jax.errors import InputError, RunError
from cl_jax.experiment.job import Job
from cl_jax.experiment.listeners import ReferenceProgress, TrialProgress
from cl_jax.experiment.loop import learn_only, learn_sequence
from cl_jax.experiment.prepare import Study
from cl_jax.experiment.references import JOINT, References
from cl_jax.experiment.results import publish, reported_references, seed_results, shown_mistakes
from cl_jax.experiment.session import Diverged, FitFunction, Listener, Session
from cl_jax.experiment.stacking import run_stacked
from cl_jax.experiment.threads import beside, spare_cores
from cl_jax.experiment.trials import (
    Candidate,
    Trial,
    TrialId,
    best_candidate,
    full_name,
    make_candidates,
    make_single,
    stacked_groups,
)
from cl_jax.heads.choosing import HEADS
from cl_jax.runtime.hosts import is_leader
from cl_jax.runtime.progress import Display
from cl_jax.runtime.signals import StopRequest
from cl_jax.runtime.versions import versions
from cl_jax.storage.checkpoints import Checkpoints
from cl_jax.storage.files import Content, sealed

log = logging.getLogger("cl_jax")


@dataclasses.dataclass(frozen=True)
class Runner:
    study: Study
    stop: StopRequest
    display: Display
    in_background: bool = False

    def run_method(self, method: str, previous: Content | None) -> Content:
        """Train what is left of the method, and write and return its results. `previous` are those in its folder."""
        options = list(make_candidates(self.study, method))
        first, job = options[0], options[0].trials[0].job
        references = self._references(first.config, previous)
        rows = [(own, last) for own in references.values() for last in own.missing if self._needs_references]
        for own, last in rows if job.method != JOINT else ():
            self.display.expect((own.job.seed, last), last + 1)
        threads = 0 if first.has_own_references or job.method == JOINT else spare_cores(job)
        with beside([partial(self._train_in_background, *row) for row in rows], threads, self.stop) as start:
            for group in stacked_groups(self.study, options):
                run_stacked([partial(self._train, trial, start) for trial in group])
                if len(options) == 1 and (failed := [trial for trial in group if trial.failure]):
                    raise RunError(failed[0].failure_message())
            best = best_candidate(options)
            if best.has_own_references:
                references = self._references(best.config, previous)
            runs = [self._seed_results(trial, references[trial.job.seed]) for trial in best.trials]
        results = _method_results(self.study, method, options, best, runs)
        return publish(sealed(results), previous, self.study.method_folder(method))

    def run_trial(self, name: TrialId) -> None:
        """Train one trial for another process. The first candidate's trials also train the references, if they can."""
        candidate = make_single(self.study, name)
        (trial,) = candidate.trials
        run_stacked([partial(self._train, trial, lambda: None)])
        is_first = (name.method, name.candidate) == (next(iter(self.study.choices)), 0)
        if is_first and not trial.failure and not candidate.has_own_references:
            self._seed_results(trial, self._seed_references(candidate.config, name.seed, None))

    @property
    def _needs_references(self) -> bool:
        """A closed-form head on frozen features is its own joint model, so only a comparison needs the network's."""
        return bool(self.study.custom.model) or any(method not in HEADS for method in self.study.choices)

    def _train(self, trial: Trial, opened: Callable[[], None], fit: FitFunction) -> None:
        """`opened` is called once the trial's checkpoints have proved fit to go on from."""
        job, folder = trial.job, self.study.method_folder(trial.id.method)
        logs = folder.joinpath("tensorboard", *trial.place.parts[1:]) if self.study.request.launch.tensorboard else None
        tested = [len(task.test.rows) for task in job.tasks]
        listener = TrialProgress(self.display, trial.id, trial.label, tested, logs) if is_leader() else Listener()
        with closing(listener):
            session = self._session(job, folder / trial.place, listener, fit)
            cursor = session.cursor
            if gone := [task.name for task in job.tasks[cursor.task :] if not task.has_training_data]:
                raise InputError(f"{gone[0]} is gone, but {trial.label} has not finished learning it")
            if cursor.task < len(job.tasks) and is_leader():
                if session.record:
                    log.info(f"{trial.label} resumes at task {cursor.task}, epoch {cursor.epoch + 1}")
                self.display.show(trial.label)
            opened()
            try:
                learn_sequence(session)
            except Diverged as failure:
                trial.failure = failure
        trial.record = session.record

    def _seed_results(self, trial: Trial, references: References) -> Content:
        job, accuracy = trial.job, trial.record["accuracy"]
        if job.method == JOINT and not job.config.train.keep_optimizer:
            for last, row in enumerate(accuracy):
                references.store(last, row)
        if references.wanted and is_leader():
            self.display.show(f"joint references seed {job.seed}")
        joint = references.rows(self._train_reference, None if self._needs_references else accuracy)
        for last in references.wanted:
            self.display.finish((job.seed, last))
        self.display.report_references(job.seed)
        return seed_results(job.seed, job.tasks, trial.record, joint, job.config)

    def _references(self, config: Config, previous: Content | None) -> dict[int, References]:
        return {seed: self._seed_references(config, seed, previous) for seed in config.seeds}

    def _seed_references(self, config: Config, seed: int, previous: Content | None) -> References:
        study, custom = self.study, self.study.custom
        shareable = not (custom.model or custom.optimizer or custom.augment or any(map(is_code, config.augment)))
        job = dataclasses.replace(study.job(config.changed({"stream": "none"}), seed, JOINT), metrics=())
        return References(job, study.folder.path, shareable, reported_references(previous, config, seed))

    def _train_in_background(self, references: References, last: int, stop: StopRequest) -> None:
        if references.row(last, dataclasses.replace(self, stop=stop, in_background=True)._train_reference):
            self.display.finish((references.job.seed, last))

    def _train_reference(self, job: Job, folder: Path, last: int) -> list[float]:
        listener = ReferenceProgress(self.display, job.seed, self.in_background) if is_leader() else Listener()
        session = self._session(job, folder, listener)
        try:
            learn_only(session, last)
        except Diverged as failure:
            raise RunError(f"{failure} of the joint reference: lower train.learning_rate, in another --out") from None
        return session.record["accuracy"]

    def _session(self, job: Job, folder: Path, listener: Listener, *fit: FitFunction) -> Session:
        return Session(job, Checkpoints(folder), self.study.request.launch.checkpoint_every, self.stop, listener, *fit)


def _method_results(study: Study, method: str, options: list[Candidate], best: Candidate, runs: list[Any]) -> Content:
    """Return the content of `results.json`."""
    first = best.trials[0]
    return {
        "method": full_name(study, method),
        "config": best.config.flat(),
        "versions": versions(),
        "runs": runs,
        "sweep": [
            {
                "settings": candidate.swept,
                "validation_accuracy": candidate.validation_accuracy,
                "diverged": candidate.validation_accuracy is None,
                "chosen": candidate is best,
            }
            for candidate in options
            if candidate.swept
        ],
        "charts": [chart._asdict() for part in first.job.method.of_kind(Reporter) for chart in part.charts],
        "mistakes": shown_mistakes(first.record, first.job.tasks, study.corpus, study.config),
        "custom": study.custom.describe(),
        "preprocessing": study.corpus.spec.to_stored(),
        "sources": study.corpus.fingerprints,
        "checkpoints": [trial.place.as_posix() for trial in best.trials],
        "cost": [trial.record["cost"] for trial in best.trials],
    }
