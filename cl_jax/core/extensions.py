"""Small types for what only a few methods do. A method derives from one or several of them, in place of `Strategy`."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from cl_jax.config.charts import Chart
from cl_jax.core.strategy import Strategy
from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem


class TaskFinder(Strategy, extension=True):
    """A method whose body runs differently for each task, and which finds an example's task itself."""

    def for_serving(self, task_given: bool) -> Strategy:
        """Return the method that predicts with a `task_given` or without. No example may depend on another."""
        return self

    def infer(self, learner: Learner, batch: Batch, ctx: Context) -> Outputs | None:
        """Return a test `batch`'s outputs, where they take several passes. Run those in the mode `"measure"`."""
        return None

    def place(self, learner: Learner, batch: Batch, ctx: Context) -> tuple[Learner, jax.Array, jax.Array]:
        """Before each step of a stream, return the learner, the `batch`'s task, and whether another has just ended."""
        return learner, batch.task, jnp.array(False)


class SparseGate(Strategy, extension=True):
    """A method in which a task uses only some units. A step of a built-in model then leaves out the others."""

    def open_units(self, learner: Learner, ctx: Context) -> list[jax.Array] | None:
        """Return for each site the indices of the current task's units, or None if they may change at any step."""
        raise NotImplementedError


class ScoringHead(Strategy, extension=True):
    """A method that makes its own calibrated scores. `run` neither standardises its inputs nor fits a temperature."""

    def novelty_scores(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> jax.Array:
        """Return how unlike all known classes each example of a `batch` is: minus the largest of its `outputs`."""
        return -outputs.logits.max(axis=1)


class AdamRestarter(Strategy, extension=True):
    """A method that resets weights, and wants Adam's bias correction to start again for them."""

    def steps_since_reset(self, learner: Learner, ctx: Context) -> list[Learner]:
        """Return trees of step counts that broadcast to `shared` and `heads`. For each weight the least counts."""
        raise NotImplementedError


class Reporter(Strategy, extension=True):
    """A method that adds figures of its own to the results.

    Attributes:
        charts: how the report draws what `monitor` and `describe` return.
    """

    charts: ClassVar[tuple[Chart, ...]] = ()

    def monitor(self, learner: Learner, ctx: Context) -> dict[str, jax.Array]:
        """Return small arrays to log after each epoch."""
        return {}

    def describe(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> dict[str, Any]:
        """After the last task, return arrays about the task of a test `batch` and its `outputs`."""
        return {}

    def extra_parameters(self, learner: Learner, problem: Problem) -> int:
        """Count the trained values that predicting needs for the `problem`, beyond the shared weights and the heads."""
        return 0

    def readouts(self, problem: Problem) -> dict[str, Strategy]:
        """Return other ways to predict from the same training, by name. They are tested throughout the `problem`."""
        return {}
