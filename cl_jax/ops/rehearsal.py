"""Choosing examples to keep, and using their gradient."""

import jax
import jax.numpy as jnp
import optax

from cl_jax.ops.trees import Params


def reservoir_slots(key: jax.Array, seen: int | jax.Array, real: jax.Array, capacity: int) -> jax.Array:
    """Choose the slots of a buffer for a batch, so that it stays a uniform sample of all examples so far.

    The n-th example is kept with probability `capacity / n` (Vitter's algorithm R).

    Args:
        key: the random key for the slots.
        seen: how many examples the reservoir has been offered.
        real: a mask `[examples]`, which is false for padding.
        capacity: how many examples the reservoir holds.

    Returns:
        Each example's slot, `[examples]`. It is `capacity` if the example is not stored. No other slot occurs twice.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from cl_jax import ops
        >>> ops.reservoir_slots(jax.random.key(0), seen=2, real=jnp.array([True, True, False]), capacity=10).tolist()
        [2, 3, 10]
    """
    position = seen + jnp.cumsum(real) - 1
    drawn = jax.random.randint(key, real.shape, 0, position + 1)
    slots = jnp.where(position < capacity, position, drawn)
    slots = jnp.where(real, jnp.minimum(slots, capacity), capacity)
    # Of several examples that drew one slot, the last keeps it.
    is_overwritten = jnp.triu(slots[:, None] == slots, k=1).any(axis=1)
    return jnp.where(is_overwritten, capacity, slots)


def agem_project(grads: Params, reference: Params) -> Params:
    """Remove the part of a gradient g that opposes r: `g - min(g . r, 0) / (r . r) * r` (Chaudhry et al., 2019).

    Args:
        grads: g, the gradient on the new examples, as any pytree.
        reference: r, the gradient on stored examples, in that structure.

    Returns:
        A pytree like `grads`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> ops.agem_project(jnp.array([-1.0, 2.0]), reference=jnp.array([1.0, 0.0])).tolist()
        [0.0, 2.0]
    """

    def dot(tree: Params) -> jax.Array:
        return optax.tree.sum(optax.tree.mul(tree, reference))

    conflict = jnp.minimum(dot(grads), 0) / jnp.maximum(dot(reference), 1e-30)
    return jax.tree.map(lambda g, r: g - conflict * r, grads, reference)


def balanced_slots(classes: jax.Array, lots: jax.Array, new_classes: jax.Array, new_lots: jax.Array) -> jax.Array:
    """Choose the slots of a buffer for a batch, so that it holds an equal, uniform sample of every class.

    Each example draws a random priority from 0 to 1, and a class keeps its lowest. A class that has too few examples
    leaves its share to the others. Empty slots fill from the first.

    Args:
        classes: the classes of the stored examples, `[capacity]`.
        lots: their priorities. An empty slot has one above 1.
        new_classes: the classes of the batch, `[examples]`.
        new_lots: their priorities. Padding has one above 1.

    Returns:
        Each example's slot, `[examples]`. It is `capacity` if the example is not stored. No other slot occurs twice.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> classes = jnp.array([0, 0])
        >>> lots = jnp.array([0.2, 0.7])  # The new class takes the place of the 0.7.
        >>> ops.balanced_slots(classes, lots, new_classes=jnp.array([1]), new_lots=jnp.array([0.9])).tolist()
        [1]
    """
    capacity = len(lots)
    priorities = jnp.concatenate([lots, new_lots])
    classes = jnp.concatenate([classes, new_classes])
    positions = jnp.arange(len(priorities))

    # Each example is ranked within its class, by its priority.
    order = jnp.lexsort((priorities, classes))
    starts_class = classes[order] != jnp.roll(classes[order], 1)
    class_starts = jax.lax.cummax(jnp.where(starts_class, positions, 0))
    ranks = jnp.zeros_like(positions).at[order].set(positions - class_starts)
    # After all real examples come the empty slots, the last first, and then the padding.
    unused_ranks = len(priorities) + jnp.where(positions < capacity, capacity - positions, positions + 1)
    ranks = jnp.where(priorities <= 1, ranks, unused_ranks)

    # The highest ranks are dropped, and the new examples that stay take the slots that this frees.
    dropped = jnp.lexsort((priorities, ranks))[capacity:]
    is_dropped = jnp.zeros(len(priorities), bool).at[dropped].set(True)
    freed_slots = jnp.flatnonzero(is_dropped[:capacity], size=len(new_lots), fill_value=capacity)
    is_refused = is_dropped[capacity:]
    return jnp.where(is_refused, capacity, freed_slots[jnp.cumsum(~is_refused) - 1])


def herding_ranks(features: jax.Array, classes: jax.Array, count: int, most: int | jax.Array) -> jax.Array:
    """Rank each class's examples so that the mean of the first few stays near the class's (Rebuffi et al., 2017).

    Args:
        features: the examples' features, `[examples, features]`.
        classes: their classes from 0, `[examples]`. A class of `count` leaves an example out.
        count: how many classes there are.
        most: how many examples to choose of each class.

    Returns:
        Each example's rank from 0, `[examples]`. It is `most` for those that are not chosen.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> features = jnp.array([[0.0], [4.0], [5.0]])  # Their mean is 3.
        >>> ops.herding_ranks(features, classes=jnp.array([0, 0, 0]), count=1, most=2).tolist()
        [1, 0, 2]
    """
    positions = jnp.arange(len(classes))
    sums = jax.ops.segment_sum(features, classes, count)
    sizes = jax.ops.segment_sum(jnp.ones(len(classes)), classes, count)
    means = sums / jnp.maximum(sizes, 1)[:, None]

    def choose(turn: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        """Choose one example of each class. `shortfall` is the sum of the chosen ones' differences from their mean."""
        ranks, shortfall = carry
        is_free = (ranks == most) & (classes < count)
        ideal = (shortfall + means)[classes]
        distances = jnp.where(is_free, jnp.square(ideal - features).sum(axis=1), jnp.inf)
        is_nearest = is_free & (distances == jax.ops.segment_min(distances, classes, count)[classes])
        chosen = jax.ops.segment_min(jnp.where(is_nearest, positions, len(positions)), classes, count)
        shortfall += means - jnp.take(features, chosen, axis=0, mode="fill", fill_value=0)
        return ranks.at[chosen].set(turn, mode="drop"), shortfall

    ranks, _ = jax.lax.fori_loop(0, most, choose, (jnp.full(len(classes), most), jnp.zeros_like(means)))
    return ranks
