"""FeCAM (Goswami et al., 2023): the least Mahalanobis distance, under a correlation matrix for each class."""

from functools import partial

from cl_jax import ops
from cl_jax.heads.published import Head, each_class
from cl_jax.heads.solver import Array, Parameters
from cl_jax.ops.closed_form import product


class ClassCovariances(Head):
    second_moments = "per class"

    def embed(self, drawn: Array, features: Array) -> Array:
        return ops.unit_length(features)

    def solve(self, sums: Parameters, regulariser: Array) -> Parameters:
        counts, whiten = sums["counts"], partial(ops.fecam_whitening, shrinkage=regulariser)
        whitening = each_class(whiten, counts.ndim, counts, sums["sums"], sums["grams"])
        return {"means": sums["sums"] / counts.clip(1)[..., None], "whitening": whitening}

    def scores(self, solution: Parameters, h: Array) -> Array:
        def nearness(mean: Array, whitening: Array) -> Array:
            return -(product(h - mean, whitening.T) ** 2).sum(axis=1)

        scores = each_class(nearness, solution["means"].ndim - 1, solution["means"], solution["whitening"])
        return scores.transpose(scores.ndim - 1, *range(scores.ndim - 1))
