"""A model with its heads, run as a method sees it."""

import dataclasses
import math
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from cl_jax.core.composition import Combination
from cl_jax.core.extensions import TaskFinder
from cl_jax.core.model import AdapterModel, Model, sites_running
from cl_jax.core.objectives import LANGUAGE, OBJECTIVES, blank_targets
from cl_jax.core.values import Activate, Batch, Context, Layout, Learner, Mode, Outputs, Problem
from cl_jax.errors import InputError
from cl_jax.models.stack import Stack, within_pytorch_bound
from cl_jax.ops.trees import Params, tree_row
from cl_jax.training.state import StepInfo

MAX_PARAMETERS = 2e9


@dataclasses.dataclass(frozen=True)
class Network:
    """A model with its heads, for one problem. It holds no arrays, and is static under `jit`."""

    model: Model
    problem: Problem
    features: int
    has_stats: bool

    @property
    def activations(self) -> int:
        """The rough number of values that one example makes, from which the size of a dispatch is chosen."""
        at_sites = sum(math.prod(shape) for shape in self.problem.sites)
        # A model that marks no activation sites is taken to have 50 layers as wide as its inputs or its features.
        return at_sites or 50 * max(self.features, math.prod(self.problem.input_shape))

    def initial(self, info: StepInfo, index: int | jax.Array) -> Learner:
        """Return untrained weights. Training starts from those of `index` 0, and each other index gives new ones."""
        body_key, head_key = jax.random.split(jax.random.fold_in(info.seed, index))
        body, stats = self.model.init(body_key, self.problem.blank_batch().inputs)
        outputs = self.problem.outputs
        if not outputs:
            return Learner({"body": body}, stats=stats)
        class_counts = jnp.sum(info.classes, axis=1)
        like_pytorch = self.problem._init == "pytorch"
        if like_pytorch and isinstance(self.model, Stack):
            body = {name: layer | {"kernel": within_pytorch_bound(layer["kernel"])} for name, layer in body.items()}

        def head(task: jax.Array) -> Params:
            # Each output has its own key, so adding tasks or classes leaves the others alone.
            keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(head_key, task), jnp.arange(outputs))
            uniform = jax.vmap(lambda key: jax.random.uniform(key, (self.features,), minval=-1), out_axes=1)(keys)
            bound = self.features**-0.5 if like_pytorch else jnp.sqrt(6 / (self.features + class_counts[task]))
            return {"kernel": uniform * bound, "bias": jnp.zeros(outputs)}

        if self.problem.scenario == "task":
            return Learner({"body": body}, jax.vmap(head)(jnp.arange(self.problem.heads)), stats=stats)
        return Learner({"body": body, "head": head(jnp.int32(0))}, stats=stats)

    def context(
        self,
        method: Combination,
        learner: Learner,
        info: StepInfo,
        mode: Mode,
        stage: str = "",
        freeze_stats: bool = False,
        hold_stats: bool = False,
    ) -> Context:
        """Return what a method's hooks are given, with the function that runs this network.

        `freeze_stats` runs the model in evaluation mode. `hold_stats` only keeps its running statistics as they are.
        """

        def forward(
            batch: Batch, *, mode: Mode = mode, key: Any = None, activate: Any = None, **fields: Any
        ) -> Outputs:
            inner_ctx = dataclasses.replace(ctx, mode=mode, key=ctx.key if key is None else key)
            changed = learner.replace(**fields)
            if mode == "predict" and not activate:
                # A method may predict in a way of its own, such as by trying each task in turn.
                infer_ctx = dataclasses.replace(inner_ctx, forward=partial(forward, **fields))
                if inferred := method.infer(changed, batch, infer_ctx):
                    return inferred
            train = mode == "train" and not freeze_stats
            return self._forward(method, changed, batch, inner_ctx, train, hold_stats, activate)

        ctx = Context(
            self.problem,
            info.task,
            info.key,
            mode,
            stage,
            info.progress,
            info.classes,
            forward,
            lambda index: self.initial(info, index),
            info.ended,
            self.model,
        )
        return ctx

    def _forward(
        self,
        method: Combination,
        learner: Learner,
        batch: Batch,
        ctx: Context,
        train: bool,
        hold_stats: bool,
        activate: Activate | None,
    ) -> Outputs:
        """Run the body as the method's view shows it, and then the head."""
        view = method.view(learner, batch, ctx)
        activations: list[jax.Array] = []
        notes: list[Any] = []

        def site(preactivation: jax.Array) -> jax.Array:
            number = len(activations)
            activation, note = (activate or view.activate)(number, preactivation)
            for gates in view.gates:
                gate = gates[number]
                spatial_axes = [1] * (activation.ndim - 2)
                activation *= gate.reshape(-1, *spatial_axes, gate.shape[-1])
            activations.append(activation)
            notes.append(note)
            return activation

        key = batch.device_key(ctx.key)
        inputs = batch.inputs if view.inputs is None else view.inputs
        with sites_running(site, hold_stats):
            features, stats = self.model.apply(view.shared["body"], learner.stats, inputs, batch.weight, key, train)
        if isinstance(self.model, AdapterModel):
            logits = jax.tree.map(partial(self.model.logits, view.shared["body"], learner.stats), features)
            return Outputs(logits, features, batch.task, activations, notes, stats)
        if not self.problem.outputs:
            logits = jax.tree.map(_in_float32, features)
            return Outputs(logits, logits, batch.task, activations, notes, stats)
        if not self.problem.per_position:
            features = features.reshape(features.shape[0], -1)
        features = features.astype(jnp.float32)

        layer_tasks, task = view.route(notes) if view.route else (None, batch.task)
        if learner.heads is None:
            head = view.shared["head"]
            allowed = ctx.classes[task] if view.route else ctx.outputs_through(ctx.task)[0]
        else:
            # A step that needs no old head is handed only the current one.
            has_all_heads = len(learner.heads["bias"]) > 1
            head = tree_row(learner.heads, task if has_all_heads else 0)
            allowed = ctx.classes[task]
        logits = self.head_outputs(head, features, allowed, ctx.mode)
        return Outputs(logits, features, task, activations, notes, stats, layer_tasks)

    def head_outputs(self, head: Params, features: jax.Array, allowed: jax.Array, mode: Mode) -> jax.Array:
        """Return the outputs of one head or of each example's, with only the `allowed` ones in use."""
        logits = self.masked(_apply_head(head, features), allowed)
        if self.problem.objective == LANGUAGE and mode != "predict":  # The loss takes all positions as one sequence.
            return logits.reshape(len(logits), -1, logits.shape[-1])
        return logits

    def masked(self, logits: jax.Array, allowed: jax.Array) -> jax.Array:
        return jnp.where(_at_each_position(allowed, logits), logits, self.problem.objective._absent)


