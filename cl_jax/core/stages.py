"""The stages that make up a task. A run can stop and resume inside any of them.

Their functions must be methods of the strategy that plans them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from cl_jax.core.values import Batch, Context, Learner


@dataclass(frozen=True)
class Fit:
    """Optimises, on the run's schedule.

    Attributes:
        name: hooks see it as `ctx.stage`.
        epoch_share: the share of the task's epochs that it gets.
        all_tasks: whether it trains on every task so far, mixed.
        freeze_body: whether only the heads and `own` learn.
        freeze_stats: whether the model runs in evaluation mode. `freeze_body` implies it.
        draw: `batch = draw(learner, ctx)` gives each step's batch, in place of the task's examples.
        steps: how many batches it draws. They are all taken at the first rate, with no schedule.
    """

    name: str = "fit"
    epoch_share: float = 1.0
    all_tasks: bool = False
    freeze_body: bool = False
    freeze_stats: bool = False
    draw: Callable[[Learner, Context], Batch] | None = None
    steps: int = 0

    def __post_init__(self) -> None:
        if self.steps and not self.draw:
            raise TypeError("a Fit with its own number of steps needs a function to draw their batches")


@dataclass(frozen=True)
class Apply:
    """One transition.

    Attributes:
        change: `learner = change(learner, ctx)`.
    """

    change: Callable[[Learner, Context], Learner]


@dataclass(frozen=True)
class Sweep:
    """One pass over the task's examples.

    Attributes:
        visit: `learner = visit(learner, batch, ctx)`, for each batch.
        split: the examples to take.
        batch_size: in place of the run's. `trainer` takes the batches as they come.
        batches: only the first so many, in the order that training sees them; 0 is all.
    """

    visit: Callable[[Learner, Batch, Context], Learner]
    split: Literal["train", "valid"] = "train"
    batch_size: int = 0
    batches: int = 0


@dataclass(frozen=True)
class Average:
    """A mean over the task's examples.

    Attributes:
        measure: `measure(learner, batch, ctx)` gives a pytree of means over one batch.
        use: `learner = use(learner, mean, ctx)`, once all batches are averaged.
        split: the examples to take.
        batches: only the first so many, in the order that training sees them; 0 is all.
        batch_size: in place of the run's. `trainer` takes the batches as they come.
        all_tasks: whether it takes those of every task so far, mixed.
    """

    measure: Callable[[Learner, Batch, Context], Any]
    use: Callable[[Learner, Any, Context], Learner]
    split: Literal["train", "valid"] = "train"
    batches: int = 0
    batch_size: int = 0
    all_tasks: bool = False


Stage = Fit | Apply | Sweep | Average


@dataclass(frozen=True)
class Plan:
    """A strategy's stages for one task.

    Attributes:
        before: run before training.
        fit: run in place of the usual single `Fit()`.
        after: run after training.
    """

    before: Sequence[Stage] = ()
    fit: Sequence[Stage] | None = None
    after: Sequence[Stage] = ()
