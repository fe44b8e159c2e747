"""Deciding the range of an array's pixels, and bringing them to the range of bytes.

The functions that take an `Array` work on NumPy and on traced JAX arrays alike, so training and predicting share them.
"""

from typing import Any

import numpy as np

Array = Any

BYTE = 255
DEEP = 65535
ABOVE_ONE = 1.5  # Bicubic resizing overshoots by up to a quarter.
FAR_ABOVE_ONE = 32


def infer_range(images: np.ndarray) -> int:
    """Return the value of white in a run's first images, or 0 if they are not pixels."""
    x = images.reshape(len(images), -1).astype(np.float32)
    if _is_16_bit(images) and np.mean(x > BYTE) > 0.001:
        return DEEP
    white = BYTE if _many(x > ABOVE_ONE, x) else 1
    fractions = x != x.round()
    # Dim floats could be taken for the range 0 to 1 when they come alone, so they are never rescaled.
    if white == BYTE and np.any(fractions.any(axis=1) & (x.max(axis=1) <= ABOVE_ONE)):
        return 0

    clipped = x.clip(-white, 2 * white)
    is_faint = white == BYTE and _many(fractions, x) and not _many(x > FAR_ABOVE_ONE, x)
    is_centred = -clipped.clip(max=0).sum() > 0.1 * clipped.clip(min=0).sum()
    has_many_strays = np.sum(np.abs(clipped / white - 0.5) > 0.75) > 1 + 0.01 * x.size
    return 0 if is_faint or is_centred or has_many_strays else white


def source_range(images: Array, stored: int, binary: bool) -> Array:
    """Return the `stored` value of white, unless these images as a whole are plainly in another range.

    Floats that are all 0 or 1 are nearly black, unless the run's own images were `binary`.
    """
    xp = images.__array_namespace__()
    x = images.astype(xp.float32)
    has_fractions = _many(x != x.round(), x)
    is_bright = _many(x > FAR_ABOVE_ONE, x)
    if stored == 1:
        ends_at_one = ~is_bright & (has_fractions | ~_many(x > ABOVE_ONE, x))
    else:
        may_be_binary = binary and images.dtype.kind not in "iu"
        ends_at_one = ~is_bright & ~_many(x > ABOVE_ONE, x, 0.1) & (has_fractions | may_be_binary)

    exceeds_bytes = _many(x > BYTE, x)
    was_deep = stored == DEEP
    is_deep = (exceeds_bytes | was_deep) if _is_16_bit(images) else (exceeds_bytes & was_deep)
    return xp.where(is_deep, DEEP, xp.where(ends_at_one, 1, BYTE))


def as_bytes(x: Array, white: Array) -> Array:
    """Return float32 on the scale of bytes. What was a byte before it was divided by 255 is that byte again."""
    xp = x.__array_namespace__()
    scaled = x.astype(xp.float32) * (BYTE / xp.asarray(white, xp.float32)).astype(xp.float32)
    is_float16 = x.dtype.kind == "f" and x.dtype.itemsize == 2
    rounding = 1e-3 if is_float16 else 4e-7
    return xp.where(abs(scaled - scaled.round()) <= rounding * abs(scaled), scaled.round(), scaled)


def compact(x: np.ndarray) -> np.ndarray:
    """Return `x` in the dtype of bytes if that loses nothing, and otherwise as it is."""
    if x.dtype != np.float32 or not 0 <= x.min() <= x.max() <= BYTE:
        return x
    rounded = x.astype(np.uint8)
    return rounded if np.array_equal(rounded, x) else x


def _many(marked: Array, x: Array, share: float = 0.01) -> Array:
    """Return whether many values are marked. A black background does not count, so sparse images are judged fairly."""
    count = marked.sum(dtype="float32")
    shown = (x != 0).sum(dtype="float32")
    return (count > 1 + share * shown) | (2 * count > shown)


def _is_16_bit(x: Array) -> bool:
    return x.dtype.kind == "u" and x.dtype.itemsize == 2
