"""Drawing weights anew, for whole units or a little for all.

New weights are uniform, with the mean and the deviation that their array had at the start. So no initialiser needs to
be known: a bias returns to 0, and a norm's gain to 1.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cl_jax.ops.noise import uniform_noise
from cl_jax.ops.trees import Params, Scalar

NEVER = 2**30  # This is the age of a weight that was never reset.


class Units(NamedTuple):
    """The weights of one layer's units, as places among the leaves of the parameters."""

    count: int  # type: ignore[assignment]
    incoming: tuple[int, ...]  # These have the units on their last axis.
    outgoing: tuple[int, ...]  # These have them on the one before, once for each position if they were flattened.
    biases: tuple[tuple[int, int], ...] = ()  # Each pair is an outgoing kernel, and the bias added to its product.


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
    key: jax.Array,
    params: Params,
    spread: Params,
    layers: Sequence[Units],
    chosen: Sequence[jax.Array],
    kept_outputs: Sequence[jax.Array | None] = (),
) -> tuple[Params, Params]:
    """Draw the chosen units' incoming weights anew, and zero their outgoing ones, so that they start with no effect.

    If a layer has `kept_outputs`, the next biases first gain what those activations of the chosen units contribute.
    Return the parameters, and a tree of masks that broadcast to them and are true where a weight starts anew.
    """
    leaves, structure = jax.tree.flatten(params)
    redrawn = [jnp.array(False) for _ in leaves]
    zeroed = list(redrawn)
    for units, is_chosen in zip(layers, chosen, strict=True):
        for place in units.incoming:
            redrawn[place] |= is_chosen
        for place in units.outgoing:
            zeroed[place] |= _along_rows(is_chosen, leaves[place])

    def reset(old: list[jax.Array]) -> list[jax.Array]:
        shifted = list(old)
        for units, is_chosen, outputs in zip(layers, chosen, kept_outputs, strict=False):
            if outputs is None:
                continue
            for kernel, bias in units.biases:
                products = old[kernel] * _along_rows(jnp.where(is_chosen, outputs, 0), old[kernel])
                # A stack of heads has a bias for each head, and a convolution has one for all its positions.
                input_axes = tuple(range(old[bias].ndim - 1, products.ndim - 1))
                shifted[bias] += products.sum(input_axes).astype(old[bias].dtype)
        fresh = shrunk_and_perturbed(key, jax.tree.map(jnp.zeros_like, old), spread, 1.0, 1.0)
        new = jax.tree.map(jnp.where, redrawn, fresh, shifted)
        return [jnp.where(is_zeroed, 0, leaf) for is_zeroed, leaf in zip(zeroed, new, strict=True)]

    leaves = jax.lax.cond(jnp.concatenate(chosen).any(), reset, lambda leaves: leaves, leaves)
    return jax.tree.unflatten(structure, leaves), jax.tree.unflatten(structure, map(jnp.logical_or, redrawn, zeroed))


def weight_ages(params: Params, layers: Sequence[Units], unit_ages: Sequence[jax.Array]) -> list[Params]:
    """Return two trees that broadcast to `params`: the ages of the units that the weights feed, and that they read."""
    leaves, structure = jax.tree.flatten(params)
    fed = [jnp.int32(NEVER) for _ in leaves]
    read = list(fed)
    for units, ages in zip(layers, unit_ages, strict=True):
        for place in units.incoming:
            fed[place] = ages
        for place in units.outgoing:
            read[place] = jnp.minimum(read[place], _along_rows(ages, leaves[place]))
    return [jax.tree.unflatten(structure, fed), jax.tree.unflatten(structure, read)]


def restarted(state: Any, fresh: Any, params: Params, masks: Params) -> Any:
    """Return an optimiser's `state` with the values of its `fresh` state wherever `masks` marks a weight.

    So Adam's moments become 0, and an optimiser's own copy of the weights becomes the new ones.
    """
    mask_for = _by_weight(params, masks)

    def restart(path: Any, old: Any, new: Any) -> Any:
        mask = mask_for(path, old)
        return old if mask is None else jnp.where(mask, new, old).astype(old.dtype)

    # Most steps reset nothing. A loop of no turns then costs nothing, where a conditional would copy the moments.
    turns = jnp.array([mask.any() for mask in jax.tree.leaves(masks)]).any().astype(int)
    return jax.lax.fori_loop(0, turns, lambda _, state: jax.tree.map_with_path(restart, state, fresh), state)


