"""Learning a job's tasks one after another, with the schedule of the learning rate and the record of each epoch."""

import dataclasses
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
import optax

from cl_jax.config.schema import TrainConfig
from cl_jax.core.stages import Average, Fit, Sweep
from cl_jax.errors import RunError
from cl_jax.experiment import compiled
from cl_jax.experiment.accuracy import evaluate
from cl_jax.experiment.batches import Chunk
from cl_jax.experiment.closed_form import learn_head
from cl_jax.experiment.job import Job
from cl_jax.experiment.record import Record, record_before_task, record_memory, record_steps, record_task
from cl_jax.storage.stored_arrays import Checkpoint
from cl_jax.training.device_data import WEIGHT
from cl_jax.training.loop import Cursor, Saver, StageLoop
from cl_jax.training.planning import TaskStage
from cl_jax.training.state import stage_number


class Listener:
    """A receiver of news about one job. This one ignores them all."""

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
class Plateau:
    """What a schedule remembers from one epoch to the next."""

    rate: float
    best: float | None = None  # This is the lowest validation objective so far.
    stale_epochs: int = 0
    exhausted: bool = False


@dataclasses.dataclass(frozen=True)
class Schedule:
    """When one stage lowers its learning rate, and when it stops (Dinu, 2019, section 6.1).

    With any kind but "plateau" all epochs run, and the last one's weights stand.
    """

    train: TrainConfig
    is_first_task: bool
    epochs: int
    unit: float  # The user's own optimiser has its rate inside, so the schedule gives factors on `learning_rate`.

    @property
    def first_rate(self) -> float:
        if self.is_first_task and self.train.first_learning_rate:
            return self.train.first_learning_rate / self.unit
        return self.train.learning_rate / self.unit

    def planned_rate(self, epoch: int) -> float:
        """Return an epoch's rate under a schedule that does not look at the validation data."""
        if self.train.schedule == "cosine":
            return self.first_rate * float(optax.cosine_decay_schedule(1.0, self.epochs)(epoch))
        milestones = self.train.milestones
        if self.is_first_task and self.train.first_milestones:
            milestones = self.train.first_milestones
        passed = sum(epoch >= milestone for milestone in milestones)
        return self.first_rate / self.train.rate_divisor**passed

    def after_epoch(self, plateau: Plateau, objective: float) -> Plateau:
        """Note an epoch's validation objective, and divide the rate if that has not improved for too long."""
        if plateau.best is None or objective < plateau.best:
            return Plateau(plateau.rate, objective)
        if plateau.stale_epochs + 1 < self.train.patience:
            return Plateau(plateau.rate, plateau.best, plateau.stale_epochs + 1)
        rate = plateau.rate / self.train.rate_divisor
        return Plateau(rate, plateau.best, exhausted=rate < self.train.min_rate / self.unit)


