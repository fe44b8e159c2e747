"""The values that pass between the engine and a strategy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import struct

from cl_jax.ops.trees import Params

Mode = Literal["train", "measure", "predict"]


class Learner(struct.PyTreeNode):
    """Everything that training changes. Inside a hook, `own` and `state` are the strategy's alone.

    Gradients and plasticities are learners too, with only the three trained fields filled.
    """

    shared: Params = None  # the weights of all tasks: "body", and "head" where the scenario has only one
    heads: Params = None  # one head per task, stacked; None where the head is shared
    own: Params = None  # parameters that a strategy has the optimiser train
    stats: Params = None  # the model's running statistics
    state: Any = None  # what a strategy remembers

    def trained(self) -> "Learner":
        return Learner(self.shared, self.heads, self.own)

    def with_trained(self, trained: "Learner") -> "Learner":
        return self.replace(shared=trained.shared, heads=trained.heads, own=trained.own)

    def with_state(self, **changes: Any) -> "Learner":
        """For a state that is a named tuple."""
        return self.replace(state=self.state._replace(**changes))

    def all_logits(self, features: jax.Array) -> jax.Array:
        """Every head's unmasked outputs, `[heads, examples, outputs]`."""
        if self.heads is None:
            return (features @ self.shared["head"]["kernel"] + self.shared["head"]["bias"])[None]
        # Head after head, so that the number of heads cannot change the rounding.
        return jax.lax.map(lambda head: features @ head["kernel"] + head["bias"], self.heads)


class Batch(struct.PyTreeNode):
    inputs: jax.Array  # normalised
    labels: jax.Array  # output units
    task: jax.Array  # one for the batch, or one per example where tasks are mixed
    weight: jax.Array  # 1, or 0 for padding
    axis_name: str | None = struct.field(pytree_node=False, default=None)  # under pmap

    def mean(self, values: jax.Array) -> jax.Array:
        """The mean over the real examples, on all devices; 0 if there are none."""
        # As a product, which XLA runs thirty times faster on a CPU than a sum over the first axis.
        total = jnp.dot(self.weight, values.reshape(values.shape[0], -1), precision="highest").reshape(values.shape[1:])
        count = self.weight.sum()
        if self.axis_name is not None:
            total, count = jax.lax.pmean((total, count), self.axis_name)
        return total / jnp.maximum(count, 1e-6)


class Outputs(struct.PyTreeNode):
    logits: jax.Array  # outputs that may not be predicted are hugely negative
    features: jax.Array  # what the heads read
    task: jax.Array  # the task that was given, or the ones that were inferred
    activations: list[jax.Array]  # per activation site
    notes: list[Any]  # per activation site, what `View.activate` returned beside the activations
    stats: Params
    layer_tasks: jax.Array | None = None  # [sites, examples]: each layer's own guess at the task

    def cross_entropy(self, batch: Batch) -> jax.Array:
        return -batch.mean(jnp.take_along_axis(jax.nn.log_softmax(self.logits), batch.labels[:, None], 1)[:, 0])

    def accuracy(self, batch: Batch) -> jax.Array:
        return batch.mean(self.logits.argmax(-1) == batch.labels)


@dataclass(frozen=True)
class View:
    """How the network runs on one batch. Each strategy in turn may change it."""

    shared: Params
    # (site, pre-activations) -> (activations, note)
    activate: Callable[[int, jax.Array], tuple[jax.Array, Any]] = lambda site, z: (jax.nn.relu(z), None)
    # Each holds one factor per site, [units] or [examples, units], that multiplies the activations.
    gates: tuple[list[jax.Array], ...] = ()
    # notes -> (each layer's guess at the task, the task whose head predicts)
    route: Callable[[list[Any]], tuple[jax.Array, jax.Array]] | None = None


@dataclass(frozen=True)
class Problem:
    """What is known before training. It holds no arrays, so code may branch on it."""

    scenario: str
    tasks: int
    outputs: int  # the width of a head
    input_shape: tuple[int, ...]
    batch_size: int
    sites: tuple[tuple[int, ...], ...] = ()  # one example's shape at each activation site
    input_dtype: str = "float32"  # int32 for token ids
    gated: bool = False  # whether the body runs differently for each task
    epochs: int = 0  # the most that a task gets; only `plan` is told


@dataclass(frozen=True)
class Context:
    """Where training stands, and the means to run the network."""

    problem: Problem
    task: jax.Array  # the task being learned, or the last one learned
    key: jax.Array
    mode: Mode  # train: dropout is on; measure: it is off; predict: the task is over as well
    stage: str
    progress: jax.Array  # 0 at an epoch's first batch, 1 at its last
    classes: jax.Array  # [tasks, outputs]: the outputs that each task uses
    # (batch, *, mode, key, **learner fields to replace) -> Outputs, as all the combined strategies see it
    forward: Callable[..., Outputs]
    # (index) -> untrained `shared` and `heads`; index 0 gives those that the run began with
    initial: Callable[[int | jax.Array], Learner]

    def outputs_through(self, task: jax.Array) -> jax.Array:
        """The outputs that tasks up to `task` use, `[heads, outputs]`."""
        used = self.classes & (jnp.arange(self.problem.tasks) <= task)[:, None]
        return used if self.problem.scenario == "task" else used.any(axis=0, keepdims=True)
