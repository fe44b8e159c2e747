"""This module passes a source of images or texts through a backbone."""

import dataclasses
import hashlib
import itertools
from collections.abc import Sequence

import numpy as np

from cl_jax.config.schema import Config
from cl_jax.data.preprocessing import fitting
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.readers.images import Decoder
from cl_jax.data.readers.limits import Limits
from cl_jax.data.tasks.source import Source
from cl_jax.errors import InputError
from cl_jax.pretrained.encoder import Encoder
from cl_jax.storage.disk import Rows, converted


def draw_filters(source: Source, classes: Sequence[int], encoder: Encoder, decoder: Decoder, config: Config) -> None:
    """Draw the filters of the `patches` backbone from the training images of these classes."""
    y = source.y_train
    rows = np.flatnonzero(np.isin(y, classes)) if y.ndim == 1 else np.arange(len(y))
    encoder.draw(as_pictures(f"{source.name}: x_train", source.x_train, config, []), rows, decoder)


def encoded(source: Source, encoder: Encoder, decoder: Decoder, config: Config) -> Source:
    """Return the source encoded. Its examples identify it, since features round differently on another machine."""
    notes, names = list(source.notes), [f"{source.name}: x_{split}" for split in ("train", "test")]
    splits = [
        as_pictures(name, x, config, notes) for name, x in zip(names, (source.x_train, source.x_test), strict=True)
    ]
    notes += encoder.notes_on_cuts(source.name, itertools.chain(*splits))
    (x_train, first), (x_test, second) = (
        encoder.encode(*pair, decoder, Limits.of(config)) for pair in zip(names, splits, strict=True)
    )
    content = hashlib.sha256((first + second).encode()).hexdigest()
    return dataclasses.replace(
        source, x_train=x_train, x_test=x_test, notes=tuple(notes), content=content, shown=splits[1]
    )


def encoded_spec(source: Source, encoder: Encoder) -> InputSpec:
    """Features are standardised like any others. Fitted inputs are standardised as their backbone's files say."""
    spec = encoder.spec()
    return fitting.measured(spec, source.x_train) if spec.kind == "features" else spec


def picture_spec(name: str, shape: tuple[int, ...], config: Config) -> InputSpec:
    """A backbone takes any size, so only the range of the pixels is the run's, and the axes are each array's own."""
    if len(shape) not in (3, 4):
        raise InputError(f"{name} has shape {shape}, but a backbone takes images [N, H, W], with channels or not")
    first = len(shape) == 4 and fitting.channels_first(name, shape, config.data.channels)
    own = (*shape[2:], shape[1]) if first else (*shape[1:], 1)[:3]
    if own[2] not in (1, 3):
        raise InputError(f"{name} has {own[2]} channels, but a backbone takes grey or RGB images")
    spec, white = fitting.of_bytes(own), config.data.pixel_range
    return dataclasses.replace(spec, channels_first=first, pixel_range=white or 255, either_range=not white)


def as_pictures(name: str, x: Rows, config: Config, notes: list[str]) -> Rows:
    """Return arrays as bytes with their channels last. Files and texts stay as they are."""
    if x.dtype == object or not len(x):
        return x
    spec = picture_spec(name, x.shape, config)
    spec.check_scale(name, x := spec.read(name, x, notes))
    if x.dtype == np.uint8:
        return x
    return converted(name, x, lambda _, part: part.round().clip(0, 255).astype(np.uint8))
