"""XdA and sparse XdA as layers, each for Linen and for NNX."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import nnx

from cl_jax import methods, ops
from cl_jax.ops.gating import mean_over_steps, opened_count, threshold_shape
from cl_jax.ops.trees import tree_row, tree_set_row


class XdA(nn.Module):
    """A Linen layer that replaces ReLU with `h * (h >= phi[task])`, where `h = layer_norm(z)` (eq. 5.1, 5.2).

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
        >>> layer = layers.XdA(tasks=2)
        >>> z = jnp.array([[0.0, 2.0], [2.0, 0.0]])  # Each unit's mean h is 0.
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
        shape = (self.tasks, *threshold_shape(z.shape[1:], self.per_step))
        offset = self.param("offset", nn.initializers.zeros, shape)
        blank = _Thresholds.blank(shape)._asdict()
        variables = [self.variable("xda", name, jnp.asarray, value) for name, value in blank.items()]
        thresholds = _Thresholds(*(jnp.asarray(variable.value) for variable in variables))

        h = ops.layer_norm(z, per_step=self.per_step)
        if train and not self.is_initializing():
            thresholds, penalty = _learn_thresholds(self, thresholds, offset, h, task)
            self.sow("xda_penalty", "value", penalty)
            for variable, value in zip(variables, thresholds, strict=True):
                variable.value = value
        return _gate(h, thresholds.phi, _checked_task(task, self.tasks))


class XdAStat(nnx.Variable):
    """A kind of NNX variable for what an XdA layer remembers. No optimiser trains it."""


class NnxXdA(nnx.Module):
    """`XdA` for NNX, which learns unless the model is in `eval()` mode. Add `total_penalty(model)` to the loss.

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
        blank = _Thresholds.blank(self.offset.shape)
        self.first_mean = XdAStat(blank.first_mean)
        self.mu = XdAStat(blank.mu)
        self.started = XdAStat(blank.started)
        self.phi = XdAStat(blank.phi)
        self.penalty = XdAStat(jnp.zeros(()))
        self.deterministic = False

    def __call__(self, z: jax.Array, task: int | jax.Array, train: bool | None = None) -> jax.Array:
        """Gate `z`, `[examples, ...]`, for one `task` or each example's. `train` overrides the mode."""
        if train is None:
            train = not self.deterministic
        variables = [self.first_mean, self.mu, self.started, self.phi]
        thresholds = _Thresholds(*(variable[...] for variable in variables))

        h = ops.layer_norm(z, per_step=self.per_step)
        if train:
            thresholds, penalty = _learn_thresholds(self, thresholds, self.offset[...], h, task)
            self.penalty[...] = penalty
            for variable, value in zip(variables, thresholds, strict=True):
                variable[...] = value
        return _gate(h, thresholds.phi, _checked_task(task, self.tasks))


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


class _Thresholds(NamedTuple):
    """What an XdA layer remembers. Each array has a row for each task."""

    first_mean: jax.Array
    mu: jax.Array
    started: jax.Array
    phi: jax.Array  # It is stored, so that momentum or weight decay cannot move a finished task's thresholds.

    @classmethod
    def blank(cls, shape: tuple[int, ...]) -> "_Thresholds":
        return cls(jnp.zeros(shape), jnp.zeros(shape), jnp.zeros(shape[0], bool), jnp.zeros(shape))


def _gate(h: jax.Array, thresholds: jax.Array, task: int | jax.Array) -> jax.Array:
    """Gate `h` by its task's thresholds, which may lack the axis of the steps."""
    missing_axes = range(1, 1 + h.ndim - thresholds.ndim)
    return ops.xda(h, jnp.expand_dims(thresholds, missing_axes)[task])


def _learn_thresholds(
    layer: XdA | NnxXdA, thresholds: _Thresholds, offset: jax.Array, h: jax.Array, task: int | jax.Array
) -> tuple[_Thresholds, jax.Array]:
    """Return the thresholds after a batch, and the batch's penalty."""
    h = mean_over_steps(jax.lax.stop_gradient(h), layer.per_step).reshape(len(h), *offset.shape[1:])
    rows, shares, totals = _totals_by_task(layer, h, _checked_task(task, layer.tasks))

    def learn_row(
        old: _Thresholds, offset: jax.Array, share: jax.Array, total: jax.Array
    ) -> tuple[_Thresholds, jax.Array]:
        batch_mean = total / jnp.where(share > 0, share, 1)
        first_mean = jnp.where(old.started, old.first_mean, batch_mean)
        mu = jnp.where(old.started, old.mu, batch_mean)
        phi = first_mean + offset
        new_mu = layer.momentum * mu + (1 - layer.momentum) * batch_mean
        new = _Thresholds(first_mean, new_mu, jnp.array(True), jax.lax.stop_gradient(phi))
        penalty = ops.xda_penalty([phi], [mu], [layer.scale], layer.gamma)
        return optax.tree.where(share > 0, new, old), share * penalty

    changed, penalties = jax.vmap(learn_row)(tree_row(thresholds, rows), offset[rows], shares, totals)
    return tree_set_row(thresholds, rows, changed), penalties.sum()


def _totals_by_task(layer: XdA | NnxXdA, h: jax.Array, task: int | jax.Array) -> tuple[jax.Array, ...]:
    """Return the tasks that a batch may hold, their shares of its examples, and their shares times their mean `h`."""
    if jnp.ndim(task) == 0 and not layer.axis_name:  # With one row, the cost of a step does not grow with the tasks.
        return jnp.reshape(task, 1), jnp.ones(1), h.mean(axis=0)[None]
    members = jax.nn.one_hot(jnp.broadcast_to(task, len(h)), layer.tasks) / len(h)
    shares = members.sum(axis=0)
    totals = jnp.tensordot(members, h, (0, 0), precision="highest")
    if layer.axis_name:
        shares, totals = jax.lax.pmean((shares, totals), layer.axis_name)
    return jnp.arange(layer.tasks), shares, totals


