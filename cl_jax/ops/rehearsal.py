"""Choosing examples to keep, and using their gradient."""

import jax
import jax.numpy as jnp
import optax

from cl_jax.ops.trees import Params


def reservoir_slots(key: jax.Array, seen: int | jax.Array, real: jax.Array, capacity: int) -> jax.Array:
    """Where a batch's examples go in a reservoir that has been offered `seen` (Vitter's algorithm R).

    `real` is false for padding. A slot of `capacity` means not stored; no other slot occurs twice.
    """
    position = seen + jnp.cumsum(real) - 1
    drawn = jax.random.randint(key, real.shape, 0, position + 1)
    slots = jnp.where(real, jnp.minimum(jnp.where(position < capacity, position, drawn), capacity), capacity)
    overwritten = jnp.triu(slots[:, None] == slots, k=1).any(axis=1)
    return jnp.where(overwritten, capacity, slots)


def agem_project(grads: Params, reference: Params) -> Params:
    """Removes the part of `grads` that opposes `reference` (Chaudhry et al., 2019)."""

    def dot(tree: Params) -> jax.Array:
        return optax.tree.sum(optax.tree.mul(tree, reference))

    conflict = jnp.minimum(dot(grads), 0) / jnp.maximum(dot(reference), 1e-30)
    return jax.tree.map(lambda g, r: g - conflict * r, grads, reference)
