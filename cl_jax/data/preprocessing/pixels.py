"""The range of pixel values is decided for a whole source, by shares of values that a few outliers cannot flip.

The functions that take an `Array` work on NumPy and on traced JAX arrays alike, so training and predicting share them.
"""

from typing import Any

import numpy as np

Array = Any

BYTE, DEEP = 255, 65535
ABOVE_ONE = 1.5  # Bicubic resizing overshoots by up to a quarter.
FAR_ABOVE_ONE = 32


def infer_range(images: np.ndarray) -> int:
    """Return the value of white in a run's first images, or 0 if they are not pixels."""
    x = images.reshape(len(images), -1).astype(np.float32)
    if _is_16_bit(images) and np.mean(x > BYTE) > 0.001:
        return DEEP
    white, fractions = BYTE if _many(x > ABOVE_ONE, x) else 1, x != x.round()
    # Dim floats could be taken for the range 0 to 1 when they come alone, so they are never rescaled.
    if white == BYTE and np.any(fractions.any(axis=1) & (x.max(axis=1) <= ABOVE_ONE)):
        return 0
    near = x.clip(-white, 2 * white)
    is_faint = white == BYTE and _many(fractions, x) and not _many(x > FAR_ABOVE_ONE, x)
    is_centred = -near.clip(max=0).sum() > 0.1 * near.clip(min=0).sum()
    return 0 if is_faint or is_centred or np.sum(np.abs(near / white - 0.5) > 0.75) > 1 + 0.01 * x.size else white


def source_range(images: Array, stored: int, binary: bool) -> Array:
    """Return the `stored` value of white, unless these images as a whole are plainly in another range.

    Floats that are all 0 or 1 are nearly black, unless the run's own images were `binary`.
    """
    xp = images.__array_namespace__()
    x = images.astype(xp.float32)
    fractional, bright = _many(x != x.round(), x), _many(x > FAR_ABOVE_ONE, x)
    if stored == 1:
        unit = ~bright & (fractional | ~_many(x > ABOVE_ONE, x))
    else:
        unit = ~bright & ~_many(x > ABOVE_ONE, x, 0.1) & (fractional | (binary and images.dtype.kind not in "iu"))
    beyond = _many(x > BYTE, x)
    deep = (beyond | (stored == DEEP)) if _is_16_bit(images) else beyond & (stored == DEEP)
    return xp.where(deep, DEEP, xp.where(unit, 1, BYTE))


def as_bytes(x: Array, white: Array) -> Array:
    """Return float32 on the scale of bytes. What was a byte before it was divided by 255 is that byte again."""
    xp = x.__array_namespace__()
    scaled = x.astype(xp.float32) * (BYTE / xp.asarray(white, xp.float32)).astype(xp.float32)
    rounding = 1e-3 if x.dtype.kind == "f" and x.dtype.itemsize == 2 else 4e-7
    return xp.where(abs(scaled - scaled.round()) <= rounding * abs(scaled), scaled.round(), scaled)


def _many(marked: Array, x: Array, share: float = 0.01) -> Array:
    """Return whether many values are marked. A black background does not count, so sparse images are judged fairly."""
    count, shown = marked.sum(dtype="float32"), (x != 0).sum(dtype="float32")
    return (count > 1 + share * shown) | (2 * count > shown)


def _is_16_bit(x: Array) -> bool:
    return x.dtype.kind == "u" and x.dtype.itemsize == 2
