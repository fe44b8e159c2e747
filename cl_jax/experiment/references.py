"""The joint models' accuracies that the forgetting ratio needs, trained once and then reused."""

import dataclasses
import hashlib
import logging
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from cl_jax.config.code import model_settings
from cl_jax.config.schema import GENERAL, Config, settings_that
from cl_jax.config.setting import Settings
from cl_jax.core.composition import Combination
from cl_jax.errors import InputError, Unreadable
from cl_jax.experiment.job import Job
from cl_jax.methods.baselines.joint import Joint
from cl_jax.runtime.hosts import highest, is_leader, together
from cl_jax.runtime.versions import versions
from cl_jax.storage.files import cache_folder, read_json, write_json

JOINT = Combination((Joint(),))

TrainRow = Callable[[Job, Path, int], list[float]]  # It gets a job, a folder for checkpoints and the last task.

log = logging.getLogger("cl_jax")


def training_settings(config: Config) -> Settings:
    """Return the settings that can be swept, and that joint training depends on."""
    settings = config.flat()
    return {key: settings[key] for key in (*settings_that("per_method"), *model_settings(config.model.code))}


@dataclasses.dataclass(frozen=True)
class References:
    """The references of one seed. The run's folder holds them too, so that it is complete wherever it is moved."""

    job: Job  # This is the job of joint training, with the plain model.
    run_folder: Path
    shareable: bool  # A user's own model or optimiser has no name that another run could trust.
    reported: list[list[float] | None]  # The run's earlier results gave these rows, which stand.
    _claims: dict[int, Any] = dataclasses.field(default_factory=dict)  # Each row has a lock.

    @property
    def wanted(self) -> list[int]:
        """The last task of each reference to train. The longest comes first, so that threads end together."""
        count = len(self.job.tasks)
        return {"all": [*range(count)][::-1], "final": [count - 1], "none": []}[self.job.config.reference]

    @property
    def missing(self) -> list[int]:
        """The wanted rows that are neither reported nor stored."""
        unreported = [last for last in self.wanted if not any(self.reported[last : last + 1])]
        return [last for last in unreported if not any(map(_read, self._paths(last)))]

    def rows(self, train: TrainRow, own: list[list[float]] | None = None) -> list[list[float] | None]:
        """`own` has the accuracies of a method that is its own joint model."""
        rows: list[list[float] | None] = [None] * len(self.job.tasks)
        for last in self.wanted if own else ():
            rows[last] = (self.reported[last:] or [None])[0] or own[last]  # type: ignore[index]
        for wait in (False, True):
            for last in self.wanted:
                rows[last] = rows[last] or self.row(last, train, wait)
        if any(rows[last] is None for last in self.wanted):
            log.warning("joint references need the earlier training files, so some forgetting ratios are left empty")
        return rows

    def row(self, last: int, train: TrainRow, wait: bool = False) -> list[float] | None:
        """Return one reference's accuracies, or None if its data is gone or, without `wait`, another thread has it."""
        if not (claim := self._claims.setdefault(last, threading.Lock())).acquire(wait):
            return None
        try:
            with together():
                row = (self.reported[last:] or [None])[0] or self._stored(last)
            if highest(row is None)[0] and all(task.has_training_data for task in self.job.tasks[: last + 1]):
                folder = self.run_folder / "references" / f"training-{self._key(last)}"
                row = train(self.job, folder, last)
                with together():
                    self.store(last, row)
                if is_leader():
                    shutil.rmtree(folder, ignore_errors=True)
            return row
        finally:
            claim.release()

    def store(self, last: int, accuracy: list[float]) -> None:
        own, *shared = self._paths(last)
        if is_leader() and _read(own) is None:
            write_json(own, {"accuracy": accuracy})
            for path in shared:
                with suppress(OSError):  # The cache only saves time.
                    write_json(path, {"accuracy": accuracy})

    def _stored(self, last: int) -> list[float] | None:
        for path in self._paths(last):
            if (accuracy := _read(path)) is not None:
                self.store(last, accuracy)
                return accuracy
        return None

    def _paths(self, last: int) -> list[Path]:
        shared = cache_folder() / "references" / "-".join(versions()[name] for name in ("cl_jax", "jax"))
        return [
            folder / f"{self._key(last)}.json"
            for folder in [self.run_folder / "references", shared][: 1 + self.shareable]
        ]

    def _key(self, last: int) -> str:
        # Defaults stay out, so that a setting added by a later release leaves stored references valid.
        config, settings = self.job.config, self.job.config.flat()
        ignored = ("epochs", "train.keep_statistics")  # The first always counts, and joint training anchors nothing.
        changed = [
            key
            for key in sorted(settings_that("per_method"))
            if settings[key] != GENERAL[key].default and key not in ignored
        ]
        changed += model_settings(config.model.code)
        changed += ["objective"] * (config.objective != "classification") + ["augment"] * bool(config.augment)
        training = [(key, settings[key]) for key in ("scenario", "epochs", *changed)]
        data = [task.fingerprint for task in self.job.tasks[: last + 1]]
        scaling = [
            self.job.host_data.mean.tolist(),
            self.job.host_data.deviation.tolist(),
            self.job.problem.input_shape,
        ]
        return hashlib.sha256(repr((self.job.seed, training, data, scaling)).encode()).hexdigest()[:24]


def _read(path: Path) -> list[float] | None:
    """Return a stored reference's accuracies, or None if it must be trained."""
    try:
        return read_json(path)["accuracy"]
    except (InputError, KeyError):
        return None
    except Unreadable:
        if path.is_relative_to(cache_folder() / "references"):  # The cache only saves time.
            return None
        raise
