"""Streaming Linear Discriminant Analysis (Hayes and Kanan, 2020): class means, and one covariance within classes."""

import numpy as np
from scipy import linalg

from cl_jax.config.setting import setting
from cl_jax.heads.base import Array, Parameters
from cl_jax.heads.sums import Sums, symmetric
from cl_jax.heads.tuned import TunedHead

SHRINKAGES = setting((0.003, 0.03, 0.1, 0.5), "shrinkages towards the identity, to choose from", "(0, 1]")
NOVELTY_SHRINKAGE = 0.1  # Held-out examples have no unknown class to choose it by.


class SLDAHead(TunedHead):
    """A head that scores with the linear discriminants of `ops.lda_weights`.

    `ops` imports JAX, so it is imported only where it is needed.
    """

    name = "slda"
    settings = {"shrinkages": SHRINKAGES}  # noqa: RUF012

    def solve_sums(self, sums: Sums, regulariser: float) -> dict[str, np.ndarray]:
        from cl_jax.ops.closed_form import lda_weights

        weights, biases = lda_weights(sums.counts, sums.totals, symmetric(sums.grams[0]), regulariser)
        return {"weights": weights, "biases": biases}

    def solution_shapes(self, width: int) -> dict[str, tuple[int, ...]]:
        return {"weights": (width,), "biases": ()}

    def scores(self, solution: dict[str, Array], features: Array) -> Array:
        return features @ solution["weights"].T + solution["biases"]

    def spread_of(self, sums: Sums) -> Parameters:
        """Return the Cholesky factor of the covariance within classes, and the class means whitened by it."""
        from cl_jax.ops.closed_form import within_classes

        covariance = within_classes(sums.counts, sums.totals, symmetric(sums.grams[0]), NOVELTY_SHRINKAGE)
        factor = linalg.cholesky(covariance, lower=True)
        centre = sums.totals.sum(axis=0) / sums.counts.sum()
        whitened_means = linalg.solve_triangular(factor, (sums.means - centre).T, lower=True).T
        return {"solution": {"means": whitened_means}, "factor": factor, "centre": centre}

    def shapes(self, width: int) -> Parameters:
        spread = {"solution": {"means": (width,)}, "factor": (width, width), "centre": (width,)}
        return super().shapes(width) | {"spread": spread}

    def feature_distances(self, parameters: Parameters, features: Array) -> Array:
        """Return Mahalanobis distances, because the linear scores would be surest of what lies farthest out."""
        from cl_jax.ops.closed_form import linalg_for

        centred = features - parameters["centre"]
        whitened = linalg_for(features).solve_triangular(parameters["factor"], centred.T, lower=True).T
        means = parameters["solution"]["means"]
        squared = (whitened**2).sum(axis=1, keepdims=True) - 2 * (whitened @ means.T) + (means**2).sum(axis=1)
        return squared.clip(0) ** 0.5
