"""Classifiers that follow from sums over the examples, so that neither their order nor their grouping can matter.

Given NumPy's arrays, the functions compute with NumPy and SciPy, so float64 sums stay float64.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.ops.trees import Params, Scalar

Array = Any  # An array of NumPy or of JAX.


def linalg_for(x: Array) -> Any:
    """Return SciPy's linear algebra for a NumPy array, and JAX's for any other."""
    from scipy import linalg

    return linalg if isinstance(x, np.ndarray) else jax.scipy.linalg


def product(a: Array, b: Array) -> Array:
    """Multiply at full precision, which accelerators do not by default."""
    return a @ b if isinstance(a, np.ndarray) else jnp.matmul(a, b, precision="highest")


def compensated_add(total: Params, lost: Params, addend: Params) -> tuple[Params, Params]:
    """Return `total + addend`, and carry the rounding error into the next sum (Kahan, 1965).

    Args:
        total: the sum so far, as any pytree.
        lost: the rounding error of the earlier sums, like `total`. It starts as zeros.
        addend: the values to add, like `total`.

    Returns:
        The new total, and its rounding error.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> total, lost = jnp.float32(2**24), jnp.float32(0)  # Here a plain float32 sum ignores a 1.
        >>> for _ in range(4):
        ...     total, lost = ops.compensated_add(total, lost, 1.0)
        >>> int(total) - 2**24
        4
    """
    owed = jax.tree.map(jnp.add, addend, lost)
    new = jax.tree.map(jnp.add, total, owed)
    added = jax.tree.map(jnp.subtract, new, total)
    return new, jax.tree.map(jnp.subtract, owed, added)


def unit_length(features: Array) -> Array:
    """Return `f / |f|` along the last axis. A vector of zeros stays as it is.

    Args:
        features: the vectors f, `[..., features]`.

    Returns:
        An array of that shape.

    Examples:
        >>> import numpy as np
        >>> from cl_jax import ops
        >>> ops.unit_length(np.array([[3.0, 4.0], [0.0, 0.0]])).tolist()
        [[0.6, 0.8], [0.0, 0.0]]
    """
    xp = features.__array_namespace__()
    length = xp.linalg.norm(features, axis=-1, keepdims=True)
    return features / xp.where(length > 0, length, 1)


def lda_weights(counts: Array, sums: Array, gram: Array, shrinkage: Scalar) -> tuple[Array, Array]:
    """Solve linear discriminant analysis from sums over the examples (Hayes and Kanan, 2020).

    With the covariance within classes S, shrunk to `C = (1 - s) S + s mean(diag S) I`, a class with the mean mu gets
    `w = C^-1 (mu - m)` and `b = -w . (mu + m) / 2`. The overall mean m shifts the scores of all classes alike, and
    keeps them small.

    Args:
        counts: the number of examples of each class, `[classes]`.
        sums: the sum of each class's features, `[classes, features]`.
        gram: the sum of `f f'` over all examples, `[features, features]`.
        shrinkage: s, from 0 to 1.

    Returns:
        The weights `[classes, features]` and the biases `[classes]`, for equal priors.

    Examples:
        >>> import numpy as np
        >>> from cl_jax import ops
        >>> # One class has the examples -3 and -1, and the other has 1 and 3.
        >>> counts, sums, gram = np.array([2, 2]), np.array([[-4.0], [4.0]]), np.array([[20.0]])
        >>> weights, biases = ops.lda_weights(counts, sums, gram, shrinkage=0.0)
        >>> weights.tolist(), biases.tolist()
        ([[-2.0], [2.0]], [-2.0, -2.0])
    """
    means = sums / counts.clip(1)[:, None]
    centre = sums.sum(axis=0) / counts.sum()
    return discriminants(means, centre, within_classes(counts, sums, gram, shrinkage))


def discriminants(means: Array, centre: Array, covariance: Array) -> tuple[Array, Array]:
    """Return each Gaussian's log-density as weights and a bias, relative to that of a Gaussian at the `centre`."""
    weights = _solve(covariance, (means - centre).T).T
    biases = -(weights * (means + centre)).sum(axis=1) / 2
    return weights, biases


