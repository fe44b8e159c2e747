"""RanPAC's head (McDonnell et al., 2023): ridge regression on a wide, fixed, random layer."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from cl_jax.config.setting import POSITIVE, setting
from cl_jax.heads.base import Array, FeatureKind, named_random
from cl_jax.heads.sums import Sums, symmetric
from cl_jax.heads.tuned import TunedHead

WIDTH = setting(10_000, "units of the random layer", "[1, 1e5]")
RIDGES = setting((0.01, 0.1, 1.0, 10.0), "ridges relative to the Gram matrix, to choose from", POSITIVE)


class RanPACHead(TunedHead):
    """A head that solves `ops.ridge_weights` on `relu(x W)`, for a standard normal W."""

    name = "ranpac"
    settings = {"width": WIDTH, "ridges": RIDGES}  # noqa: RUF012

    @classmethod
    def create(cls, kind: FeatureKind, width: int, values: Mapping[str, Any], temperature: float | None) -> Self:
        return cls(values["ridges"], temperature, units=values["width"])

    @property
    def units(self) -> int:
        return self.drawn.shape[1]

    def _move_inputs(self, names: Sequence[str], old_places: np.ndarray) -> None:
        """Draw a row of W for each new input. The sums are of the units, and so stay as they are."""
        drawn = np.empty((len(names), self.units))
        for row, (name, old_place) in enumerate(zip(names, old_places, strict=True)):
            drawn[row] = self.drawn[old_place] if old_place >= 0 else named_random(name).randn(self.units)
        self.drawn = drawn

    def summed_features(self, width: int) -> int:
        return self.units

    def squares(self) -> np.ndarray:
        """Return the units' mean for every input, because each unit mixes them all."""
        return np.full(len(self.names), super().squares().mean())

    def features(self, drawn: Array, x: Array) -> Array:
        return (x @ drawn).clip(0)

    def solve_sums(self, sums: Sums, regulariser: float) -> dict[str, np.ndarray]:
        from cl_jax.ops.closed_form import ridge_weights

        return {"weights": ridge_weights(sums.totals, symmetric(sums.grams[0]), regulariser)}

    def solution_shapes(self, width: int) -> dict[str, tuple[int, ...]]:
        return {"weights": (self.units,)}

    def scores(self, solution: dict[str, Array], features: Array) -> Array:
        return features @ solution["weights"].T
