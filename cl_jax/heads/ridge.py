"""The default head: ridge regression on one-hot labels, over random Fourier features.

Its regulariser is fixed and its temperature follows from the sums, so nothing in it depends on the examples' order.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import linalg
from scipy.linalg import blas, lapack

from cl_jax.heads.feature_maps import FeatureMap, unit_length
from cl_jax.heads.solver import Array, HeldOut, Parameters, Solver
from cl_jax.heads.sums import Sums, add_products, symmetric

FEW_ROWS = 64  # Up to so many, updating the inverse is quicker than solving again.
FEW_EXAMPLES = 8


def link(scores: Array, priors: Array, exponent: Array) -> Array:
    """Return logits for `p = softplus(scores) ** exponent`.

    Least squares estimates the probabilities themselves, but may go below 0, and shrinks them towards the priors.
    The exponent undoes that shrinkage.
    """
    xp = scores.__array_namespace__()
    softness = 0.05 * xp.sqrt(priors * priors.shape[0])
    z = xp.maximum(scores / softness, -30)
    return exponent * xp.log(softness * xp.where(z < -8, xp.exp(xp.minimum(z, 0)), xp.logaddexp(0, z)))


class Ridge(Solver):
    name = "ridge"

    def __init__(self, feature_map: FeatureMap, temperature: float | None = None) -> None:
        self.map, self.temperature = feature_map, temperature
        self.sums = Sums.empty("shared", feature_map.fixed)
        self._inverse: np.ndarray | None = None  # It is the upper triangle of the penalised Gram matrix's inverse.
        self._weights: np.ndarray | None = None
        self._frequencies: np.ndarray | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_inverse": None, "_frequencies": None, "parameters": None}

    def move_inputs(self, names: Sequence[str], sources: np.ndarray) -> None:
        fixed = self.map.fixed
        self.sums = self.sums.with_features(np.r_[:fixed, np.where(sources < 0, -1, fixed + sources)])
        self._inverse = self._weights = self._frequencies = None

    def squares(self) -> np.ndarray | None:
        if self.map.kind == "embeddings":
            return None
        return self.sums.grams[0].diagonal()[self.map.fixed :] / self.map.linear**2

    def recipe(self) -> Any:
        return self.map

    def clear(self) -> None:
        super().clear()
        self._inverse = self._weights = None

    def embed(self, x: np.ndarray) -> np.ndarray:
        return self.map.features(self._drawn(), x)

    def add(self, x: np.ndarray, members: np.ndarray) -> None:
        self.sums.add(h := self.embed(x), members)
        signs, self.parameters = members.sum(axis=1), None
        if self._inverse is None or self._weights is None or len(h) > FEW_ROWS or self.map.kind == "vectors":
            self._inverse = self._weights = None
            return
        # This is Woodbury's identity. A row that only moves to another class has the sign 0, and leaves the inverse.
        moved = self._times_inverse(h.T)
        scales, axes = np.linalg.eigh(np.diag(signs[signs != 0]) + h[signs != 0] @ moved[:, signs != 0])
        directions = moved[:, signs != 0] @ axes
        add_products(self._inverse, directions.T, -1 / scales)
        moved -= (directions / scales) @ (directions.T @ h.T)
        self._weights = self._weights + moved @ (members - signs[:, None] * (h @ self._weights))

    def regroup(self, places: np.ndarray, count: int) -> None:
        super().regroup(places, count)
        if self._weights is not None:  # They are linear in the classes' sums.
            self._weights = self._weights @ (places[:, None] == np.arange(count))

    def absorb(self, other: Solver) -> None:
        super().absorb(other)
        self._inverse = self._weights = None

    def solve(self) -> Parameters:
        counts = self.sums.counts
        if self._weights is None:
            self._weights = self._times_inverse(self.sums.totals.T)
        parameters = {"frequencies": self._drawn(), "weights": self._weights, "priors": counts / counts.sum()}
        parameters["exponent"] = np.array(1 / self.temperature if self.temperature else self._exponent(self._weights))
        return parameters | self._class_means()

    def logits(self, parameters: Parameters, x: Array) -> Array:
        scores = self._scores(parameters, x)
        if "means" in parameters:
            scores = scores + unit_length(x) @ parameters["means"]
        return link(scores, parameters["priors"], parameters["exponent"])

    def novelty(self, parameters: Parameters, x: Array, classes: np.ndarray) -> Array:
        """An embedding is new if no class scores high. In few dimensions some class always does, so leverage tells."""
        if self.map.kind == "embeddings":
            return 1 - self._scores(parameters, x)[:, classes].max(axis=1)
        h = self.map.features(parameters["frequencies"], x)
        return self._leverage(h) if isinstance(h, np.ndarray) else (h * (h @ symmetric(self._inverted()))).sum(axis=1)

    def held_out(self, x: np.ndarray, members: np.ndarray) -> HeldOut:
        """Leave each example out in turn, together with its copies. For least squares that has a closed form."""
        parameters, h = self.solved(), self.embed(x)
        leverage = self._leverage(h)
        rest = np.maximum(1 - members.sum(axis=1) * leverage, 1e-12)
        scores = (h @ parameters["weights"] - leverage[:, None] * members) / rest[:, None]
        logits = link(scores, parameters["priors"], parameters["exponent"])
        novelty = 1 - scores.max(axis=1) if self.map.kind == "embeddings" else leverage / rest
        return HeldOut(np.where(self.sums.counts > members, logits, -np.inf), novelty)

    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        facts = {"map": self.map, "temperature": self.temperature, "names": self.names}
        return facts, {key: self.solved()[key] for key in ("weights", "exponent") if self.sums.counts.size}

    @classmethod
    def restored(cls, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> "Ridge":
        """The stored solution spares a command that only predicts from solving again."""
        head = cls(FeatureMap(*facts["map"]), facts["temperature"])
        head.sums, head.names = Sums.from_arrays("shared", arrays), facts["names"]
        if "weights" in arrays:
            head._weights, priors = arrays["weights"], head.sums.counts / head.sums.counts.sum()
            solution = {"weights": head._weights, "exponent": arrays["exponent"], "priors": priors}
            head.parameters = solution | {"frequencies": head._drawn()} | head._class_means()
        return head

    def _scores(self, parameters: Parameters, x: Array) -> Array:
        return self.map.features(parameters["frequencies"], x) @ parameters["weights"]

    def _drawn(self) -> np.ndarray:
        if self._frequencies is None:
            self._frequencies = self.map.frequencies(self.names)
        return self._frequencies

    def _penalties(self) -> np.ndarray:
        """A vector's entries may be in any units, so each is penalised as if it were standardised."""
        gram, fixed = self.sums.grams[0], self.map.fixed
        penalties = np.full(len(gram), self.map.ridge)
        if self.map.kind == "vectors":
            squares, means = gram.diagonal()[fixed:] / gram[0, 0], gram[0, fixed:] / gram[0, 0]
            penalties[fixed:] = 3 * np.maximum(squares - means**2, 0) + 1e-9 * squares * gram[0, 0] + 1e-10
            penalties[0] = 1e-6
        return penalties

    def _inverted(self) -> np.ndarray:
        if self._inverse is None:
            matrix = self.sums.grams[0].copy()
            matrix[np.diag_indices_from(matrix)] += self._penalties()
            factor = linalg.cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
            self._inverse = lapack.dpotri(factor, lower=True, overwrite_c=True)[0].T
        return self._inverse

    def _times_inverse(self, columns: np.ndarray) -> np.ndarray:
        if columns.shape[1] == 1:
            return blas.dsymv(1.0, self._inverted().T, columns[:, 0], lower=True)[:, None]
        return blas.dsymm(1.0, self._inverted().T, columns, lower=True)

    def _leverage(self, h: np.ndarray) -> np.ndarray:
        """Return `h' A h` for each row, where A is the inverse. It is symmetric, so one triangle does half the work."""
        inverse = self._inverted()
        if len(h) == 1:
            return h[0] @ self._times_inverse(h.T)
        half = blas.dtrmm(1.0, inverse.T, h.T, lower=True).T
        return 2 * np.einsum("ef,ef->e", h, half) - np.einsum("ef,ef,f->e", h, h, inverse.diagonal())

    def _exponent(self, weights: np.ndarray) -> float:
        """The more of the labels' variance that generalised cross-validation finds explained, the sharper."""
        count, penalties = self.sums.counts.sum(), self._penalties()
        residual = (
            count - np.einsum("fc,cf", weights, self.sums.totals) - np.einsum("f,fc,fc", penalties, weights, weights)
        )
        freedom = len(penalties) - penalties @ self._inverted().diagonal()
        agreement = np.sum((self.sums.counts / count) ** 2)
        unexplained = residual / count / max((1 - freedom / count) ** 2 * (1 - agreement), 1e-12)
        exponent = 1 + self.map.sharpness * np.clip(1 - unexplained, 0, 1) ** (5 * agreement)
        return exponent * (1 + 0.25 * self._means_weight())  # Cosines are flatter than the scores.

    def _means_weight(self) -> float:
        """With few examples a class, the cosine to each class's mean steadies the scores. It fades as they grow."""
        return min(1.0, FEW_EXAMPLES / self.sums.counts.mean()) if self.map.kind == "embeddings" else 0.0

    def _class_means(self) -> Parameters:
        if not (weight := self._means_weight()):
            return {}
        means = unit_length(self.sums.totals[:, self.map.fixed :])
        return {"means": weight * (means - means.mean(axis=0)).T}
