"""What the published heads have in common. They are pure functions, of NumPy's arrays or of JAX's.

The classifier calls them in float64, and an experiment that adapts a network calls them inside its compiled passes.
Arrays about classes may begin with several axes of classes, as they do with a head for each task.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np

from cl_jax.heads.solver import Array, Parameters
from cl_jax.heads.sums import SecondMoments
from cl_jax.ops.closed_form import product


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
