"""Nearest class mean: the class whose mean has the greatest cosine with the features."""

import jax

from cl_jax import ops
from cl_jax.ops.trees import Params
from cl_jax.strategies.closed_form import ClosedForm


class NCM(ClosedForm):
    name = "ncm"
    summary = "closed form: the nearest class mean, by cosine"

    def solve(self, sums: dict[str, jax.Array], regulariser: jax.Array) -> Params:
        return {"weights": ops.unit_length(sums["sums"])}

    def scores(self, solution: Params, h: jax.Array) -> jax.Array:
        return super().scores(solution, ops.unit_length(h))
