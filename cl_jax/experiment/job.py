"""Everything that decides one training run: a trainer, its configuration, a seed and the tasks."""

import dataclasses
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np

from cl_jax.config.schema import Config
from cl_jax.core.composition import Combination
from cl_jax.core.objectives import PerExample
from cl_jax.core.values import Problem
from cl_jax.data.tasks.curriculum import Task
from cl_jax.experiment import compiled
from cl_jax.experiment.batches import Chunk, Feed, balanced_tail, index_batches
from cl_jax.runtime.devices import Devices
from cl_jax.training.device_data import DeviceData
from cl_jax.training.network import Network
from cl_jax.training.planning import TaskStage
from cl_jax.training.state import TrainerState, capacity_for
from cl_jax.training.trainer import Trainer

FIRST_CAPACITY = 16  # A place for so few tasks costs less than compiling again would.


@dataclasses.dataclass(frozen=True)
class Job:
    """One method with one seed and one value of each setting, on a sequence of tasks.

    Attributes:
        feed: the examples of all tasks.
        host_data: the tables of all tasks, as NumPy arrays.
        about: what predicting needs beside the arrays. It is stored with each finished task.
        capacity: the number of tasks for which the state has a place.
        metrics: the user's own metrics, with their names.
    """

    trainer: Trainer
    config: Config
    seed: int
    tasks: list[Task]
    feed: Feed
    host_data: DeviceData
    about: dict[str, Any]
    capacity: int
    metrics: tuple[tuple[str, PerExample], ...] = ()

    @cached_property
    def network(self) -> Network:
        return self.trainer.network(self.capacity)

    @cached_property
    def data(self) -> DeviceData:
        """The tables of the tasks that have a place, on the device."""
        return self.devices.put(self.host_data.first(self.capacity))

    @property
    def method(self) -> Combination:
        return self.trainer.method

    @property
    def problem(self) -> Problem:
        return self.network.problem

    @property
    def devices(self) -> Devices:
        return self.host_data.devices

    @property
    def has_validation(self) -> bool:
        return len(self.tasks[0].valid.rows) > 0

    def with_capacity(self, tasks: int) -> Self:
        """Return the job with a place for at least so many tasks."""
        wanted = max(capacity_for(tasks), FIRST_CAPACITY)
        return dataclasses.replace(self, capacity=min(wanted, len(self.tasks)))

    def tests_all_after(self, task: int) -> bool:
        """Return whether all tasks so far are tested after this one, and not only itself."""
        return (task + 1) % self.config.data.test_every == 0 or task + 1 == len(self.tasks)

    def epochs(self, task: int) -> int:
        if task == 0 and self.config.train.first_epochs:
            return self.config.train.first_epochs
        return self.config.epochs

    def stages(self, task: int) -> list[TaskStage]:
        return self.trainer.plan(task, self.network, self.epochs(task))

    def classes_after(self, task: int) -> np.ndarray:
        """Return the state's `classes` after a task: `[capacity, outputs]`, true at the outputs that each task uses."""
        return np.asarray(self.host_data.class_ids[: self.capacity]) >= 0

    def untrained(self) -> TrainerState:
        return compiled.init(self.devices, self.network, self.trainer, np.uint32(self.seed), self.classes_after(0))

    def grown(self, state: TrainerState) -> TrainerState:
        """Return a smaller job's state with this job's capacity."""
        return compiled.grow(self.devices, self.network, self.trainer, state, self.classes_after(0))

    def within(self, state: TrainerState, task: int) -> TrainerState:
        """Return the state that learns this task."""
        return self._seek(state, task, self.classes_after(len(self.tasks) - 1), ended=False)

    def after(self, state: TrainerState, task: int, classes: np.ndarray | None = None) -> TrainerState:
        """Return the state that is tested as if this task had just ended."""
        if classes is None:
            classes = self.classes_after(task)
        return self._seek(state._replace(optimizer=()), task, classes, ended=True)

    def batches(self, tasks: Iterable[int], split: str, shuffle: tuple[int, ...] = (), size: int = 0) -> np.ndarray:
        """Return the index of each batch of the tasks' examples, in the order of the seed `shuffle` if there is one."""
        size = size or self.config.train.batch_size
        examples = {task: getattr(self.tasks[task], split) for task in tasks}
        return index_batches(examples, size, self.devices.padded(size), shuffle or None)

    def training_epoch(self, tasks: Iterable[int], shuffle: tuple[int, ...]) -> np.ndarray:
        """Return the batches on which one epoch takes its steps."""
        batches = self.batches(tasks, "train", shuffle)
        if self.config.train.balance_tail:
            return balanced_tail(batches, self.config.train.batch_size)
        return batches

    def chunks(self, batches: np.ndarray) -> Iterator[Chunk]:
        """Cut a pass over the data into the parts that go to the device in one dispatch each."""
        size = self.config.train.batch_size
        examples_per_chunk = steps_per_chunk(self.network, size) * self.devices.padded(size)
        batches_per_chunk = max(1, examples_per_chunk // batches.shape[1])
        for part in self.feed.parts(batches, batches_per_chunk):
            yield Chunk(self.data, part.pool, part.batches, np.int32(part.length))

    def _seek(self, state: TrainerState, task: int, classes: np.ndarray, ended: bool) -> TrainerState:
        # The learner and the optimiser are on the devices already, and putting them there again would copy them.
        position = state._replace(learner=None, optimizer=None, classes=classes)  # type: ignore[arg-type]
        position = self.devices.put(self.trainer.seek(position, task, ended=ended))
        return position._replace(learner=state.learner, optimizer=state.optimizer)


def steps_per_chunk(network: Network, batch_size: int) -> int:
    """Return enough steps to hide the cost of a dispatch, and few enough that Ctrl-C is answered promptly."""
    if not network.model.runs_in_loops:
        return 1
    if jax.default_backend() != "cpu":
        return 256
    return int(np.clip(5e7 // (batch_size * network.activations), 4, 128))
