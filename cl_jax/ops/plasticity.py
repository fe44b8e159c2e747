"""Keeping a network able to learn: measures of plasticity, cheap noise, and drawing weights anew."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cl_jax.ops.trees import Params, Scalar

DORMANT = 0.025  # Sokar et al. (2023) use this threshold.


def online_accuracy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Return the mean accuracy on a task's batches, each predicted before the step that learned from it.

    Args:
        logits: `[..., batches, examples, classes]`. Any leading axes, such as one for the tasks, are kept.
        labels: `[..., batches, examples]`.

    Returns:
        A share from 0 to 1.

    Examples:
        >>> import numpy as np
        >>> from cl_jax import ops
        >>> logits = np.array([[[1, 0], [1, 0]], [[1, 0], [0, 1]]])
        >>> float(ops.online_accuracy(logits, np.array([[0, 1], [0, 1]])))
        0.75
    """
    return (logits.argmax(axis=-1) == labels).mean(axis=(-2, -1))


def dormant_share(activations: Params, threshold: float = DORMANT) -> Scalar:
    """Return the share of units whose mean absolute activation is at most `threshold` times their layer's mean.

    Args:
        activations: one layer's `[examples, ..., units]`, or any pytree of layers. A channel counts as one unit.
        threshold: with 0, only units that are never active count (Sokar et al., 2023).

    Returns:
        A share from 0 to 1, over the units of all layers.

    Examples:
        >>> import numpy as np
        >>> from cl_jax import ops
        >>> float(ops.dormant_share(np.array([[0.0, 0.01, 3.0, 0.0], [0.0, 0.0, 1.0, 2.0]])))
        0.5
    """
    layers = [mean_magnitudes(layer) for layer in jax.tree.leaves(activations)]
    dormant = sum((magnitudes <= threshold * magnitudes.mean()).sum() for magnitudes in layers)
    return dormant / sum(len(magnitudes) for magnitudes in layers)


def effective_rank(features: jax.Array) -> jax.Array:
    """Return the exponential of the entropy of the singular values, scaled to sum to 1 (Roy and Vetterli, 2007).

    Args:
        features: `[examples, features]`. Rows of zeros make no difference.

    Returns:
        A number from 1 to the rank, or 0 if all features are 0.

    Examples:
        >>> import numpy as np
        >>> from cl_jax import ops
        >>> round(float(ops.effective_rank(np.eye(3))), 3), round(float(ops.effective_rank(np.ones((3, 3)))), 3)
        (3.0, 1.0)
    """
    xp = features.__array_namespace__()
    singular_values = xp.linalg.svdvals(features)
    shares = singular_values / xp.maximum(singular_values.sum(), 1e-30)
    entropy = -xp.sum(shares * xp.log(xp.maximum(shares, 1e-30)))
    return shares.sum() * xp.exp(entropy)  # The shares sum to 1, unless all features are 0.


def weight_size(params: Params) -> Scalar:
    """Return the mean absolute value of all weights.

    Args:
        params: any pytree of arrays.

    Returns:
        A scalar.

    Examples:
        >>> import numpy as np
        >>> from cl_jax import ops
        >>> float(ops.weight_size({"kernel": np.array([[1.0, -2.0, 3.0]]), "bias": np.zeros(1)}))
        1.5
    """
    leaves = jax.tree.leaves(params)
    total = sum(abs(leaf).sum(dtype="float32") for leaf in leaves)
    return total / float(sum(leaf.size for leaf in leaves))


def mean_magnitudes(activations: jax.Array) -> jax.Array:
    """Return each unit's mean absolute activation, over the examples and positions."""
    return abs(activations).reshape(-1, activations.shape[-1]).mean(axis=0)


def hashed_bits(key: jax.Array, shape: tuple[int, ...], start: int = 0) -> jax.Array:
    """Return 32 random bits for each position, counted from `start`.

    They come from a hash of the position, which costs a fraction of JAX's own numbers and so can run at every step.
    """
    first_word, second_word = jax.random.key_data(key)[:2]
    positions = jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape) + jnp.uint32(start % 2**32)
    # The golden ratio spreads the positions, and the steps of MurmurHash3's finaliser mix their bits.
    bits = (positions + first_word) * jnp.uint32(0x9E3779B1)
    bits = (bits ^ (bits >> 16) ^ second_word) * jnp.uint32(0x85EBCA6B)
    return (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)


