"""Nearest class mean: the class whose mean has the greatest cosine with the features."""

import numpy as np

from cl_jax.heads.base import Array, unit_length
from cl_jax.heads.sums import Sums
from cl_jax.heads.tuned import TunedHead


class NCMHead(TunedHead):
    """A head that keeps only each class's sum of features, and has no regulariser."""

    name = "ncm"
    second_moments = "none"

    def solve_sums(self, sums: Sums, regulariser: float) -> dict[str, np.ndarray]:
        return {"weights": unit_length(sums.totals)}

    def solution_shapes(self, width: int) -> dict[str, tuple[int, ...]]:
        return {"weights": (width,)}

    def scores(self, solution: dict[str, Array], features: Array) -> Array:
        return unit_length(features) @ solution["weights"].T
