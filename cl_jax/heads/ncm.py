"""Nearest class mean: the class whose mean has the greatest cosine with the features."""

from cl_jax import ops
from cl_jax.heads.published import Head
from cl_jax.heads.solver import Array, Parameters


class NearestMean(Head):
    second_moments = "none"

    def solve(self, sums: Parameters, regulariser: Array) -> Parameters:
        return {"weights": ops.unit_length(sums["sums"])}

    def scores(self, solution: Parameters, h: Array) -> Array:
        return super().scores(solution, ops.unit_length(h))
