"""A published head in the classifier, with its regulariser and temperature chosen by cross-validation."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import log_softmax

from cl_jax.classifier.inputs.scales import is_due
from cl_jax.errors import InputError
from cl_jax.heads.fecam import ClassCovariances
from cl_jax.heads.ncm import NearestMean
from cl_jax.heads.published import Head
from cl_jax.heads.ranpac import RandomProjection
from cl_jax.heads.slda import LinearDiscriminant
from cl_jax.heads.solver import Array, HeldOut, Parameters, Solver, named_random
from cl_jax.heads.sums import Sums, symmetric
from cl_jax.ops.calibration import SHARPNESSES

HEADS: dict[str, Head] = {
    "ncm": NearestMean(),
    "slda": LinearDiscriminant(),
    "fecam": ClassCovariances(),
    "ranpac": RandomProjection(),
}
FOLDS, WIDE = 5, 2048  # A head with more features than that is tested on one fold alone.
CHOICE = ("regularisers", "regulariser", "sharpness", "tested")
LEAST_EVIDENCE, MOST_EVIDENCE = 4, 2000


class Tuned(Solver):
    def __init__(
        self, name: str, regularisers: Sequence[float], width: int = 0, temperature: float | None = None
    ) -> None:
        """`width` is that of the head's random layer, if it has one."""
        self.name, self.regularisers, self.temperature = name, list(regularisers), temperature
        self.sums, self.drawn = Sums.empty(HEADS[name].second_moments, width), np.zeros((0, width))
        self.regulariser, self.sharpness = self.regularisers[len(regularisers) // 2], 1 / (temperature or 1)
        # This is the held-out log-likelihood of each choice, summed over about the last `MOST_EVIDENCE` examples.
        self.evidence, self.tested = np.zeros((len(regularisers), len(SHARPNESSES))), 0.0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"parameters": None}

    def move_inputs(self, names: Sequence[str], sources: np.ndarray) -> None:
        if width := self.drawn.shape[1]:
            rows = zip(names, sources, strict=True)
            drawn = [self.drawn[at] if at >= 0 else named_random(name).randn(width) for name, at in rows]
            self.drawn = np.reshape(drawn, (-1, width))
        else:
            self.sums = self.sums.with_features(sources)

    def squares(self) -> np.ndarray:
        if self.sums.kind == "none":
            return (self.sums.totals**2 / self.sums.counts[:, None].clip(1)).sum(axis=0)
        squares = self.sums.grams.diagonal(axis1=1, axis2=2).sum(axis=0)
        return np.full(len(self.names), squares.mean()) if self.drawn.shape[1] else squares

    def recipe(self) -> Any:
        return self.name, self.drawn.shape[1]

    def absorb(self, other: Any) -> None:
        if not np.array_equal(self.drawn, other.drawn):
            raise InputError("the two models have drawn different random layers")
        super().absorb(other)
        if other.tested > self.tested:  # The choice that rests on more examples stands.
            vars(self).update({key: getattr(other, key) for key in (*CHOICE, "evidence")})

    def embed(self, x: np.ndarray) -> np.ndarray:
        return HEADS[self.name].embed(self.drawn, x)

    def solve(self) -> Parameters:
        if not self.names:  # No value of a table has a feature yet.
            return {"log_priors": np.log(self.sums.counts)}
        head = HEADS[self.name]
        sums = _as_dict(self.sums)
        solved = {"solution": head.solve(sums, self.regulariser), "spread": head.spread(sums), "drawn": self.drawn}
        return solved | {"sharpness": np.array(self.sharpness), "log_priors": np.log(self.sums.counts)}

    def logits(self, parameters: Parameters, x: Array) -> Array:
        if not self.names:
            return parameters["log_priors"] + np.zeros((x.shape[0], 1))
        head = HEADS[self.name]
        scores = head.scores(parameters["solution"], head.embed(parameters["drawn"], x))
        return parameters["sharpness"] * scores + parameters["log_priors"]

    def novelty(self, parameters: Parameters, x: Array, classes: np.ndarray) -> Array:
        if not self.names:
            return np.zeros(x.shape[0])
        head = HEADS[self.name]
        distances = head.distances(parameters["solution"], parameters["spread"], head.embed(parameters["drawn"], x))
        return distances[:, classes].min(axis=1)

    def held_out(self, x: np.ndarray, members: np.ndarray) -> HeldOut:
        head, h = HEADS[self.name], self.embed(x)
        scores = np.zeros((len(self.regularisers), *members.shape))
        novelties = np.full((len(self.regularisers), len(x)), np.nan)
        log_priors, folds = np.full(members.shape, -np.inf), np.empty(len(x), int)
        folds[np.argsort(members.argmax(axis=1), kind="stable")] = np.arange(len(x)) % FOLDS
        for fold in np.unique(folds)[: 1 if h.shape[1] > WIDE else None]:
            rows, rest = folds == fold, copy.deepcopy(self.sums)
            rest.add(h[rows], -members[rows])
            present = rest.counts > 0
            if not present.any() or not rest.totals.any():
                continue
            sums, log_priors[np.ix_(rows, present)] = _as_dict(rest), np.log(rest.counts[present])
            spread = head.spread(sums)
            for place, regulariser in enumerate(self.regularisers):
                scores[place, rows] = head.scores(solution := head.solve(sums, regulariser), h[rows])
                novelties[place, rows] = head.distances(solution, spread, h[rows])[:, present].min(axis=1)
        self._choose(scores, log_priors, np.where(np.isfinite(log_priors), members, 0))
        chosen = self.regularisers.index(self.regulariser)
        return HeldOut(self.sharpness * scores[chosen] + log_priors, novelties[chosen])

    def _choose(self, scores: np.ndarray, log_priors: np.ndarray, members: np.ndarray) -> None:
        """As in Platt's scaling, no label counts as certain, or examples without a mistake would ask for certainty."""
        rows, labels = np.nonzero(members * (np.isfinite(log_priors).sum(axis=1, keepdims=True) > 1))
        weights = members[rows, labels]
        kept = min(1.0, max(MOST_EVIDENCE - weights.sum(), 0) / max(self.tested, 1))
        if is_due(round(self.sums.counts.sum() - members.sum()), round(members.sum())):
            kept = 0.0  # A model of few examples makes wild mistakes, which would outweigh all later evidence.
        self.evidence, self.tested = kept * self.evidence, kept * self.tested + float(weights.sum())
        doubt = 1 / (self.tested + 2)
        sharpnesses = np.full(len(SHARPNESSES), self.sharpness) if self.temperature else SHARPNESSES
        for place, level in np.ndindex(self.evidence.shape):
            logits = float(sharpnesses[level]) * scores[place, rows] + log_priors[rows]
            right = log_softmax(logits, axis=1)[np.arange(len(rows)), labels] if len(rows) else np.zeros(0)
            wrong = np.log(np.maximum(-np.expm1(right), 1e-300))
            self.evidence[place, level] += weights @ ((1 - doubt) * right + doubt * wrong)
        if self.tested >= LEAST_EVIDENCE:
            best = np.unravel_index(self.evidence.argmax(), self.evidence.shape)
            self.regulariser, self.sharpness = self.regularisers[best[0]], float(sharpnesses[best[1]])
            self.parameters = None

    def rest_on(self, examples: int) -> None:
        """Take the present choice as the best on so many examples, so that a few new ones cannot overturn it."""
        distances = np.log2(SHARPNESSES / self.sharpness) ** 2
        others = np.array(self.regularisers) != self.regulariser
        self.evidence, self.tested = -0.05 * examples * (distances + others[:, None]), float(examples)

    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        keys = ("name", "names", "temperature", *CHOICE)
        return {key: getattr(self, key) for key in keys}, {"drawn": self.drawn, "evidence": self.evidence}

    @classmethod
    def restored(cls, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> "Tuned":
        head = cls(facts["name"], facts["regularisers"], 0, facts["temperature"])
        vars(head).update({key: facts[key] for key in ("names", *CHOICE)})
        head.sums = Sums.from_arrays(head.sums.kind, arrays)
        head.drawn, head.evidence = arrays["drawn"], arrays["evidence"]
        return head


def _as_dict(sums: Sums) -> Parameters:
    grams = symmetric(sums.grams)
    second = {"gram": grams[0]} if sums.kind == "shared" else {"grams": grams}
    return {"counts": sums.counts, "sums": sums.totals} | second
