"""The values that pass between the trainer and a method."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from cl_jax.core.model import model_activation
from cl_jax.core.objectives import CLASSIFICATION, Objective, PerExample, is_right
from cl_jax.errors import InputError
from cl_jax.ops.trees import Params

Mode = Literal["train", "measure", "predict"]
AUGMENTATION_STREAM = 2**31 - 1  # No layer or strategy folds this into a key.


class Learner(struct.PyTreeNode):
    """Everything that training changes. Inside a hook, `own` and `state` are the strategy's alone.

    Gradients and plasticities are learners too, with only the three trained fields filled.

    Attributes:
        shared: the weights of all tasks: `"body"`, and `"head"` where the scenario has only one.
        heads: a `"kernel"` `[heads, features, outputs]` and a `"bias"`, or None where the head is shared.
        own: parameters that a strategy has the optimiser train.
        stats: the model's running statistics.
        state: what a strategy remembers.

    Examples:
        >>> import cl_jax
        >>> cl_jax.Learner(shared={"body": 1.0}, state=7).trained()
        Learner(shared={'body': 1.0}, heads=None, own=None, stats=None, state=None)
    """

    shared: Params = None
    heads: Params = None
    own: Params = None
    stats: Params = None
    state: Any = None

    def trained(self) -> "Learner":
        """Return only the fields that the optimiser sees."""
        return Learner(self.shared, self.heads, self.own)

    def with_trained(self, trained: "Learner") -> "Learner":
        """Return a copy whose weights, heads and own parameters are those of `trained`."""
        return self.replace(shared=trained.shared, heads=trained.heads, own=trained.own)

    def with_state(self, **changes: Any) -> "Learner":
        """Return a copy with the `changes` made to its state, which must be a named tuple."""
        return self.replace(state=self.state._replace(**changes))

    def all_logits(self, features: jax.Array) -> jax.Array:
        """Return every head's unmasked outputs for `features`, `[heads, examples, outputs]`."""

        def logits(head: Params) -> jax.Array:
            return jnp.matmul(features, head["kernel"], precision="highest") + head["bias"]

        if self.heads is None:
            return logits(self.shared["head"])[None]
        # The heads run one after another, so that the number of heads cannot change the rounding.
        return jax.lax.map(logits, self.heads)


class Batch(struct.PyTreeNode):
    """Examples as the network gets them.

    Attributes:
        inputs: `[examples, ...]`. `run` standardises them. Under `trainer` they are as given, and may be a pytree.
        labels: the targets: output units `[examples]`, values `[examples, outputs]`, or your objective's pytree.
        task: the batch's task, or each example's as `[examples]` where tasks are mixed.
        weight: `[examples]`, which is 1 for a real example and 0 for padding.
        axis_name: the axis that `mean` also reduces over, under `pmap`.
        originals: the inputs before augmentation, if there was any.
        token_count: what `token_mean` divides by, which under `pmap` is one device's share. By default it is the number
            of scored tokens in this batch. One number for all of a task's batches makes every token weigh the same.

    Examples:
        >>> import cl_jax, jax.numpy as jnp
        >>> weight = jnp.array([1.0, 1.0, 0.0])  # The last example is padding.
        >>> batch = cl_jax.Batch(jnp.eye(3), labels=jnp.array([1, 0, 0]), task=jnp.array(0), weight=weight)
        >>> float(batch.mean(jnp.array([2.0, 4.0, 99.0])))
        3.0
    """

    inputs: Any
    labels: Any
    task: jax.Array
    weight: jax.Array
    axis_name: str | None = struct.field(pytree_node=False, default=None)
    originals: Any = None
    token_count: Any = None

    def unaugmented(self) -> "Batch":
        """Return the batch with its inputs as they were before augmentation."""
        return self if self.originals is None else self.replace(inputs=self.originals, originals=None)

    def device_key(self, key: jax.Array) -> jax.Array:
        """Return the `key`, or under `pmap` one that differs from device to device."""
        return key if self.axis_name is None else jax.random.fold_in(key, jax.lax.axis_index(self.axis_name))

    def mean(self, values: jax.Array) -> jax.Array:
        """Return the mean of `values`, `[examples, ...]`, over the real examples on all devices, or 0 without any."""
        rows = values.reshape(values.shape[0], -1)
        # XLA runs this product thirty times faster on a CPU than a sum over the first axis.
        total = jnp.dot(self.weight, rows, precision="highest").reshape(values.shape[1:])
        count = self.weight.sum()
        if self.axis_name is not None:
            total, count = jax.lax.pmean((total, count), self.axis_name)
        return total / jnp.maximum(count, 1e-6)

    def token_mean(self, values: jax.Array) -> jax.Array:
        """Return the mean of `values`, `[examples, tokens, ...]`, over the scored tokens, whose labels are not -1."""
        is_scored = jnp.expand_dims(self.labels >= 0, range(2, values.ndim))
        sums = jnp.sum(values, axis=1, where=is_scored)
        if self.token_count is None:
            return self.mean(sums) / self.mean_length().clip(1e-6)
        mean = jnp.tensordot(self.weight, sums, axes=1, precision="highest") / self.token_count
        return mean if self.axis_name is None else jax.lax.pmean(mean, self.axis_name)

    def mean_length(self) -> jax.Array:
        """Return how many scored tokens a real example has on average."""
        return self.mean(jnp.sum(self.labels >= 0, axis=1))


