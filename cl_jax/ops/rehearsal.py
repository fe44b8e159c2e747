"""Choosing examples to keep, and using their gradient."""

import jax
import jax.numpy as jnp
import optax

from cl_jax.ops.trees import Params


def reservoir_slots(key: jax.Array, seen: int | jax.Array, real: jax.Array, capacity: int) -> jax.Array:
    """Where a batch's examples go: the n-th of all is kept with probability `capacity / n` (Vitter's algorithm R).

    Args:
        key: draws the slots.
        seen: how many examples the reservoir has been offered.
        real: `[examples]`, false for padding.
        capacity: how many it holds.

    Returns:
        `[examples]`. A slot of `capacity` means not stored; no other slot occurs twice.
    """
    position = seen + jnp.cumsum(real) - 1
    drawn = jax.random.randint(key, real.shape, 0, position + 1)
    slots = jnp.where(real, jnp.minimum(jnp.where(position < capacity, position, drawn), capacity), capacity)
    overwritten = jnp.triu(slots[:, None] == slots, k=1).any(axis=1)
    return jnp.where(overwritten, capacity, slots)


def agem_project(grads: Params, reference: Params) -> Params:
    """`g - min(g . r, 0) / (r . r) * r`: removes the part of g that opposes r (Chaudhry et al., 2019).

    Args:
        grads: g, any pytree.
        reference: r, the gradient on stored examples, in that structure.

    Returns:
        A pytree like `grads`.
    """

    def dot(tree: Params) -> jax.Array:
        return optax.tree.sum(optax.tree.mul(tree, reference))

    conflict = jnp.minimum(dot(grads), 0) / jnp.maximum(dot(reference), 1e-30)
    return jax.tree.map(lambda g, r: g - conflict * r, grads, reference)
