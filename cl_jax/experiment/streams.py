"""Learning from a stream, in which a method sees each example as it arrives and is never told of a new task.

The method sees one long task. The job's tasks are the stretches of the stream, in each of which one of them prevails,
and a visit is one way through all stretches. A stream is also tested at fixed intervals, on the classes that have
arrived (Koh et al., 2022).
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np

from cl_jax.core.stages import Sweep
from cl_jax.data.tasks.curriculum import Examples
from cl_jax.experiment import compiled
from cl_jax.experiment.accuracy import deploy, evaluate_on
from cl_jax.experiment.batches import Chunk
from cl_jax.experiment.job import Job
from cl_jax.experiment.record import skip_forward_transfer
from cl_jax.experiment.sequence import Listener, SequenceLoop
from cl_jax.storage.stored_arrays import Checkpoint
from cl_jax.training.loop import Cursor, Saver
from cl_jax.training.planning import TaskStage
from cl_jax.training.state import TrainerState


class StreamJob(Job):
    """A job whose tasks are the stretches of a stream."""

    def with_capacity(self, tasks: int) -> Self:
        """Return the job with a place for all tasks, which a stream needs from the start."""
        return dataclasses.replace(self, capacity=len(self.tasks))

    def stages(self, task: int, visit: int = 0) -> list[TaskStage]:
        """Return the first task's stages, which each stretch repeats with other random numbers."""
        stages = self.trainer.plan(0, self.network, self.epochs(task))
        earlier_stretches = visit * len(self.tasks) + task
        return [stage.replace(repeat=stage.repeat + earlier_stretches * len(stages)) for stage in stages]

    def classes_after(self, task: int) -> np.ndarray:
        """Return the `classes` of one task, whose outputs are those that have arrived by the end of this stretch."""
        so_far = self.tasks[: task + 1]
        passed = self.tasks if self.config.stream.visits > 1 else so_far
        units = [stretch.outputs for stretch in passed] + [stretch.training.units for stretch in so_far]
        return self.as_one_task(np.isin(np.arange(self.problem.outputs), np.concatenate(units)))

    def as_one_task(self, outputs: np.ndarray) -> np.ndarray:
        """Return the `classes` in which the first task uses these outputs, and no other task uses any."""
        classes = np.zeros((self.capacity, len(outputs)), bool)
        classes[0] = outputs
        return classes

    def batches(self, tasks: Iterable[int], split: str, shuffle: tuple[int, ...] = (), size: int = 0) -> np.ndarray:
        """Return the index of each batch. Training examples keep the order in which they arrive."""
        if split == "train":
            return super().batches(tasks, "arriving", size=size)
        return super().batches(tasks, split, shuffle, size)

    def training_epoch(self, tasks: Iterable[int], shuffle: tuple[int, ...]) -> np.ndarray:
        return self.batches(tasks, "train")

    def stretch_lengths(self) -> list[int]:
        """Return the number of batches in each stretch."""
        return [math.ceil(len(task.training.rows) / self.problem.batch_size) for task in self.tasks]

    def due_batches(self, task: int, visit: int) -> list[int]:
        """Return after how many of a stretch's batches a test is due."""
        lengths = self.stretch_lengths()
        total = self.config.stream.visits * sum(lengths)
        start = visit * sum(lengths) + sum(lengths[:task])
        marks = np.unique(np.ceil(np.linspace(0, total, self.config.stream.evaluations + 1)).astype(int)) - start
        return marks[(marks > 0) & (marks <= lengths[task])].tolist()

    def _seek(self, state: TrainerState, task: int, classes: np.ndarray, ended: bool) -> TrainerState:
        """Keep the state in task 0, whatever the stretch."""
        return super()._seek(state, 0, classes, ended)