def within_classes(counts: Array, sums: Array, gram: Array, shrinkage: Scalar) -> Array:
    """Return the shrunk covariance within classes, which is the C of `lda_weights`."""
    means = sums / counts.clip(1)[:, None]
    within = (gram - product(sums.T, means)) / counts.sum()
    return (1 - shrinkage) * within + shrinkage * _mean_variance(within, gram / counts.sum()) * _identity(gram)


def ridge_weights(sums: Array, gram: Array, ridge: Scalar) -> Array:
    """Solve ridge regression on one-hot targets: `(G + ridge * mean(diag G) I)^-1 Q` (McDonnell et al., 2023).

    Args:
        sums: Q', the sum of each class's features, `[classes, features]`.
        gram: G, the sum of `f f'` over all examples, `[features, features]`.
        ridge: the regulariser. It is relative to G's diagonal, so that the features' scale does not matter.

    Returns:
        The weights, `[classes, features]`.

    Examples:
        >>> import numpy as np
        >>> from cl_jax import ops
        >>> features = np.eye(2)  # Each of two classes has one example.
        >>> ops.ridge_weights(features, features.T @ features, ridge=3.0).tolist()
        [[0.25, 0.0], [0.0, 0.25]]
    """
    return _solve(gram + ridge * _mean_variance(gram, gram) * _identity(gram), sums.T).T


def fecam_whitening(count: Array, total: Array, gram: Array, shrinkage: Scalar) -> Array:
    """Return the matrix that whitens one class's features for FeCAM (Goswami et al., 2023).

    It is the W with `W' W = R^-1`, where R is the correlation matrix of `S + s mean(diag S) I`, and S is the class's
    covariance.

    Args:
        count: the number of the class's examples.
        total: the sum of their features, `[features]`.
        gram: the sum of their `f f'`, `[features, features]`.
        shrinkage: s, the weight of the identity.

    Returns:
        W, `[features, features]`. The distance to the class is `|W (f - mean)|^2`.

    Examples:
        >>> import numpy as np
        >>> from cl_jax import ops
        >>> features = np.array([[1.0, 1.0], [-1.0, -1.0]])  # With the shrinkage, their correlation is 1/2.
        >>> w = ops.fecam_whitening(2, features.sum(axis=0), features.T @ features, shrinkage=1.0)
        >>> np.linalg.inv(w.T @ w).round(3).tolist()
        [[1.0, 0.5], [0.5, 1.0]]
    """
    xp = gram.__array_namespace__()
    linalg = linalg_for(gram)
    mean = total / xp.maximum(count, 1)
    second_moment = gram / xp.maximum(count, 1)
    covariance = second_moment - xp.outer(mean, mean)
    covariance += shrinkage * _mean_variance(covariance, second_moment) * _identity(gram)
    scale = covariance.diagonal() ** -0.5
    correlation = covariance * xp.outer(scale, scale)
    factor = linalg.cholesky(correlation, lower=True)
    return linalg.solve_triangular(factor, _identity(gram), lower=True)


def _mean_variance(covariance: Array, second_moment: Array) -> Array:
    """Return the mean variance, with a floor above rounding error, so that a class of one example can be solved."""
    floor = 1e-3 * second_moment.diagonal().mean() + 1e-20
    return covariance.__array_namespace__().maximum(covariance.diagonal().mean(), floor)


def _solve(matrix: Array, columns: Array) -> Array:
    """Return `matrix^-1 columns`, for a positive definite matrix."""
    linalg = linalg_for(matrix)
    return linalg.cho_solve(linalg.cho_factor(matrix), columns)


def _identity(matrix: Array) -> Array:
    return matrix.__array_namespace__().eye(len(matrix), dtype=matrix.dtype)
