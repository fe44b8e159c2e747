"""Choosing examples to keep, and using their gradient."""

from functools import partial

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


def balanced_slots(classes: jax.Array, lots: jax.Array, new_classes: jax.Array, new_lots: jax.Array) -> jax.Array:
    """Where a batch's examples go, so that every class has an equal share, and a uniform sample in it.

    Each example draws a lot from 0 to 1, and a class keeps its lowest. A class that has too few leaves its share to
    the others. Empty slots fill from the first.

    Args:
        classes: of the stored examples, `[capacity]`.
        lots: theirs; above 1 for an empty slot.
        new_classes: `[examples]`.
        new_lots: theirs; above 1 for padding.

    Returns:
        `[examples]`. A slot of `capacity` means not stored; no other slot occurs twice.
    """
    capacity, lots, classes = len(lots), jnp.concatenate([lots, new_lots]), jnp.concatenate([classes, new_classes])
    places, order = jnp.arange(len(lots)), jnp.lexsort((lots, classes))
    starts = jax.lax.cummax(jnp.where(classes[order] != jnp.roll(classes[order], 1), places, 0))
    rank = jnp.zeros_like(places).at[order].set(places - starts)
    # After all real examples come the empty slots, the last first, and then the padding.
    rank = jnp.where(lots <= 1, rank, len(lots) + jnp.where(places < capacity, capacity - places, places + 1))
    leaves = jnp.zeros(len(lots), bool).at[jnp.lexsort((lots, rank))[capacity:]].set(True)
    freed = jnp.flatnonzero(leaves[:capacity], size=len(new_lots), fill_value=capacity)
    return jnp.where(leaves[capacity:], capacity, freed[jnp.cumsum(~leaves[capacity:]) - 1])


def herding_ranks(features: jax.Array, classes: jax.Array, count: int, most: int | jax.Array) -> jax.Array:
    """Each class's examples in the order that keeps their running mean nearest to its own (Rebuffi et al., 2017).

    Args:
        features: `[examples, features]`.
        classes: `[examples]`, from 0; `count` leaves an example out.
        count: how many classes there are.
        most: how many to choose of each.

    Returns:
        `[examples]`, from 0; `most` for those not chosen.
    """
    places, sums = jnp.arange(len(classes)), partial(jax.ops.segment_sum, segment_ids=classes, num_segments=count)
    means = sums(features) / jnp.maximum(sums(jnp.ones(len(classes))), 1)[:, None]

    def choose(turn: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        ranks, lacking = carry
        free = (ranks == most) & (classes < count)
        gaps = jnp.where(free, jnp.square((lacking + means)[classes] - features).sum(axis=1), jnp.inf)
        nearest = free & (gaps == jax.ops.segment_min(gaps, classes, count)[classes])
        chosen = jax.ops.segment_min(jnp.where(nearest, places, len(places)), classes, count)
        lacking += means - jnp.take(features, chosen, axis=0, mode="fill", fill_value=0)
        return ranks.at[chosen].set(turn, mode="drop"), lacking

    return jax.lax.fori_loop(0, most, choose, (jnp.full(len(classes), most), jnp.zeros_like(means)))[0]
