"""FeCAM (Goswami et al., 2023): the least Mahalanobis distance, under a correlation matrix for each class."""

import numpy as np

from cl_jax.config.setting import POSITIVE, setting
from cl_jax.heads.base import Array, unit_length
from cl_jax.heads.sums import Sums, symmetric
from cl_jax.heads.tuned import TunedHead

SHRINKAGES = setting((0.1, 1.0, 10.0), "multiples of the mean variance to add, to choose from", POSITIVE)


class FeCAMHead(TunedHead):
    """A head that whitens the unit vector of the features for each class, with `ops.fecam_whitening`.

    It takes one class after another, so that only one class's temporary arrays exist at a time.
    """

    name = "fecam"
    settings = {"shrinkages": SHRINKAGES}  # noqa: RUF012
    second_moments = "per class"

    def features(self, drawn: Array, x: Array) -> Array:
        return unit_length(x)

    def solve_sums(self, sums: Sums, regulariser: float) -> dict[str, np.ndarray]:
        from cl_jax.ops.closed_form import fecam_whitening

        whitening = np.empty_like(sums.grams)
        for place, gram in enumerate(sums.grams):
            whitening[place] = fecam_whitening(sums.counts[place], sums.totals[place], symmetric(gram), regulariser)
        return {"means": sums.means, "whitening": whitening}

    def solution_shapes(self, width: int) -> dict[str, tuple[int, ...]]:
        return {"means": (width,), "whitening": (width, width)}

    def scores(self, solution: dict[str, Array], features: Array) -> Array:
        def nearness(mean: Array, whitening: Array) -> Array:
            whitened = (features - mean) @ whitening.T
            return -(whitened**2).sum(axis=1)

        if isinstance(features, np.ndarray):
            return np.array(list(map(nearness, solution["means"], solution["whitening"]))).T
        import jax

        return jax.lax.map(lambda pair: nearness(*pair), (solution["means"], solution["whitening"])).T
