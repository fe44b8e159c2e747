"""Everything that decides one training run, and the signals that reach it from outside."""

import dataclasses
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cl_jax.core.composition import Method
from cl_jax.core.model import Model
from cl_jax.core.objectives import PerExample
from cl_jax.core.stages import Stage
from cl_jax.core.values import Problem
from cl_jax.data.tasks.curriculum import Task
from cl_jax.engine.batches import Tables
from cl_jax.engine.devices import Devices
from cl_jax.engine.feed import Feed
from cl_jax.engine.schedule import Schedule
from cl_jax.training.clock import Clock
from cl_jax.training.keys import seed_pool
from cl_jax.training.network import Network, make_network
from cl_jax.training.optimizer import Optimizer

FIRST_ROOM = 16  # so few tasks cost less than compiling again would


class Stream(NamedTuple):
    visits: int
    evaluations: int
    examples: int  # that each evaluation takes


@dataclasses.dataclass(frozen=True)
class Job:
    method: Method
    model: Model
    problem: Problem  # with the room that the state has now
    optimizer: Optimizer
    schedule: Schedule
    seed: int
    tasks: list[Task]
    feed: Feed
    all_tables: Tables  # on the host
    about: dict[str, Any]  # stored with each finished task: all else that predicting needs
    metrics: tuple[tuple[str, PerExample], ...] = ()  # the user's own
    calibrates: bool = False  # whether a temperature is fitted after the last task
    stream: Stream | None = None
    test_every: int = 1

    @cached_property
    def network(self) -> Network:
        return make_network(self.model, self.method, self.problem)

    @cached_property
    def tables(self) -> Tables:
        return self.devices.put(self.all_tables.first(self.problem.tasks))

    @property
    def devices(self) -> Devices:
        return self.all_tables.devices

    def with_room(self, tasks: int) -> "Job":
        """For at least so many tasks, or for all if the method cannot grow."""
        room = max(tasks, FIRST_ROOM) if self.method.grows and not self.stream else len(self.tasks)
        return self.with_exact_room(min(room, len(self.tasks)))

    def with_exact_room(self, tasks: int) -> "Job":
        return dataclasses.replace(self, problem=dataclasses.replace(self.problem, tasks=tasks))

    def clock(self, task: int, *position: int) -> Clock:
        """Without a position, it is that of evaluating after the task."""
        clock = Clock.at(*self._clockwork, task, *position)
        if not self.stream:
            return clock
        passed = [
            np.array(own.outputs) for own in self.tasks[: None if position or self.stream.visits > 1 else task + 1]
        ]
        passed += [own.training.units for own in self.tasks[: task + 1] if not position]
        return clock._replace(
            task=np.int32(0), classes=self.only(np.isin(np.arange(self.problem.outputs), np.concatenate(passed)))
        )

    def only(self, outputs: np.ndarray) -> Any:
        """A clock's classes in a stream, whose one task has these."""
        return self.devices.put(outputs & (np.arange(self.problem.tasks) == 0)[:, None])

    @property
    def has_validation(self) -> bool:
        return bool(len(self.tasks[0].valid.rows))

    def tests_all_after(self, task: int) -> bool:
        return (task + 1) % self.test_every == 0 or task + 1 == len(self.tasks)

    def plan(self, task: int) -> list[Stage]:
        return self.method.plan(
            0 if self.stream else task,
            dataclasses.replace(self.network.problem, epochs=self.schedule.for_task(task).epochs),
        )

    @cached_property
    def _clockwork(self) -> tuple[Any, Any]:
        return seed_pool(self.seed), self.devices.put(self.all_tables.class_ids[: self.problem.tasks] >= 0)


class Listener:
    """Hears how one job is going."""

    def advanced(self, task: int, epoch: int, share_of_task: float) -> None:
        pass

    def epoch_ended(self, entry: dict[str, Any], epochs_so_far: int) -> None:
        pass

    def task_ended(self, task: int, accuracies: list[float]) -> None:
        pass

    def close(self) -> None:
        pass


@dataclasses.dataclass
class StopRequest:
    own_number: int = 0
    follows: "StopRequest | None" = None

    @property
    def signal_number(self) -> int:
        return self.own_number or (self.follows.signal_number if self.follows else 0)


@contextmanager
def deferring_signals() -> Iterator[StopRequest]:
    """Turns Ctrl-C and SIGTERM into a request, which training honours at its next chance to save."""
    request = StopRequest()

    def note(signal_number: int, frame: Any) -> None:
        request.own_number = signal_number

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
