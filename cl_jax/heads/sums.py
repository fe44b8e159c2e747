"""All that a head knows of its examples: their number and sum in each class, and their second moments."""

import dataclasses
from collections.abc import Iterable
from typing import Literal

import numpy as np
from scipy.linalg import blas, lapack

from cl_jax.errors import InputError

SecondMoments = Literal["none", "shared", "per class"]
SWAMPING = 1e10  # A square so many times all smaller ones together leaves them six of float64's sixteen digits.


@dataclasses.dataclass
class Sums:
    """The sums are float64, so that removing examples leaves nothing measurable behind."""

    kind: SecondMoments
    counts: np.ndarray  # [classes]
    totals: np.ndarray  # [classes, features]
    grams: np.ndarray  # [0, 1 or classes, features, features]. Only the upper triangles are filled.

    @classmethod
    def empty(cls, kind: SecondMoments, features: int = 0) -> "Sums":
        return cls(kind, np.zeros(0), np.zeros((0, features)), np.zeros((int(kind == "shared"), features, features)))

    def add(self, h: np.ndarray, members: np.ndarray) -> None:
        """Add rows of features in place. `members[row, class]` says how often, and is negative to remove them."""
        # joblib gives its workers read-only memory maps, and BLAS would crash the process on writing to one.
        arrays = self.counts, self.totals, self.grams
        self.counts, self.totals, self.grams = (np.require(np.asarray(x), requirements=["C", "W"]) for x in arrays)
        used = np.flatnonzero(members.any(axis=0))
        self.counts += members.sum(axis=0)
        self.totals[used] += members[:, used].T @ h
        if self.kind == "shared":
            _add_to_gram(self.grams[0], self.totals, h, members.sum(axis=1))
        if self.kind == "per class":
            for place in used:
                _add_to_gram(self.grams[place], self.totals[place : place + 1], h, members[:, place])

    def regrouped(self, places: np.ndarray, count: int) -> "Sums":
        """Move each class to its place among `count` classes. Those that meet are joined, and -1 removes one."""

        def moved(x: np.ndarray) -> np.ndarray:
            result = np.zeros((count, *x.shape[1:]))
            for place, own in zip(places, x, strict=True):
                if place >= 0:
                    result[place] += own
            return result

        grams = moved(self.grams) if self.kind == "per class" else self.grams
        return Sums(self.kind, moved(self.counts), moved(self.totals), grams)

    def with_features(self, sources: np.ndarray) -> "Sums":
        """Take each feature from its place in `sources`. With -1 it is new, and was 0 in all examples so far."""
        totals, width = np.pad(self.totals, ((0, 0), (0, 1)))[:, sources], self.totals.shape[1]
        if np.array_equal(sources[:width], np.arange(width)):  # Usually the new features all come last.
            grams = np.zeros((len(self.grams), len(sources), len(sources)))
            grams[:, :width, :width] = self.grams
        else:  # Another order may move entries across the diagonal.
            padded = np.pad(symmetric(self.grams), ((0, 0), (0, 1), (0, 1)))
            grams = np.triu(padded[:, sources[:, None], sources])
        return Sums(self.kind, self.counts.copy(), totals, grams)

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(self.kind, self.counts + other.counts, self.totals + other.totals, self.grams + other.grams)

    def to_arrays(self) -> dict[str, np.ndarray]:
        width = self.totals.shape[1]
        packed = np.array([lapack.dtrttp(gram.T, uplo="L")[0] for gram in self.grams if width])
        return {"counts": self.counts, "totals": self.totals, "triangles": packed}

    @classmethod
    def from_arrays(cls, kind: SecondMoments, arrays: dict[str, np.ndarray]) -> "Sums":
        counts, width = arrays["counts"], arrays["totals"].shape[1]
        grams = np.zeros(({"none": 0, "shared": 1, "per class": len(counts)}[kind], width, width))
        for gram, packed in zip(grams, arrays["triangles"], strict=False):
            gram[:] = lapack.dtpttr(width, packed, uplo="L")[0].T
        return cls(kind, counts, arrays["totals"], grams)


def check_sizes(name: str, chunks: Iterable[tuple[np.ndarray, np.ndarray]], squares: np.ndarray, count: int) -> None:
    """Refuse values so large that they would round the others out of the sums, where forgetting cannot restore them.

    `chunks` has row numbers with their features. `squares` sums those of the `count` examples that were learned.
    """
    for rows, x in chunks:
        earlier = squares if len(squares) else np.zeros(x.shape[1])
        squares = earlier + np.einsum("ef,ef->f", x, x)
        suspects = np.flatnonzero(np.abs(x).max(axis=0) > 1e4)
        ordered = np.sort(x[:, suspects] ** 2, axis=0)
        smaller = earlier[suspects] + np.cumsum(np.vstack([np.zeros(len(suspects)), ordered[:-1]]), axis=0)
        is_minority = 2 * np.arange(len(x), 0, -1)[:, None] <= count + len(x)
        swamps = is_minority & (smaller > 0) & (ordered > SWAMPING * smaller) & (ordered > 1e8)
        if swamps.any():
            feature = suspects[swamps.any(axis=0).argmax()]
            row = np.abs(x[:, feature]).argmax()
            raise InputError(
                f"{name}: example {rows[row] + 1} has the value {x[row, feature]:.3g} in feature {feature + 1}, which "
                "is too large beside the others to be learned or forgotten exactly. Mend it, take logarithms, or give "
                "the data as a table, whose columns may hold outliers"
            )
        count += len(x)


def add_products(triangle: np.ndarray, h: np.ndarray, weights: np.ndarray) -> None:
    """Add `h' diag(weights) h` to an upper triangle, in place."""
    for sign in (1, -1):
        rows = sign * weights > 0
        if rows.any() and h.size:
            is_plain = np.all(weights == sign)
            scaled = h if is_plain else h[rows] * np.sqrt(sign * weights[rows, None])
            blas.dsyrk(sign, scaled.T, 1.0, triangle.T, lower=True, overwrite_c=True)


def _add_to_gram(triangle: np.ndarray, totals: np.ndarray, h: np.ndarray, weights: np.ndarray) -> None:
    """Add the rows' products. Where removing rows leaves a feature with only rounding errors, clear those."""
    before = triangle.diagonal().copy()
    add_products(triangle, h, weights)
    for feature in np.flatnonzero(triangle.diagonal() < 1e-14 * before):
        triangle[feature] = triangle[:, feature] = totals[:, feature] = 0


def symmetric(triangles: np.ndarray) -> np.ndarray:
    return triangles + np.triu(triangles, 1).mT
