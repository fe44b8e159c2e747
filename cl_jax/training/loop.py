"""The loop that runs a task's stages, with its cursor and its way to save, stop and resume."""

import abc
import dataclasses
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cl_jax.core.stages import Apply, Fit
from cl_jax.errors import Interrupted, RunError
from cl_jax.runtime.devices import Devices
from cl_jax.runtime.hosts import highest
from cl_jax.runtime.signals import StopRequest
from cl_jax.storage.stored_arrays import Arrays, Checkpoint, named_arrays, restored
from cl_jax.training.planning import TaskStage
from cl_jax.training.state import TrainerState

if TYPE_CHECKING:
    from cl_jax.storage.checkpoints import Checkpoints


@dataclasses.dataclass
class Cursor:
    """The place of the next batch to learn. Each field counts from 0, within the field before it."""

    task: int = 0
    stage: int = 0
    epoch: int = 0
    batch: int = 0


class StageLoop(abc.ABC):
    """The loop over a task's stages, their epochs and their batches, from wherever the cursor stands.

    A subclass is the source of the batches, and passes them to the `Trainer`. It hands them out in chunks, each of
    which goes to the device in one dispatch.

    Attributes:
        state: the trainer's state.
        cursor: how far training has come.
        scratch: the arrays that the current stage keeps beside the state, such as a running mean.
    """

    def __init__(self, state: TrainerState, cursor: Cursor, devices: Devices) -> None:
        self.state = state
        self.cursor = cursor
        self.devices = devices
        self.scratch: Any = None
        self._stored_scratch: Arrays = {}

    def run_stages(self, stages: Sequence[TaskStage]) -> None:
        """Run what is left of the task's stages, and leave the cursor past the last."""
        for stage in stages[self.cursor.stage :]:
            if self.cursor.epoch or self.cursor.batch:
                self.resume_stage(stage)
            else:
                self.begin_stage(stage)
            while self.has_epoch_left(stage):
                self._run_epoch(stage)
            self.end_stage(stage)
            self.scratch = None
            self.cursor = Cursor(self.cursor.task, self.cursor.stage + 1)
            if not stage.is_last:
                self.pause()

    def _run_epoch(self, stage: TaskStage) -> None:
        for number, chunk in enumerate(self.chunks(stage)):
            if number > 0:
                self.pause()
            self.cursor.batch += self.take_steps(stage, chunk)
        self.end_epoch(stage)
        self.cursor.epoch += 1
        self.cursor.batch = 0
        if isinstance(stage.definition, Fit):
            self.pause()

    @abc.abstractmethod
    def begin_stage(self, stage: TaskStage) -> None:
        """Prepare the state and the scratch for a stage's first step."""

    def resume_stage(self, stage: TaskStage) -> None:  # noqa: B027
        """Prepare to go on within a stage that a checkpoint left unfinished."""

    def has_epoch_left(self, stage: TaskStage) -> bool:
        """Return whether the stage makes the cursor's epoch. By default, one that takes batches makes a single pass."""
        return self.cursor.epoch == 0 and not isinstance(stage.definition, Apply)

    @abc.abstractmethod
    def chunks(self, stage: TaskStage) -> Iterable[Any]:
        """Return the batches of the cursor's epoch in chunks, from the cursor's batch on."""

    @abc.abstractmethod
    def take_steps(self, stage: TaskStage, chunk: Any) -> int:
        """Take a step on each batch of a chunk, and return how many there were."""

    def end_epoch(self, stage: TaskStage) -> None:  # noqa: B027
        """Act on an epoch whose steps are all taken, such as by validating it."""

    @abc.abstractmethod
    def end_stage(self, stage: TaskStage) -> None:
        """Finish a stage whose epochs are all done."""

    def pause(self) -> None:  # noqa: B027
        """Save or stop if the time has come. The loop pauses wherever the cursor describes the state exactly."""

    def diverged(self) -> RunError:
        """Return the error to raise when training gives numbers that are not finite."""
        return RunError(f"training diverged in task {self.cursor.task}")

    @property
    def learned(self) -> dict[str, Any]:
        """The part of the state that a checkpoint holds. The rest follows from the cursor."""
        return {"learner": self.state.learner, "optimizer": self.state.optimizer}

    def make_checkpoint(self, trees: dict[str, Any], record: dict[str, Any]) -> Checkpoint:
        """Return what was learned, the scratch and the cursor, together with a subclass's `trees` and `record`."""
        arrays = named_arrays({"run": self.learned, "scratch": self.scratch} | trees)
        for name, array in arrays.items():
            # An optimiser may start its best loss at infinity.
            is_broken = np.isnan(array) if name.startswith("run/optimizer") else ~np.isfinite(array)
            if is_broken.any():
                raise self.diverged()
        return Checkpoint(arrays, {"cursor": dataclasses.asdict(self.cursor)} | record)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Go back to a checkpoint. The state must already have its structure."""
        learned = restored({"run": self.learned}, checkpoint.arrays)["run"]
        self.state = self.state._replace(**self.devices.put(learned))
        self.cursor = Cursor(**checkpoint.record["cursor"])
        self._stored_scratch = {name: array for name, array in checkpoint.arrays.items() if name.startswith("scratch")}

    def restore_scratch(self, template: Any) -> None:
        """Restore the checkpoint's scratch, if one is waiting. Only the stage knows its structure."""
        if self._stored_scratch:
            self.scratch = self.devices.put(restored({"scratch": template}, self._stored_scratch)["scratch"])
            self._stored_scratch = {}

    def count_steps(self, step: int, steps_per_epoch: int) -> None:
        """Tell the state how far its stage has come, from which a step's random numbers and progress follow."""
        counts = {"step": np.int32(step), "steps_per_epoch": np.int32(steps_per_epoch)}
        self.state = self.state._replace(**self.devices.put(counts))


class Saver:
    """The rule for when a loop saves and stops: it saves every `interval` seconds, and does both after a signal.

    The hosts of a distributed run agree on each decision.
    """

    def __init__(self, checkpoints: "Checkpoints", interval: float, stop: StopRequest) -> None:
        self.checkpoints = checkpoints
        self._interval = interval
        self._stop = stop
        self._saved_at = time.perf_counter()

    def save(self, checkpoint: Checkpoint) -> None:
        self.checkpoints.save(checkpoint)
        self._saved_at = time.perf_counter()

    def offer(self, save: Callable[[], None]) -> None:
        """Call `save` if a checkpoint is due or a signal has come, and stop in the latter case."""
        is_due = time.perf_counter() - self._saved_at >= self._interval
        is_due_anywhere, signal_number = highest(is_due, self._stop.signal_number)
        if is_due_anywhere or signal_number:
            save()
        if signal_number:
            raise Interrupted(signal_number)

    def stop_if_asked(self) -> None:
        """Stop if a signal has come. Call this only right after saving."""
        (signal_number,) = highest(self._stop.signal_number)
        if signal_number:
            raise Interrupted(signal_number)
