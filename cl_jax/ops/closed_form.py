"""Classifiers that follow from sums over the examples, so that neither their order nor their grouping can matter."""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_factor, cho_solve, solve_triangular

from cl_jax.ops.trees import Params, Scalar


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
    length = jnp.linalg.norm(features, axis=-1, keepdims=True)
    return features / jnp.where(length > 0, length, 1)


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
    means, centre = sums / jnp.maximum(counts, 1)[:, None], sums.sum(axis=0) / counts.sum()
    return discriminants(means, centre, within_classes(counts, sums, gram, shrinkage))


def discriminants(means: jax.Array, centre: jax.Array, covariance: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each Gaussian's log-density as weights and a bias, less that of one at the `centre`, which keeps scores small."""
    weights = cho_solve(cho_factor(covariance), (means - centre).T).T
    return weights, -jnp.sum(weights * (means + centre), axis=1) / 2


def within_classes(counts: jax.Array, sums: jax.Array, gram: jax.Array, shrinkage: Scalar) -> jax.Array:
    """The C of `lda_weights`."""
    means = sums / jnp.maximum(counts, 1)[:, None]
    within = (gram - jnp.matmul(sums.T, means, precision="highest")) / counts.sum()
    return (1 - shrinkage) * within + shrinkage * _mean_variance(within, gram / counts.sum()) * jnp.eye(len(gram))


def ridge_weights(sums: jax.Array, gram: jax.Array, ridge: Scalar) -> jax.Array:
    """`(G + ridge * mean(diag G) I)^-1 Q`: least squares on one-hot targets.

    Args:
        sums: Q', the sum of each class's features, `[classes, features]`.
        gram: G, the sum of `f f'` over all examples, `[features, features]`.
        ridge: relative to G's diagonal, so that the features' scale does not matter.

    Returns:
        The weights, `[classes, features]`.
    """
    return cho_solve(cho_factor(gram + ridge * _mean_variance(gram, gram) * jnp.eye(len(gram))), sums.T).T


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
    mean, second = total / jnp.maximum(count, 1), gram / jnp.maximum(count, 1)
    covariance, identity = second - jnp.outer(mean, mean), jnp.eye(len(gram))
    covariance += shrinkage * _mean_variance(covariance, second) * identity
    scale = jax.lax.rsqrt(jnp.diagonal(covariance))
    return solve_triangular(jnp.linalg.cholesky(covariance * jnp.outer(scale, scale)), identity, lower=True)


def _mean_variance(covariance: jax.Array, second_moment: jax.Array) -> jax.Array:
    """Never less than rounding leaves in it, so that a class of one example can still be solved for."""
    return jnp.maximum(jnp.diagonal(covariance).mean(), 1e-3 * jnp.diagonal(second_moment).mean() + 1e-20)