def uniform_noise(key: jax.Array, shape: tuple[int, ...], start: int = 0) -> jax.Array:
    """Return uniform values of mean 0 and variance 1."""
    signed = jax.lax.bitcast_convert_type(hashed_bits(key, shape, start), jnp.int32)
    return signed * jnp.float32(3**0.5 / 2**31)


NEVER = 2**30  # A weight that was never reset has this age.


class Units(NamedTuple):
    """The weights of one layer's units, as positions among the leaves of the parameters.

    Attributes:
        count: the number of units.
        incoming: the arrays that have the units on their last axis.
        outgoing: the kernels that have them on the axis before, once for each position if they were flattened.
        biases: pairs of an outgoing kernel and the bias that is added to its product.
    """

    count: int  # type: ignore[assignment]
    incoming: tuple[int, ...]
    outgoing: tuple[int, ...]
    biases: tuple[tuple[int, int], ...] = ()


def spread_of(params: Params) -> Params:
    """Return each array's mean and deviation, as a pair.

    New weights are uniform, with the mean and the deviation that their array had at the start. So no initialiser needs
    to be known: a bias returns to 0, and a norm's gain to 1.
    """
    return jax.tree.map(lambda w: jnp.stack([jnp.mean(w, dtype=float), jnp.std(w, dtype=float)]), params)


def shrunk_and_perturbed(key: jax.Array, params: Params, spread: Params, shrink: Scalar, perturb: Scalar) -> Params:
    """Move each weight a share `shrink` of the way to its array's first mean, and add `perturb` times a new draw."""
    leaves, structure = jax.tree.flatten(params)
    changed = []
    start = 0  # The arrays take successive stretches of one stream of noise.
    for weights, (mean, deviation) in zip(leaves, jax.tree.leaves(spread), strict=True):
        shrunk = weights - shrink * (weights - mean)
        noise = perturb * deviation * uniform_noise(key, weights.shape, start)
        changed.append((shrunk + noise).astype(weights.dtype))
        start += weights.size
    return jax.tree.unflatten(structure, changed)


def outgoing_magnitudes(params: Params, units: Units) -> jax.Array:
    """Return each unit's mean absolute outgoing weight."""
    leaves = jax.tree.leaves(params)
    kernels = [leaves[place] for place in units.outgoing]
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
            if outputs is not None:
                for kernel, bias in units.biases:
                    shifted[bias] += _contribution(jnp.where(is_chosen, outputs, 0), old[kernel], old[bias])
        fresh = shrunk_and_perturbed(key, jax.tree.map(jnp.zeros_like, old), spread, shrink=1.0, perturb=1.0)
        new = jax.tree.map(jnp.where, redrawn, fresh, shifted)
        return [jnp.where(is_zeroed, 0, leaf) for is_zeroed, leaf in zip(zeroed, new, strict=True)]

    leaves = jax.lax.cond(jnp.concatenate(chosen).any(), reset, lambda leaves: leaves, leaves)
    masks = jax.tree.map(jnp.logical_or, redrawn, zeroed)
    return jax.tree.unflatten(structure, leaves), jax.tree.unflatten(structure, masks)


