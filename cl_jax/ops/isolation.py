"""Giving each task its own part of the network: HAT, PackNet and PathNet."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from cl_jax.ops.trees import Scalar


def hat_slope(progress: Scalar, max_slope: Scalar) -> Scalar:
    """Return the slope of HAT's sigmoid, `s = 1 / s_max + (s_max - 1 / s_max) * progress` (eq. 3.32).

    Args:
        progress: the share of the epoch that has passed, from 0 to 1.
        max_slope: s_max, the slope at the end of an epoch.

    Returns:
        A scalar.

    Examples:
        >>> from cl_jax import ops
        >>> [ops.hat_slope(progress, max_slope=4.0) for progress in (0.0, 0.5, 1.0)]
        [0.25, 2.125, 4.0]
    """
    return 1 / max_slope + (max_slope - 1 / max_slope) * progress


def hat_compensation(embedding: jax.Array, slope: Scalar, max_slope: Scalar, clip: Scalar = 50.0) -> jax.Array:
    """Return the factor that undoes the annealing in the gradient of a HAT embedding (eq. 3.33).

    It is `s_max (cosh(s e) + 1) / (s (cosh(e) + 1))`.

    Args:
        embedding: e, `[units]`.
        slope: s, from `hat_slope`.
        max_slope: s_max, the slope at the end of an epoch.
        clip: the bound on `|s e|`.

    Returns:
        The factor on the gradient, `[units]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> ops.hat_compensation(jnp.zeros(1), slope=100.0, max_slope=400.0).round(3).tolist()
        [4.0]
    """
    scaled = jnp.clip(slope * embedding, -clip, clip)
    return max_slope / slope * (jnp.cosh(scaled) + 1) / (jnp.cosh(embedding) + 1)


def hat_sparsity(attentions: Sequence[jax.Array], used: Sequence[jax.Array]) -> jax.Array:
    """Return the share of the free units that a task attends to: `sum a (1 - used) / sum (1 - used)` (eq. 3.35).

    Args:
        attentions: the task's attention a, as `[units]` for each layer.
        used: the highest attention of the earlier tasks, in the same shapes.

    Returns:
        A scalar.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> float(ops.hat_sparsity([jnp.array([1.0, 1.0, 0.0])], used=[jnp.array([1.0, 0.0, 0.0])]))
        0.5
    """
    attention = jnp.concatenate(list(attentions))
    free = 1 - jnp.concatenate(list(used))
    return jnp.sum(attention * free) / jnp.maximum(free.sum(), 1e-6)


def hat_plasticity(used_inputs: jax.Array, used_units: jax.Array, fan_in: int) -> jax.Array:
    """Return the mask `1 - min(used_input, used_unit)`, which freezes weights between two used units (eq. 3.31).

    Args:
        used_inputs: how much the earlier tasks use each input, `[inputs]`, from 0 to 1.
        used_units: the same for the layer's own units, `[units]`.
        fan_in: the number of the kernel's rows. After a flattened convolution, it is a multiple of the inputs.

    Returns:
        The factor on each weight's update, `[fan_in, units]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> ops.hat_plasticity(jnp.array([1.0, 0.0]), jnp.array([1.0, 0.0]), fan_in=2).tolist()
        [[0.0, 1.0], [1.0, 1.0]]
    """
    used_rows = jnp.tile(used_inputs, fan_in // len(used_inputs))
    return 1 - jnp.minimum(used_rows[:, None], used_units)


def prune_smallest(weights: jax.Array, candidates: jax.Array, share: Scalar) -> jax.Array:
    """Choose the `round(share * count)` candidates that are smallest in magnitude, as PackNet does (section 3.7.1).

    Args:
        weights: an array of any shape.
        candidates: a mask of the weights that may be pruned, in that shape.
        share: the share of the candidates to prune, from 0 to 1.

    Returns:
        A mask like `weights`, which is true at those to prune.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> weights = jnp.array([0.1, -3.0, 2.0])
        >>> candidates = jnp.array([False, True, True])
        >>> ops.prune_smallest(weights, candidates, share=0.5).tolist()
        [False, False, True]
    """
    magnitudes = jnp.where(candidates, jnp.abs(weights), jnp.inf).ravel()
    order = jnp.argsort(magnitudes)
    pruned = jnp.arange(weights.size) < jnp.round(share * candidates.sum())
    return jnp.zeros(weights.size, bool).at[order].set(pruned).reshape(weights.shape)


def mutate_path(key: jax.Array, path: jax.Array, modules: int, reach: int = 2) -> jax.Array:
    """Move each gene of a PathNet path with probability `1 / (layers * active)` (section 3.6).

    A move adds an integer from `-reach` to `reach`, and wraps around at the last module.

    Args:
        key: the random key for the moves.
        path: the indices of the active modules, `[layers, active]`.
        modules: the number of modules in a layer.
        reach: the longest move.

    Returns:
        A path of the same shape.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from cl_jax import ops
        >>> mutant = ops.mutate_path(jax.random.key(0), jnp.array([[0]]), modules=16, reach=1)
        >>> int(mutant[0, 0]) in (15, 0, 1)
        True
    """
    choice_key, shift_key = jax.random.split(key)
    mutates = jax.random.bernoulli(choice_key, 1 / path.size, path.shape)
    shifts = jax.random.randint(shift_key, path.shape, -reach, reach + 1)
    return (path + mutates * shifts) % modules
