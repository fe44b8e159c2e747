"""A model with its heads, run as a method sees it."""

import dataclasses
import math
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.core.composition import Method
from cl_jax.core.model import Model, sites_running
from cl_jax.core.values import Batch, Context, Learner, Mode, Outputs, Problem
from cl_jax.engine.batches import Tables
from cl_jax.engine.devices import Devices
from cl_jax.errors import InputError
from cl_jax.ops.trees import Params, tree_row

MAX_PARAMETERS = 2e9


class Clock(NamedTuple):
    """The traced part of the cursor. Keys are raw words, made on the host."""

    seed: Any  # the run's own key, from which initial weights come
    key: Any
    task: Any
    progress: Any

    @classmethod
    def at(cls, seed: int, task: int, *position: int) -> "Clock":
        run_key, key = (
            np.random.SeedSequence(seed, spawn_key=path).generate_state(2) for path in ((), (task, *position))
        )
        return cls(run_key, key, np.int32(task), np.float32(1))


@dataclasses.dataclass(frozen=True)
class Network:
    """Static under `jit`."""

    model: Model
    problem: Problem
    features: int
    devices: Devices

    @property
    def activations(self) -> int:
        """Roughly how many values one example makes."""
        return sum(map(math.prod, self.problem.sites)) or 50 * max(self.features, math.prod(self.problem.input_shape))

    def initial(self, tables: Tables, seed: jax.Array, index: int | jax.Array) -> Learner:
        body_key, head_key = jax.random.split(jax.random.fold_in(_wrap(seed), index))
        body, stats = self.model.init(body_key, jnp.zeros((1, *self.problem.input_shape), self.problem.input_dtype))
        classes = (tables.class_ids >= 0).sum(axis=1)

        def head(task: jax.Array) -> Params:
            """Xavier uniform. Each output has its own key, so adding tasks or classes leaves the others alone."""
            keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(head_key, task), jnp.arange(outputs))
            uniform = jax.vmap(lambda key: jax.random.uniform(key, (self.features,), minval=-1), out_axes=1)(keys)
            return {"kernel": uniform * jnp.sqrt(6 / (self.features + classes[task])), "bias": jnp.zeros(outputs)}

        outputs = self.problem.outputs
        if self.problem.scenario == "task":
            return Learner({"body": body}, jax.vmap(head)(jnp.arange(self.problem.tasks)), stats=stats)
        return Learner({"body": body, "head": head(jnp.int32(0))}, stats=stats)

    def context(
        self,
        method: Method,
        learner: Learner,
        tables: Tables,
        clock: Clock,
        mode: Mode,
        stage: str = "",
        freeze_stats: bool = False,
        hold_stats: bool = False,
    ) -> Context:
        def forward(batch: Batch, *, mode: Mode = mode, key: jax.Array | None = None, **replaced: Any) -> Outputs:
            inner = dataclasses.replace(ctx, mode=mode, key=ctx.key if key is None else key)
            return self._forward(
                method, learner.replace(**replaced), batch, inner, mode == "train" and not freeze_stats, hold_stats
            )

        def initial(index: int | jax.Array) -> Learner:
            return self.initial(tables, clock.seed, index)

        classes = tables.class_ids >= 0
        ctx = Context(
            self.problem, clock.task, _wrap(clock.key), mode, stage, clock.progress, classes, forward, initial
        )
        return ctx

    def _forward(
        self, method: Method, learner: Learner, batch: Batch, ctx: Context, train: bool, hold_stats: bool
    ) -> Outputs:
        view = method.view(learner, batch, ctx)
        activations, notes = list[jax.Array](), list[Any]()

        def site(z: jax.Array) -> jax.Array:
            h, note = view.activate(len(notes), z)
            for gates in view.gates:
                gate = gates[len(notes)]
                h *= gate.reshape(-1, *[1] * (h.ndim - 2), gate.shape[-1])
            activations.append(h)
            notes.append(note)
            return h

        key = ctx.key if batch.axis_name is None else jax.random.fold_in(ctx.key, jax.lax.axis_index(batch.axis_name))
        with sites_running(site, hold_stats):
            features, stats = self.model.apply(
                view.shared["body"], learner.stats, batch.inputs, batch.weight, key, train
            )
        features = features.reshape(features.shape[0], -1).astype(jnp.float32)
        layer_tasks, task = view.route(notes) if view.route else (None, batch.task)
        if learner.heads is None:
            head = view.shared["head"]
            allowed = ctx.classes[task] if view.route else ctx.outputs_through(ctx.task)[0]
        else:  # a step that needs no old head is handed only the current one
            head, allowed = tree_row(learner.heads, task if len(learner.heads["bias"]) > 1 else 0), ctx.classes[task]
        product = (
            features @ head["kernel"]
            if head["kernel"].ndim == 2
            else jnp.einsum("bf,bfc->bc", features, head["kernel"])
        )
        logits = jnp.where(allowed, product + head["bias"], jnp.finfo(jnp.float32).min)
        return Outputs(logits, features, task, activations, notes, stats, layer_tasks)


@cache
def make_network(model: Model, problem: Problem, devices: Devices) -> Network:
    """Traces the model once, to learn its activation sites and its number of features."""
    sites = []

    def site(z: jax.Array) -> jax.Array:
        sites.append(z.shape[1:])
        return z

    def trace(inputs: jax.Array) -> tuple[jax.Array, Params]:
        params, stats = model.init(jax.random.key(0), inputs)
        with sites_running(site):
            return model.apply(params, stats, inputs, jnp.ones(1), jax.random.key(0), False)[0], params

    features, params = jax.eval_shape(trace, jax.ShapeDtypeStruct((1, *problem.input_shape), problem.input_dtype))
    if not hasattr(features, "shape"):
        raise InputError("the model must return one array of features, [examples, ...]")
    if (size := sum(leaf.size for leaf in jax.tree.leaves(params))) > MAX_PARAMETERS:
        raise InputError(
            f"the model has {size:.2g} parameters; the limit is {MAX_PARAMETERS:.0e}. "
            "Lower model.widths, or data.image_size"
        )
    return Network(model, dataclasses.replace(problem, sites=tuple(sites)), features.size, devices)


def _wrap(words: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")
