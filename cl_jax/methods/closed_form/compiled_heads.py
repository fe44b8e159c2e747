"""The published heads as an experiment compiles them."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import jax
import numpy as np

from cl_jax import ops
from cl_jax.heads.base import Array, Parameters
from cl_jax.heads.sums import SecondMoments
from cl_jax.ops.closed_form import linalg_for, product, within_classes

NOVELTY_SHRINKAGE = 0.1


class Head:
    """A way from sums to class scores.

    `sums` has the classes' `counts` and `sums`, and the second moments as one `gram` or each class's `grams`.
    """

    second_moments: ClassVar[SecondMoments] = "shared"

    def embed(self, drawn: Array, features: Array) -> Array:
        """Return what is summed. `drawn` is the head's random matrix, if it has one."""
        return features

    def solve(self, sums: Parameters, regulariser: Array) -> Parameters:
        raise NotImplementedError

    def scores(self, solution: Parameters, h: Array) -> Array:
        """Return each example's score for each class, `[examples, *classes]`."""
        return by_class(h, solution["weights"]) + solution.get("biases", 0)

    def spread(self, sums: Parameters) -> Parameters | None:
        """Return what `distances` needs beside the solution."""
        return None

    def distances(self, solution: Parameters, spread: Any, h: Array) -> Array:
        """Return how unlike each class an example is, `[examples, *classes]`."""
        return -self.scores(solution, h)


def by_class(h: Array, vectors: Array) -> Array:
    """Return the product of each example with each class's vector, `[examples, *classes]`."""
    return product(h, vectors.reshape(-1, vectors.shape[-1]).T).reshape(h.shape[0], *vectors.shape[:-1])


def each_class(function: Callable[..., Array], axes: int, *arrays: Array) -> Array:
    """Apply a function to one class after another, so that only one class's temporaries exist at a time."""
    classes = arrays[0].shape[:axes]
    flat = [x.reshape(-1, *x.shape[axes:]) for x in arrays]
    if isinstance(arrays[0], np.ndarray):
        results: Array = np.array([function(*own) for own in zip(*flat, strict=True)])
    else:
        results = jax.lax.map(lambda own: function(*own), flat)
    return results.reshape(*classes, *results.shape[1:])


class NearestMean(Head):
    second_moments = "none"

    def solve(self, sums: Parameters, regulariser: Array) -> Parameters:
        return {"weights": ops.unit_length(sums["sums"])}

    def scores(self, solution: Parameters, h: Array) -> Array:
        return super().scores(solution, ops.unit_length(h))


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


class RandomProjection(Head):
    def embed(self, drawn: Array, features: Array) -> Array:
        return product(features, drawn).clip(0)

    def solve(self, sums: Parameters, regulariser: Array) -> Parameters:
        totals = sums["sums"]
        weights = ops.ridge_weights(totals.reshape(-1, totals.shape[-1]), sums["gram"], regulariser)
        return {"weights": weights.reshape(totals.shape)}
