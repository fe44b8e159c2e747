"""The centre and the scale of a table's numbers. Both are rounded, so that neither is any row's value."""

from typing import Any, NamedTuple

import numpy as np

from cl_jax.data.preprocessing.columns import coarse_centre, coarse_scale

FEW_ROWS = 30
UNVARIED = 1e40  # With this scale every value is as good as 0, and the mean of the features still tells what it was.
TOLERANCE = 0.3  # A centre or a scale that is off by less than this share of the scale is kept.


class Column(NamedTuple):
    """What was drawn from the data for one column. It is stored as a list in this order."""

    share: float  # This share of the waves sees it.
    centre: float = 0.0
    scale: float = 0.0  # It is 0 until the column first varies.
    is_closed: bool = False  # It has learned cells that had no feature without noting them, so it takes no category.

    def offsets(self, values: Any) -> Any:
        """Return the distances from the centre. They are 0 for a missing value, and for rounding noise."""
        offsets = values - self.centre
        return np.where(np.abs(offsets) > 1e-12 * abs(self.centre) + 1e-15, offsets, 0)

    def squashed(self, values: np.ndarray) -> np.ndarray:
        return np.arcsinh(self.offsets(values) / (self.scale or UNVARIED))

    def unsquashed(self, features: Any) -> Any:
        return self.centre + np.sinh(features) * (self.scale or UNVARIED)


class Spread(NamedTuple):
    """The number, mean and standard deviation of a column's squashed values in the rows that were learned."""

    rows: int = 0
    mean: float = 0.0
    deviation: float = 0.0


def is_due(earlier: int, new: int) -> bool:
    """Return whether what was decided on the `earlier` rows is to be decided again, now that `new` ones come."""
    return earlier < FEW_ROWS <= earlier + new or (earlier < 100 and new >= 10 * earlier)


def scaled(column: Column, values: np.ndarray, earlier: Spread, again: bool) -> Column:
    """Return the column with the centre and the scale that it has once these `values` are learned.

    Earlier rows cannot be scaled anew, and stay where they were in the sums. So a scale changes only when it is
    decided `again`, or when the column first varies, which moves no earlier row.
    """
    if column.scale and not (again and earlier.rows):
        return column
    if not earlier.rows:
        return _fitted(column, values, _middle(values))
    if not again:
        return _fitted(column, values, column.unsquashed(earlier.mean))
    # Two values with the same mean and deviation stand for the earlier rows.
    deviation = earlier.deviation if column.scale else 0.0
    stand_ins = column.unsquashed(earlier.mean + np.resize([-deviation, deviation], earlier.rows))
    values = np.concatenate([stand_ins, values])
    better = _fitted(column, values, _middle(values))
    error = max(abs(better.centre - column.centre), abs(better.scale - column.scale))
    return better if error > TOLERANCE * min(better.scale, column.scale) else column


def _fitted(column: Column, values: np.ndarray, centre: float) -> Column:
    offsets = column._replace(centre=centre).offsets(values)
    if not offsets.any():
        return column
    usual = _winsorised(offsets)
    if not usual.any():
        usual = _winsorised(offsets[offsets != 0]) / 2
    scale = coarse_scale(1.25 * float(np.sqrt(np.mean(usual**2))))
    return column._replace(centre=coarse_centre(centre, scale), scale=scale)


def _middle(values: np.ndarray) -> float:
    return float(_winsorised(values).mean())


def _winsorised(values: np.ndarray) -> np.ndarray:
    """Clip the outer tenths. Sorting makes sums over the values the same in any order of the rows."""
    values = np.sort(values)
    cut = (len(values) + 8) // 10 if len(values) > 2 else 0
    return values.clip(values[cut], values[-1 - cut])