class SequenceLoop(StageLoop):
    """A job in progress. It starts from the saver's latest checkpoint, if there is one.

    The scratch of a `Fit` is the learner of its best epoch, and that of an `Average` is its mean so far.

    Attributes:
        record: all that has been measured.
        fit: the function that takes a chunk's optimiser steps. `run_stacked` brings its own.
    """

    def __init__(self, job: Job, saver: Saver, listener: Listener, fit: compiled.FitFunction = compiled.fit) -> None:
        stored = saver.checkpoints.latest()
        if stored is None:
            self.job = job.with_capacity(1)
        else:
            self.job = dataclasses.replace(job, capacity=len(stored.arrays["tables/class_ids"]))
        super().__init__(self.job.untrained(), Cursor(), job.devices)
        self.saver = saver
        self.listener = listener
        self.fit = fit
        self.record: Record = {}
        self.stages: list[TaskStage] = []  # These are the stages of the cursor's task.
        self.epoch_batches = np.empty(0)  # These are the batches of the cursor's epoch.
        self._plateau = Plateau(rate=0.0)
        self._epoch_loss = 0.0
        self._monitors: dict[str, jax.Array] = {}
        self._epoch_examples = np.float32(0)
        self._clock = time.perf_counter()
        if stored is not None:
            self.restore(stored)

    # The tasks.

    def learn(self) -> None:
        """Learn the remaining tasks, and fill the record."""
        for task in range(self.cursor.task, len(self.job.tasks)):
            self.open_task(task)
            record_before_task(self.record, self.job, self.state, task)
            self.learn_task()
            self.close_task(task)

    def learn_only(self, last: int) -> list[float]:
        """Learn one task, and return the accuracies on all up to it. Joint training needs none of the earlier ones."""
        self.cursor.task = last
        self.open_task(last)
        self.learn_task()
        accuracies = evaluate(self.job, self.job.method, self.state, last, range(last + 1))["accuracy"]
        self.listener.task_ended(last, accuracies)
        return accuracies

    def open_task(self, task: int) -> None:
        """Make room for a task in the state, and plan its stages."""
        if task >= self.job.capacity:
            self.job = self.job.with_capacity(task + 1)
            self.state = self.job.grown(self.state)
        self.state = self.job.within(self.state, task)
        self.stages = self.job.stages(task)

    def learn_task(self) -> None:
        """Run the rest of the open task's stages. A closed-form head then learns the task on the host."""
        self.run_stages(self.stages)
        with self.timed("training_seconds"):
            self.state = learn_head(self.job, self.state, self.cursor.task, self._pause_while_training)

    def close_task(self, task: int) -> None:
        """Test and report a task that has been learned, and move the cursor to the next."""
        with self.timed("evaluation_seconds"):
            record_task(self.record, self.job, self.state, task)
        record_memory(self.record, self.learned)
        self.cursor = Cursor(task + 1)
        serves = self.job.tests_all_after(task)
        if serves:
            self.save(serves=True)
        self.listener.task_ended(task, self.record["accuracy"][-1])
        if not serves:
            self.pause()
        elif task + 1 < len(self.job.tasks):
            self.saver.stop_if_asked()

    # The stages of one task.

    def begin_stage(self, stage: TaskStage) -> None:
        if isinstance(stage.definition, Fit):
            self._plateau = Plateau(self._schedule(stage).first_rate)
            self.state = compiled.begin_stage(self.devices, self.job.trainer, self.state, stage, 1)

    def resume_stage(self, stage: TaskStage) -> None:
        if isinstance(stage.definition, Fit):
            self.restore_scratch(self.state.learner)

    def has_epoch_left(self, stage: TaskStage) -> bool:
        if isinstance(stage.definition, Fit):
            return self.cursor.epoch < self._schedule(stage).epochs and not self._plateau.exhausted
        return super().has_epoch_left(stage)

    def chunks(self, stage: TaskStage) -> Iterator[Chunk]:
        self._clock = time.perf_counter()
        if isinstance(stage.definition, Fit):
            self._begin_fit_epoch(stage)
        else:
            self._begin_visit(stage)
        length = len(self.epoch_batches)
        self.count_steps(self.cursor.epoch * length + self.cursor.batch, length)
        return self.remaining_chunks()

    def remaining_chunks(self) -> Iterator[Chunk]:
        return self.job.chunks(self.epoch_batches[self.cursor.batch :])

    def take_steps(self, stage: TaskStage, chunk: Chunk) -> int:
        trainer = self.job.trainer
        steps = int(chunk.length)
        if isinstance(stage.definition, Fit):
            self.state, report = self.fit(trainer, self.state, stage, chunk, np.float32(self._plateau.rate))
            self.note_steps(stage, report, steps)
            self._spend("training_seconds")
            self.listener.advanced(self.cursor.task, self.cursor.epoch, self._share_of_task(stage, steps))
        else:
            visited = compiled.visit(trainer, self.state, stage, chunk, self.scratch, self._epoch_examples)
            self.state, self.scratch = jax.block_until_ready(visited)
            if self._learns_without_steps:
                self._spend("training_seconds")
        return steps

    def note_steps(self, stage: TaskStage, report: compiled.FitReport, steps: int) -> None:
        """Check and record what a chunk's optimiser steps reported."""
        if not report.finite:
            raise self.diverged()
        self._epoch_loss += float(report.sums["loss"])
        self._monitors = report.monitors
        if "accuracy" in report.sums and not stage.steps:
            record_steps(self.record, self.cursor.task, float(report.sums["accuracy"]), steps)

    def end_epoch(self, stage: TaskStage) -> None:
        """Add an epoch of optimiser steps to the history, and validate it if the schedule depends on that."""
        if not isinstance(stage.definition, Fit):
            return
        entry: dict[str, Any] = {
            "task": self.cursor.task,
            "stage": stage.name,
            "epoch": self.cursor.epoch,
            "rate": self._plateau.rate,
            "loss": self._epoch_loss / len(self.epoch_batches),
        }
        self._epoch_loss = 0.0
        for name, values in self._monitors.items():
            entry[name] = np.asarray(values).tolist()
        if self._follows_validation(stage):
            objective, metric = self.validate(stage)
            entry["valid_objective"] = objective
            entry[f"valid_{self.job.problem.objective.metric_name}"] = metric
            previous_best = self._plateau.best
            self._plateau = self._schedule(stage).after_epoch(self._plateau, objective)
            if self._plateau.best != previous_best:
                # The method's state goes with the weights, or it would describe those of another epoch.
                self.scratch = compiled.copy(self.state.learner)
        history = self.record["history"]
        history.append(entry)
        self.listener.epoch_ended(entry, len(history))

    def validate(self, stage: TaskStage) -> list[float]:
        """Return the loss with all penalties, and the objective's metric, as means over the validation examples."""
        job = self.job
        batches = job.batches(self._tasks_of(stage), "valid")
        sums = [np.asarray(compiled.validate(job.trainer, self.state, stage, chunk)) for chunk in job.chunks(batches)]
        means = np.sum(sums, axis=0, dtype=float) / batches[..., WEIGHT].sum()
        if not np.isfinite(means).all():
            raise self.diverged()
        return means.tolist()

    def end_stage(self, stage: TaskStage) -> None:
        mean = None
        if isinstance(stage.definition, Sweep | Average):
            mean = self.scratch
        elif self.scratch is not None:
            self.state = self.state._replace(learner=self.scratch)
        self._clock = time.perf_counter()
        self.state = compiled.end_stage(self.devices, self.job.trainer, self.state, stage, mean)
        if self._learns_without_steps:
            jax.block_until_ready(self.state)
            self._spend("training_seconds")

    def _begin_fit_epoch(self, stage: TaskStage) -> None:
        """Choose the epoch's batches and its rate."""
        shuffle = (self.job.seed, self.cursor.task, stage_number(stage.name), stage.repeat, self.cursor.epoch)
        batches = self.job.training_epoch(self._tasks_of(stage), shuffle)
        if stage.steps:
            # A stage that draws its own batches is given the task's all the same, and they only count its steps.
            batches = np.resize(batches, (stage.steps, *batches.shape[1:]))
        self.epoch_batches = batches
        if not self._follows_validation(stage):
            self._plateau.rate = self._schedule(stage).planned_rate(self.cursor.epoch)
        self.record.setdefault("history", [])

    def _begin_visit(self, stage: TaskStage) -> None:
        """Choose the batches of a `Sweep` or an `Average`, which keep the first epoch's order, and start its mean."""
        job = self.job
        definition = stage.definition
        shuffle = (job.seed, self.cursor.task, stage_number(Fit.name), 0, 0)
        batches = job.batches(self._tasks_of(stage), stage.split, shuffle, definition.batch_size)
        self.epoch_batches = batches[: definition.batches or None]
        self._epoch_examples = np.float32(self.epoch_batches[..., WEIGHT].sum())
        self.scratch = {}
        if isinstance(definition, Average):
            self.scratch = compiled.zero_mean(job.trainer, self.state, stage, next(job.chunks(batches[:1])))
            self.restore_scratch(self.scratch)

    def _tasks_of(self, stage: TaskStage) -> Sequence[int]:
        return range(self.cursor.task + 1) if stage.all_tasks else [self.cursor.task]

    def _schedule(self, stage: TaskStage) -> Schedule:
        train = self.job.config.train
        epochs = 1 if stage.steps else stage.epochs
        unit = train.learning_rate if self.job.trainer.optimizer.custom else 1
        return Schedule(train, self.cursor.task == 0, epochs, unit)

    def _follows_validation(self, stage: TaskStage) -> bool:
        return self.job.config.train.schedule == "plateau" and not stage.steps

    @property
    def _learns_without_steps(self) -> bool:
        """Whether the task has no `Fit`. Only then do its other stages count as training time."""
        return not any(stage.epochs for stage in self.stages)

    def _share_of_task(self, stage: TaskStage, steps: int) -> float:
        """Return the share of the task's epochs that is done, once the cursor has moved by so many steps."""
        epochs_done = self.cursor.epoch + (self.cursor.batch + steps) / len(self.epoch_batches)
        share_of_stage = epochs_done / self._schedule(stage).epochs
        epochs = [planned.epochs for planned in self.stages]
        return (sum(epochs[: self.cursor.stage]) + share_of_stage * stage.epochs) / sum(epochs)

    # Checkpoints and costs.

    def pause(self) -> None:
        self.saver.offer(self.save)

    def _pause_while_training(self) -> None:
        self._spend("training_seconds")
        self.pause()

    def save(self, serves: bool = False) -> None:
        """Write a checkpoint. `serves` says that a task has just ended, so that the checkpoint may predict."""
        about = None
        if serves:
            about = self.job.about | {"tasks": self.job.about["tasks"][: self.cursor.task]}
        record = self.progress() | {"serves": serves, "about": about}
        with self.timed("saving_seconds"):
            self.saver.save(self.make_checkpoint({"tables": self.job.data}, record))

    def progress(self) -> dict[str, Any]:
        """Return what resuming needs beside the arrays and the cursor."""
        return {"record": self.record, "plateau": dataclasses.asdict(self._plateau), "epoch_loss": self._epoch_loss}

    def restore(self, checkpoint: Checkpoint) -> None:
        super().restore(checkpoint)
        self.record = checkpoint.record["record"]
        self._plateau = Plateau(**checkpoint.record["plateau"])
        self._epoch_loss = checkpoint.record["epoch_loss"]

    def diverged(self) -> Diverged:
        task = min(self.cursor.task, len(self.job.tasks) - 1)
        return Diverged(task, self.job.tasks[task].name)

    @contextmanager
    def timed(self, account: str) -> Iterator[None]:
        """Add a block's seconds to an account of the record's costs."""
        self._clock = time.perf_counter()
        yield
        self._spend(account)

    def _spend(self, account: str) -> None:
        """Add the seconds on the clock to an account, and restart the clock, so that no second goes into two."""
        now = time.perf_counter()
        cost = self.record.setdefault("cost", {})
        cost[account] = cost.get(account, 0.0) + now - self._clock
        self._clock = now
