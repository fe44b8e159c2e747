"""All that a head knows of its examples: their number and their sum in each class, and their second moments."""

import dataclasses
from collections.abc import Iterable
from typing import Literal

import numpy as np
from scipy.linalg import blas, lapack

from cl_jax.errors import InputError

SecondMoments = Literal["none", "shared", "per class"]
SWAMPING = 1e10  # A square so many times all smaller ones together leaves them six of float64's sixteen digits.
LARGE = 1e4  # Smaller values are never refused.


@dataclasses.dataclass
class Sums:
    """Sums over examples. They are float64, so that removing examples leaves nothing measurable behind.

    Attributes:
        kind: whether there is no Gram matrix, one for all classes, or one for each.
        counts: the number of examples, `[classes]`.
        totals: the sum of their features, `[classes, features]`.
        grams: the sums of the features' products, `[matrices, features, features]`, as upper triangles.
    """

    kind: SecondMoments
    counts: np.ndarray
    totals: np.ndarray
    grams: np.ndarray

    @classmethod
    def empty(cls, kind: SecondMoments, features: int = 0) -> "Sums":
        grams = np.zeros((_count_grams(kind, 0), features, features))
        return cls(kind, np.zeros(0), np.zeros((0, features)), grams)

    @property
    def means(self) -> np.ndarray:
        """The mean of each class's features, or zeros for a class with no example."""
        return self.totals / self.counts.clip(1)[:, None]

    def add(self, features: np.ndarray, members: np.ndarray) -> None:
        """Add rows of features in place. `members[row, class]` says how often, and is negative to remove them."""
        self.counts = _writable(self.counts)
        self.totals = _writable(self.totals)
        self.grams = _writable(self.grams)
        used = np.flatnonzero(members.any(axis=0))
        self.counts += members.sum(axis=0)
        self.totals[used] += product(members[:, used].T, features)
        if self.kind == "shared":
            _add_to_gram(self.grams[0], self.totals, features, members.sum(axis=1))
        if self.kind == "per class":
            for place in used:
                _add_to_gram(self.grams[place], self.totals[place : place + 1], features, members[:, place])

    def regrouped(self, places: np.ndarray, count: int) -> "Sums":
        """Move each class to its place among `count` classes. Those that meet are joined, and -1 removes one."""

        def moved(rows: np.ndarray) -> np.ndarray:
            result = np.zeros((count, *rows.shape[1:]))
            for place, row in zip(places, rows, strict=True):
                if place >= 0:
                    result[place] += row
            return result

        grams = moved(self.grams) if self.kind == "per class" else self.grams
        return Sums(self.kind, moved(self.counts), moved(self.totals), grams)

    def with_features(self, old_places: np.ndarray) -> "Sums":
        """Take each feature from its old place. With -1 it is new, and was 0 in all examples so far."""
        old_width = self.totals.shape[1]
        totals = np.pad(self.totals, ((0, 0), (0, 1)))[:, old_places]
        if np.array_equal(old_places[:old_width], np.arange(old_width)):  # Usually the new features all come last.
            grams = np.zeros((len(self.grams), len(old_places), len(old_places)))
            grams[:, :old_width, :old_width] = self.grams
        else:  # Another order may move entries across the diagonal.
            padded = np.pad(symmetric(self.grams), ((0, 0), (0, 1), (0, 1)))
            grams = np.triu(padded[:, old_places[:, None], old_places])
        return Sums(self.kind, self.counts.copy(), totals, grams)

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(self.kind, self.counts + other.counts, self.totals + other.totals, self.grams + other.grams)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays to store, with each triangle packed into a vector."""
        has_features = self.totals.shape[1] > 0
        triangles = [lapack.dtrttp(gram.T, uplo="L")[0] for gram in self.grams] if has_features else []
        return {"counts": self.counts, "totals": self.totals, "triangles": np.array(triangles)}

    @classmethod
    def from_arrays(cls, kind: SecondMoments, arrays: dict[str, np.ndarray]) -> "Sums":
        classes, width = arrays["totals"].shape
        grams = np.zeros((_count_grams(kind, classes), width, width))
        for gram, triangle in zip(grams, arrays["triangles"], strict=False):
            gram[:] = lapack.dtpttr(width, triangle, uplo="L")[0].T
        return cls(kind, arrays["counts"], arrays["totals"], grams)


def symmetric(triangles: np.ndarray) -> np.ndarray:
    """Return the symmetric matrices that have these upper triangles."""
    return triangles + np.triu(triangles, 1).mT


def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `left @ right` from SciPy's BLAS, which also makes the Gram matrix.

    NumPy brings a BLAS of its own, whose threads would go on spinning and slow SciPy's next call.
    """
    return blas.dgemm(1.0, right.T, left.T).T


def add_products(triangle: np.ndarray, features: np.ndarray, weights: np.ndarray) -> None:
    """Add `features' diag(weights) features` to an upper triangle, in place."""
    for sign in (1, -1):
        rows = sign * weights > 0
        if rows.any() and features.size:
            is_unweighted = np.all(weights == sign)
            scaled = features if is_unweighted else features[rows] * np.sqrt(sign * weights[rows, None])
            blas.dsyrk(sign, scaled.T, 1.0, triangle.T, lower=True, overwrite_c=True)


def check_sizes(name: str, chunks: Iterable[tuple[np.ndarray, np.ndarray]], squares: np.ndarray, count: int) -> None:
    """Refuse values so large that they would round the others out of the sums, where forgetting cannot restore them.

    Args:
        name: the source, for the message.
        chunks: row numbers with their features.
        squares: each feature's sum of squares over the examples that were learned.
        count: the number of those examples.
    """
    for rows, x in chunks:
        earlier = squares if len(squares) else np.zeros(x.shape[1])
        suspects = np.flatnonzero(np.abs(x).max(axis=0) > LARGE)
        ordered = np.sort(x[:, suspects] ** 2, axis=0)
        smaller = earlier[suspects] + np.cumsum(np.vstack([np.zeros(len(suspects)), ordered[:-1]]), axis=0)
        is_minority = 2 * np.arange(len(x), 0, -1)[:, None] <= count + len(x)
        swamps = is_minority & (smaller > 0) & (ordered > SWAMPING * smaller) & (ordered > LARGE**2)
        if swamps.any():
            feature = suspects[swamps.any(axis=0).argmax()]
            row = np.abs(x[:, feature]).argmax()
            raise InputError(
                f"{name}: example {rows[row] + 1} has the value {x[row, feature]:.3g} in feature {feature + 1}, which "
                "is too large beside the others to be learned or forgotten exactly. Mend it, take logarithms, or give "
                "the data as a table, whose columns may hold outliers"
            )
        squares = earlier + np.einsum("ef,ef->f", x, x)
        count += len(x)


def _count_grams(kind: SecondMoments, classes: int) -> int:
    return {"none": 0, "shared": 1, "per class": classes}[kind]


def _writable(array: np.ndarray) -> np.ndarray:
    """Copy the array if it is read-only, as joblib's are in its workers. BLAS would crash on writing to one."""
    return np.require(np.asarray(array), requirements=["C", "W"])


def _add_to_gram(triangle: np.ndarray, totals: np.ndarray, features: np.ndarray, weights: np.ndarray) -> None:
    """Add the rows' products. Where removing rows leaves a feature with only rounding errors, clear those."""
    before = triangle.diagonal().copy()
    add_products(triangle, features, weights)
    for feature in np.flatnonzero(triangle.diagonal() < 1e-14 * before):
        triangle[feature] = 0
        triangle[:, feature] = 0
        totals[:, feature] = 0
