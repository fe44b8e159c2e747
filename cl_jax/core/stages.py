"""The stages that make up a task. A run can stop and resume inside any of them.

A stage's functions must be methods of the strategy that plans it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from cl_jax.core.values import Batch, Context, Learner


@dataclass(frozen=True)
class Fit:
    """A stage that takes optimiser steps, on the run's schedule.

    Attributes:
        name: hooks see it as `ctx.stage`.
        epoch_share: the share of the task's epochs that it gets.
        all_tasks: whether it trains on every task so far, mixed.
        freeze_body: whether only the heads and the method's own parameters learn.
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
    """A stage that changes the learner once, and takes no data.

    Attributes:
        change: `learner = change(learner, ctx)`.
    """

    change: Callable[[Learner, Context], Learner]


@dataclass(frozen=True)
class Sweep:
    """A stage that passes once over the task's examples, and may change the learner at each batch.

    Attributes:
        visit: `learner = visit(learner, batch, ctx)`, for each batch.
        split: the examples to take.
        batch_size: a size in place of the run's, which 0 keeps. `trainer` takes the batches as they come.
        batches: how many it takes, from the start of the first epoch's order. With 0 it takes all.
    """

    visit: Callable[[Learner, Batch, Context], Learner]
    split: Literal["train", "valid"] = "train"
    batch_size: int = 0
    batches: int = 0


@dataclass(frozen=True)
class Average:
    """A stage that takes a mean over the task's examples, and then changes the learner with it.

    Attributes:
        measure: `measure(learner, batch, ctx)` gives a pytree of means over one batch's examples. Under the
            objective `"language"`, they are means over its scored tokens.
        use: `learner = use(learner, mean, ctx)`, once all batches are averaged.
        split: the examples to take.
        batches: how many it takes, from the start of the first epoch's order. With 0 it takes all.
        batch_size: a size in place of the run's, which 0 keeps. `trainer` takes the batches as they come.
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
        before: the stages that run before training.
        fit: the stages that run in place of the usual single `Fit()`. Only one method of a combination may give them.
        after: the stages that run after training.

    Examples:
        >>> import cl_jax, jax, numpy as np, optax
        >>> class CountExamples(cl_jax.Strategy):
        ...     def init(self, learner, ctx):
        ...         return learner.replace(state=0.0)
        ...     def plan(self, task, problem):
        ...         return cl_jax.Plan(after=[cl_jax.Sweep(self.count)])
        ...     def count(self, learner, batch, ctx):
        ...         return learner.replace(state=learner.state + batch.weight.sum())
        >>> batch = np.eye(3, dtype="float32"), np.array([0, 1, 1])
        >>> trainer = cl_jax.trainer(CountExamples(), cl_jax.models.mlp([4]), optax.sgd(0.1), outputs=2)
        >>> state = trainer.begin_task(trainer.init(jax.random.key(0), batch[0]), batch)
        >>> state = trainer.end_task(state, [batch, batch])
        >>> float(state.learner.state["countexamples"])
        6.0
    """

    before: Sequence[Stage] = ()
    fit: Sequence[Stage] | None = None
    after: Sequence[Stage] = ()