def update_by_age(
    update: Callable[[Params, Any], tuple[Params, Any]],
    grads: Params,
    state: Any,
    params: Params,
    ages: Sequence[Params],
) -> tuple[Params, Any]:
    """Call an optimiser's `update(grads, state)`, with any Adam in it correcting each weight's moments by its own age.

    Optax divides a moment of decay b by `1 - b^t`, with one count t for all weights. A weight in its k-th step needs
    `1 - b^k`. So the updates come from a second call, whose old moments are shifted such that the new ones are larger
    by the ratio of the two. That is exact whatever the optimiser does before and after Adam.

    Each of the `ages` broadcasts to `params`, and the least counts.
    """
    updates, new_state = update(grads, state)
    if not ages or not any(map(_is_adam, jax.tree.leaves(state, is_leaf=_is_adam))):
        return updates, new_state
    age_finders = [_by_weight(params, tree) for tree in ages]

    def after_idle_step(moment: float) -> Any:
        def filled(adam: Any) -> Any:
            return adam._replace(mu=optax.tree.full_like(adam.mu, moment), nu=optax.tree.full_like(adam.nu, moment))

        return update(optax.tree.zeros_like(grads), _map_adams(filled, state))[1]

    def shift_moments(old: Any, new: Any, decays: Any) -> Any:
        def shift(path: Any, before: jax.Array, after: jax.Array, decay: jax.Array, nu_decay: jax.Array) -> jax.Array:
            lookups = (find(path, before) for find in age_finders)
            found = [age for age in lookups if age is not None]
            if not before.size or not found:
                return before
            decay = decay.ravel()[0].astype(float)
            nu_decay = nu_decay.ravel()[0]
            ratios = [(1 - decay**new.count) / (1 - decay ** jnp.minimum(age + 1, new.count)) for age in found]
            change = (reduce(jnp.maximum, ratios) - 1) * after / decay
            # Adamax and Yogi have Adam's state, but their second moment does not simply decay.
            applies = (decay > 0) & (decay < 1) & (nu_decay > 0) & (nu_decay < 1)
            return jnp.where(applies, before + change, before).astype(before.dtype)

        return old._replace(
            mu=jax.tree.map_with_path(shift, old.mu, new.mu, decays.mu, decays.nu),
            nu=jax.tree.map_with_path(shift, old.nu, new.nu, decays.nu, decays.nu),
        )

    # An optimiser does not tell its decays, but a step multiplies any difference in the moments by them.
    decays = _map_adams(optax.tree.sub, after_idle_step(0.0), after_idle_step(-1.0))
    updates, _ = update(grads, _map_adams(shift_moments, state, new_state, decays))
    return updates, new_state


def _is_adam(node: Any) -> bool:
    return isinstance(node, optax.ScaleByAdamState)


def _map_adams(function: Callable[..., Any], *states: Any) -> Any:
    """Return the first of an optimiser's `states`, with the `function` applied to each Adam in it and in the others."""
    return jax.tree.map(lambda *nodes: function(*nodes) if _is_adam(nodes[0]) else nodes[0], *states, is_leaf=_is_adam)


def _by_weight(params: Params, values: Params) -> Callable[[Any, Any], jax.Array | None]:
    """Return a function that finds which of the `values` belongs to a path and an array of an optimiser's state.

    Such an array belongs to a weight if it has its shape, and its path ends with the weight's.
    """
    pairs = zip(jax.tree.leaves_with_path(params), jax.tree.leaves(values), strict=True)
    by_path = {(path, weights.shape): value for (path, weights), value in pairs}

    def find(path: Any, array: Any) -> jax.Array | None:
        endings = ((path[start:], jnp.shape(array)) for start in range(len(path) + 1))
        return next((by_path[ending] for ending in endings if ending in by_path), None)

    return find


def _along_rows(unit_values: jax.Array, kernel: jax.Array) -> jax.Array:
    """Return a value for each row of a `kernel` that reads the units, as a column."""
    return jnp.tile(unit_values, kernel.shape[-2] // len(unit_values))[:, None]
