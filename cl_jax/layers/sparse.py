"""Sparse XdA as a layer."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

from cl_jax import ops
from cl_jax.layers.xda import XdAStat, checked
from cl_jax.ops.sparsity import opened_count


class SparseXdA(nn.Module):
    """In place of ReLU: each task opens a few of the least used units, normalises them, and has its own gain and bias.

    While training, apply the model with `mutable=["xda"]`, and keep that collection. It holds each task's gain and bias
    as its last step saw them, so that no momentum or weight decay moves those of a finished task.

    Attributes:
        tasks: how many contexts it has.
        share: of the units or channels that each opens.
    """

    tasks: int
    share: float = 0.2

    @nn.compact
    def __call__(self, z: jax.Array, task: int | jax.Array, train: bool = False) -> jax.Array:
        """Gates `z`, `[examples, ..., units]`. `task` is one for all, or `[examples]`. With `train`, they learn."""
        trained = self.param("affine", nn.initializers.zeros, (self.tasks, 2, z.shape[-1]))
        is_open = self.variable("xda", "open", lambda: _opened(self.make_rng(), self.tasks, z.shape[-1], self.share))
        kept = self.variable("xda", "kept", jnp.zeros_like, trained)
        h, now = _gated(z, checked(task, self.tasks), is_open.value, trained if train else kept.value, kept.value)
        if train:
            kept.value = now
        return h


class NnxSparseXdA(nnx.Module):
    """`SparseXdA` for NNX. It learns unless the model is in `eval()` mode.

    Args:
        units: or channels.
        tasks: how many contexts it has.
        share: of the units that each opens.
        rngs: breaks ties between equally used units.
    """

    def __init__(self, units: int, tasks: int, *, share: float = 0.2, rngs: nnx.Rngs) -> None:
        self.tasks, self.deterministic = tasks, False
        self.affine, self.kept = nnx.Param(jnp.zeros((tasks, 2, units))), XdAStat(jnp.zeros((tasks, 2, units)))
        self.open = XdAStat(_opened(rngs.params(), tasks, units, share))

    def __call__(self, z: jax.Array, task: int | jax.Array, train: bool | None = None) -> jax.Array:
        """Gates `z`, `[examples, ..., units]`. `task` is one for all, or `[examples]`. `train` overrides the mode."""
        train = not self.deterministic if train is None else train
        affine = self.affine if train else self.kept
        h, now = _gated(z, checked(task, self.tasks), self.open[...], affine[...], self.kept[...])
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


def _gated(z: jax.Array, task: Any, is_open: Any, affine: Any, kept: Any) -> tuple[jax.Array, jax.Array]:
    """The activations, and `kept` with the rows that were used. A gain is stored less 1."""
    is_open, own = jnp.asarray(is_open)[task], jnp.asarray(affine)[task]
    h = ops.sparse_xda(z, is_open, 1 + own[..., 0, :], own[..., 1, :])
    return h, jnp.asarray(kept).at[task].set(jax.lax.stop_gradient(own))
