"""Measures of whether a network can still learn (Dohare et al., 2024). They take NumPy's arrays as well as JAX's."""

import jax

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
