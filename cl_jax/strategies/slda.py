"""Streaming Linear Discriminant Analysis (Hayes and Kanan, 2020): class means, and one covariance within classes."""

import jax
import jax.numpy as jnp

from cl_jax import ops
from cl_jax.ops.trees import Params
from cl_jax.settings.declared import setting
from cl_jax.strategies.closed_form import ClosedForm


class SLDA(ClosedForm):
    shrinkages: tuple[float, ...] = setting((1e-3, 0.01, 0.1, 0.5), "towards the identity, to choose from", "(0, 1]")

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
