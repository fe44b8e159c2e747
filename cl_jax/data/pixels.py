"""The range of pixel values: settled once for a run, and checked for each image by counts that a stray cannot flip.

The functions that take an `Array` work on NumPy and on traced JAX arrays alike, so training and predicting share them.
"""

from typing import Any, NamedTuple

import numpy as np

Array = Any

BYTE, DEEP = 255, 65535
ABOVE_ONE = 1.5  # bicubic resizing overshoots by up to a quarter
STRAY_SHARE = 0.01


class _Votes(NamedTuple):
    """Per image, whether more than a few strays are..."""

    bright: Array  # above the range 0 to 1
    very_bright: Array  # far above it
    deep: Array  # above the range of bytes
    fractional: Array


def settle_range(sample: np.ndarray) -> int:
    """The value of white in these images, or 0 if they are not pixels."""
    flat = sample.reshape(len(sample), -1).astype(np.float32)
    votes, lit = _votes(flat), flat.any(axis=1)
    if _is_16_bit(sample) and np.mean(flat > BYTE) > STRAY_SHARE / 10:
        return DEEP
    white = 1 if votes.bright.sum() <= STRAY_SHARE * lit.sum() else BYTE
    if white == BYTE and (votes.fractional & ~votes.very_bright).sum() > STRAY_SHARE * lit.sum():
        return 0
    if white == BYTE and (votes.fractional & ~votes.bright).any():
        return 0
    near = flat.clip(-white, 2 * white)
    outside = np.count_nonzero(np.abs(near / white - 0.5) > 0.75)
    centred = -near.clip(max=0).sum() > 0.1 * near.clip(min=0).sum()
    return 0 if centred or outside > 1 + STRAY_SHARE * flat.size else white


def whites(x: Array, usual: int, dark: bool) -> Array:
    """Each image's value of white: the run's usual one, unless the image is plainly in another range.

    Whole numbers up to 1 are a black image or a binary one. They are black in an integer array, and in a run whose
    own data had such `dark` images.
    """
    xp = x.__array_namespace__()
    votes = _votes(x.reshape(x.shape[0], -1).astype(xp.float32))
    if usual == 1:
        unit = ~votes.bright | (votes.fractional & ~votes.very_bright)
    else:
        unit = ~votes.bright & (votes.fractional | (x.dtype.kind not in "iu" and not dark))
    deep = (votes.deep | (usual == DEEP)) if _is_16_bit(x) else votes.deep & (usual == DEEP)
    return xp.where(deep, DEEP, xp.where(unit, 1, BYTE))


def as_bytes(x: Array, white: Array) -> Array:
    """Float32 on the scale of bytes. What was a byte before it was divided by 255 is that byte again."""
    xp = x.__array_namespace__()
    factor = (BYTE / xp.asarray(white, xp.float32)).astype(xp.float32)
    scaled = x.astype(xp.float32) * factor.reshape(-1, *[1] * (x.ndim - 1))
    rounding = 1e-3 if x.dtype.kind == "f" and x.dtype.itemsize == 2 else 4e-7
    return xp.where(abs(scaled - scaled.round()) <= rounding * abs(scaled), scaled.round(), scaled)


def strays(scaled: Array) -> Array:
    """Marks an image's few values that lie over a whole range outside the range of bytes."""
    flat = scaled.reshape(scaled.shape[0], -1)
    far = (flat < -BYTE) | (flat > 2 * BYTE)
    return (far & ~_many(far, flat)[:, None]).reshape(scaled.shape)


def _votes(flat: Array) -> _Votes:
    marks = (flat > ABOVE_ONE, flat > 32, flat > BYTE, flat != flat.round())
    return _Votes(*(_many(marked, flat) for marked in marks))


def _many(marked: Array, flat: Array) -> Array:
    """A black background does not count, so a sparse image is judged by what it shows."""
    count, shown = marked.sum(axis=1), (flat != 0).sum(axis=1)
    return (count > 1 + STRAY_SHARE * shown) | (2 * count > shown)


def _is_16_bit(x: Array) -> bool:
    return x.dtype.kind == "u" and x.dtype.itemsize == 2