def _checked_task(task: int | jax.Array, tasks: int) -> int | jax.Array:
    """Refuse a known task that is out of range, because JAX would silently take the nearest row."""
    if not isinstance(task, jax.core.Tracer) and not 0 <= np.min(task) <= np.max(task) < tasks:
        raise ValueError(f"task must be from 0 to {tasks - 1}, not {task}")
    return task


class SparseXdA(nn.Module):
    """A Linen layer that replaces ReLU with sparse XdA, in which each task opens a few of the least used units.

    It normalises the open units, applies the task's own gain and bias, and then ReLU, as `ops.sparse_xda` does.

    While training, apply the model with `mutable=["xda"]`, and keep that collection. It holds each task's gain and bias
    as its last step saw them, so that no momentum or weight decay moves those of a finished task.

    Attributes:
        tasks: the number of tasks, each of which gets a context.
        share: the share of the units or channels that each task opens.
        per_step: whether each step of a sequence `[examples, steps, units]` is treated alone, as in `ops.layer_norm`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from cl_jax import layers
        >>> layer = layers.SparseXdA(tasks=2, share=0.5)
        >>> variables = layer.init(jax.random.key(0), jnp.arange(8.0)[None], task=0)
        >>> variables["xda"]["open"].sum(axis=0).tolist()  # The two tasks share no unit.
        [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0]
    """

    tasks: int
    share: float = 0.2
    per_step: bool = dataclasses.field(default=True, kw_only=True)

    @nn.compact
    def __call__(self, z: jax.Array, task: int | jax.Array, train: bool = False) -> jax.Array:
        """Gate `z`, `[examples, ..., units]`, for one `task` or each example's. With `train`, those contexts learn."""
        units = z.shape[-1]
        trained = self.param("affine", nn.initializers.zeros, (self.tasks, 2, units))
        is_open = self.variable("xda", "open", lambda: _draw_open_units(self.make_rng(), self.tasks, units, self.share))
        kept = self.variable("xda", "kept", jnp.zeros_like, trained)

        task = _checked_task(task, self.tasks)
        affine = trained if train else kept.value
        h, newly_kept = _sparse_gate(z, task, is_open.value, affine, kept.value, self.per_step)
        if train:
            kept.value = newly_kept
        return h


class NnxSparseXdA(nnx.Module):
    """`SparseXdA` for NNX, which learns unless the model is in `eval()` mode.

    Args:
        units: the number of units or channels.
        tasks: the number of tasks, each of which gets a context.
        share: the share of the units that each task opens.
        per_step: whether each step of a sequence `[examples, steps, units]` is treated alone, as in `ops.layer_norm`.
        rngs: the random streams that break ties between equally used units.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import layers
        >>> from flax import nnx
        >>> layer = layers.NnxSparseXdA(units=8, tasks=2, share=0.5, rngs=nnx.Rngs(0))
        >>> first, second = (layer(jnp.arange(8.0)[None], task) for task in (0, 1))
        >>> bool(jnp.any(first * second))  # No unit is active in both tasks.
        False
    """

    def __init__(self, units: int, tasks: int, *, share: float = 0.2, per_step: bool = True, rngs: nnx.Rngs) -> None:
        self.tasks = tasks
        self.per_step = per_step
        self.deterministic = False
        self.affine = nnx.Param(jnp.zeros((tasks, 2, units)))
        self.kept = XdAStat(jnp.zeros((tasks, 2, units)))
        self.open = XdAStat(_draw_open_units(rngs.params(), tasks, units, share))

    def __call__(self, z: jax.Array, task: int | jax.Array, train: bool | None = None) -> jax.Array:
        """Gate `z`, `[examples, ..., units]`, for one `task` or each example's. `train` overrides the mode."""
        if train is None:
            train = not self.deterministic
        task = _checked_task(task, self.tasks)
        affine = self.affine if train else self.kept
        h, newly_kept = _sparse_gate(z, task, self.open[...], affine[...], self.kept[...], self.per_step)
        if train:
            self.kept[...] = newly_kept
        return h


def _draw_open_units(key: jax.Array, tasks: int, width: int, share: float) -> jax.Array:
    """Return `[tasks, width]`, which is 1 at the units that each task opens."""
    if not 0 < share <= 1:
        raise ValueError(f"share must be above 0 and at most 1, not {share}")

    def next_task(uses: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        opened = ops.least_used(key, uses, opened_count(width, share))
        is_open = jnp.zeros(width).at[opened].set(1)
        return uses + is_open, is_open

    _, is_open = jax.lax.scan(next_task, jnp.zeros(width), jax.random.split(key, tasks))
    return is_open


def _sparse_gate(
    z: jax.Array, task: Any, is_open: Any, affine: Any, kept: Any, per_step: bool
) -> tuple[jax.Array, jax.Array]:
    """Return the activations, and `kept` with the rows that were used. A gain is stored as its difference from 1."""
    rows = jnp.asarray(affine)[task]
    gain = 1 + rows[..., 0, :]
    bias = rows[..., 1, :]
    h = ops.sparse_xda(z, jnp.asarray(is_open)[task], gain, bias, per_step=per_step)
    return h, jnp.asarray(kept).at[task].set(jax.lax.stop_gradient(rows))
