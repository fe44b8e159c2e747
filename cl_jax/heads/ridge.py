"""The default head: ridge regression on one-hot labels, over random Fourier features (Rahimi and Recht, 2007).

Its regulariser is fixed and its temperature follows from the sums, so nothing in it depends on the examples' order.
"""

import json
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import linalg
from scipy.linalg import blas, lapack

from cl_jax.heads.base import Array, FeatureKind, Head, HeldOut, Parameters, named_random, seeded_random, unit_length
from cl_jax.heads.sums import Sums, add_products, product, symmetric

FEW_ROWS = 64  # Up to so many new rows, updating the inverse is quicker than solving again.
FEW_EXAMPLES = 8  # Up to so many examples of a class, the cosine to its mean has its full weight.
NARROWEST_EMBEDDING = 256  # Narrower arrays are seldom embeddings.


class FeatureMap(NamedTuple):
    """Features on which ridge regression draws curved boundaries: a constant, waves, and the inputs themselves.

    The waves are random Fourier features (Rahimi and Recht, 2007): cosines of random projections of the inputs.

    No map depends on the labels, or changes an earlier example's features. A map is stored as a list in this order.

    Attributes:
        kind: "embeddings", "vectors" in any units, or a "table".
        waves: the number of random frequencies.
        linear: the weight of the inputs themselves.
        ridge: the regulariser.
        sharpness: the most that is added to the exponent of `_link`.
        nearness: in an embedding's novelty, the weight of the cosine to a class's mean beside that class's score.
        precision: the type in which a table's waves are computed. They are summed in float64 either way.
    """

    kind: str
    waves: int
    linear: float
    ridge: float
    sharpness: float
    nearness: float = 0.0
    precision: str = "float64"

    @property
    def fixed(self) -> int:
        """The number of features before the inputs."""
        return 1 + self.waves * (2 if self.kind == "table" else 1)

    def features(
        self, frequencies: Array, x: Array, matmul: Callable[[Array, Array], Array] = operator.matmul
    ) -> Array:
        xp = x.__array_namespace__()
        if self.kind == "table":
            phases = matmul(x, frequencies)
            if self.precision == "float32":
                phases = phases.astype(xp.float32)
            waves = [xp.cos(phases) / self.waves**0.5, xp.sin(phases) / self.waves**0.5]
        else:
            waves = [xp.cos(matmul(unit_length(x), frequencies)) * (2 / self.waves) ** 0.5]
        inputs = unit_length(x) if self.kind == "embeddings" else x
        constant = xp.ones((x.shape[0], 1), x.dtype)
        return xp.concatenate([constant, *waves, self.linear * inputs], axis=1)

    def frequencies(self, names: Sequence[str]) -> np.ndarray:
        """Return the frequencies, `[inputs, waves]`, for the inputs with these names."""
        if self.kind != "table":
            return _orthogonal_frequencies(len(names), self.waves)
        return np.array([_table_frequencies(name, self.waves) for name in names]).reshape(-1, self.waves)


# The constants were chosen on validation data.
MAPS = {
    "embeddings": FeatureMap("embeddings", waves=2816, linear=0.3, ridge=0.05, sharpness=2.8),
    "image embeddings": FeatureMap("embeddings", waves=2816, linear=0.3, ridge=0.4, sharpness=2.8, nearness=1.0),
    "vectors": FeatureMap("vectors", waves=1024, linear=1.0, ridge=0.05, sharpness=1.8),
    "table": FeatureMap("table", waves=1024, linear=2.0, ridge=1.0, sharpness=1.8, precision="float32"),
}


@lru_cache(4)
def _orthogonal_frequencies(inputs: int, waves: int) -> np.ndarray:
    """Draw orthogonal blocks, which approximate the kernel better than independent draws (Yu et al., 2016)."""
    random = named_random("embeddings")
    sizes = np.diff([*range(0, waves, inputs), waves])
    blocks = [np.linalg.qr(random.randn(inputs, size))[0] for size in sizes]
    return np.hstack(blocks) * inputs**0.5


