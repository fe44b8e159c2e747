"""What a trainer is made of, and the checks that a user's loop can run it."""

import dataclasses

from cl_jax.core.composition import Method
from cl_jax.core.model import Model
from cl_jax.core.stages import Average, Fit, Stage
from cl_jax.core.values import Layout, Problem
from cl_jax.errors import InputError
from cl_jax.training.network import Network, make_network
from cl_jax.training.optimizer import Optimizer
from cl_jax.training.passes import Stream, streams

Stages = tuple[tuple[Stage, Stream], ...]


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

    def network(self, room: int, layout: Layout, batch_size: int) -> Network:
        shape = layout.leaves[0][0]
        sizes = {"tasks": room, "input_shape": shape, "batch_size": batch_size, "_layout": layout}
        return make_network(self.model, self.method, dataclasses.replace(self.problem, **sizes))  # type: ignore[arg-type]

    def plan(self, task: int, problem: Problem) -> tuple[Stages, tuple[Fit, Stream], Stages]:
        """The stages before the one `Fit`, that, and those after it."""
        stages = self.method.plan(task, problem)
        fits = [(index, stage) for index, stage in enumerate(stages) if isinstance(stage, Fit)]
        validates = any(isinstance(stage, Average) and stage.split == "valid" for stage in stages)
        if len(fits) != 1 or fits[0][1].all_tasks or validates:
            reason = "needs validation data" if validates else "needs all tasks' data"
            reason = reason if len(fits) == 1 else f"trains in {len(fits)} stages"
            raise InputError(f"{self._blamed(task, problem)} {reason}, which trainer cannot do: use cl_jax.run")
        (index, fit), named = fits[0], tuple(zip(stages, streams(stages), strict=True))
        return named[:index], (fit, named[index][1]), named[index + 1 :]

    def epoch_length(self, given: int | None) -> int | None:
        steps = self.steps_per_epoch if given is None else given
        if isinstance(steps, int) and steps < 1:
            raise InputError(f"steps_per_epoch must be 1 or more, not {steps}")
        for part in self.method.parts:
            if part.uses_progress and steps is None:
                raise InputError(f"{part.name} anneals within each epoch: give trainer or begin_task steps_per_epoch=")
        return steps

    def _blamed(self, task: int, problem: Problem) -> str:
        def is_plain(stages: list[Stage]) -> bool:
            fits = [stage for stage in stages if isinstance(stage, Fit)]
            return len(fits) == 1 and not fits[0].all_tasks and all(getattr(s, "split", "") != "valid" for s in stages)

        return "+".join(part.name for part in self.method.parts if not is_plain(Method((part,)).plan(task, problem)))
