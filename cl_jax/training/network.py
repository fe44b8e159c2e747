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
from cl_jax.core.objectives import blank_targets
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
        return sum(map(math.prod, self.problem.sites)) or 50 * max(self.features, math.prod(self.problem.input_shape))

    def initial(self, info: StepInfo, index: int | jax.Array) -> Learner:
        body_key, head_key = jax.random.split(jax.random.fold_in(info.seed, index))
        body, stats = self.model.init(body_key, self.problem.blank_batch().inputs)
        if not self.problem.outputs:
            return Learner({"body": body}, stats=stats)
        classes, small = jnp.sum(info.classes, axis=1), self.problem._init == "pytorch"
        if small and isinstance(self.model, Stack):
            body = {name: layer | {"kernel": within_pytorch_bound(layer["kernel"])} for name, layer in body.items()}

        def head(task: jax.Array) -> Params:
            """Each output has its own key, so adding tasks or classes leaves the others alone."""
            keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(head_key, task), jnp.arange(outputs))
            uniform = jax.vmap(lambda key: jax.random.uniform(key, (self.features,), minval=-1), out_axes=1)(keys)
            bound = self.features**-0.5 if small else jnp.sqrt(6 / (self.features + classes[task]))
            return {"kernel": uniform * bound, "bias": jnp.zeros(outputs)}

        outputs = self.problem.outputs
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
        def forward(
            batch: Batch, *, mode: Mode = mode, key: Any = None, activate: Any = None, **fields: Any
        ) -> Outputs:
            inner = dataclasses.replace(ctx, mode=mode, key=ctx.key if key is None else key)
            changed, train = learner.replace(**fields), mode == "train" and not freeze_stats
            passes = dataclasses.replace(inner, forward=partial(forward, **fields))
            inferred = method.infer(changed, batch, passes) if mode == "predict" and not activate else None
            return inferred or self._forward(method, changed, batch, inner, train, hold_stats, activate)

        place = (info.task, info.key, mode, stage, info.progress, info.classes)
        ctx = Context(self.problem, *place, forward, lambda index: self.initial(info, index), info.ended, self.model)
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
        view = method.view(learner, batch, ctx)
        activations, notes = list[jax.Array](), list[Any]()

        def site(z: jax.Array) -> jax.Array:
            h, note = (activate or view.activate)(len(notes), z)
            for gates in view.gates:
                gate = gates[len(notes)]
                h *= gate.reshape(-1, *[1] * (h.ndim - 2), gate.shape[-1])
            activations.append(h)
            notes.append(note)
            return h

        key = batch.device_key(ctx.key)
        inputs = batch.inputs if view.inputs is None else view.inputs
        with sites_running(site, hold_stats):
            features, stats = self.model.apply(view.shared["body"], learner.stats, inputs, batch.weight, key, train)
        if not self.problem.outputs:
            logits = jax.tree.map(lambda own: own.astype(jnp.float32), features)
            return Outputs(logits, logits, batch.task, activations, notes, stats)
        features = features.reshape(features.shape[0], -1).astype(jnp.float32)
        layer_tasks, task = view.route(notes) if view.route else (None, batch.task)
        if learner.heads is None:
            head = view.shared["head"]
            allowed = ctx.classes[task] if view.route else ctx.outputs_through(ctx.task)[0]
        else:  # A step that needs no old head is handed only the current one.
            head, allowed = tree_row(learner.heads, task if len(learner.heads["bias"]) > 1 else 0), ctx.classes[task]
        # A closed-form head's scores pass through this product, and an accelerator's default would round them.
        with jax.default_matmul_precision("highest"):
            kernel = head["kernel"]
            product = features @ kernel if kernel.ndim == 2 else jnp.einsum("bf,bfc->bc", features, kernel)
        logits = jnp.where(allowed, product + head["bias"], self.problem.objective._absent)
        return Outputs(logits, features, task, activations, notes, stats, layer_tasks)


def with_shapes(problem: Problem, capacity: int, inputs: Any, targets: Any, batch_size: int) -> Problem:
    """Without `inputs`, the problem must have its shapes already."""
    if inputs is None:
        if not problem._layout:
            raise InputError("the trainer needs a batch here, to learn the shapes of the inputs")
        return dataclasses.replace(problem, tasks=capacity)
    layout = Layout.of(inputs, blank_targets(problem.objective, problem.outputs) or targets)
    shape = layout.leaves[0][0]
    return dataclasses.replace(problem, tasks=capacity, input_shape=shape, batch_size=batch_size, _layout=layout)


def check_model(method: Combination, model: Model) -> None:
    for part in (part for part in method.parts if part.needs_layers and not isinstance(model, Stack)):
        raise InputError(
            f"{part.name} must know the layers, so it needs a built-in model, but no ResNet. Or use packnet"
        )


def make_network(model: Model, method: Combination, problem: Problem) -> Network:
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

    def site(z: jax.Array) -> jax.Array:
        sites.append(z.shape[1:])
        return z

    def trace() -> tuple[jax.Array, Params, Params]:
        inputs = problem.blank_batch().inputs
        params, stats = model.init(jax.random.key(0), inputs)
        with sites_running(site):
            return model.apply(params, stats, inputs, jnp.ones(1), jax.random.key(0), False)[0], params, stats

    features, params, stats = jax.eval_shape(trace)
    if not hasattr(features, "shape"):
        raise InputError("the model must return one array of features, [examples, ...]")
    if (size := sum(leaf.size for leaf in jax.tree.leaves(params))) > MAX_PARAMETERS:
        raise InputError(
            f"the model has {size:.2g} parameters; the limit is {MAX_PARAMETERS:.0e}. "
            "Lower model.widths, or data.image_size"
        )
    return Network(model, dataclasses.replace(problem, sites=tuple(sites)), features.size, bool(jax.tree.leaves(stats)))