@lru_cache(4096)
def _table_frequencies(name: str, waves: int) -> np.ndarray:
    """Draw one input's frequencies. Each wave sees a share of the columns, and has its own bandwidth."""
    column, share, digest = json.loads(name)
    is_seen = named_random(column).random_sample(waves) < share
    bandwidths = np.exp(named_random("bandwidths").randn(waves))
    return is_seen * 1.8 * bandwidths * seeded_random(digest).randn(waves)


def _link(scores: Array, softness: Array, exponent: Array) -> Array:
    """Return the logits of `p = softplus(scores) ** exponent`, where the softplus bends over a width of `softness`.

    Least squares estimates the probabilities themselves, but may go below 0, and shrinks them towards the priors.
    The softplus keeps them positive, and the exponent undoes the shrinkage.
    """
    xp = scores.__array_namespace__()
    softness = xp.maximum(softness, 1e-9)  # An experiment has places for classes that are still to come.
    scaled = xp.maximum(scores / softness, -30)
    softplus = xp.where(scaled < -8, xp.exp(xp.minimum(scaled, 0)), xp.logaddexp(0, scaled))
    return exponent * xp.log(softness * softplus)


class RidgeHead(Head):
    """Ridge regression over a `FeatureMap`. It keeps its last inverse, so that a few new rows are learned quickly."""

    name = "ridge"

    def __init__(self, feature_map: FeatureMap, temperature: float | None = None) -> None:
        self.map = feature_map
        self.temperature = temperature
        self.sums = Sums.empty("shared", feature_map.fixed)
        self._inverse: np.ndarray | None = None  # The upper triangle of the penalised Gram matrix's inverse.
        self._weights: np.ndarray | None = None  # [features, classes]
        self._frequencies: np.ndarray | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_inverse": None, "_frequencies": None, "parameters": None}

    @classmethod
    def create(cls, kind: FeatureKind, width: int, values: Mapping[str, Any], temperature: float | None) -> Self:
        if kind == "table":
            return cls(MAPS["table"], temperature)
        if kind == "images":
            return cls(MAPS["image embeddings"], temperature)
        if kind == "texts" or width >= NARROWEST_EMBEDDING:
            return cls(MAPS["embeddings"], temperature)
        return cls(MAPS["vectors"], temperature)

    # Learning.

    def _move_inputs(self, names: Sequence[str], old_places: np.ndarray) -> None:
        fixed = self.map.fixed
        places_of_inputs = np.where(old_places < 0, -1, fixed + old_places)
        self.sums = self.sums.with_features(np.concatenate([np.arange(fixed), places_of_inputs]))
        self._frequencies = None
        self._drop_solution()

    def embed(self, x: np.ndarray) -> np.ndarray:
        return self.map.features(self._drawn(), x, product)

    def summed_features(self, width: int) -> int:
        return self.map.fixed + width

    def add(self, x: np.ndarray, members: np.ndarray) -> None:
        features = self.embed(x)
        self.sums.add(features, members)
        self.parameters = None
        # The penalties of vectors change with every row, which an update cannot follow.
        if self._inverse is None or self._weights is None or len(x) > FEW_ROWS or self.map.kind == "vectors":
            self._drop_solution()
            return

        # This is Woodbury's identity. A row that only moves to another class has the sign 0, and leaves the inverse.
        signs = members.sum(axis=1)
        is_counted = signs != 0
        gains = self._times_inverse(features.T)
        scales, axes = np.linalg.eigh(np.diag(signs[is_counted]) + features[is_counted] @ gains[:, is_counted])
        directions = gains[:, is_counted] @ axes
        add_products(self._inverse, directions.T, -1 / scales)
        gains -= (directions / scales) @ (directions.T @ features.T)
        residuals = members - signs[:, None] * (features @ self._weights)
        self._weights = self._weights + gains @ residuals

    def regroup(self, places: np.ndarray, count: int) -> None:
        super().regroup(places, count)
        if self._weights is not None:  # The weights are linear in the classes' sums.
            self._weights = self._weights @ (places[:, None] == np.arange(count))

    def absorb(self, other: Self) -> None:
        super().absorb(other)
        self._drop_solution()

    def clear(self) -> None:
        super().clear()
        self._drop_solution()

    def held_out(self, x: np.ndarray, members: np.ndarray, among: np.ndarray | None = None) -> HeldOut:
        parameters = self.solved()
        scores, leverage = self.held_out_scores(x, members)
        logits = _link(scores, parameters["solution"]["softness"], parameters["exponent"])
        novelty = leverage
        if self.map.kind == "embeddings":
            novelty = 1 - (scores + self.map.nearness * self._held_out_cosines(x, members)).max(axis=1)
        has_others = self.sums.counts > members
        if among is not None:
            has_others &= among
        return HeldOut(np.where(has_others, logits, -np.inf), novelty)

    def held_out_scores(self, x: np.ndarray, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each example's scores and leverage if it is left out with its copies, which has a closed form."""
        features = self.embed(x)
        leverage = self._leverage(features)
        rest = np.maximum(1 - members.sum(axis=1) * leverage, 1e-12)
        scores = product(features, self.solved()["solution"]["weights"].T)
        return (scores - leverage[:, None] * members) / rest[:, None], leverage / rest

    def _held_out_cosines(self, x: np.ndarray, members: np.ndarray) -> np.ndarray:
        """Return each example's cosine to each class's mean, if it is left out of that with its copies."""
        totals = self.sums.totals[:, self.map.fixed :] / self.map.linear
        products = unit_length(x) @ totals.T
        squared_lengths = (totals**2).sum(axis=1) - 2 * members * products + members**2
        return (products - members) / np.sqrt(squared_lengths.clip(1e-6))

    def squares(self) -> np.ndarray | None:
        if self.map.kind == "embeddings":
            return None
        return self.sums.grams[0].diagonal()[self.map.fixed :] / self.map.linear**2

    def recipe(self) -> Any:
        return self.map._replace(nearness=0.0)

    def novelty_recipe(self) -> Any:
        return self.map.nearness

    # Predicting.

    def solve(self) -> Parameters:
        if self._weights is None:
            self._weights = self._times_inverse(self.sums.totals.T)
        exponent = 1 / self.temperature if self.temperature else self._exponent(self._weights)
        return self._parameters_with(self._weights, np.array(exponent))

    def spread(self) -> Parameters:
        if self.map.kind == "embeddings":
            return {}
        return {"inverse": symmetric(self._inverted())}

    def shapes(self, width: int) -> Parameters:
        features = self.summed_features(width)
        solution = {"weights": (features,), "softness": ()}
        spread = {}
        if self.map.kind == "embeddings":
            solution["means"] = (width,)
        else:
            spread["inverse"] = (features, features)
        if self.map.nearness:
            solution["directions"] = (width,)
        return {"solution": solution, "spread": spread, "frequencies": (width, self.map.waves), "exponent": ()}

    def logits(self, parameters: Parameters, x: Array) -> Array:
        solution = parameters["solution"]
        scores = self.map.features(parameters["frequencies"], x) @ solution["weights"].T
        if self.map.kind == "embeddings":
            scores = scores + unit_length(x) @ solution["means"].T
        return _link(scores, solution["softness"], parameters["exponent"])

    def distances(self, parameters: Parameters, x: Array) -> Array:
        """Return how far an embedding's scores and cosines fall short, or else the example's leverage for every class.

        In few dimensions some class always scores high, so the scores cannot tell what is new.
        """
        weights = parameters["solution"]["weights"]
        features = self.map.features(parameters["frequencies"], x)
        if self.map.nearness:
            cosines = unit_length(x) @ parameters["solution"]["directions"].T
            return 1 - features @ weights.T - self.map.nearness * cosines
        if self.map.kind == "embeddings":
            return 1 - features @ weights.T
        if isinstance(features, np.ndarray):
            leverage = self._leverage(features)
        else:
            inverse = parameters["inverse"] if "inverse" in parameters else self.spread()["inverse"]
            leverage = (features * (features @ inverse)).sum(axis=1)
        return features.__array_namespace__().broadcast_to(leverage[:, None], (x.shape[0], len(weights)))

    # Storing.

    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the solution too, which spares a command that only predicts from solving again."""
        facts = {"map": self.map, "temperature": self.temperature, "names": self.names}
        if not self.sums.counts.size:
            return facts, {}
        parameters = self.solved()
        return facts, {"weights": parameters["solution"]["weights"].T, "exponent": parameters["exponent"]}

    @classmethod
    def restored(cls, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        head = cls(FeatureMap(*facts["map"]), facts["temperature"])
        head.sums = Sums.from_arrays("shared", arrays)
        head.names = facts["names"]
        if "weights" in arrays:
            head._weights = arrays["weights"]
            head.parameters = head._parameters_with(arrays["weights"], arrays["exponent"])
        return head

    # Solving.

    def _drop_solution(self) -> None:
        self._inverse = None
        self._weights = None

    def _drawn(self) -> np.ndarray:
        if self._frequencies is None:
            self._frequencies = self.map.frequencies(self.names)
        return self._frequencies

    def _parameters_with(self, weights: np.ndarray, exponent: np.ndarray) -> Parameters:
        priors = self.sums.counts / self.sums.counts.sum()
        solution = {"weights": weights.T, "softness": 0.05 * np.sqrt(priors * len(priors))}
        if self.map.kind == "embeddings":
            means = unit_length(self.sums.totals[:, self.map.fixed :])
            solution["means"] = self._weight_of_means() * (means - means.mean(axis=0))
            if self.map.nearness:
                solution["directions"] = means
        return {"solution": solution, "frequencies": self._drawn(), "exponent": exponent}

    def _weight_of_means(self) -> float:
        """Return the weight of the cosine to each class's mean, which steadies the scores while examples are few."""
        if self.map.kind != "embeddings":
            return 0.0
        return min(1.0, FEW_EXAMPLES / self.sums.counts.mean())

    def _penalties(self) -> np.ndarray:
        """Return each feature's ridge. A vector's entries may be in any units, so each counts as if standardised."""
        gram = self.sums.grams[0]
        penalties = np.full(len(gram), self.map.ridge)
        if self.map.kind == "vectors":
            fixed = self.map.fixed
            count = gram[0, 0]  # The first feature is the constant 1.
            squares = gram.diagonal()[fixed:] / count
            means = gram[0, fixed:] / count
            penalties[fixed:] = 3 * np.maximum(squares - means**2, 0) + 1e-9 * squares * count + 1e-10
            penalties[0] = 1e-6
        return penalties

    def _inverted(self) -> np.ndarray:
        """Return the upper triangle of the penalised Gram matrix's inverse."""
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

    def _leverage(self, features: np.ndarray) -> np.ndarray:
        """Return `h' A h` for each row h, where A is the inverse. One triangle of A does it with half the work."""
        inverse = self._inverted()
        if len(features) == 1:
            return features[0] @ self._times_inverse(features.T)
        half = blas.dtrmm(1.0, inverse.T, features.T, lower=True).T
        diagonal = np.einsum("ef,ef,f->e", features, features, inverse.diagonal())
        return 2 * np.einsum("ef,ef->e", features, half) - diagonal

    def _exponent(self, weights: np.ndarray) -> float:
        """Return the exponent of `_link`, which grows with the variance that generalised cross-validation explains."""
        count = self.sums.counts.sum()
        penalties = self._penalties()
        fitted = np.einsum("fc,cf", weights, self.sums.totals)
        squared_error = count - fitted - np.einsum("f,fc,fc", penalties, weights, weights)
        degrees_of_freedom = len(penalties) - penalties @ self._inverted().diagonal()
        chance = np.sum((self.sums.counts / count) ** 2)  # Two examples have the same class so often.
        unexplained = squared_error / count / max((1 - degrees_of_freedom / count) ** 2 * (1 - chance), 1e-12)
        exponent = 1 + self.map.sharpness * np.clip(1 - unexplained, 0, 1) ** (5 * chance)
        return exponent * (1 + 0.25 * self._weight_of_means())  # Cosines are flatter than the scores.
