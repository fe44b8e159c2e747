"""Everything that decides one training run, and the signals that reach it from outside."""

import dataclasses
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax

from cl_jax.core.composition import Method
from cl_jax.core.stages import Stage
from cl_jax.data.tasks import Task
from cl_jax.engine.batches import Tables
from cl_jax.engine.network import Network
from cl_jax.engine.optimizer import Optimizer
from cl_jax.engine.schedule import Schedule


@dataclasses.dataclass(frozen=True)
class Job:
    method: Method
    network: Network
    optimizer: Optimizer
    schedule: Schedule
    seed: int
    tasks: list[Task]
    pool: jax.Array
    tables: Tables
    about: dict[str, Any]  # stored with each finished task: all else that predicting needs

    def plan(self, task: int) -> list[Stage]:
        return self.method.plan(task, dataclasses.replace(self.network.problem, epochs=self.schedule.epochs))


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
    signal_number: int = 0


@contextmanager
def deferring_signals() -> Iterator[StopRequest]:
    """Turns Ctrl-C and SIGTERM into a request, which training honours at its next chance to save."""
    request = StopRequest()

    def note(signal_number: int, frame: Any) -> None:
        request.signal_number = signal_number

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