def _contribution(outputs: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """Return what the units' constant `outputs` add to the next layer through its `kernel`, shaped like its `bias`."""
    products = kernel * _along_rows(outputs, kernel)
    # A stack of heads has a bias for each head, and a convolution has one for all its positions.
    input_axes = tuple(range(bias.ndim - 1, products.ndim - 1))
    return products.sum(input_axes).astype(bias.dtype)


def weight_ages(params: Params, layers: Sequence[Units], unit_ages: Sequence[jax.Array]) -> list[Params]:
    """Return two trees that broadcast to `params`: the ages of the units that the weights feed, and that they read."""
    leaves, structure = jax.tree.flatten(params)
    incoming_ages = [jnp.int32(NEVER) for _ in leaves]
    outgoing_ages = list(incoming_ages)
    for units, ages in zip(layers, unit_ages, strict=True):
        for place in units.incoming:
            incoming_ages[place] = ages
        for place in units.outgoing:
            outgoing_ages[place] = jnp.minimum(outgoing_ages[place], _along_rows(ages, leaves[place]))
    return [jax.tree.unflatten(structure, incoming_ages), jax.tree.unflatten(structure, outgoing_ages)]


def restarted(state: Any, fresh: Any, params: Params, masks: Params) -> Any:
    """Return an optimiser's `state` with the values of its `fresh` state wherever `masks` marks a weight.

    So Adam's moments become 0, and an optimiser's own copy of the weights becomes the new ones.
    """
    mask_for = _finder_by_weight(params, masks)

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
    has_adam = any(_is_adam(node) for node in jax.tree.leaves(state, is_leaf=_is_adam))
    if not ages or not has_adam:
        return updates, new_state
    age_finders = [_finder_by_weight(params, tree) for tree in ages]

    def shift_moments(old: Any, new: Any, decays: Any) -> Any:
        def shift(path: Any, before: jax.Array, after: jax.Array, decay: jax.Array, nu_decay: jax.Array) -> jax.Array:
            lookups = [find(path, before) for find in age_finders]
            found_ages = [age for age in lookups if age is not None]
            if not before.size or not found_ages:
                return before
            decay = decay.ravel()[0].astype(float)
            nu_decay = nu_decay.ravel()[0]
            steps = [jnp.minimum(age + 1, new.count) for age in found_ages]
            ratios = [(1 - decay**new.count) / (1 - decay**step) for step in steps]
            change = (reduce(jnp.maximum, ratios) - 1) * after / decay
            # Adamax and Yogi have Adam's state, but their second moment does not simply decay.
            applies = (decay > 0) & (decay < 1) & (nu_decay > 0) & (nu_decay < 1)
            return jnp.where(applies, before + change, before).astype(before.dtype)

        return old._replace(
            mu=jax.tree.map_with_path(shift, old.mu, new.mu, decays.mu, decays.nu),
            nu=jax.tree.map_with_path(shift, old.nu, new.nu, decays.nu, decays.nu),
        )

    shifted_state = _map_adams(shift_moments, state, new_state, _adam_decays(update, grads, state))
    updates, _ = update(grads, shifted_state)
    return updates, new_state


def _adam_decays(update: Callable[[Params, Any], tuple[Params, Any]], grads: Params, state: Any) -> Any:
    """Return the `state` with each Adam's moments replaced by their decays.

    An optimiser does not tell its decays, but a step multiplies any difference in the moments by them.
    """

    def after_idle_step(moment: float) -> Any:
        def filled(adam: Any) -> Any:
            return adam._replace(mu=optax.tree.full_like(adam.mu, moment), nu=optax.tree.full_like(adam.nu, moment))

        _, new_state = update(optax.tree.zeros_like(grads), _map_adams(filled, state))
        return new_state

    return _map_adams(optax.tree.sub, after_idle_step(0.0), after_idle_step(-1.0))


def _is_adam(node: Any) -> bool:
    return isinstance(node, optax.ScaleByAdamState)


def _map_adams(function: Callable[..., Any], *states: Any) -> Any:
    """Return the first of an optimiser's `states`, with the `function` applied to each Adam in it and in the others."""

    def map_node(*nodes: Any) -> Any:
        return function(*nodes) if _is_adam(nodes[0]) else nodes[0]

    return jax.tree.map(map_node, *states, is_leaf=_is_adam)


def _finder_by_weight(params: Params, values: Params) -> Callable[[Any, Any], jax.Array | None]:
    """Return a function that finds which of the `values` belongs to a path and an array of an optimiser's state.

    Such an array belongs to a weight if it has its shape, and its path ends with the weight's.
    """
    pairs = zip(jax.tree.leaves_with_path(params), jax.tree.leaves(values), strict=True)
    by_path = {(path, weights.shape): value for (path, weights), value in pairs}

    def find(path: Any, array: Any) -> jax.Array | None:
        for start in range(len(path) + 1):
            ending = (path[start:], jnp.shape(array))
            if ending in by_path:
                return by_path[ending]
        return None

    return find


def _along_rows(unit_values: jax.Array, kernel: jax.Array) -> jax.Array:
    """Return a value for each row of a `kernel` that reads the units, as a column."""
    return jnp.tile(unit_values, kernel.shape[-2] // len(unit_values))[:, None]
