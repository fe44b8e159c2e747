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
from cl_jax.experiment.batches import Chunk, Pool
from cl_jax.experiment.compiled import FitFunction
from cl_jax.ops.trees import tree_row
from cl_jax.training.planning import TaskStage
from cl_jax.training.state import TrainerState
from cl_jax.training.trainer import Trainer

Work = Callable[[FitFunction], None]  # It trains one job, and takes its steps through the given function.


class _Call(NamedTuple):
    trainer: Trainer
    state: TrainerState
    stage: TaskStage
    chunk: Chunk
    rate: Any


class _Lane:
    def __init__(self, work: Work) -> None:
        self._calls, self._results = SimpleQueue[Any](), SimpleQueue[Any]()
        self.error: BaseException | None = None
        threading.Thread(target=self._run, args=[work], daemon=True).start()
        self.call: _Call | None = self._calls.get()

    def resume(self, result: Any) -> None:
        """Let the job go on until its next call, or its end. If `result` is an error, the job gets it raised."""
        self._results.put(result)
        self.call = self._calls.get()

    def _fit(self, *arguments: Any) -> Any:
        self._calls.put(_Call(*arguments))
        if isinstance(result := self._results.get(), BaseException):
            raise result
        return result

    def _run(self, work: Work) -> None:
        try:
            work(self._fit)
        except BaseException as error:
            self.error = error
        self._calls.put(None)


def run_stacked(works: Sequence[Work]) -> None:
    """Run all to their end, and then raise the first error. Each keeps its own schedule, stages and checkpoints.

    A job always takes the same lane of the same width, even when others idle, so resuming changes no bit.
    """
    if len(works) == 1:
        return works[0](compiled.fit)
    lanes = [_Lane(work) for work in works]
    while leader := next((lane.call for lane in lanes if lane.call), None):
        program: Any = jax.tree.structure(leader)
        ready = [lane for lane in lanes if program == jax.tree.structure(lane.call)]
        # A state can be donated only once, so an idle lane runs on a copy.
        calls: Any = [
            lane.call if lane in ready else leader._replace(state=compiled.copy(leader.state)) for lane in lanes
        ]
        others = [call._replace(state=None, chunk=call.chunk._replace(pool=None)) for call in calls]
        try:
            results = _fit_lanes(leader.chunk.pool, [call.state for call in calls], others)
        except Exception as error:
            results = [error] * len(lanes)
        for lane in ready:
            lane.resume(results[lanes.index(lane)])
    if errors := [lane.error for lane in lanes if lane.error]:
        raise errors[0]
    return None


@partial(jax.jit, donate_argnums=1)
def _fit_lanes(pool: Pool, states: list[TrainerState], calls: list[_Call]) -> list[Any]:
    def fit(state: TrainerState, call: _Call) -> Any:
        return compiled.fit(*call._replace(state=state, chunk=call.chunk._replace(pool=pool)))

    results = jax.vmap(fit)(*jax.tree.map(lambda *leaves: jnp.stack(leaves), *zip(states, calls, strict=True)))
    return calls[0].chunk.data.devices.replicate([tree_row(results, lane) for lane in range(len(calls))])
