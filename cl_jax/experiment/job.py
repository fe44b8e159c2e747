"""Everything that decides one training run: a trainer, its configuration, a seed and the tasks."""

import dataclasses
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import jax
import numpy as np

from cl_jax.config.schema import Config
from cl_jax.core.composition import Combination
from cl_jax.core.objectives import PerExample
from cl_jax.core.values import Problem
from cl_jax.data.tasks.curriculum import Task
from cl_jax.experiment.batches import Chunk, DeviceData, Feed, index_batches
from cl_jax.runtime.devices import Devices
from cl_jax.training.network import Network
from cl_jax.training.planning import TaskStage
from cl_jax.training.state import ENDED, OPEN, TrainerState, capacity_for
from cl_jax.training.trainer import Trainer

FIRST_CAPACITY = 16  # So few tasks cost less than compiling again would.


@dataclasses.dataclass(frozen=True)
class Job:
    trainer: Trainer
    config: Config
    seed: int
    tasks: list[Task]
    feed: Feed
    host_data: DeviceData  # These are NumPy arrays, for all tasks.
    about: dict[str, Any]  # It is stored with each finished task, and holds all else that predicting needs.
    capacity: int  # The state has a place for so many tasks.
    metrics: tuple[tuple[str, PerExample], ...] = ()  # These are the user's own.

    @cached_property
    def network(self) -> Network:
        return self.trainer.network(self.capacity)

    @cached_property
    def data(self) -> DeviceData:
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
        return bool(len(self.tasks[0].valid.rows))

    def with_capacity(self, tasks: int) -> "Job":
        """Return the job with a place for at least so many tasks. A stream has one for all from the start."""
        wanted = len(self.tasks) if self.config.is_stream else max(capacity_for(tasks), FIRST_CAPACITY)
        return dataclasses.replace(self, capacity=min(wanted, len(self.tasks)))

    def tests_all_after(self, task: int) -> bool:
        return (task + 1) % self.config.data.test_every == 0 or task + 1 == len(self.tasks)

    def stages(self, task: int, visit: int = 0) -> list[TaskStage]:
        """A stream repeats the first task's stages, each time with other random numbers."""
        epochs = (task == 0 and self.config.train.first_epochs) or self.config.epochs
        if not self.config.is_stream:
            return self.trainer.plan(task, self.network, epochs)
        stages, stretch = self.trainer.plan(0, self.network, epochs), visit * len(self.tasks) + task
        return [stage.replace(repeat=stage.repeat + stretch * len(stages)) for stage in stages]

    def classes_after(self, task: int) -> np.ndarray:
        """Return each task's outputs. A stream is one task, whose outputs are those that have arrived by now."""
        if not self.config.is_stream:
            return np.asarray(self.host_data.class_ids[: self.capacity]) >= 0
        passed = [own.outputs for own in self.tasks[: None if self.config.stream.visits > 1 else task + 1]]
        arrived = np.concatenate([*passed, *(own.training.units for own in self.tasks[: task + 1])])
        return self.as_one_task(np.isin(np.arange(self.problem.outputs), arrived))

    def as_one_task(self, outputs: np.ndarray) -> np.ndarray:
        return outputs & (np.arange(self.capacity) == 0)[:, None]

    def learning(self, state: TrainerState, task: int) -> TrainerState:
        """Return the state with this task open."""
        return self._at(state, task, OPEN, self.classes_after(len(self.tasks) - 1))

    def after(self, state: TrainerState, task: int, classes: np.ndarray | None = None) -> TrainerState:
        """Return the state that is tested as if this task had just ended."""
        return self._at(
            state._replace(optimizer=()), task, ENDED, self.classes_after(task) if classes is None else classes
        )

    def batches(self, tasks: Iterable[int], split: str, shuffle: tuple[int, ...] = (), size: int = 0) -> np.ndarray:
        """Return the rows of each batch. A stream's training examples keep the order in which they arrive."""
        size, arrives = size or self.config.train.batch_size, self.config.is_stream and split == "train"
        examples = {task: getattr(self.tasks[task], "arriving" if arrives else split) for task in tasks}
        return index_batches(examples, size, self.devices.padded(size), None if arrives else shuffle or None)

    def chunks(self, batches: np.ndarray) -> Iterator[Chunk]:
        """Cut a pass over the data into the parts that go to the device in one dispatch each."""
        size = self.config.train.batch_size
        most = steps_per_chunk(self.network, size) * self.devices.padded(size) // batches.shape[1]
        for pool, part, count in self.feed.parts(batches, max(1, most)):
            yield Chunk(self.data, pool, part, np.int32(count))

    def _at(self, state: TrainerState, task: int, phase: int, classes: np.ndarray) -> TrainerState:
        place = {"task": np.int32(0 if self.config.is_stream else task), "phase": np.int32(phase), "classes": classes}
        return state._replace(**self.devices.put(place))


def steps_per_chunk(network: Network, batch_size: int) -> int:
    """A chunk is long enough to hide the cost of a dispatch, and short enough that Ctrl-C is answered promptly."""
    if not network.model.runs_in_loops:
        return 1
    if jax.default_backend() != "cpu":
        return 256
    return int(np.clip(5e7 // (batch_size * network.activations), 4, 128))
