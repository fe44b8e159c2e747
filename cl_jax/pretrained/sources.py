"""Passing a source of images or texts through a backbone."""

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
    labels = source.y_train
    has_classes = labels.ndim == 1
    rows = np.flatnonzero(np.isin(labels, classes)) if has_classes else np.arange(len(labels))
    encoder.draw(as_pictures(f"{source.name}: x_train", source.x_train, config, []), rows, decoder)


def encoded(source: Source, encoder: Encoder, decoder: Decoder, config: Config) -> Source:
    """Return the source encoded. Its examples identify it, since features round differently on another machine."""
    notes = list(source.notes)
    train_name = f"{source.name}: x_train"
    test_name = f"{source.name}: x_test"
    train_examples = as_pictures(train_name, source.x_train, config, notes)
    test_examples = as_pictures(test_name, source.x_test, config, notes)
    notes += encoder.notes_on_cuts(source.name, itertools.chain(train_examples, test_examples))

    limits = Limits.of(config)
    x_train, train_fingerprint = encoder.encode(train_name, train_examples, decoder, limits)
    x_test, test_fingerprint = encoder.encode(test_name, test_examples, decoder, limits)
    content = hashlib.sha256((train_fingerprint + test_fingerprint).encode()).hexdigest()
    return dataclasses.replace(
        source, x_train=x_train, x_test=x_test, notes=tuple(notes), content=content, shown=test_examples
    )


def encoded_spec(source: Source, encoder: Encoder) -> InputSpec:
    """Return the spec of an encoded source.

    Features are standardised like any others. The inputs of adapters are standardised as their backbone's files say.
    """
    spec = encoder.spec()
    return fitting.measured(spec, source.x_train) if spec.kind == "features" else spec


def picture_spec(name: str, shape: tuple[int, ...], config: Config) -> InputSpec:
    """Return the spec that reads an array of this shape as pictures for a backbone.

    A backbone takes any size, so only the range of the pixels is the run's, and the axes are each array's own.
    """
    if len(shape) not in (3, 4):
        raise InputError(f"{name} has shape {shape}, but a backbone takes images [N, H, W], with channels or not")
    channels_first = len(shape) == 4 and fitting.channels_first(name, shape, config.data.channels)
    if channels_first:
        _, channels, height, width = shape
    elif len(shape) == 4:
        _, height, width, channels = shape
    else:
        _, height, width = shape
        channels = 1
    if channels not in (1, 3):
        raise InputError(f"{name} has {channels} channels, but a backbone takes grey or RGB images")
    spec = fitting.of_bytes((height, width, channels))
    white = config.data.pixel_range
    return dataclasses.replace(spec, channels_first=channels_first, pixel_range=white or 255, either_range=not white)


def as_pictures(name: str, x: Rows, config: Config, notes: list[str]) -> Rows:
    """Return arrays as bytes with their channels last. Files and texts stay as they are."""
    if x.dtype == object or not len(x):
        return x
    spec = picture_spec(name, x.shape, config)
    pictures = spec.read(name, x, notes)
    spec.check_scale(name, pictures)
    if pictures.dtype == np.uint8:
        return pictures
    return converted(name, pictures, lambda _, part: part.round().clip(0, 255).astype(np.uint8))