class StreamLoop(SequenceLoop):
    """A stream in progress. The cursor's task is the stretch, and `visit` counts the finished visits."""

    job: StreamJob

    def __init__(self, job: Job, saver: Saver, listener: Listener, fit: compiled.FitFunction = compiled.fit) -> None:
        self.visit = 0
        self._due: list[int] = []
        super().__init__(job, saver, listener, fit)

    def learn(self) -> None:
        """Learn the rest of the stream. Only the stretches of the last visit are recorded as tasks."""
        stretches = len(self.job.tasks)
        while self.cursor.task < stretches:
            task = self.cursor.task
            self._learn_stretch(task)
            if self.visit + 1 == self.job.config.stream.visits:
                self.close_task(task)
                continue
            if task + 1 == stretches:
                self.visit += 1
            self.cursor = Cursor((task + 1) % stretches)
            self.pause()

    def _learn_stretch(self, task: int) -> None:
        self.state = self.job.within(self.state, task)
        self.stages = self.job.stages(task, self.visit)
        self._due = self.job.due_batches(task, self.visit)
        skip_forward_transfer(self.record, task)
        self.run_stages(self.stages)
        length = self.job.stretch_lengths()[task]
        if length in self._due:
            self._test(length)

    def remaining_chunks(self) -> Iterator[Chunk]:
        """Yield chunks that end wherever a test is due."""
        start = self.cursor.batch
        for stop in [*self._tests_ahead(), len(self.epoch_batches)]:
            yield from self.job.chunks(self.epoch_batches[start:stop])
            start = stop

    def take_steps(self, stage: TaskStage, chunk: Chunk) -> int:
        steps = super().take_steps(stage, chunk)
        batches_done = self.cursor.batch + steps
        if batches_done in self._tests_ahead():
            self._test(batches_done)
        return steps

    def note_steps(self, stage: TaskStage, report: compiled.FitReport, steps: int) -> None:
        super().note_steps(stage, report, steps)
        if self.job.method.finds_boundaries:
            self._record_contexts(np.asarray(report.contexts)[-steps:].tolist())

    def progress(self) -> dict[str, Any]:
        return super().progress() | {"visit": self.visit}

    def restore(self, checkpoint: Checkpoint) -> None:
        super().restore(checkpoint)
        self.visit = checkpoint.record["visit"]

    def _tests_ahead(self) -> list[int]:
        """Return after how many batches the tests are due that lie between the cursor and the end of its epoch."""
        if self.cursor.stage != _arrival_stage(self.stages):
            return []
        return [mark for mark in self._due if self.cursor.batch < mark < len(self.epoch_batches)]

    def _test(self, batches: int) -> None:
        """Record the accuracy on the classes that have arrived, once so many of the stretch's batches are learned."""
        job = self.job
        arrived = self._arrived_outputs(batches)
        samples = self._test_samples(arrived)
        if not samples:
            return
        with self.timed("evaluation_seconds"):
            state = job.after(self.state, self.cursor.task, job.as_one_task(arrived))
            state = deploy(job.network, job.devices, job.method, state)
            scores = evaluate_on(job, job.method, state, samples)["accuracy"]
        sizes = [len(sample.rows) for sample in samples.values()]
        accuracy = float(np.average(np.array(scores, float), weights=sizes))
        self.record.setdefault("anytime", []).append({"examples": self._examples_passed(batches), "accuracy": accuracy})

    def _arrived_outputs(self, batches: int) -> np.ndarray:
        """Return a mask of the outputs that count as arrived. Where targets are not classes, all do."""
        tasks = self.job.tasks
        outputs = self.job.problem.outputs
        if tasks[0].test.labels.ndim > 1:
            return np.ones(outputs, bool)
        if self.visit > 0:
            units: list[Any] = [task.outputs for task in tasks]
        else:
            units = [task.training.units for task in tasks[: self.cursor.task + 1]]
            units[-1] = units[-1][: batches * self.job.problem.batch_size]
        return np.isin(np.arange(outputs), np.concatenate(units))

    def _test_samples(self, arrived: np.ndarray) -> dict[int, Examples]:
        """Return an equal share of each task's test examples whose outputs have arrived, by the task's number."""
        tasks = self.job.tasks
        if self.visit == 0 and self.job.problem.scenario != "class":
            # A shared output does not tell a domain's tasks apart, so those count from their own stretch on.
            tasks = tasks[: self.cursor.task + 1]
        tests = [_select(task.test, arrived[task.test.units]) for task in tasks]
        available = sum(len(test.rows) for test in tests)
        samples = {}
        for number, test in enumerate(tests):
            if len(test.rows):
                share = min(1, self.job.config.stream.test_examples / available)
                samples[number] = _select(test, slice(math.ceil(share * len(test.rows))))
        return samples

    def _record_contexts(self, contexts: list[int]) -> None:
        """Note the contexts of a chunk's batches. Only a change of the true task or of the context makes an entry."""
        task = self.cursor.task
        changes = self.record.setdefault("context_changes", [])
        for batch, context in enumerate(contexts, self.cursor.batch):
            if not changes or changes[-1]["task"] != task or changes[-1]["context"] != context:
                changes.append({"examples": self._examples_passed(batch), "task": task, "context": context})
        self.record["contexts"] = len({change["context"] for change in changes})

    def _examples_passed(self, batches: int) -> int:
        """Return how many examples the whole stream has brought, after so many batches of the cursor's stretch."""
        sizes = [len(task.training.rows) for task in self.job.tasks]
        in_stretch = min(batches * self.job.problem.batch_size, sizes[self.cursor.task])
        return self.visit * sum(sizes) + sum(sizes[: self.cursor.task]) + in_stretch


def _arrival_stage(stages: list[TaskStage]) -> int | None:
    """Return the number of the stage in which examples count as arriving: the first to train on them, or to sweep."""
    for number, stage in enumerate(stages):
        if stage.epochs and not stage.steps:
            return number
    for number, stage in enumerate(stages):
        if isinstance(stage.definition, Sweep):
            return number
    return None


def _select(examples: Examples, selection: np.ndarray | slice) -> Examples:
    return Examples(*(column[selection] for column in examples))
