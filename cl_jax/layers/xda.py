"""XdA as a layer."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import nnx

from cl_jax import methods, ops
from cl_jax.ops.gating import mean_over_steps, threshold_shape
from cl_jax.ops.trees import tree_row, tree_set_row


class XdA(nn.Module):
    """This Linen layer replaces ReLU with `h * (h >= phi[task])`, where `h = layer_norm(z)` (eq. 5.1, 5.2).

    While training, apply the model with `mutable=["xda", "xda_penalty"]`, keep the `"xda"` collection, and add
    `total_penalty` of the result to the loss. A task's thresholds are its first batch's mean plus the parameter
    `offset`, which gets a gradient only from that task's penalty. The steps of a sequence share the thresholds.

    Attributes:
        tasks: the number of tasks, each of which gets a context.
        scale: this layer's weight in the penalty's distance.
        gamma: the distance at which the penalty halves.
        momentum: the momentum of the running mean mu.
        axis_name: under `pmap`, the axis over which means are taken too.
        per_step: whether each step of a sequence `[examples, steps, units]` is treated alone, as in `ops.layer_norm`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from cl_jax import layers
        >>> layer, z = layers.XdA(tasks=2), jnp.array([[0.0, 2.0], [2.0, 0.0]])  # Each unit's mean h is 0.
        >>> variables = layer.init(jax.random.key(0), z, task=0)
        >>> h, changed = layer.apply(variables, z, task=0, train=True, mutable=["xda", "xda_penalty"])
        >>> h.round().tolist(), changed["xda"]["started"].tolist()
        ([[0.0, 1.0], [1.0, 0.0]], [True, False])
    """

    tasks: int
    scale: float = 1.0
    gamma: float = methods.XdA.gamma
    momentum: float = methods.XdA.momentum
    axis_name: str | None = dataclasses.field(default=None, kw_only=True)
    per_step: bool = dataclasses.field(default=True, kw_only=True)

    @nn.compact
    def __call__(self, z: jax.Array, task: int | jax.Array, train: bool = False) -> jax.Array:
        """Gate `z`, `[examples, ...]`, for one `task` or each example's. With `train`, those contexts learn."""
        offset = self.param("offset", nn.initializers.zeros, (self.tasks, *threshold_shape(z.shape[1:], self.per_step)))
        blank = _Contexts.blank(offset.shape)._asdict()
        variables = [self.variable("xda", name, lambda value=value: value) for name, value in blank.items()]
        h = ops.layer_norm(z, per_step=self.per_step)
        contexts = _Contexts(*(jnp.asarray(variable.value) for variable in variables))
        if train and not self.is_initializing():
            contexts, penalty = _learn(self, contexts, offset, h, task)
            self.sow("xda_penalty", "value", penalty)
            for variable, value in zip(variables, contexts, strict=True):
                variable.value = value
        return _gated(h, contexts.phi, checked(task, self.tasks))


class XdAStat(nnx.Variable):
    """This kind of NNX variable holds what an XdA layer remembers. No optimiser trains it."""


class NnxXdA(nnx.Module):
    """This is `XdA` for NNX. It learns unless the model is in `eval()` mode. Add `total_penalty(model)` to the loss.

    Args:
        shape: the shape of one example's activations, or the number of units in a vector or in each step of a sequence.
        tasks: the number of tasks, each of which gets a context.
        scale: this layer's weight in the penalty's distance.
        gamma: the distance at which the penalty halves.
        momentum: the momentum of the running mean mu.
        axis_name: under `pmap`, the axis over which means are taken too.
        per_step: whether each step of a sequence `[examples, steps, units]` is treated alone, as in `ops.layer_norm`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import layers
        >>> layer = layers.NnxXdA(shape=2, tasks=2)
        >>> layer(jnp.array([[0.0, 2.0], [2.0, 0.0]]), task=0).round().tolist()
        [[0.0, 1.0], [1.0, 0.0]]
    """

    def __init__(
        self,
        shape: int | tuple[int, ...],
        tasks: int,
        *,
        scale: float = 1.0,
        gamma: float = methods.XdA.gamma,
        momentum: float = methods.XdA.momentum,
        axis_name: str | None = None,
        per_step: bool = True,
    ) -> None:
        self.tasks = tasks
        self.scale = scale
        self.gamma = gamma
        self.momentum = momentum
        self.axis_name = axis_name
        self.per_step = per_step
        example_shape = (shape,) if isinstance(shape, int) else tuple(shape)
        self.offset = nnx.Param(jnp.zeros((tasks, *threshold_shape(example_shape, per_step))))
        self.first_mean, self.mu, self.started, self.phi = map(XdAStat, _Contexts.blank(self.offset.shape))
        self.penalty = XdAStat(jnp.zeros(()))
        self.deterministic = False

    def __call__(self, z: jax.Array, task: int | jax.Array, train: bool | None = None) -> jax.Array:
        """Gate `z`, `[examples, ...]`, for one `task` or each example's. `train` overrides the mode."""
        variables = [getattr(self, name) for name in _Contexts._fields]
        h = ops.layer_norm(z, per_step=self.per_step)
        contexts = _Contexts(*(variable[...] for variable in variables))
        if not self.deterministic if train is None else train:
            contexts, self.penalty[...] = _learn(self, contexts, self.offset[...], h, task)
            for variable, value in zip(variables, contexts, strict=True):
                variable[...] = value
        return _gated(h, contexts.phi, checked(task, self.tasks))