class Outputs(struct.PyTreeNode):
    """What the network made of a batch.

    Attributes:
        logits: `[examples, outputs]`. Those that may not be predicted are hugely negative, or 0 if they are values.
            A model with its own output layer may return any pytree, which then stands here.
        features: `[examples, features]`, which the heads read.
        task: the task that was given, or the `[examples]` that were inferred.
        activations: one array for each activation site.
        notes: for each site, what `View.activate` returned beside the activations.
        stats: the model's running statistics after this batch.
        layer_tasks: each layer's own guess at the task, `[sites, examples]`.
        rehearsed: in the hook `loss`, the strategy's `rehearsals` with their outputs.
    """

    logits: jax.Array
    features: jax.Array
    task: jax.Array
    activations: list[jax.Array]
    notes: list[Any]
    stats: Params
    layer_tasks: jax.Array | None = None
    rehearsed: Any = None

    def mean(self, function: PerExample, batch: Batch) -> jax.Array:
        """Return the mean of `function(logits, labels)` over the `batch`, such as of `ctx.problem.objective.loss`."""
        values = jnp.asarray(function(self.logits, batch.labels))
        if values.ndim and len(values) != len(batch.weight):
            raise InputError(f"a loss or metric must give one value an example, not shape {values.shape}")
        has_token_axis = values.ndim == 2 and getattr(self.logits, "ndim", 0) == 3
        is_per_token = has_token_axis and getattr(batch.labels, "shape", ()) == values.shape
        if is_per_token and jnp.issubdtype(batch.labels.dtype, jnp.integer):
            return batch.token_mean(values)
        if values.ndim == 0:  # The function has taken the mean itself.
            values = jnp.full_like(batch.weight, values)
        return batch.mean(values).mean()

    def accuracy(self, batch: Batch) -> jax.Array:
        """Return the share of a `batch` of classes whose largest logit is the label's."""
        return self.mean(is_right, batch)


class Rehearsal(NamedTuple):
    """A batch that runs through the network with a step's own.

    Attributes:
        batch: the examples, each with its task.
        key: the key that draws its dropout.
        stored: whatever else the strategy's `loss` needs.
        outputs: the network's outputs, once it has run.
    """

    batch: Batch
    key: jax.Array
    stored: Any = None
    outputs: Any = None

    def loss(self, ctx: "Context") -> jax.Array:
        """Return the objective's mean loss on these examples."""
        return self.outputs.mean(ctx.problem.objective.loss, self.batch)


Activate = Callable[[int, jax.Array], tuple[jax.Array, Any]]


@dataclass(frozen=True)
class View:
    """How the network runs on one batch. Each strategy in turn may change it.

    Attributes:
        shared: the weights that run.
        activate: maps a site's number and its pre-activations to the activations and a note.
        gates: each holds one factor a site, `[units]` or `[examples, units]`, that multiplies the activations.
        route: maps the notes to each layer's guess at the task, and the task whose head predicts.
        inputs: what the model gets in place of the batch's.
        open_units: for each site, the indices of the only units that `activate` lets through, if it closes any.
    """

    shared: Params
    activate: Activate = lambda site, z: (model_activation(z), None)
    gates: tuple[list[jax.Array], ...] = ()
    route: Callable[[list[Any]], tuple[jax.Array, jax.Array]] | None = None
    inputs: Any = None
    open_units: list[jax.Array] | None = None

    def is_open(self, site: int, width: int, batch: Batch) -> jax.Array:
        """Return which of the `width` units of a `site` are open to any example of the `batch`."""
        is_open = jnp.ones(width, bool)
        if self.open_units is not None:
            is_open = jnp.zeros(width, bool).at[self.open_units[site]].set(True)
        for gates in self.gates:
            is_open_by_example = jnp.broadcast_to(gates[site] > 0.5, (len(batch.weight), width))
            is_open &= batch.mean(is_open_by_example) > 0
        return is_open


class Layout(NamedTuple):
    """The structure, shapes and dtypes of one example's inputs and targets, in a form that can be hashed."""

    structure: Any
    leaves: tuple[tuple[tuple[int, ...], Any], ...]

    @classmethod
    def of(cls, inputs: Any, targets: Any) -> "Layout":
        leaves, structure = jax.tree.flatten((inputs, targets))
        shapes_and_dtypes = [(leaf.shape[1:], jax.dtypes.canonicalize_dtype(leaf.dtype)) for leaf in leaves]
        return cls(structure, tuple(shapes_and_dtypes))


