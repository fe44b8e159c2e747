"""What a trainer is made of, and what it makes of a user's arguments."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cl_jax.core.composition import Method
from cl_jax.core.model import Model
from cl_jax.core.objectives import blank_targets, checked_targets
from cl_jax.core.stages import Fit, Stage
from cl_jax.core.values import Batch, Layout, Problem
from cl_jax.errors import InputError
from cl_jax.training.network import Network, make_network
from cl_jax.training.optimizer import Optimizer
from cl_jax.training.passes import Stream, streams

Stages = tuple[tuple[Stage, Stream], ...]


class OneFit(NamedTuple):
    before: Stages
    fit: tuple[Fit, Stream]
    after: Stages


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    method: Method
    model: Model
    optimizer: Optimizer
    problem: Problem  # without what only a batch tells
    tasks: int  # 0 where the room grows
    steps_per_epoch: int | None
    axis_name: str | None
    keep_optimizer: bool
    keep_statistics: bool

    def batch(self, given: Any, task: jax.Array) -> Batch:
        objective = self.problem.objective
        if objective.inputs:
            given = objective.inputs(given), given
        if not isinstance(given, tuple | list) or len(given) not in (2, 3):
            raise InputError(f"a batch is (inputs, targets), not {type(given).__name__}; or give Objective its inputs=")
        inputs = jax.tree.map(jnp.asarray, given[0])
        count = len(jax.tree.leaves(inputs)[0])
        weights = jnp.asarray(given[2], jnp.float32).reshape(count) if given[2:] else jnp.ones(count)
        return Batch(inputs, checked_targets(objective, self.problem.outputs, given[1], count), task, weights)

    def used(self, classes: Any) -> jax.Array:
        """Marks these outputs."""
        outputs = self.problem.outputs
        indices = jnp.arange(outputs) if classes is None else jnp.asarray([*classes])
        inside = isinstance(indices, jax.core.Tracer) or ((indices >= 0) & (indices < outputs)).all()
        if indices.dtype.kind not in "iu" or not inside:
            raise InputError(f"classes must be whole numbers from 0 to {outputs - 1}, not {classes}")
        return jnp.zeros(outputs, bool).at[indices].set(True)

    def network(self, room: int, inputs: Any, targets: Any = None, batch_size: int = 1) -> Network:
        layout = Layout.of(inputs, blank_targets(self.problem.objective, self.problem.outputs) or targets)
        sizes = {"tasks": room, "input_shape": layout.leaves[0][0], "batch_size": batch_size, "_layout": layout}
        return make_network(self.model, self.method, dataclasses.replace(self.problem, **sizes))  # type: ignore[arg-type]

    def network_of(self, room: int, batch: Batch) -> Network:
        devices = jax.lax.axis_size(batch.axis_name) if batch.axis_name else 1
        return self.network(room, batch.inputs, batch.labels, devices * len(batch.weight))

    def plan(self, task: int, problem: Problem) -> OneFit:
        stages = self.method.plan(task, problem)
        if reason := _obstacle(stages):
            blamed = "+".join(part.name for part in self.method.parts if _obstacle(Method((part,)).plan(task, problem)))
            raise InputError(f"{blamed} {reason}, which trainer cannot do: use cl_jax.run")
        named = tuple(zip(stages, streams(stages), strict=True))
        index, fit = next((index, stage) for index, stage in enumerate(stages) if isinstance(stage, Fit))
        return OneFit(named[:index], (fit, named[index][1]), named[index + 1 :])

    def epoch_length(self, given: int | None) -> int | None:
        steps = self.steps_per_epoch if given is None else given
        if isinstance(steps, int) and steps < 1:
            raise InputError(f"steps_per_epoch must be 1 or more, not {steps}")
        for part in self.method.parts:
            if part.uses_progress and steps is None:
                raise InputError(f"{part.name} anneals within each epoch: give trainer or begin_task steps_per_epoch=")
        return steps


def _obstacle(stages: list[Stage]) -> str:
    fits = [stage for stage in stages if isinstance(stage, Fit)]
    if not fits:
        return "learns without steps"
    if fits[0].steps:
        return "takes steps of its own"
    if len(fits) > 1:
        return f"trains in {len(fits)} stages"
    if any(getattr(stage, "split", "") == "valid" for stage in stages):
        return "needs validation data"
    return "needs the data of all tasks" if any(getattr(stage, "all_tasks", False) for stage in stages) else ""
