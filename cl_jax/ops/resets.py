"""Drawing weights anew, for whole units or a little for all.

New weights are uniform, with the mean and the deviation that their array had at the start. So no initialiser needs to
be known: a bias returns to 0, and a norm's gain to 1.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cl_jax.ops.noise import uniform_noise
from cl_jax.ops.trees import Params, Scalar


class Units(NamedTuple):
    """The weights of one layer's units, as places among the leaves of the parameters."""

    count: int  # type: ignore[assignment]
    incoming: tuple[int, ...]  # These have the units on their last axis.
    outgoing: tuple[int, ...]  # These have them on the one before, once for each position if they were flattened.


def spread_of(params: Params) -> Params:
    """Return each array's mean and deviation, as a pair."""
    return jax.tree.map(lambda w: jnp.stack([jnp.mean(w, dtype=float), jnp.std(w, dtype=float)]), params)


def shrunk_and_perturbed(key: jax.Array, params: Params, spread: Params, shrink: Scalar, perturb: Scalar) -> Params:
    """Move each weight a share `shrink` of the way to its array's first mean, and add `perturb` times a new draw."""
    leaves, structure = jax.tree.flatten(params)
    starts = accumulate((leaf.size for leaf in leaves), initial=0)
    changed = (
        (w - shrink * (w - mean) + perturb * deviation * uniform_noise(key, w.shape, start)).astype(w.dtype)
        for w, (mean, deviation), start in zip(leaves, jax.tree.leaves(spread), starts, strict=False)
    )
    return jax.tree.unflatten(structure, changed)


def outgoing_magnitudes(params: Params, units: Units) -> jax.Array:
    """Return each unit's mean absolute outgoing weight."""
    kernels = [jax.tree.leaves(params)[place] for place in units.outgoing]
    sums = jnp.concatenate([abs(kernel).sum(axis=-1).reshape(-1, units.count) for kernel in kernels])
    return sums.sum(axis=0) * (units.count / sum(kernel.size for kernel in kernels))


def reset_units(
    key: jax.Array, params: Params, spread: Params, layers: Sequence[Units], chosen: Sequence[jax.Array]
) -> tuple[Params, Params]:
    """Draw the chosen units' incoming weights anew, and zero their outgoing ones, so that they start with no effect.

    Return the parameters, and a tree of masks that broadcast to them and are true where they changed.
    """
    leaves, structure = jax.tree.flatten(params)
    redrawn, zeroed = ([jnp.array(False)] * len(leaves) for _ in range(2))
    for units, own in zip(layers, chosen, strict=True):
        for place in units.incoming:
            redrawn[place] |= own
        for place in units.outgoing:
            zeroed[place] |= jnp.tile(own, leaves[place].shape[-2] // units.count)[:, None]

    def reset(leaves: list[jax.Array]) -> list[jax.Array]:
        fresh = shrunk_and_perturbed(key, jax.tree.map(jnp.zeros_like, leaves), spread, 1.0, 1.0)
        return jax.tree.map(jnp.where, zeroed, [0] * len(leaves), jax.tree.map(jnp.where, redrawn, fresh, leaves))

    leaves = jax.lax.cond(jnp.concatenate(chosen).any(), reset, lambda leaves: leaves, leaves)
    return jax.tree.unflatten(structure, leaves), jax.tree.unflatten(structure, map(jnp.logical_or, redrawn, zeroed))


def restarted(state: Any, fresh: Any, params: Params, masks: Params) -> Any:
    """Return an optimiser's `state` with the values of its `fresh` state wherever `masks` marks a weight.

    An array of the state belongs to a weight if it has its shape, and its path ends with the weight's. So Adam's
    moments become 0, and an optimiser's own copy of the weights becomes the new ones.
    """
    pairs = zip(jax.tree.leaves_with_path(params), jax.tree.leaves(masks), strict=True)
    by_path = {(path, weights.shape): mask for (path, weights), mask in pairs}

    def restart(path: Any, old: Any, new: Any) -> Any:
        endings = ((path[start:], jnp.shape(old)) for start in range(len(path) + 1))
        return next((jnp.where(by_path[own], new, old).astype(old.dtype) for own in endings if own in by_path), old)

    # Most steps reset nothing. A loop of no turns then costs nothing, where a conditional would copy the moments.
    turns = jnp.array([mask.any() for mask in by_path.values()]).any().astype(int)
    return jax.lax.fori_loop(0, turns, lambda _, state: jax.tree.map_with_path(restart, state, fresh), state)
