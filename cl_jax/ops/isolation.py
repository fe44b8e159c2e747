"""Giving each task its own part of the network: HAT, PackNet and PathNet."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from cl_jax.ops.trees import Scalar


def hat_slope(progress: Scalar, max_slope: Scalar) -> Scalar:
    """`s = 1 / s_max + (s_max - 1 / s_max) * progress`, the sigmoid's slope (eq. 3.32).

    Args:
        progress: through an epoch, from 0 to 1.
        max_slope: s_max.

    Returns:
        A scalar.
    """
    return 1 / max_slope + (max_slope - 1 / max_slope) * progress


def hat_compensation(embedding: jax.Array, slope: Scalar, max_slope: Scalar, clip: Scalar = 50.0) -> jax.Array:
    """`s_max (cosh(s e) + 1) / (s (cosh(e) + 1))`, which undoes the annealing in an embedding's gradient (eq. 3.33).

    Args:
        embedding: e, `[units]`.
        slope: s.
        max_slope: s_max.
        clip: the bound on `|s e|`.

    Returns:
        `[units]`, the factor on the gradient.
    """
    return max_slope / slope * (jnp.cosh(jnp.clip(slope * embedding, -clip, clip)) + 1) / (jnp.cosh(embedding) + 1)


def hat_sparsity(attentions: Sequence[jax.Array], used: Sequence[jax.Array]) -> jax.Array:
    """`sum a (1 - used) / sum (1 - used)`: the share of still free units that a task attends to (eq. 3.35).

    Args:
        attentions: a, `[units]` for each layer.
        used: the highest attention of the earlier tasks, in the same shapes.

    Returns:
        A scalar.
    """
    attention, free = jnp.concatenate(list(attentions)), 1 - jnp.concatenate(list(used))
    return jnp.sum(attention * free) / jnp.maximum(free.sum(), 1e-6)


def hat_plasticity(used_inputs: jax.Array, used_units: jax.Array, fan_in: int) -> jax.Array:
    """`1 - min(used_input, used_unit)`: no weight between two used units may change (eq. 3.31).

    Args:
        used_inputs: `[inputs]`, from 0 to 1.
        used_units: `[units]`, from 0 to 1.
        fan_in: the kernel's rows. After a flattened channels-last convolution it is a multiple of the inputs.

    Returns:
        `[fan_in, units]`.
    """
    return 1 - jnp.minimum(jnp.tile(used_inputs, fan_in // len(used_inputs))[:, None], used_units)


def prune_smallest(weights: jax.Array, candidates: jax.Array, share: Scalar) -> jax.Array:
    """Marks the `round(share * count)` candidates that are smallest in magnitude (section 3.7.1).

    Args:
        weights: any array.
        candidates: marks those that may be pruned, in that shape.
        share: from 0 to 1.

    Returns:
        Marks in the shape of `weights`.
    """
    magnitudes = jnp.where(candidates, jnp.abs(weights), jnp.inf).ravel()
    order = jnp.argsort(magnitudes)
    pruned = jnp.arange(weights.size) < jnp.round(share * candidates.sum())
    return jnp.zeros(weights.size, bool).at[order].set(pruned).reshape(weights.shape)


def mutate_path(key: jax.Array, path: jax.Array, modules: int, reach: int = 2) -> jax.Array:
    """Moves each gene with probability `1 / (layers * active)`, around a ring of modules (section 3.6).

    Args:
        key: draws the moves.
        path: `[layers, active]` indices of modules.
        modules: how many a layer has.
        reach: the longest move.

    Returns:
        A path of the same shape.
    """
    choice_key, shift_key = jax.random.split(key)
    mutates = jax.random.bernoulli(choice_key, 1 / path.size, path.shape)
    return (path + mutates * jax.random.randint(shift_key, path.shape, -reach, reach + 1)) % modules
