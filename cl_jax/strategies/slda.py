"""Streaming Linear Discriminant Analysis (Hayes and Kanan, 2020): class means, and one covariance within classes."""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from cl_jax import ops
from cl_jax.ops.closed_form import within_classes
from cl_jax.ops.trees import Params
from cl_jax.settings.declared import setting
from cl_jax.strategies.closed_form import ClosedForm

NOVELTY_SHRINKAGE = 0.1  # validation data has no unknown class to choose it by


class SLDA(ClosedForm):
    shrinkages: tuple[float, ...] = setting((0.003, 0.03, 0.1, 0.5), "towards the identity, to choose from", "(0, 1]")

    name = "slda"
    summary = "closed form: linear discriminant analysis"

    @property
    def regularisers(self) -> tuple[float, ...]:
        return self.shrinkages

    def moments(self, h: jax.Array, members: jax.Array) -> dict[str, jax.Array]:
        return super().moments(h, members) | {"gram": jnp.matmul(h.T, h, precision="highest")}

    def solve(self, sums: dict[str, jax.Array], regulariser: jax.Array) -> Params:
        counts, totals = sums["counts"], sums["sums"]
        weights, biases = ops.lda_weights(counts.ravel(), totals.reshape(counts.size, -1), sums["gram"], regulariser)
        return {"weights": weights.reshape(totals.shape), "biases": biases.reshape(counts.shape)}

    def spread(self, sums: dict[str, jax.Array]) -> Params:
        counts, totals = sums["counts"].ravel(), sums["sums"].reshape(sums["counts"].size, -1)
        factor = jnp.linalg.cholesky(within_classes(counts, totals, sums["gram"], NOVELTY_SHRINKAGE))
        centre, means = totals.sum(axis=0) / counts.sum(), totals / jnp.maximum(counts, 1)[:, None]
        whitened = solve_triangular(factor, (means - centre).T, lower=True).T
        return {"factor": factor, "centre": centre, "means": whitened.reshape(sums["sums"].shape)}

    def distances(self, solution: Params, spread: Params, h: jax.Array) -> jax.Array:
        """Mahalanobis. The linear scores would be surest of what lies farthest out."""
        z, means = solve_triangular(spread["factor"], (h - spread["centre"]).T, lower=True).T, spread["means"]
        products = jnp.einsum("bf,tcf->btc", z, means, precision="highest")
        return jnp.sqrt(jnp.maximum(jnp.sum(z**2, axis=1)[:, None, None] - 2 * products + jnp.sum(means**2, axis=2), 0))
