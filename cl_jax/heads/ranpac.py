"""RanPAC's head (McDonnell et al., 2023): ridge regression on a wide, fixed, random layer."""

from cl_jax import ops
from cl_jax.heads.published import Head
from cl_jax.heads.solver import Array, Parameters
from cl_jax.ops.closed_form import product


class RandomProjection(Head):
    def embed(self, drawn: Array, features: Array) -> Array:
        return product(features, drawn).clip(0)

    def solve(self, sums: Parameters, regulariser: Array) -> Parameters:
        totals = sums["sums"]
        weights = ops.ridge_weights(totals.reshape(-1, totals.shape[-1]), sums["gram"], regulariser)
        return {"weights": weights.reshape(totals.shape)}
