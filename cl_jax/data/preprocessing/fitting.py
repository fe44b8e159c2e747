"""Inferring a run's `InputSpec` from the training examples of its first source."""

import dataclasses
import math
from typing import Protocol

import numpy as np

from cl_jax.config.schema import ALEXNET_SMALLEST_SIDE, Config
from cl_jax.data.preprocessing import pixels
from cl_jax.data.preprocessing.input_spec import MAX_CHANNELS, InputSpec, sample
from cl_jax.errors import InputError
from cl_jax.storage.disk import chunks

# The mean and the deviation come from a sample of at most about so many examples, and about so many values.
STATISTICS_SAMPLE = 5000
STATISTICS_VALUES = 2**24
PRECISION_LOST = 1000  # With a mean of this many deviations, float32 has four digits left for what varies.
FAR_OFF = 30  # A value this many deviations from the mean is reported.


class ModelNeeds(Protocol):
    """The two questions that decide how a user's model is given arrays, for examples of a given shape."""

    def takes_ids(self, shape: tuple[int, ...]) -> bool:
        """Return whether the model embeds whole numbers, which must then reach it unchanged."""

    def takes_channel_axis(self, shape: tuple[int, ...]) -> bool:
        """Return whether the model works only if each example has a further axis of length 1."""


def infer_spec(name: str, x: np.ndarray, config: Config, model: ModelNeeds | None, decoded: bool) -> InputSpec:
    """Infer all of the spec but what `with_statistics` adds. `decoded` images come from files."""
    kind = str(config.data.kind)
    if decoded:
        if kind not in ("auto", "images") or config.data.pixel_range not in (0, pixels.BYTE):
            raise InputError(f"{name} holds image files, to which data.kind and data.pixel_range do not apply")
        return dataclasses.replace(byte_image_spec(x.shape[1:]), binary=_is_binary(x))
    if kind == "auto":
        kind = _kind(x, model, asked_for_images=bool(config.data.image_size or config.data.pixel_range))
    if kind == "images":
        return _spec_of_images(name, x, config, model)

    if kind == "tokens" and model is None:
        raise InputError("data.kind=tokens needs your own model, with an embedding")
    if config.data.pixel_range:
        raise InputError(f"{name} holds {kind}, to which data.pixel_range does not apply")
    shape = x.shape[1:] or (1,)
    if kind == "tokens":
        return InputSpec(kind, shape)
    if x.ndim == 3 and model and model.takes_channel_axis(shape):
        shape = (*shape, 1)
    return _with_offset(InputSpec(kind, shape), x)


def byte_image_spec(shape: tuple[int, ...], padding: int = 0) -> InputSpec:
    """Return the spec of images whose pixels run from 0 to 255."""
    return InputSpec("images", shape, padding, resizes=True, pixel_range=pixels.BYTE, either_range=True)