def _in_float32(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float32) if jnp.issubdtype(array.dtype, jnp.floating) else array


def _at_each_position(values: jax.Array, logits: jax.Array) -> jax.Array:
    """Reshape `[outputs]` or `[examples, outputs]` so that it broadcasts against `[examples, ..., outputs]`."""
    return jnp.expand_dims(values, range(1, logits.ndim - 1)) if values.ndim == 2 else values


def _apply_head(head: Params, features: jax.Array) -> jax.Array:
    """Return the outputs of one head, or of a head for each example."""
    kernel = head["kernel"]
    # A closed-form head's scores pass through this product, and an accelerator's default would round them.
    with jax.default_matmul_precision("highest"):
        product = features @ kernel if kernel.ndim == 2 else jnp.einsum("b...f,bfc->b...c", features, kernel)
    return product + _at_each_position(head["bias"], product)


def with_shapes(problem: Problem, capacity: int, inputs: Any, targets: Any, batch_size: int) -> Problem:
    """Return the problem for a capacity and a batch's shapes. Without `inputs`, it must have its shapes already."""
    if inputs is None:
        if not problem._layout:
            raise InputError("the trainer needs a batch here, to learn the shapes of the inputs")
        return dataclasses.replace(problem, tasks=capacity)
    layout = Layout.of(inputs, blank_targets(problem.objective, problem.target_width) or targets)
    shape = layout.leaves[0][0]
    return dataclasses.replace(problem, tasks=capacity, input_shape=shape, batch_size=batch_size, _layout=layout)


def check_model(method: Combination, model: Model) -> None:
    """Refuse a model that the method cannot work with."""
    for part in method.parts:
        if part.needs_layers and not isinstance(model, Stack):
            raise InputError(
                f"{part.name} must know the layers, so it needs a built-in model, but no ResNet. Or use packnet"
            )


def make_network(model: Model, method: Combination, problem: Problem) -> Network:
    """Return the network that the method makes of a model, for a problem that has its shapes."""
    gated = any(part.needs_task or isinstance(part, TaskFinder) for part in method.parts)
    problem = dataclasses.replace(problem, gated=gated, own_model=not isinstance(model, Stack))
    network = _traced(method.architecture(model, problem), problem)
    for part in method.parts:
        if part.needs_sites and not network.problem.sites:
            raise InputError(
                f"{part.name} needs a model that calls cl_jax.activation in place of ReLU. Or use ewc or si"
            )
    return network


@lru_cache(256)
def _traced(model: Model, problem: Problem) -> Network:
    """Trace the model once, to learn its activation sites and its number of features."""
    if isinstance(model, AdapterModel):
        return Network(model, problem, 0, False)
    sites = []

    def site(preactivation: jax.Array) -> jax.Array:
        sites.append(preactivation.shape[1:])
        return preactivation

    def trace() -> tuple[jax.Array, Params, Params]:
        inputs = problem.blank_batch().inputs
        params, stats = model.init(jax.random.key(0), inputs)
        with sites_running(site):
            features, _ = model.apply(params, stats, inputs, jnp.ones(1), jax.random.key(0), False)
        return features, params, stats

    features, params, stats = jax.eval_shape(trace)
    if not hasattr(features, "shape"):
        _check_takes_any_outputs(problem)
    elif problem.per_position and features.ndim < 3:
        raise InputError(f"per_position needs features [examples, ..., features], not {features.ndim} axes")
    size = sum(leaf.size for leaf in jax.tree.leaves(params))
    if size > MAX_PARAMETERS:
        raise InputError(
            f"the model has {size:.2g} parameters; the limit is {MAX_PARAMETERS:.0e}. "
            "Lower model.widths, or data.image_size"
        )
    has_stats = bool(jax.tree.leaves(stats))
    width = features.shape[-1] if problem.per_position else sum(leaf.size for leaf in jax.tree.leaves(features))
    return Network(model, dataclasses.replace(problem, sites=tuple(sites)), width, has_stats)


def _check_takes_any_outputs(problem: Problem) -> None:
    """Refuse a model that returns a pytree, unless only the user's own functions read it."""
    if problem.outputs or problem.objective in OBJECTIVES.values():
        raise InputError(
            "the model must return one array of features, [examples, ...]. For any other pytree, give trainer your own "
            "Objective and no outputs="
        )
    if isinstance(problem.objective.likelihood, str):
        raise InputError("the model returns a pytree, so the objective's likelihood must be a function of that")
