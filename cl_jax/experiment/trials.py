"""A method's candidate settings, the trial of each on each seed, and the choice between them."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from cl_jax.config.parsing import typed
from cl_jax.config.schema import Config
from cl_jax.config.setting import Settings
from cl_jax.errors import RunError
from cl_jax.experiment.defaults import candidates
from cl_jax.experiment.job import Job
from cl_jax.experiment.prepare import Study
from cl_jax.experiment.references import training_settings
from cl_jax.experiment.session import Diverged

MAX_LANES = 16


class TrialId(NamedTuple):
    """It names a trial within its study, also to another process."""

    method: str
    candidate: int
    seed: int


@dataclasses.dataclass
class Trial:
    """One candidate on one seed."""

    id: TrialId
    label: str
    job: Job
    place: Path  # Its checkpoints lie here, within the method's folder.
    record: dict[str, Any] = dataclasses.field(default_factory=dict)
    failure: Diverged | None = None

    def failure_message(self) -> str:
        """Say where training diverged, and which settings are the likely cause."""
        suspects = [
            f"{key} ({typed(value)})"
            for key, value in self.job.config.flat().items()
            if key.endswith(("learning_rate", "strength")) and value
        ]
        if self.job.trainer.optimizer.custom:
            suspects[0] = "the optimiser's learning rate"
        advice = f"Lower {' or '.join(suspects)}, in another --out"
        return f"{self.label}: {self.failure}. {advice}. Saved checkpoints are kept"


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One combination of the swept values. Without a sweep, a method has only one."""

    config: Config
    swept: Settings
    trials: list[Trial]

    @property
    def has_own_references(self) -> bool:
        """Whether the sweep also changes joint training, so that the references must wait for its choice."""
        return bool(self.swept.keys() & training_settings(self.config).keys())

    @property
    def validation_accuracy(self) -> float | None:
        """The mean over the seeds, or None if one of them diverged."""
        if any(trial.failure for trial in self.trials):
            return None
        return float(np.mean([trial.record["validation_accuracy"] or 0 for trial in self.trials]))


def trial_ids(study: Study, method: str) -> list[TrialId]:
    count = len(candidates(method, study.choices[method]))
    return [TrialId(method, number, seed) for number in range(count) for seed in study.config.seeds]


def make_candidates(study: Study, method: str) -> Iterator[Candidate]:
    for number, config in enumerate(candidates(method, study.choices[method])):
        yield _candidate(study, method, number, config, config.seeds)


def make_single(study: Study, trial: TrialId) -> Candidate:
    """Return a trial's candidate, with only that trial."""
    config = candidates(trial.method, study.choices[trial.method])[trial.candidate]
    return _candidate(study, trial.method, trial.candidate, config, (trial.seed,))


def full_name(study: Study, method: str) -> str:
    """Return the method's name together with those of the user's own strategies."""
    own = [strategy.name for strategy in study.custom.strategies]
    return "+".join(own if own and method == "sgd" else [method, *own])


def stacked_groups(study: Study, options: list[Candidate]) -> list[list[Trial]]:
    """Group the trials that can share one program, where an accelerator would otherwise idle."""
    wish, is_small = study.request.launch.vectorize, options[0].config.model.kind == "mlp" and not study.custom.model
    stacks = wish == "on" or (wish == "auto" and is_small and jax.default_backend() != "cpu")
    width = MAX_LANES if stacks and study.feed.resident is not None else 1  # The lanes share their data on the device.
    programs: dict[Any, list[Trial]] = {}
    for trial in (trial for candidate in options for trial in candidate.trials):
        programs.setdefault(jax.tree.structure(trial.job.trainer), []).append(trial)
    return [group[start : start + width] for group in programs.values() for start in range(0, len(group), width)]


def best_candidate(options: list[Candidate]) -> Candidate:
    """Return the first of those with the highest validation accuracy."""
    if not (finished := [candidate for candidate in options if candidate.validation_accuracy is not None]):
        failed = next(trial for trial in options[0].trials if trial.failure)
        raise RunError(f"every candidate failed; {failed.failure_message()}")
    return max(finished, key=lambda candidate: candidate.validation_accuracy or 0)


def _candidate(study: Study, method: str, number: int, config: Config, seeds: tuple[int, ...]) -> Candidate:
    swept = {key: config.flat()[key] for key, values in study.choices[method].items() if len(values) > 1}
    label = " ".join([full_name(study, config.method), *(f"{key}={typed(value)}" for key, value in swept.items())])
    place = Path("checkpoints", f"candidate-{number}" if swept else "")
    trials = [
        Trial(TrialId(method, number, seed), f"{label} seed {seed}", study.job(config, seed), place / f"seed-{seed}")
        for seed in seeds
    ]
    return Candidate(config, swept, trials)
