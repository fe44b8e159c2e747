"""Driving jobs: one after another, or side by side under `vmap`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from cl_jax.engine import kernels
from cl_jax.engine.batches import Pool
from cl_jax.engine.scheduler import Dispatch, Training
from cl_jax.engine.session import Diverged
from cl_jax.errors import Interrupted
from cl_jax.ops.trees import tree_row
from cl_jax.training.step import Fitting


def drive(trainings: Sequence[Training]) -> list[Diverged | None]:
    """Runs all to their end, and says which diverged. Each keeps its own schedule, stages and checkpoints.

    A job always takes the same lane of the same width, even when others idle, so resuming changes no bit.
    """
    waiting: dict[int, Dispatch] = {}
    failures: list[Diverged | None] = [None] * len(trainings)
    interruptions = []

    def advance(lane: int, result: Any) -> None:
        waiting.pop(lane, None)
        try:
            waiting[lane] = trainings[lane].send(result)
        except StopIteration:
            pass
        except Diverged as failure:
            failures[lane] = failure
        except Interrupted as interruption:  # the others save at their next chance
            interruptions.append(interruption)

    for lane in range(len(trainings)):
        advance(lane, None)
    while waiting:
        leader = next(iter(waiting.values()))
        if len(trainings) == 1:
            advance(0, kernels.fit(*leader))
            continue
        ready = [lane for lane, dispatch in waiting.items() if _program(dispatch) == _program(leader)]
        lanes = [waiting[lane] if lane in ready else _stand_in(leader) for lane in range(len(trainings))]
        results = _fit_lanes(leader.fitting, leader.pool, [lane.state for lane in lanes], [lane[3:] for lane in lanes])
        for lane in ready:
            advance(lane, results[lane])
    if interruptions:
        raise interruptions[0]
    return failures


def _program(dispatch: Dispatch) -> tuple[Fitting, Any]:
    return dispatch.fitting, jax.tree.structure(dispatch.work.method)


def _stand_in(dispatch: Dispatch) -> Dispatch:
    """For an idle lane. A state can be donated only once."""
    return dispatch._replace(state=kernels.copy(dispatch.state))


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def _fit_lanes(fitting: Fitting, pool: Pool, states: list[Any], lanes: list[Any]) -> list[Any]:
    state, (work, rate) = jax.tree.map(lambda *leaves: jnp.stack(leaves), *zip(states, lanes, strict=True))
    results = jax.vmap(lambda *arguments: kernels.fit(fitting, pool, *arguments))(state, work, rate)
    return work.tables.devices.replicate([tree_row(results, lane) for lane in range(len(lanes))])