def total_penalty(variables: Any, strength: float = methods.XdA.strength) -> jax.Array:
    """Return the XdA layers' penalty, `strength * sum over layers of gamma / (scale * |phi - mu| + gamma)` (eq. 5.6).

    In a batch of several tasks, each counts by its share of the examples.

    Args:
        variables: what a training `apply` of a Linen model returned, or an NNX model right after its call.
        strength: lambda2, the weight of the penalty.

    Returns:
        The scalar to add to the loss.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import layers
        >>> layer = layers.NnxXdA(shape=2, tasks=2)
        >>> h = layer(jnp.array([[0.0, 2.0], [2.0, 0.0]]), task=0)
        >>> float(layers.total_penalty(layer, strength=5.0))  # A task starts with phi = mu.
        5.0
    """
    if isinstance(variables, nnx.Module):
        layers = (layer for _, layer in nnx.iter_graph(variables) if isinstance(layer, NnxXdA))
        return strength * jnp.asarray(sum(layer.penalty[...].sum() for layer in layers))
    return strength * jnp.asarray(optax.tree.sum(variables["xda_penalty"]))


class _Contexts(NamedTuple):
    """Each array has a row for each task."""

    first_mean: jax.Array
    mu: jax.Array
    started: jax.Array
    phi: jax.Array  # It is stored, so that momentum or weight decay cannot move a finished task's thresholds.

    @classmethod
    def blank(cls, shape: tuple[int, ...]) -> "_Contexts":
        return cls(jnp.zeros(shape), jnp.zeros(shape), jnp.zeros(shape[0], bool), jnp.zeros(shape))


def _gated(h: jax.Array, thresholds: jax.Array, task: int | jax.Array) -> jax.Array:
    """Gate `h` by its task's thresholds, which may lack the axis of the steps."""
    missing_axes = range(1, 1 + h.ndim - thresholds.ndim)
    return ops.xda(h, jnp.expand_dims(thresholds, missing_axes)[task])


def _learn(
    layer: XdA | NnxXdA, old: _Contexts, offset: jax.Array, h: jax.Array, task: int | jax.Array
) -> tuple[_Contexts, jax.Array]:
    """Return the contexts after a batch, and the batch's penalty."""
    tasks = checked(task, layer.tasks)
    h = mean_over_steps(jax.lax.stop_gradient(h), layer.per_step).reshape(len(h), *offset.shape[1:])
    if jnp.ndim(tasks) or layer.axis_name:
        rows: Any = jnp.arange(layer.tasks)
        members = jax.nn.one_hot(jnp.broadcast_to(tasks, len(h)), layer.tasks) / len(h)
        shares, sums = members.sum(axis=0), jnp.tensordot(members, h, (0, 0), precision="highest")
        shares, sums = jax.lax.pmean((shares, sums), layer.axis_name) if layer.axis_name else (shares, sums)
    else:  # With one row, the cost of a step does not grow with the tasks.
        rows, shares, sums = jnp.reshape(tasks, 1), jnp.ones(1), h.mean(axis=0)[None]

    def one(before: _Contexts, offset: jax.Array, share: jax.Array, total: jax.Array) -> tuple[_Contexts, jax.Array]:
        mean = total / jnp.where(share > 0, share, 1)
        first_mean, mu = (jnp.where(before.started, value, mean) for value in (before.first_mean, before.mu))
        phi, running = first_mean + offset, layer.momentum * mu + (1 - layer.momentum) * mean
        after = _Contexts(first_mean, running, jnp.array(True), jax.lax.stop_gradient(phi))
        penalty = ops.xda_penalty([phi], [mu], [layer.scale], layer.gamma)
        return optax.tree.where(share > 0, after, before), share * penalty

    changed, penalties = jax.vmap(one)(tree_row(old, rows), offset[rows], shares, sums)
    return tree_set_row(old, rows, changed), penalties.sum()


def checked(task: int | jax.Array, tasks: int) -> int | jax.Array:
    if not isinstance(task, jax.core.Tracer) and not 0 <= np.min(task) <= np.max(task) < tasks:
        raise ValueError(f"task must be from 0 to {tasks - 1}, not {task}")
    return task
