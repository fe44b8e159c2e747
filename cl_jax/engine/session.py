"""A job in progress: one pytree, a cursor and a record, which are all that a checkpoint holds."""

import dataclasses
import time
from typing import Any

import numpy as np

from cl_jax.engine import kernels
from cl_jax.engine.job import Job, Listener, StopRequest
from cl_jax.engine.schedule import Plateau
from cl_jax.errors import Interrupted, RunError
from cl_jax.files import from_stored, stored_as, to_stored
from cl_jax.storage.checkpoints import Checkpoint, Checkpoints
from cl_jax.storage.hosts import highest
from cl_jax.storage.stored_arrays import Arrays, named_arrays, overlay
from cl_jax.training.state import TrainState, room_for


class Diverged(RunError):
    def __init__(self, task: int, name: str) -> None:
        super().__init__(f"training diverged in task {task} ({name})")


@stored_as("task", "stage", "epoch", "batch", "epoch_loss", "plateau", "visit")
@dataclasses.dataclass
class Cursor:
    task: int = 0
    stage: int = 0
    epoch: int = 0
    batch: int = 0
    epoch_loss: float = 0.0
    plateau: Plateau | None = None
    visit: int = 0  # how often a stream has been through all its tasks


class Session:
    def __init__(
        self, job: Job, checkpoints: Checkpoints, interval: float, stop: StopRequest, listener: Listener
    ) -> None:
        stored = checkpoints.latest()
        self.job, self.listener = job.with_room(1), listener
        if stored and job.method.grows:
            self.job = job.with_exact_room(len(stored.arrays["tables/class_ids"]))
        self._checkpoints, self._interval, self._stop = checkpoints, interval, stop
        self.state = self.untrained()
        self.scratch: Any = None  # a stage's own arrays: the best epoch's learner, or a running mean
        self.cursor, self.record = Cursor(), dict[str, Any]()
        self._stored_scratch: Arrays = {}
        if stored:
            self.state = job.devices.put(overlay({"run": self.state}, stored.arrays)["run"])
            self._stored_scratch = {name: a for name, a in stored.arrays.items() if name.startswith("scratch")}
            cursor, self.record = stored.record["cursor"], stored.record["record"]
            self.cursor = from_stored(
                Cursor, cursor | {"plateau": cursor["plateau"] and from_stored(Plateau, cursor["plateau"])}
            )
        self.saved_at = self.paused_until = time.perf_counter()

    def untrained(self) -> TrainState:
        job = self.job
        return kernels.initialise(job.network, job.optimizer, job.method, job.tables, job.clock(0))

    def make_room(self, task: int) -> None:
        if task >= self.job.problem.tasks:
            job = self.job = self.job.with_room(room_for(task + 1))
            self.state = kernels.grow(job.network, job.optimizer, job.method, job.tables, job.clock(0), self.state)

    def resume_scratch(self, like: Any) -> None:
        """Only the stage knows the structure of its scratch, so it is restored when the stage asks."""
        if self._stored_scratch:
            self.scratch = self.job.devices.put(overlay({"scratch": like}, self._stored_scratch)["scratch"])
            self._stored_scratch = {}

    def chance_to_save(self) -> None:
        """Call only where the cursor describes the state exactly."""
        due, signal_number = highest(time.perf_counter() - self.saved_at >= self._interval, self._stop.signal_number)
        if due or signal_number:
            self.save()
        if signal_number:
            raise Interrupted(signal_number)

    def stop_if_asked(self) -> None:
        """Call only right after saving."""
        if signal_number := highest(self._stop.signal_number)[0]:
            raise Interrupted(signal_number)

    def save(self, serves: bool = False) -> None:
        """`serves` says that a task has just ended, so that the checkpoint may predict."""
        started = time.perf_counter()
        arrays = named_arrays({"run": self.state, "scratch": self.scratch, "tables": self.job.tables})
        for name, array in arrays.items():  # an optimiser may start its best loss at infinity
            if (np.isnan(array) if name.startswith("run/optimizer") else ~np.isfinite(array)).any():
                raise self.diverged()
        cursor = to_stored(self.cursor) | {"plateau": self.cursor.plateau and to_stored(self.cursor.plateau)}
        record = {"cursor": cursor, "record": self.record, "serves": serves}
        about = self.job.about | {"tasks": self.job.about["tasks"][: self.cursor.task]} if serves else None
        self._checkpoints.save(Checkpoint(arrays, record | {"about": about}))
        self.saved_at = time.perf_counter()
        self.spend("saving_seconds", self.saved_at - started)

    def spend(self, account: str, seconds: float) -> None:
        cost = self.record.setdefault("cost", {})
        cost[account] = cost.get(account, 0.0) + seconds
        self.paused_until = time.perf_counter()  # so that no second goes into two accounts

    def diverged(self) -> Diverged:
        task = min(self.cursor.task, len(self.job.tasks) - 1)
        return Diverged(task, self.job.tasks[task].name)
