"""Values that are stacked over tasks or listed over layers. `optax.tree` has the arithmetic of pytrees."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

Params = Any
Scalar = float | jax.Array


def tree_row(stack: Params, index: int | jax.Array) -> Params:
    """Return one entry of a tree whose leaves are stacked along their first axis."""
    return jax.tree.map(lambda leaf: leaf[index], stack)


def tree_set_row(stack: Params, index: int | jax.Array, row: Params) -> Params:
    """Return the `stack` with one entry replaced by `row`."""
    return jax.tree.map(lambda leaf, value: leaf.at[index].set(value), stack, row)


def laid_over(fresh: Params, old: Params) -> Params:
    """Return `fresh` with the values of `old` in the leading corner of each array."""

    def lay(new: jax.Array, kept: jax.Array) -> jax.Array:
        if new.shape == kept.shape:
            return kept
        return jax.lax.dynamic_update_slice(new, kept, (0,) * new.ndim)

    return jax.tree.map(lay, fresh, old)


def tree_repeat(tree: Params, count: int) -> Params:
    """Return a stack of `count` copies of a tree."""
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape)), tree)


def per_layer(values: Sequence[float], layers: int) -> list[float]:
    """Return one of the `values` for each layer, repeating the last.

    Examples:
        >>> per_layer((0.1, 0.2), layers=3)
        [0.1, 0.2, 0.2]
    """
    return [values[min(layer, len(values) - 1)] for layer in range(layers)]
