"""Inferring a run's `InputSpec` from the training examples of its first source."""

import dataclasses
import math
from typing import Protocol

import numpy as np

from cl_jax.config.schema import ALEXNET_SMALLEST_SIDE, Config
from cl_jax.data.preprocessing import arrays as pixels
from cl_jax.data.preprocessing.input_spec import MAX_CHANNELS, InputSpec, compact, sample
from cl_jax.errors import InputError
from cl_jax.storage.disk import chunks

STATISTICS_SAMPLE, STATISTICS_VALUES = 5000, 2**24
PRECISION_LOST = 1000  # With a mean of this many deviations, float32 has four digits left for what varies.
FAR_OFF = 30  # A value this many deviations from the mean is reported.


class Needs(Protocol):
    """It tells what a user's model takes, for examples of a given shape."""

    def takes_ids(self, shape: tuple[int, ...]) -> bool: ...

    def takes_channel_axis(self, shape: tuple[int, ...]) -> bool: ...


def infer_spec(name: str, x: np.ndarray, config: Config, model: Needs | None, decoded: bool) -> InputSpec:
    """Infer the whole spec except for the statistics, which `measured` adds."""
    kind, side = str(config.data.kind), config.data.image_size
    if decoded:
        if kind not in ("auto", "images") or config.data.pixel_range not in (0, pixels.BYTE):
            raise InputError(f"{name} holds image files, to which data.kind and data.pixel_range do not apply")
        return dataclasses.replace(of_bytes(x.shape[1:]), binary=_is_binary(x))
    shape = x.shape[1:] or (1,)
    if kind == "auto":
        kind = _kind(x, model, bool(side or config.data.pixel_range))
    if kind == "tokens" and model is None:
        raise InputError("data.kind=tokens needs your own model, with an embedding")
    if kind != "images":
        if config.data.pixel_range:
            raise InputError(f"{name} holds {kind}, to which data.pixel_range does not apply")
        needs_axis = kind != "tokens" and x.ndim == 3 and model and model.takes_channel_axis(shape)
        spec = InputSpec(kind, (*shape, 1) if needs_axis else shape)
        return _with_offset(spec, x)
    if x.ndim not in (3, 4):
        raise InputError(f"{name} has shape {x.shape}, but images are [N, H, W], with channels or not")
    first = x.ndim == 4 and channels_first(name, x.shape, config.data.channels)
    shape = (*shape[1:], shape[0]) if first else shape
    shape = (side, side, *shape[2:]) if side else shape
    if x.ndim == 3 and (model is None or model.takes_channel_axis(shape)):
        shape = (*shape, 1)
    white = config.data.pixel_range or pixels.infer_range(sample(x))
    either = bool(white) and not config.data.pixel_range
    spec = InputSpec(kind, shape, 0, first, bool(side or white), white, either, either and _is_binary(x))
    return spec if white or side else _with_offset(spec, x)


def of_bytes(shape: tuple[int, ...], padding: int = 0) -> InputSpec:
    return InputSpec("images", shape, padding, resizes=True, pixel_range=pixels.BYTE, either_range=True)


def measured(spec: InputSpec, x: np.ndarray) -> InputSpec:
    """Return the spec with the mean and deviation of examples that it has read."""
    if spec.kind == "tokens":
        return spec
    count = int(np.clip(STATISTICS_VALUES // x[0].size, 100, STATISTICS_SAMPLE))
    some = _columns(spec, spec.pad(sample(x, count)))
    mean, deviation = some.mean(axis=0, dtype=np.float64), some.std(axis=0, dtype=np.float64)
    constant = some.min(axis=0) == some.max(axis=0)
    mean[constant], deviation[constant] = some[0, constant], 0
    return extended(dataclasses.replace(spec, mean=tuple(mean.tolist()), deviation=tuple(deviation.tolist())), x)


def extended(spec: InputSpec, x: np.ndarray) -> InputSpec:
    """Give a scale to each value that varies for the first time in `x`.

    Earlier examples all lie at its mean, so they read as 0 at any scale, and nothing that was learned changes.
    """
    deviation, mean = np.array(spec.deviation), np.array(spec.mean)
    if (unscaled := deviation == 0).any():
        squares = sum(((_columns(spec, part)[:, unscaled] - mean[unscaled]) ** 2).sum(axis=0) for part in chunks(x))
        deviation[unscaled] = np.sqrt(squares / (x.size / len(mean)))
    return dataclasses.replace(spec, deviation=tuple(deviation.tolist()))


def far_off(spec: InputSpec, x: np.ndarray) -> list[int]:
    """Return the features or channels whose usual values in `x` would reach the model as huge numbers."""
    if spec.kind == "tokens":
        return []
    distances = np.median(np.abs(_columns(spec, sample(x)) - spec.mean), axis=0)
    return np.flatnonzero(distances > FAR_OFF * np.array([value or np.inf for value in spec.deviation])).tolist()


def _kind(x: np.ndarray, model: Needs | None, asked_for_images: bool) -> str:
    if x.ndim == 4 or (x.ndim == 3 and (asked_for_images or _looks_like_images(x))):
        return "images"
    if model and np.all(sample(x) % 1 == 0) and model.takes_ids(x.shape[1:] or (1,)):
        return "tokens"
    return "features" if x.ndim <= 2 else "series"


def _looks_like_images(x: np.ndarray) -> bool:
    """`[N, A, B]` may be grey images or series. Either way it keeps its size; the kind decides the default model."""
    short, long = sorted(x.shape[1:])
    if short <= MAX_CHANNELS:
        return False
    white = pixels.infer_range(some := sample(x))
    were_bytes = bool(white) and compact(pixels.as_bytes(some, white)).dtype == np.uint8
    return were_bytes or short == long or (long <= 2 * short and (bool(white) or short >= ALEXNET_SMALLEST_SIDE))


def channels_first(name: str, shape: tuple[int, ...], channels: str) -> bool:
    first, last = shape[1] <= MAX_CHANNELS, shape[3] <= MAX_CHANNELS
    if channels == "auto" and first == last:
        raise InputError(
            f"{name} has shape {shape}, so its channel axis is unclear: "
            "set data.channels=first or last, or data.kind=series to keep the axes"
        )
    return first if channels == "auto" else channels == "first"


def _is_binary(x: np.ndarray) -> bool:
    return bool(np.isin(some := sample(x), (0, some.max())).all())


def _with_offset(spec: InputSpec, x: np.ndarray) -> InputSpec:
    """Give the spec an offset for such values as Unix times, which differ only in digits that float32 would drop."""
    if spec.kind == "tokens":
        return spec
    some = _columns(spec, spec.arrange("", sample(x))).astype(np.float64)
    mean = some.mean(axis=0)
    offset = np.where(np.abs(mean) > PRECISION_LOST * some.std(axis=0), mean.astype(np.float32), 0)
    return dataclasses.replace(spec, offset=tuple(offset.tolist())) if offset.any() else spec


def _columns(spec: InputSpec, x: np.ndarray) -> np.ndarray:
    """Reshape `x` to one column for each group of values that share a mean and deviation."""
    shape = spec.shape
    has_channels = len(shape) > (2 if spec.kind == "images" else 1)
    return x.reshape(-1, math.prod(shape) if spec.kind == "features" else shape[-1] if has_channels else 1)
