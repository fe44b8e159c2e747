"""Running users' Flax modules as models. A module returns features, and the trainer adds the heads."""

import dataclasses
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

from cl_jax.config.code import imported, makes_model, parameters
from cl_jax.core.model import Model, statistics_held
from cl_jax.errors import InputError
from cl_jax.models.resnet import ResNet
from cl_jax.models.stack import Stack
from cl_jax.ops.trees import Params

# NNX cannot intercept a layer's call as Linen can, so its batch norm finds the examples' weights here.
_example_weights: ContextVar[jax.Array] = ContextVar("example_weights")


def adapt(module: Any) -> Model:
    """Return a built-in network or a Flax module as a model. A bound Linen module starts from its variables."""
    if isinstance(module, Stack | ResNet):
        return module
    if isinstance(module, nn.Module):
        return LinenModel(*module.unbind()) if module.scope else LinenModel(module, None)
    if isinstance(module, nnx.Module):
        return NnxModel(module)
    raise InputError(f"model must be an instance of a Flax Linen or NNX module, not {module!r}")


@cache
def named_model(name: str, **fields: Any) -> Model:
    """Return the model that `name` imports: a module, or a class or function that makes one.

    An NNX module gets its `rngs` from the run's seed.
    """
    maker = imported(name)
    if not makes_model(maker):
        return adapt(maker)
    if "rngs" not in parameters(maker):
        return adapt(maker(**fields))
    return NnxModel(maker(**fields, rngs=nnx.Rngs(0)), lambda key: maker(**fields, rngs=nnx.Rngs(key)))


def describe(module: Any) -> str:
    """Return a Linen module's class and fields, or an NNX module's class alone, since its fields are its weights."""
    if isinstance(module, Stack):
        return f"Stack{[dataclasses.astuple(layer) for layer in module.layers]}"
    if isinstance(module, ResNet):
        return repr(module)
    fields = dataclasses.fields(module) if isinstance(module, nn.Module) else ()
    arguments = []
    for field in fields:
        if field.name in ("parent", "name"):
            continue
        value = getattr(module, field.name)
        if isinstance(value, int | float | str):
            arguments.append(f"{field.name}={value!r}")
    return f"{type(module).__name__}({', '.join(arguments)})"


class _FlaxModel:
    @property
    def runs_in_loops(self) -> bool:
        return jax.default_backend() != "cpu"  # The module may have convolutions, which a CPU runs slowly in a loop.