@dataclass(frozen=True)
class Problem:
    """What is known before training. It holds no arrays, so code may branch on it.

    Attributes:
        scenario: `"task"`, `"domain"` or `"class"`.
        tasks: the capacity, which is how many tasks the state has a place for. It grows as tasks begin.
        outputs: the width of a head, or 0 if the model has its own output layer.
        input_shape: the shape of one example, or of its first array if it has several.
        batch_size: the examples of one step, on all devices together.
        sites: one example's shape at each activation site.
        gated: whether the body runs differently for each task.
        epochs: the most epochs that a task gets. Only `plan` is told of them.
        objective: the loss, likelihood and metric.
        own_model: whether the model is any but the built-in MLP or AlexNet.
        stream: whether examples come with no task. The task is then always 0, and has all outputs.
        augment: maps a key and one training example to another, or is None.
        adaptive: whether the optimiser may scale each weight's step differently. It is false only for known SGD.
        per_position: whether the heads read each position of the features, `[examples, ..., features]`.
    """

    scenario: str
    tasks: int
    outputs: int
    input_shape: tuple[int, ...]
    batch_size: int
    sites: tuple[tuple[int, ...], ...] = ()
    gated: bool = False
    epochs: int = 0
    objective: Objective = CLASSIFICATION
    _layout: Layout | None = None
    own_model: bool = False
    stream: bool = False
    augment: Callable[[jax.Array, Any], Any] | None = None
    _init: str = "xavier"
    adaptive: bool = True
    per_position: bool = False

    @property
    def heads(self) -> int:
        """The number of heads in the state: the capacity in the `task` scenario, and otherwise 1."""
        return self.tasks if self.scenario == "task" else 1

    @property
    def target_width(self) -> int:
        """The values in one example's targets if the head's width decides that, and otherwise 0."""
        return 0 if self.per_position else self.outputs

    @property
    def contexts(self) -> int:
        """The number of ways in which the body can run: the capacity if it is gated, and otherwise 1."""
        return self.tasks if self.gated else 1

    def blank_batch(self) -> Batch:
        """Return a batch of one example of zeros, from which to take shapes."""
        layout = self._layout or Layout.of(jnp.zeros((1, *self.input_shape)), jnp.zeros(1, int))
        zeros = [jnp.zeros((1, *shape), dtype) for shape, dtype in layout.leaves]
        inputs, targets = jax.tree.unflatten(layout.structure, zeros)
        return Batch(inputs, targets, jnp.int32(0), jnp.ones(1))


@dataclass(frozen=True)
class Context:
    """The point that training has reached, and the means to run the network.

    Attributes:
        problem: all that is static.
        task: the task that is being learned, or the last one learned.
        key: this strategy's own random key, which is new at each step.
        mode: in `"train"` dropout is on; in `"measure"` it is off; `"predict"` is for test data.
        stage: the name of the `Fit`, or the strategy and function of another stage.
        progress: a number that rises from 0 at an epoch's first batch to 1 at its last.
        classes: `[tasks, outputs]`, true at the outputs that each task uses.
        forward: `(batch, *, mode, key, activate, **replaced) -> Outputs`, as all the combined strategies see it.
            `activate` replaces the view's, and the other keywords replace fields of the learner.
        initial: maps an index to untrained `shared` and `heads`; 0 gives those that the run began with.
        ended: in the mode `"predict"`, whether all stages of `task` have run. `trainer` may predict before that.
        model: the model that `forward` runs.
        batch: in the hook `rehearsals`, the step's own batch.
    """

    problem: Problem
    task: jax.Array
    key: jax.Array
    mode: Mode
    stage: str
    progress: jax.Array
    classes: jax.Array
    forward: Callable[..., Outputs]
    initial: Callable[[int | jax.Array], Learner]
    ended: jax.Array | bool = True
    model: Any = None
    batch: Batch | None = None

    def augmented(self, batch: Batch, key: jax.Array) -> Batch:
        """Return the `batch` changed at random by `key`. Outside training, or with no augmentation, it is unchanged."""
        if self.problem.augment is None or self.mode != "train":
            return batch
        keys = jax.random.split(jax.random.fold_in(key, AUGMENTATION_STREAM), len(batch.weight))
        augmented = jax.vmap(self.problem.augment)(keys, batch.inputs)
        return batch.replace(inputs=augmented, originals=batch.inputs)

    def outputs_through(self, task: jax.Array) -> jax.Array:
        """Return `[heads, outputs]`, true at the outputs that the tasks up to `task` use."""
        used = self.classes & (jnp.arange(self.problem.tasks) <= task)[:, None]
        return used if self.problem.scenario == "task" else used.any(axis=0, keepdims=True)
