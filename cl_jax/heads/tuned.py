"""The base of the published heads, which choose their regulariser and their temperature by cross-validation."""

import abc
import copy
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import log_softmax

from cl_jax.data.preprocessing.scales import is_due
from cl_jax.errors import InputError
from cl_jax.heads.base import Array, FeatureKind, Head, HeldOut, Parameters
from cl_jax.heads.sums import SecondMoments, Sums

FOLDS = 5
MOST_FEATURES_FOR_ALL_FOLDS = 2048  # A head with more features is tested on one fold alone.
LEAST_EVIDENCE = 4  # The choice is made once so many examples have been tested.
MOST_EVIDENCE = 2000  # The choice rests on about the last so many examples.
SHARPNESSES = 2.0 ** np.arange(-14, 16, 0.25, dtype=np.float32)  # Each is the reciprocal of a temperature.
STORED_FACTS = ("name", "names", "temperature", "regularisers", "regulariser", "sharpness", "tested")


class TunedHead(Head):
    """A head whose logits are `sharpness * scores + log(counts)`.

    A subclass says which second moments it sums, how it solves them, and how the solution scores an example.

    Attributes:
        regularisers: the values to choose from.
        regulariser: the one that is chosen.
        sharpness: the reciprocal of the temperature.
        evidence: the held-out log-likelihood of each choice, `[regularisers, sharpnesses]`.
        tested: the number of examples in the evidence.
        drawn: the random layer, `[inputs, units]`, which is empty for most heads.
    """

    second_moments: ClassVar[SecondMoments] = "shared"

    def __init__(self, regularisers: Sequence[float], temperature: float | None = None, units: int = 0) -> None:
        if not regularisers:
            raise InputError(f"{self.name} needs one value or more to choose its regularisation from")
        self.sums = Sums.empty(self.second_moments, units)
        self.drawn = np.zeros((0, units))
        self.temperature = temperature
        self.regularisers = list(regularisers)
        self.regulariser = self.regularisers[len(regularisers) // 2]
        self.sharpness = 1 / (temperature or 1)
        self.evidence = np.zeros((len(regularisers), len(SHARPNESSES)))
        self.tested = 0.0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"parameters": None}

    @classmethod
    def create(cls, kind: FeatureKind, width: int, values: Mapping[str, Any], temperature: float | None) -> Self:
        return cls(values.get("shrinkages", [0.0]), temperature)

    # What a subclass defines.

    def features(self, drawn: Array, x: Array) -> Array:
        """Return what is summed of the inputs `x`."""
        return x

    @abc.abstractmethod
    def solve_sums(self, sums: Sums, regulariser: float) -> dict[str, np.ndarray]:
        """Return the solution, whose arrays have a row for each class."""

    @abc.abstractmethod
    def solution_shapes(self, width: int) -> dict[str, tuple[int, ...]]:
        """Return the shapes of one class's row of the solution, for `width` inputs."""

    @abc.abstractmethod
    def scores(self, solution: dict[str, Array], features: Array) -> Array:
        """Return each example's score for each class, `[examples, classes]`."""

    def spread_of(self, sums: Sums) -> Parameters:
        """Return what `feature_distances` takes beside the solution, or in its place."""
        return {}

    def feature_distances(self, parameters: Parameters, features: Array) -> Array:
        """Return how unlike each class each example is. By default, a low score is a long distance."""
        return -self.scores(parameters["solution"], features)

    # Learning.

    def _move_inputs(self, names: Sequence[str], old_places: np.ndarray) -> None:
        self.sums = self.sums.with_features(old_places)

    def embed(self, x: np.ndarray) -> np.ndarray:
        return self.features(self.drawn, x)

    def squares(self) -> np.ndarray:
        if self.sums.kind == "none":
            return (self.sums.totals**2 / self.sums.counts[:, None].clip(1)).sum(axis=0)
        return self.sums.grams.diagonal(axis1=1, axis2=2).sum(axis=0)

    def recipe(self) -> Any:
        return self.name, self.drawn.shape[1]

    def absorb(self, other: Self) -> None:
        """Add the other head's sums, and keep the choice that rests on more examples."""
        if not np.array_equal(self.drawn, other.drawn):
            raise InputError("the two models have drawn different random layers")
        super().absorb(other)
        if other.tested > self.tested:
            self.regularisers = other.regularisers
            self.regulariser = other.regulariser
            self.sharpness = other.sharpness
            self.evidence = other.evidence
            self.tested = other.tested

    # Choosing the regulariser and the temperature.

    def held_out(self, x: np.ndarray, members: np.ndarray, among: np.ndarray | None = None) -> HeldOut:
        features = self.embed(x)
        scores = np.zeros((len(self.regularisers), *members.shape))
        novelties = np.full((len(self.regularisers), len(x)), np.nan)
        log_priors = np.full(members.shape, -np.inf)
        for rows in _folds(members, features.shape[1]):
            rest = copy.deepcopy(self.sums)
            rest.add(features[rows], -members[rows])
            present = rest.counts > 0
            if among is not None:
                present &= among
            if not present.any() or not rest.totals.any():
                continue
            log_priors[np.ix_(rows, present)] = np.log(rest.counts[present])
            spread = self.spread_of(rest)
            for place, regulariser in enumerate(self.regularisers):
                solution = self.solve_sums(rest, regulariser)
                scores[place, rows] = self.scores(solution, features[rows])
                distances = self.feature_distances({"solution": solution} | spread, features[rows])
                novelties[place, rows] = distances[:, present].min(axis=1)

        self._choose(scores, log_priors, np.where(np.isfinite(log_priors), members, 0))
        chosen = self.regularisers.index(self.regulariser)
        return HeldOut(self.sharpness * scores[chosen] + log_priors, novelties[chosen])

    def _choose(self, scores: np.ndarray, log_priors: np.ndarray, members: np.ndarray) -> None:
        """Add the held-out `scores` of each regulariser to the evidence, and take the likeliest choice."""
        has_rivals = np.isfinite(log_priors).sum(axis=1, keepdims=True) > 1
        rows, labels = np.nonzero(members * has_rivals)
        weights = members[rows, labels]

        kept = min(1.0, max(MOST_EVIDENCE - weights.sum(), 0) / max(self.tested, 1))
        if is_due(round(self.sums.counts.sum() - members.sum()), round(members.sum())):
            kept = 0.0  # A model of few examples makes wild mistakes, which would outweigh all later evidence.
        self.evidence = kept * self.evidence
        self.tested = kept * self.tested + float(weights.sum())

        sharpnesses = np.full(len(SHARPNESSES), self.sharpness) if self.temperature else SHARPNESSES
        if len(rows):
            for place, level in np.ndindex(self.evidence.shape):
                logits = float(sharpnesses[level]) * scores[place, rows] + log_priors[rows]
                self.evidence[place, level] += weights @ _platt_likelihoods(logits, labels, self.tested)
        if self.tested >= LEAST_EVIDENCE:
            best_place, best_level = np.unravel_index(self.evidence.argmax(), self.evidence.shape)
            self.regulariser = self.regularisers[best_place]
            self.sharpness = float(sharpnesses[best_level])
            self.parameters = None

    # Predicting.

    def solve(self) -> Parameters:
        priors = {"log_priors": np.log(self.sums.counts)}
        if not self.names:  # No value of a table has a feature yet.
            return {"solution": priors}
        return {
            "solution": self.solve_sums(self.sums, self.regulariser) | priors,
            "spread": self.spread(),
            "drawn": self.drawn,
            "sharpness": np.array(self.sharpness),
        }

    def spread(self) -> Parameters:
        return self.spread_of(self.sums)

    def shapes(self, width: int) -> Parameters:
        return {
            "solution": self.solution_shapes(width) | {"log_priors": ()},
            "spread": {},
            "drawn": (width, self.drawn.shape[1]),
            "sharpness": (),
        }

    def logits(self, parameters: Parameters, x: Array) -> Array:
        solution = parameters["solution"]
        if not x.shape[1]:
            return solution["log_priors"] + np.zeros((x.shape[0], 1))
        scores = self.scores(solution, self.features(parameters["drawn"], x))
        return parameters["sharpness"] * scores + solution["log_priors"]

    def distances(self, parameters: Parameters, x: Array) -> Array:
        if not x.shape[1]:
            return np.zeros((x.shape[0], len(parameters["solution"]["log_priors"])))
        return self.feature_distances(parameters, self.features(parameters["drawn"], x))

    # Storing.

    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        facts = {key: getattr(self, key) for key in STORED_FACTS}
        return facts, {"drawn": self.drawn, "evidence": self.evidence}

    @classmethod
    def restored(cls, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        head = cls(facts["regularisers"], facts["temperature"])
        head.sums = Sums.from_arrays(cls.second_moments, arrays)
        head.names = facts["names"]
        head.drawn = arrays["drawn"]
        head.regulariser = facts["regulariser"]
        head.sharpness = facts["sharpness"]
        head.evidence = arrays["evidence"]
        head.tested = facts["tested"]
        return head

    def tuning(self) -> dict[str, np.ndarray]:
        return {
            "choice": np.array(self.regularisers.index(self.regulariser)),
            "sharpness": np.array(self.sharpness),
            "evidence": self.evidence,
            "held_out": np.array(self.tested),
        }

    def resume(self, arrays: Mapping[str, Any]) -> None:
        self.regulariser = self.regularisers[int(arrays["choice"])]
        self.sharpness = float(arrays["sharpness"])
        self.evidence = np.array(arrays["evidence"], float)
        self.tested = float(arrays["held_out"])
        self.drawn = np.array(arrays["drawn"], float)


def _folds(members: np.ndarray, width: int) -> list[np.ndarray]:
    """Return a mask of rows for each fold that is tested. Each class is dealt out evenly."""
    folds = np.empty(len(members), int)
    folds[np.argsort(members.argmax(axis=1), kind="stable")] = np.arange(len(members)) % FOLDS
    masks = [folds == fold for fold in np.unique(folds)]
    return masks[:1] if width > MOST_FEATURES_FOR_ALL_FOLDS else masks


def _platt_likelihoods(logits: np.ndarray, labels: np.ndarray, tested: float) -> np.ndarray:
    """Return each example's log-likelihood.

    As in Platt's scaling, no label counts as certain, or examples without a mistake would ask for certainty.
    """
    doubt = 1 / (tested + 2)
    right = log_softmax(logits, axis=1)[np.arange(len(labels)), labels]
    wrong = np.log(np.maximum(-np.expm1(right), 1e-300))
    return (1 - doubt) * right + doubt * wrong
