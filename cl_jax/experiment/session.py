"""A job in progress: one pytree, a cursor and a record, which are all that a checkpoint holds."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from cl_jax.errors import Interrupted, RunError
from cl_jax.experiment import compiled
from cl_jax.experiment.job import Job
from cl_jax.experiment.schedule import Plateau
from cl_jax.runtime.hosts import highest
from cl_jax.runtime.signals import StopRequest
from cl_jax.storage.checkpoints import Checkpoint, Checkpoints
from cl_jax.storage.stored_arrays import Arrays, named_arrays, restored
from cl_jax.training.state import TrainerState

FitFunction = Callable[..., tuple[TrainerState, compiled.FitReport]]


class Listener:
    """It hears how one job is going."""

    def advanced(self, task: int, epoch: int, share_of_task: float) -> None:
        pass

    def epoch_ended(self, entry: dict[str, Any], epochs_so_far: int) -> None:
        pass

    def task_ended(self, task: int, accuracies: list[float]) -> None:
        pass

    def close(self) -> None:
        pass


class Diverged(RunError):
    def __init__(self, task: int, name: str) -> None:
        super().__init__(f"training diverged in task {task} ({name})")


@dataclasses.dataclass
class Cursor:
    task: int = 0
    stage: int = 0
    epoch: int = 0
    batch: int = 0
    epoch_loss: float = 0.0
    plateau: Plateau | None = None
    visit: int = 0  # A stream has been through all its tasks so many times.


def padded(record: dict[str, Any], key: str, tasks: int) -> list[Any]:
    """Return the record's list, with a place for so many tasks. What was not measured stays None."""
    values = record.setdefault(key, [])
    values += [None] * (tasks - len(values))
    return values


class Session:
    def __init__(
        self,
        job: Job,
        checkpoints: Checkpoints,
        interval: float,
        stop: StopRequest,
        listener: Listener,
        fit: FitFunction = compiled.fit,
    ) -> None:
        stored = checkpoints.latest()
        self.job, self.listener, self.fit = job.with_capacity(1), listener, fit
        if stored:
            self.job = dataclasses.replace(job, capacity=len(stored.arrays["tables/class_ids"]))
        self._checkpoints, self._interval, self._stop = checkpoints, interval, stop
        self.state = self.untrained()
        self.scratch: Any = None  # These are a stage's own arrays: the best epoch's learner, or a running mean.
        self.cursor, self.record = Cursor(), dict[str, Any]()
        self._stored_scratch: Arrays = {}
        if stored:
            self.state = self.state._replace(**job.devices.put(restored({"run": self.learned}, stored.arrays)["run"]))
            self._stored_scratch = {name: a for name, a in stored.arrays.items() if name.startswith("scratch")}
            cursor, self.record = stored.record["cursor"], stored.record["record"]
            self.cursor = Cursor(**cursor | {"plateau": cursor["plateau"] and Plateau(**cursor["plateau"])})
        self.saved_at = self.paused_until = time.perf_counter()

    @property
    def learned(self) -> dict[str, Any]:
        """The part of the state that is stored. The rest follows from the job and the cursor."""
        return {"learner": self.state.learner, "optimizer": self.state.optimizer}

    def untrained(self) -> TrainerState:
        job = self.job
        return compiled.init(job.devices, job.network, job.trainer, np.uint32(job.seed), job.classes_after(0))

    def open_task(self, task: int) -> None:
        if task >= self.job.capacity:
            job = self.job = self.job.with_capacity(task + 1)
            self.state = compiled.grow(job.devices, job.network, job.trainer, self.state, job.classes_after(0))
        self.state = self.job.learning(self.state, task)

    def count_steps(self, step: int, steps_per_epoch: int) -> None:
        counts = {"step": np.int32(step), "steps_per_epoch": np.int32(steps_per_epoch)}
        self.state = self.state._replace(**self.job.devices.put(counts))

    def resume_scratch(self, like: Any) -> None:
        """Only the stage knows the structure of its scratch, so it is restored when the stage asks."""
        if self._stored_scratch:
            self.scratch = self.job.devices.put(restored({"scratch": like}, self._stored_scratch)["scratch"])
            self._stored_scratch = {}

    def chance_to_save(self) -> None:
        """Save if it is due, and stop if asked to. Call this only where the cursor describes the state exactly."""
        due, signal_number = highest(time.perf_counter() - self.saved_at >= self._interval, self._stop.signal_number)
        if due or signal_number:
            self.save()
        if signal_number:
            raise Interrupted(signal_number)

    def stop_if_asked(self) -> None:
        """Stop if a signal has asked for it. Call this only right after saving."""
        if signal_number := highest(self._stop.signal_number)[0]:
            raise Interrupted(signal_number)

    def save(self, serves: bool = False) -> None:
        """`serves` says that a task has just ended, so that the checkpoint may predict."""
        started = time.perf_counter()
        arrays = named_arrays({"run": self.learned, "scratch": self.scratch, "tables": self.job.data})
        for name, array in arrays.items():  # An optimiser may start its best loss at infinity.
            if (np.isnan(array) if name.startswith("run/optimizer") else ~np.isfinite(array)).any():
                raise self.diverged()
        record = {"cursor": dataclasses.asdict(self.cursor), "record": self.record, "serves": serves}
        about = self.job.about | {"tasks": self.job.about["tasks"][: self.cursor.task]} if serves else None
        self._checkpoints.save(Checkpoint(arrays, record | {"about": about}))
        self.saved_at = time.perf_counter()
        self.spend("saving_seconds", self.saved_at - started)

    def spend(self, account: str, seconds: float) -> None:
        cost = self.record.setdefault("cost", {})
        cost[account] = cost.get(account, 0.0) + seconds
        self.paused_until = time.perf_counter()  # No second may go into two accounts.

    def diverged(self) -> Diverged:
        task = min(self.cursor.task, len(self.job.tasks) - 1)
        return Diverged(task, self.job.tasks[task].name)
