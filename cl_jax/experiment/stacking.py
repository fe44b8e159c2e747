"""Running several jobs side by side, with their training steps stacked under `vmap`.

Each job runs the plain loop in a thread, which waits whenever it needs a chunk of steps. Only one thread runs at a
time, and always in the same order, so several hosts reach their collectives in the same order too.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cl_jax.experiment import compiled
from cl_jax.experiment.batches import Chunk
from cl_jax.ops.trees import tree_row
from cl_jax.training.device_data import Pool
from cl_jax.training.planning import TaskStage
from cl_jax.training.state import TrainerState
from cl_jax.training.trainer import Trainer

Work = Callable[[compiled.FitFunction], None]  # It trains one job, and takes its steps through the given function.


def run_stacked(works: Sequence[Work]) -> None:
    """Run all jobs to their end, and then raise the first error. Each keeps its own schedule, stages and checkpoints.

    A job always takes the same lane of the same width, even when others idle, so resuming changes no bit.
    """
    if len(works) == 1:
        works[0](compiled.fit)
        return
    lanes = [_Lane(work) for work in works]
    while calls := [lane.call for lane in lanes if lane.call]:
        _answer_all_like(calls[0], lanes)
    for lane in lanes:
        if lane.error:
            raise lane.error


class _Call(NamedTuple):
    """The arguments of `compiled.fit`."""

    trainer: Trainer
    state: TrainerState
    stage: TaskStage
    chunk: Chunk
    rate: Any


class _Lane:
    """One job's thread. `call` is the chunk of steps that it waits for, or None once it has ended."""

    def __init__(self, work: Work) -> None:
        self._calls: SimpleQueue[_Call | None] = SimpleQueue()
        self._results: SimpleQueue[Any] = SimpleQueue()
        self.error: BaseException | None = None
        threading.Thread(target=self._run, args=[work], daemon=True).start()
        self.call = self._calls.get()

    def resume(self, result: Any) -> None:
        """Let the job go on until its next call, or its end. If `result` is an error, the job gets it raised."""
        self._results.put(result)
        self.call = self._calls.get()

    def _fit(self, *arguments: Any) -> Any:
        self._calls.put(_Call(*arguments))
        result = self._results.get()
        if isinstance(result, BaseException):
            raise result
        return result

    def _run(self, work: Work) -> None:
        try:
            work(self._fit)
        except BaseException as error:
            self.error = error
        self._calls.put(None)


def _answer_all_like(leader: _Call, lanes: list[_Lane]) -> None:
    """Take the steps of every lane that waits for the same compiled program as the leader, in one dispatch."""
    program: Any = jax.tree.structure(leader)
    ready = []
    calls = []
    for number, lane in enumerate(lanes):
        if lane.call and program == jax.tree.structure(lane.call):
            ready.append(number)
            calls.append(lane.call)
        else:
            # A state can be donated only once, so an idle lane runs on a copy.
            calls.append(leader._replace(state=compiled.copy(leader.state)))

    # The states go apart because they are donated, and the pool because all lanes share it.
    states = [call.state for call in calls]
    remainders = [_with(call, state=None, pool=None) for call in calls]
    try:
        results = _fit_lanes(leader.chunk.pool, states, remainders)
    except Exception as error:
        results = [error] * len(lanes)
    for number in ready:
        lanes[number].resume(results[number])


@partial(jax.jit, donate_argnums=1)
def _fit_lanes(pool: Pool, states: list[TrainerState], calls: list[_Call]) -> list[Any]:
    def fit(state: TrainerState, call: _Call) -> Any:
        return compiled.fit(*_with(call, state, pool))

    results = jax.vmap(fit)(_stacked(states), _stacked(calls))
    devices = calls[0].chunk.data.devices
    return devices.replicate([tree_row(results, lane) for lane in range(len(calls))])


def _with(call: _Call, state: Any, pool: Pool | None) -> _Call:
    return call._replace(state=state, chunk=call.chunk._replace(pool=pool))


def _stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
