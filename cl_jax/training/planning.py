"""A method's plan for one task, as values that compiled code can take."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from flax import struct

from cl_jax.core.composition import Combination, Hook
from cl_jax.core.stages import Fit, Stage
from cl_jax.core.values import Context, Learner, Mode
from cl_jax.training.network import Network
from cl_jax.training.state import StepInfo


class TaskStage(struct.PyTreeNode):
    """One stage of one task, as `Trainer.stages` returns it. It is a pytree, so `jit` takes it as an argument.

    Attributes:
        definition: the `Fit`, `Apply`, `Sweep` or `Average` that the method planned, with names for its functions.
        name: what hooks see as `ctx.stage`.
        repeat: how many stages of that name came before it in the task.
        epoch_share: a `Fit`'s share of the task's epochs.
        epochs: the epochs that this share makes, which are at least 1. Other stages have 0.
        steps: the steps of a `Fit` that draws its own batches, and else 0.
        is_last: whether the task ends with it.
    """

    definition: Any = struct.field(pytree_node=False)
    name: str = struct.field(pytree_node=False)
    network: Network = struct.field(pytree_node=False)
    holds_stats: bool = struct.field(pytree_node=False)  # Unlike a `Fit`'s `freeze_stats`, this leaves dropout on.
    repeat: int = 0
    epoch_share: float = 0.0
    epochs: int = 0
    steps: int = 0
    is_last: bool = False

    @property
    def split(self) -> str:
        """The examples that it takes, `"train"` or `"valid"`."""
        return getattr(self.definition, "split", "train")

    @property
    def all_tasks(self) -> bool:
        """Whether it takes the examples of every task so far, mixed."""
        return getattr(self.definition, "all_tasks", False)

    def context(self, method: Combination, learner: Learner, info: StepInfo, mode: Mode = "measure") -> Context:
        """Return the `Context` that the hooks of a `method` get in this stage, for a step's `info` and `mode`."""
        freeze_stats = getattr(self.definition, "freeze_stats", False)
        return self.network.context(method, learner, info, mode, self.name, freeze_stats, self.holds_stats)


class AroundMain(NamedTuple):
    """The stages of `begin_task`, of `step` and of `end_task`."""

    before: tuple[TaskStage, ...]
    main: TaskStage | None
    after: tuple[TaskStage, ...]


def plan_stages(
    method: Combination, network: Network, task: int, epochs: int, keep_statistics: bool
) -> list[TaskStage]:
    """Return the stages of a task of so many epochs."""
    definitions = method.plan(task, dataclasses.replace(network.problem, epochs=epochs))
    anchors_weights = task > 0 and any(part.anchors_weights for part in method.parts)
    holds_stats = network.has_stats and keep_statistics and anchors_weights
    return as_task_stages(definitions, network, epochs, holds_stats)


def as_task_stages(
    definitions: Sequence[Stage], network: Network, epochs: int = 0, holds_stats: bool = False
) -> list[TaskStage]:
    stages: list[TaskStage] = []
    for number, definition in enumerate(definitions, start=1):
        stage = _task_stage(definition, network, epochs, holds_stats)
        repeat = sum(earlier.name == stage.name for earlier in stages)
        stages.append(stage.replace(repeat=repeat, is_last=number == len(definitions)))
    return stages


def _task_stage(definition: Stage, network: Network, epochs: int, holds_stats: bool) -> TaskStage:
    """Return a stage whose definition has lost all that makes no difference to a step, so that stages share code."""
    hooks: Any = {name: Hook.of(value) for name, value in vars(definition).items() if callable(value)}
    if not isinstance(definition, Fit):
        first_hook = next(iter(hooks.values()))
        return TaskStage(dataclasses.replace(definition, **hooks), str(first_hook), network, holds_stats=False)
    freeze_stats = network.has_stats and (definition.freeze_stats or definition.freeze_body)
    return TaskStage(
        dataclasses.replace(definition, epoch_share=1, steps=0, freeze_stats=freeze_stats, **hooks),
        definition.name,
        network,
        holds_stats,
        epoch_share=float(definition.epoch_share),
        epochs=max(1, math.floor(epochs * definition.epoch_share)),
        steps=definition.steps,
    )


def around_main(stages: Sequence[TaskStage]) -> AroundMain:
    """Split the stages at the one that a caller's own loop runs.

    That is the `Fit` of the default name, or else the longest one that takes batches. A method may have none.
    """
    fits = [index for index, stage in enumerate(stages) if stage.epochs and not stage.steps]
    if not fits:
        return AroundMain((), None, tuple(stages))
    main = max(fits, key=lambda index: (stages[index].name == Fit.name, stages[index].epoch_share))
    return AroundMain(tuple(stages[:main]), stages[main], tuple(stages[main + 1 :]))
