"""Streaming Linear Discriminant Analysis (Hayes and Kanan, 2020): class means, and one covariance within classes."""

from typing import Any

from cl_jax import ops
from cl_jax.heads.published import Head, by_class
from cl_jax.heads.solver import Array, Parameters
from cl_jax.ops.closed_form import linalg_for, within_classes

NOVELTY_SHRINKAGE = 0.1  # Validation data has no unknown class to choose it by.


class LinearDiscriminant(Head):
    def solve(self, sums: Parameters, regulariser: Array) -> Parameters:
        counts, totals = sums["counts"], sums["sums"]
        weights, biases = ops.lda_weights(counts.ravel(), totals.reshape(counts.size, -1), sums["gram"], regulariser)
        return {"weights": weights.reshape(totals.shape), "biases": biases.reshape(counts.shape)}

    def spread(self, sums: Parameters) -> Parameters:
        counts, totals = sums["counts"].ravel(), sums["sums"].reshape(sums["counts"].size, -1)
        linalg = linalg_for(totals)
        factor = linalg.cholesky(within_classes(counts, totals, sums["gram"], NOVELTY_SHRINKAGE), lower=True)
        centre, means = totals.sum(axis=0) / counts.sum(), totals / counts.clip(1)[:, None]
        whitened = linalg.solve_triangular(factor, (means - centre).T, lower=True).T
        return {"factor": factor, "centre": centre, "means": whitened.reshape(sums["sums"].shape)}

    def distances(self, solution: Parameters, spread: Any, h: Array) -> Array:
        """Return Mahalanobis distances. The linear scores would be surest of what lies farthest out."""
        z = linalg_for(h).solve_triangular(spread["factor"], (h - spread["centre"]).T, lower=True).T
        means = spread["means"]
        lengths = (z**2).sum(axis=1).reshape(-1, *[1] * (means.ndim - 1))
        return (lengths - 2 * by_class(z, means) + (means**2).sum(axis=-1)).clip(0) ** 0.5
