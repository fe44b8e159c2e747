"""Sparse XdA as a layer."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

from cl_jax import ops
from cl_jax.layers.xda import XdAStat, checked
from cl_jax.ops.sparsity import opened_count


class SparseXdA(nn.Module):
    """This Linen layer replaces ReLU with sparse XdA, in which each task opens a few of the least used units.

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
        >>> layer, z = layers.SparseXdA(tasks=2, share=0.5), jnp.arange(8.0)[None]
        >>> variables = layer.init(jax.random.key(0), z, task=0)
        >>> variables["xda"]["open"].sum(axis=0).tolist()  # The two tasks share no unit.
        [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0]
    """

    tasks: int
    share: float = 0.2
    per_step: bool = dataclasses.field(default=True, kw_only=True)

    @nn.compact
    def __call__(self, z: jax.Array, task: int | jax.Array, train: bool = False) -> jax.Array:
        """Gate `z`, `[examples, ..., units]`, for one `task` or each example's. With `train`, those contexts learn."""
        trained = self.param("affine", nn.initializers.zeros, (self.tasks, 2, z.shape[-1]))
        is_open = self.variable("xda", "open", lambda: _opened(self.make_rng(), self.tasks, z.shape[-1], self.share))
        kept = self.variable("xda", "kept", jnp.zeros_like, trained)
        affine = trained if train else kept.value
        h, now = _gated(z, checked(task, self.tasks), is_open.value, affine, kept.value, self.per_step)
        if train:
            kept.value = now
        return h


class NnxSparseXdA(nnx.Module):
    """This is `SparseXdA` for NNX. It learns unless the model is in `eval()` mode.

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
        self.open = XdAStat(_opened(rngs.params(), tasks, units, share))

    def __call__(self, z: jax.Array, task: int | jax.Array, train: bool | None = None) -> jax.Array:
        """Gate `z`, `[examples, ..., units]`, for one `task` or each example's. `train` overrides the mode."""
        train = not self.deterministic if train is None else train
        affine = self.affine if train else self.kept
        h, now = _gated(z, checked(task, self.tasks), self.open[...], affine[...], self.kept[...], self.per_step)
        if train:
            self.kept[...] = now
        return h


def _opened(key: jax.Array, tasks: int, width: int, share: float) -> jax.Array:
    if not 0 < share <= 1:
        raise ValueError(f"share must be above 0 and at most 1, not {share}")

    def next_task(uses: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        is_open = jnp.zeros(width).at[ops.least_used(key, uses, opened_count(width, share))].set(1)
        return uses + is_open, is_open

    return jax.lax.scan(next_task, jnp.zeros(width), jax.random.split(key, tasks))[1]


def _gated(
    z: jax.Array, task: Any, is_open: Any, affine: Any, kept: Any, per_step: bool
) -> tuple[jax.Array, jax.Array]:
    """Return the activations, and `kept` with the rows that were used. A gain is stored as its difference from 1."""
    rows = jnp.asarray(affine)[task]
    h = ops.sparse_xda(z, jnp.asarray(is_open)[task], 1 + rows[..., 0, :], rows[..., 1, :], per_step=per_step)
    return h, jnp.asarray(kept).at[task].set(jax.lax.stop_gradient(rows))