@dataclasses.dataclass(eq=False)
class LinenModel(_FlaxModel):
    """A Linen module as a model."""

    module: nn.Module
    pretrained: Any  # The model starts from these variables, unless they are None.

    def init(self, key: jax.Array, inputs: jax.Array) -> tuple[Params, Params]:
        variables = dict(self.pretrained or self.module.init(key, inputs, **_mode_flags(self.module, False)))
        params = variables.pop("params", {})
        return params, variables

    def with_variables(self, params: Params, stats: Params) -> nn.Module:
        """Return the user's module, bound to these weights and statistics."""
        return self.module.bind({"params": params, **stats})

    def apply(
        self, params: Params, stats: Params, inputs: jax.Array, weight: jax.Array, key: jax.Array, train: bool
    ) -> tuple[jax.Array, Params]:
        def ignore_padding(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if isinstance(context.module, nn.BatchNorm) and context.method_name == "__call__":
                if statistics_held():  # Linen refuses to get the flag both as a field and as an argument.
                    object.__setattr__(context.module, "use_running_average", None)
                args, kwargs = _batch_norm_arguments(weight, *args, **kwargs)
            return method(*args, **kwargs)

        with nn.intercept_methods(ignore_padding):
            features, changed = self.module.apply(
                {"params": params, **stats},
                inputs,
                rngs={"params": key, "dropout": key},  # Linen takes any stream that it lacks from "params".
                mutable=list(stats),
                **_mode_flags(self.module, train),
            )
        if train:
            stats = _updated(stats, changed)
        return features, stats


class NnxModel(_FlaxModel):
    """An NNX module as a model. It starts from a copy of the module's weights, unless it can `make` one from a key."""

    def __init__(self, module: nnx.Module, make: Callable[[jax.Array], nnx.Module] | None = None) -> None:
        self._make = make
        self._users_graph = nnx.graphdef(module)
        module = nnx.clone(module)
        for _, layer in nnx.iter_graph(module):
            if type(layer) is nnx.BatchNorm:
                object.__setattr__(layer, "__class__", _PaddedBatchNorm)
        self._frozen = _frozen_layers(module)
        self._graph, self._params, self._streams, self._stats = _split(module)

    def init(self, key: jax.Array, inputs: jax.Array) -> tuple[Params, Params]:
        params = self._params
        if self._make:
            _, params, _, _ = _split(self._make(key))
        return nnx.to_pure_dict(params), nnx.to_pure_dict(self._stats)

    def with_variables(self, params: Params, stats: Params) -> nnx.Module:
        """Return a copy of the user's module that holds these weights and statistics."""
        param_state = _refill(self._params, params)
        stats_state = _refill(self._stats, stats)
        return nnx.merge(self._users_graph, param_state, self._streams, stats_state, copy=True)

    def apply(
        self, params: Params, stats: Params, inputs: jax.Array, weight: jax.Array, key: jax.Array, train: bool
    ) -> tuple[jax.Array, Params]:
        streams = _reseeded(self._streams, key)
        module = nnx.merge(self._graph, _refill(self._params, params), streams, _refill(self._stats, stats))
        if train:
            module.train()
        else:
            module.eval()
        for path, layer in nnx.iter_graph(module):
            for flag in self._frozen.get(path, ()):
                setattr(layer, flag, True)
        token = _example_weights.set(weight)
        try:
            # Flax warns of `sow` outside a capture. This one asks for no kind of variable, so it keeps nothing.
            features: Any = nnx.capture(module)(inputs, **_mode_flags(module, train))
        finally:
            _example_weights.reset(token)
        if train:
            _, changed = nnx_variables(module)
            stats = _updated(stats, changed)
        return features, stats


def nnx_variables(module: nnx.Module) -> tuple[Params, Params]:
    """Return a module's weights and statistics in the form that `NnxModel.apply` takes."""
    _, params, _, stats = _split(module)
    return nnx.to_pure_dict(params), nnx.to_pure_dict(stats)


def _frozen_layers(module: nnx.Module) -> dict[Any, list[str]]:
    """Return each layer's flags that the user has set to evaluation, which `train()` would switch back.

    `SpectralNorm` is left out, because it starts that way.
    """
    frozen = {}
    for path, layer in nnx.iter_graph(module):
        if isinstance(layer, nnx.Module) and not isinstance(layer, nnx.SpectralNorm):
            frozen[path] = [flag for flag in ("use_running_average", "deterministic") if vars(layer).get(flag) is True]
    return frozen


class _PaddedBatchNorm(nnx.BatchNorm):
    """A batch norm that keeps the padding out of its statistics."""

    def __call__(self, x: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:  # type: ignore[override]
        args, kwargs = _batch_norm_arguments(_example_weights.get(), x, *args, **kwargs)
        return super().__call__(*args, **kwargs)


def _batch_norm_arguments(
    weight: jax.Array, x: jax.Array, use_running_average: bool | None = None, *, mask: jax.Array | None = None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return batch norm's arguments, with a mask that keeps the padding out of its statistics."""
    if mask is None and x.shape[0] == weight.shape[0]:
        other_axes = [1] * (x.ndim - 1)
        mask = jnp.broadcast_to((weight > 0).reshape(-1, *other_axes), x.shape)
    return (x, statistics_held() or use_running_average), {"mask": mask}


def _updated(stats: Params, changed: Params) -> Params:
    """Return the new statistics in their old structure. What a module sows grows with each call, so it is dropped."""
    if statistics_held():
        return stats
    new_leaves = dict(jax.tree.leaves_with_path(dict(changed)))

    def newest(path: Any, old: jax.Array) -> jax.Array:
        new = new_leaves.get(path, old)
        return new if jnp.shape(new) == jnp.shape(old) else old

    return jax.tree.map_with_path(newest, stats)


def _reseeded(streams: Params, key: jax.Array) -> Params:
    """Return a module's random streams with keys that derive from `key`. Their counters stay as they are."""
    leaves = jax.tree.leaves(streams)
    for index, leaf in enumerate(leaves):
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            stream_key = jax.random.fold_in(key, index)
            # Under `nnx.scan` or `nnx.vmap`, a stream has one key for each layer.
            leaves[index] = jax.random.split(stream_key, leaf.shape) if leaf.shape else stream_key
    return _refill(streams, leaves)


def _mode_flags(module: Any, train: bool) -> dict[str, Any]:
    """Return the keyword arguments by which the module's call is told whether it trains."""
    flags = {
        "train": train,
        "training": train,
        "is_training": train,
        "deterministic": not train,
        "use_running_average": not train,
    }
    accepted = inspect.signature(module.__call__).parameters
    return {name: value for name, value in flags.items() if name in accepted}


def _split(module: nnx.Module) -> Any:
    """Return a module's graph, parameters, random streams and statistics."""
    return nnx.split(module, nnx.Param, nnx.RngState, ...)


def _refill(state: Params, values: Params) -> Params:
    """Return the leaves of `values` in the structure of `state`."""
    return jax.tree.unflatten(jax.tree.structure(state), jax.tree.leaves(values))