def with_statistics(spec: InputSpec, x: np.ndarray) -> InputSpec:
    """Return the spec with the mean and deviation of examples that it has read."""
    if spec.kind == "tokens":
        return spec
    count = int(np.clip(STATISTICS_VALUES // x[0].size, 100, STATISTICS_SAMPLE))
    columns = _columns(spec, spec.pad(sample(x, count)))
    mean = columns.mean(axis=0, dtype=np.float64)
    deviation = columns.std(axis=0, dtype=np.float64)
    is_constant = columns.min(axis=0) == columns.max(axis=0)
    mean[is_constant] = columns[0, is_constant]
    deviation[is_constant] = 0
    return with_new_scales(dataclasses.replace(spec, mean=tuple(mean.tolist()), deviation=tuple(deviation.tolist())), x)


def with_new_scales(spec: InputSpec, x: np.ndarray) -> InputSpec:
    """Give a scale to each value that varies for the first time in `x`.

    Earlier examples all lie at its mean, so they read as 0 at any scale, and nothing that was learned changes.
    """
    mean = np.array(spec.mean)
    deviation = np.array(spec.deviation)
    unscaled = deviation == 0
    if unscaled.any():
        squares = sum(((_columns(spec, part)[:, unscaled] - mean[unscaled]) ** 2).sum(axis=0) for part in chunks(x))
        deviation[unscaled] = np.sqrt(squares / (x.size / len(mean)))
    return dataclasses.replace(spec, deviation=tuple(deviation.tolist()))


def far_off_columns(spec: InputSpec, x: np.ndarray) -> list[int]:
    """Return the features or channels whose usual values in `x` would reach the model as huge numbers."""
    if spec.kind == "tokens":
        return []
    distances = np.median(np.abs(_columns(spec, sample(x)) - spec.mean), axis=0)
    deviation = np.array([value or np.inf for value in spec.deviation])
    return np.flatnonzero(distances > FAR_OFF * deviation).tolist()


def channels_first(name: str, shape: tuple[int, ...], channels: str) -> bool:
    """Return whether a batch of images has its channels first. `channels` is the setting `data.channels`."""
    if channels != "auto":
        return channels == "first"
    may_be_first = shape[1] <= MAX_CHANNELS
    may_be_last = shape[3] <= MAX_CHANNELS
    if may_be_first == may_be_last:
        raise InputError(
            f"{name} has shape {shape}, so its channel axis is unclear: "
            "set data.channels=first or last, or data.kind=series to keep the axes"
        )
    return may_be_first


def _kind(x: np.ndarray, model: ModelNeeds | None, asked_for_images: bool) -> str:
    if x.ndim == 4 or (x.ndim == 3 and (asked_for_images or _looks_like_images(x))):
        return "images"
    if model and np.all(sample(x) % 1 == 0) and model.takes_ids(x.shape[1:] or (1,)):
        return "tokens"
    return "features" if x.ndim <= 2 else "series"


def _looks_like_images(x: np.ndarray) -> bool:
    """Return whether `[N, A, B]` holds grey images, and not series. The answer decides the default model."""
    short, long = sorted(x.shape[1:])
    if short <= MAX_CHANNELS:
        return False
    examples = sample(x)
    white = pixels.infer_range(examples)
    were_bytes = bool(white) and pixels.compact(pixels.as_bytes(examples, white)).dtype == np.uint8
    if were_bytes or short == long:
        return True
    return long <= 2 * short and (bool(white) or short >= ALEXNET_SMALLEST_SIDE)


def _spec_of_images(name: str, x: np.ndarray, config: Config, model: ModelNeeds | None) -> InputSpec:
    if x.ndim not in (3, 4):
        raise InputError(f"{name} has shape {x.shape}, but images are [N, H, W], with channels or not")
    shape = x.shape[1:]
    has_channels_first = x.ndim == 4 and channels_first(name, x.shape, config.data.channels)
    if has_channels_first:
        shape = (*shape[1:], shape[0])
    side = config.data.image_size
    if side:
        shape = (side, side, *shape[2:])
    if x.ndim == 3 and (model is None or model.takes_channel_axis(shape)):
        shape = (*shape, 1)

    white = config.data.pixel_range or pixels.infer_range(sample(x))
    either_range = bool(white) and not config.data.pixel_range
    spec = InputSpec(
        kind="images",
        shape=shape,
        channels_first=has_channels_first,
        resizes=bool(side or white),
        pixel_range=white,
        either_range=either_range,
        binary=either_range and _is_binary(x),
    )
    return spec if white or side else _with_offset(spec, x)


def _is_binary(x: np.ndarray) -> bool:
    """Return whether the pixels are all black or white."""
    images = sample(x)
    return bool(np.isin(images, (0, images.max())).all())


def _with_offset(spec: InputSpec, x: np.ndarray) -> InputSpec:
    """Give the spec an offset for such values as Unix times, which differ only in digits that float32 would drop."""
    columns = _columns(spec, spec.arrange("", sample(x))).astype(np.float64)
    mean = columns.mean(axis=0)
    offset = np.where(np.abs(mean) > PRECISION_LOST * columns.std(axis=0), mean.astype(np.float32), 0)
    return dataclasses.replace(spec, offset=tuple(offset.tolist())) if offset.any() else spec


def _columns(spec: InputSpec, x: np.ndarray) -> np.ndarray:
    """Reshape `x` to one column for each group of values that share a mean and deviation."""
    if spec.kind == "features":
        return x.reshape(-1, math.prod(spec.shape))
    has_channels = len(spec.shape) > (2 if spec.kind == "images" else 1)
    return x.reshape(-1, spec.shape[-1] if has_channels else 1)
