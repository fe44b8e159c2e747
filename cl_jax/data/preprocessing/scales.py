"""The centre and the scale of a table's numbers.

Where few rows decide them, or rows may be forgotten, both are rounded, so that neither is any row's value.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cl_jax.data.preprocessing.values import SEVERAL_ROWS

FEW_ROWS = 30
UNVARIED = 1e40  # With this scale every value is as good as 0, and the mean of the features still tells what it was.
TOLERANCE = 0.3  # A centre or a scale that is off by less than this share of the scale is kept.
VALUES_JUDGED = 10_000  # So many of a column's values tell whether its units have changed.


def coarse_scale(scale: float) -> float:
    """Round a scale by up to 9%, to an irrational number, so that it gives no row's value away."""
    return float(2 ** ((np.floor(4 * np.log2(scale)) + 0.5) / 4))


def coarse_centre(centre: float, scale: float) -> float:
    """Round a centre by up to a sixteenth of its coarse `scale`, so that it is no row's value."""
    return float((np.floor(8 * centre / scale) + 0.5) * scale / 8)


def standard_scale(values: np.ndarray) -> tuple[float, float]:
    """Return the centre and the scale that a network uses: the mean and deviation of the values that are present."""
    present = values[~np.isnan(values)]
    if not present.size:
        return 0.0, 1.0
    centre = float(present.mean())
    scale = float(present.std())
    if scale <= 1e-12 * abs(centre):  # Rounding noise is not a scale.
        scale = abs(centre) or 1.0
    if len(present) < SEVERAL_ROWS:
        scale = coarse_scale(scale)
        centre = coarse_centre(centre, scale)
    return centre, scale


def squash(values: np.ndarray, centre: float, scale: float) -> np.ndarray:
    """Return `asinh((values - centre) / scale)`, which no outlier can make large. A missing value gives 0."""
    return np.arcsinh(_offsets(values, centre) / (scale or UNVARIED))


class ColumnScale(NamedTuple):
    """What a closed-form head has drawn from the data for one column. It is stored as a list in this order."""

    share: float  # This share of the head's random Fourier features depends on the column.
    centre: float = 0.0
    scale: float = 0.0  # It is 0 until the column first varies.
    is_closed: bool = False  # It has learned cells that had no feature without noting them, so it takes no category.

    def squashed(self, values: np.ndarray) -> np.ndarray:
        return squash(values, self.centre, self.scale)

    def unsquashed(self, features: Any) -> Any:
        return self.centre + np.sinh(features) * (self.scale or UNVARIED)


class Spread(NamedTuple):
    """The number, mean and standard deviation of a column's squashed values in the rows that were learned."""

    rows: int = 0
    mean: float = 0.0
    deviation: float = 0.0


def is_due(earlier: int, new: int) -> bool:
    """Return whether what was decided on the `earlier` rows is to be decided again, once `new` ones come."""
    stop_being_few = earlier < FEW_ROWS <= earlier + new
    are_outnumbered = earlier < 100 and new >= 10 * earlier
    return stop_being_few or are_outnumbered


def rescaled(column: ColumnScale, values: np.ndarray, earlier: Spread, is_revised: bool) -> ColumnScale:
    """Return the column with the centre and the scale that it has once these `values` are learned.

    Earlier rows cannot be scaled anew, and stay where they were in the sums. So a scale changes only when it
    `is_revised`, or when the column first varies, which moves no earlier row.
    """
    if column.scale and not (is_revised and earlier.rows):
        return column
    if not earlier.rows:
        return _fitted(column, values, _winsorised_mean(values))
    if not is_revised:
        return _fitted(column, values, column.unsquashed(earlier.mean))

    # Two values with the same mean and deviation stand for the earlier rows.
    deviation = earlier.deviation if column.scale else 0.0
    stand_ins = column.unsquashed(earlier.mean + np.resize([-deviation, deviation], earlier.rows))
    values = np.concatenate([stand_ins, values])
    better = _fitted(column, values, _winsorised_mean(values))
    error = max(abs(better.centre - column.centre), abs(better.scale - column.scale))
    return better if error > TOLERANCE * min(better.scale, column.scale) else column


def other_units(
    name: str, column: str, values: np.ndarray, standardise: Callable[[np.ndarray], np.ndarray], far: float = 30
) -> list[str]:
    """Return a note if a column seems to come in other units than it was learned in.

    It does if its values hardly vary, lie `far` standard deviations out, or fit much better when multiplied by a power
    of ten. `standardise` gives the learned values a mean of 0 and a standard deviation of 1.
    """
    values = values[:VALUES_JUDGED]
    values = values[~np.isnan(values)]
    if not len(values):
        return []
    varies = len(values) >= 5 and len(np.unique(values)) >= 5
    are_many = len(values) >= 10

    def misfit(standardised: np.ndarray) -> float:
        spread = abs(np.log(max(standardised.std(), 1e-12))) if varies and are_many else 0.0
        return abs(standardised.mean()) + spread

    # A few large values may be the tail of the column, so among few only small ones tell.
    powers = (-3, -2, -1, 1, 2, 3) if are_many else (1, 2, 3)
    tolerated = 2.0 if are_many else 3.3
    standardised = standardise(values)
    own_misfit = misfit(standardised)
    is_shifted = own_misfit > tolerated and any(
        own_misfit > 2.5 * misfit(standardise(10.0**power * values)) for power in powers
    )
    is_narrow = varies and np.ptp(standardised) < 0.05
    is_far = np.median(np.abs(standardised)) > far
    if is_shifted or is_narrow or is_far:
        return [f"{name}: the column '{column}' is on another scale than what was learned. Is it in other units?"]
    return []


def _offsets(values: np.ndarray, centre: float) -> np.ndarray:
    """Return the distances from the centre. They are 0 for a missing value, and for rounding noise."""
    offsets = values - centre
    return np.where(np.abs(offsets) > 1e-12 * abs(centre) + 1e-15, offsets, 0)


def _fitted(column: ColumnScale, values: np.ndarray, centre: float) -> ColumnScale:
    """Scale the column by the values' usual distance from the `centre`, unless they all lie there."""
    offsets = _offsets(values, centre)
    if not offsets.any():
        return column
    usual = _winsorised(offsets)
    if not usual.any():
        usual = _winsorised(offsets[offsets != 0]) / 2
    scale = coarse_scale(1.25 * float(np.sqrt(np.mean(usual**2))))
    return column._replace(centre=coarse_centre(centre, scale), scale=scale)


def _winsorised_mean(values: np.ndarray) -> float:
    return float(_winsorised(values).mean())


def _winsorised(values: np.ndarray) -> np.ndarray:
    """Clip the outer tenths. Sorting makes sums over the values the same in any order of the rows."""
    values = np.sort(values)
    cut = (len(values) + 8) // 10 if len(values) > 2 else 0
    return values.clip(values[cut], values[-1 - cut])
