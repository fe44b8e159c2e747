"""Classifiers that follow from sums over the examples, so that neither their order nor their grouping can matter.

NumPy arrays are computed on by NumPy, in their own precision, so float64 sums stay float64.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.ops.trees import Params, Scalar


def linalg_for(x: jax.Array) -> Any:
    """Return SciPy's linear algebra for a NumPy array, and JAX's for any other."""
    from scipy import linalg

    return linalg if isinstance(x, np.ndarray) else jax.scipy.linalg


def product(a: jax.Array, b: jax.Array) -> jax.Array:
    """Multiply at full precision, which accelerators do not by default."""
    return a @ b if isinstance(a, np.ndarray) else jnp.matmul(a, b, precision="highest")


def compensated_add(total: Params, lost: Params, addend: Params) -> tuple[Params, Params]:
    """`total + addend`, with what rounding drops carried into the next sum (Kahan, 1965).

    Args:
        total: any pytree.
        lost: what earlier sums dropped, in that structure; zeros at first.
        addend: in that structure.

    Returns:
        The new total, and what it lacks.
    """
    owed = jax.tree.map(jnp.add, addend, lost)
    new = jax.tree.map(jnp.add, total, owed)
    return new, jax.tree.map(lambda owed, new, old: owed - (new - old), owed, new, total)


def unit_length(features: jax.Array) -> jax.Array:
    """`f / |f|` along the last axis, and 0 for 0.

    Args:
        features: `[..., features]`.

    Returns:
        An array of that shape.
    """
    xp = features.__array_namespace__()
    length = xp.linalg.norm(features, axis=-1, keepdims=True)
    return features / xp.where(length > 0, length, 1)


def lda_weights(counts: jax.Array, sums: jax.Array, gram: jax.Array, shrinkage: Scalar) -> tuple[jax.Array, jax.Array]:
    """`w = C^-1 mu` and `b = -w . mu / 2`, for the covariance within classes `C = (1 - s) S + s mean(diag S) I`.

    Args:
        counts: `[classes]`.
        sums: of each class's features, `[classes, features]`.
        gram: the sum of `f f'` over all examples, `[features, features]`.
        shrinkage: s.

    Returns:
        The weights `[classes, features]` and the biases `[classes]`, with equal priors (Hayes and Kanan, 2020).
    """
    means, centre = sums / counts.clip(1)[:, None], sums.sum(axis=0) / counts.sum()
    return discriminants(means, centre, within_classes(counts, sums, gram, shrinkage))


def discriminants(means: jax.Array, centre: jax.Array, covariance: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each Gaussian's log-density as weights and a bias, less that of one at the `centre`, which keeps scores small."""
    weights = _solved(covariance, (means - centre).T).T
    return weights, -(weights * (means + centre)).sum(axis=1) / 2


def within_classes(counts: jax.Array, sums: jax.Array, gram: jax.Array, shrinkage: Scalar) -> jax.Array:
    """The C of `lda_weights`."""
    means = sums / counts.clip(1)[:, None]
    within = (gram - product(sums.T, means)) / counts.sum()
    return (1 - shrinkage) * within + shrinkage * _mean_variance(within, gram / counts.sum()) * _identity(gram)


def ridge_weights(sums: jax.Array, gram: jax.Array, ridge: Scalar) -> jax.Array:
    """`(G + ridge * mean(diag G) I)^-1 Q`: least squares on one-hot targets.

    Args:
        sums: Q', the sum of each class's features, `[classes, features]`.
        gram: G, the sum of `f f'` over all examples, `[features, features]`.
        ridge: relative to G's diagonal, so that the features' scale does not matter.

    Returns:
        The weights, `[classes, features]`.
    """
    return _solved(gram + ridge * _mean_variance(gram, gram) * _identity(gram), sums.T).T


def fecam_whitening(count: jax.Array, total: jax.Array, gram: jax.Array, shrinkage: Scalar) -> jax.Array:
    """W with `W' W = R^-1`, where R is the correlation matrix of `S + s mean(diag S) I` (Goswami et al., 2023).

    Args:
        count: one class's examples.
        total: the sum of their features, `[features]`.
        gram: the sum of their `f f'`, `[features, features]`.
        shrinkage: s.

    Returns:
        `[features, features]`; the class's distance is `|W (f - mean)|^2`.
    """
    xp, linalg = gram.__array_namespace__(), linalg_for(gram)
    mean, second = total / xp.maximum(count, 1), gram / xp.maximum(count, 1)
    covariance = second - xp.outer(mean, mean)
    covariance += shrinkage * _mean_variance(covariance, second) * _identity(gram)
    scale = covariance.diagonal() ** -0.5
    factor = linalg.cholesky(covariance * xp.outer(scale, scale), lower=True)
    return linalg.solve_triangular(factor, _identity(gram), lower=True)


def _mean_variance(covariance: jax.Array, second_moment: jax.Array) -> jax.Array:
    """Never less than rounding leaves in it, so that a class of one example can still be solved for."""
    floor = 1e-3 * second_moment.diagonal().mean() + 1e-20
    return covariance.__array_namespace__().maximum(covariance.diagonal().mean(), floor)


def _solved(matrix: jax.Array, columns: jax.Array) -> jax.Array:
    linalg = linalg_for(matrix)
    return linalg.cho_solve(linalg.cho_factor(matrix), columns)


def _identity(matrix: jax.Array) -> jax.Array:
    return matrix.__array_namespace__().eye(len(matrix), dtype=matrix.dtype)
