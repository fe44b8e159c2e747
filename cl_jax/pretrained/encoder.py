"""Passing many images or texts, or a whole source of them, through a backbone.

A run holds its examples as their features, each computed once. If it trains adapters, it holds the backbone's inputs.
"""

import dataclasses
import hashlib
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from cl_jax.config.schema import Config
from cl_jax.data.preprocessing import fitting
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.readers.images import Decoder
from cl_jax.data.readers.limits import Limits
from cl_jax.data.tasks.corpus import Source
from cl_jax.errors import InputError
from cl_jax.pretrained.backbone import Backbone
from cl_jax.pretrained.feature_cache import describe_recipe, open_cache
from cl_jax.pretrained.image_models import draw_patch_filters
from cl_jax.runtime.progress_bar import ProgressBar
from cl_jax.storage.disk import Rows, converted, gathered

THREADS = 8
IMAGES_DRAWN_FROM = 5000
NO_LIMITS = Limits(math.inf, math.inf)


class Encoder:
    """Runs a backbone on texts, image files, or bytes `[N, H, W, 1 or 3]`."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone
        self.reads_text = backbone.reads_text
        self.batch_size = backbone.batch_size

    @property
    def is_drawn(self) -> bool:
        """Whether the backbone has weights. `patches` has none before `draw`."""
        return bool(self.backbone.weights)

    def draw(self, images: Rows, rows: np.ndarray, decoder: Decoder) -> None:
        """Draw the filters of the `patches` backbone from these `rows` of the images."""
        step = math.ceil(len(rows) / IMAGES_DRAWN_FROM)
        fitted = list(self._fitted(images, rows[::step].tolist(), decoder))
        self.backbone = self.backbone.with_filters(draw_patch_filters(np.stack(fitted)))

    def spec(self) -> InputSpec:
        """Return the spec of what `encode` gives."""
        preprocessing = self.backbone.preprocessing
        identity = (self.backbone.revision, self.backbone.checksum)
        if not self.backbone.rank:
            return InputSpec("features", (self.backbone.width,), backbone=identity)
        if self.reads_text:
            return InputSpec("tokens", preprocessing.shape, backbone=identity)
        return InputSpec(
            "images",
            preprocessing.shape,
            pixel_range=255,
            mean=tuple(255.0 * value for value in preprocessing.mean),
            deviation=tuple(255.0 * value for value in preprocessing.deviation),
            backbone=identity,
        )

    def encode(
        self, name: str, examples: Rows, decoder: Decoder, limits: Limits = NO_LIMITS, remember: bool = True
    ) -> tuple[Rows, str]:
        """Return the encoded examples, and a fingerprint of their content. With `remember`, features are cached."""
        count = len(examples)
        spec = self.spec()
        bytes_per_value = 1 if spec.kind == "images" else 4
        size = count * math.prod(spec.shape) * bytes_per_value
        on_disk = bool(self.backbone.rank) and size > limits.resident_gb * 1e9
        limits.check(name, count, 0 if on_disk else size)

        keys = [content_key(examples[row]) for row in range(count)]
        fingerprint = hashlib.sha256(b"".join(keys)).hexdigest()
        if not self.backbone.rank:
            return self.features(name, examples, decoder, keys, remember), fingerprint

        def network_inputs() -> Iterator[np.ndarray]:
            for x in self._fitted(examples, range(count), decoder):
                full_size = self.backbone.preprocessing.padded(x) if self.reads_text else x
                yield full_size[None]

        return gathered(name, network_inputs, count, on_disk), fingerprint

    def notes_on_cuts(self, name: str, examples: Iterable[Any]) -> list[str]:
        """Return a note that counts the texts which are too long for the backbone, if any is."""
        if not self.reads_text:
            return []
        preprocessing = self.backbone.preprocessing
        texts = list(examples)
        count = preprocessing.count_cut(texts)
        if not count:
            return []
        kept = "last" if preprocessing.cuts_start else "first"
        return [
            f"{name}: {count:,} of {len(texts):,} text(s) are cut, and only their {kept} {preprocessing.length:,} "
            "tokens are read. Split or shorten them, or train with a larger backbone.size"
        ]

    def warm(self) -> None:
        """Compile the backbone for every shape of batch that `features` can make."""
        preprocessing = self.backbone.preprocessing
        if self.reads_text:
            preprocessing.count_cut(["a " * preprocessing.length])  # This compiles the tokenizer that counts.
            ids = preprocessing.fitted("a")
            examples = [np.resize(ids, length) for length in preprocessing.padded_lengths]
        else:
            examples = [preprocessing.fitted(np.zeros((8, 8, 3), np.uint8))]
        for x, size in itertools.product(examples, (1, self.batch_size)):
            self.backbone.features(np.resize(x, (size, *x.shape))).block_until_ready()

    def recipe(self, decoder: Decoder) -> str:
        """Return all that decides an example's features, besides the example."""
        return describe_recipe(self.backbone, decoder)

    def features(
        self, name: str, examples: Rows, decoder: Decoder, keys: list[bytes] | None, remember: bool
    ) -> np.ndarray:
        """Look the examples up in the cache by their `keys`, if there are any, and compute the rest."""
        features = np.empty((len(examples), self.backbone.width), np.float32)
        identities: Sequence[Any] = keys or range(len(examples))
        first_rows: dict[Any, int] = {}  # An example that comes several times is computed once.
        for row, key in enumerate(identities):
            first_rows.setdefault(key, row)

        with open_cache(self.recipe(decoder)) if keys else nullcontext() as cache:
            missing = []
            for key, row in first_rows.items():
                cached = cache.get(key) if cache else None
                if cached is None:
                    missing.append(row)
                else:
                    features[row] = cached
            with ProgressBar(name, len(missing)) as bar:
                for row, computed in self._compute(examples, missing, decoder):
                    features[row] = computed
                    if cache and remember:
                        cache.put(identities[row], computed)
                    bar.update(1)

        if len(first_rows) == len(identities):
            return features
        return features[[first_rows[key] for key in identities]]

    def _compute(self, examples: Rows, rows: list[int], decoder: Decoder) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each row with its features. Texts are batched by their padded length, so the order may change."""
        padded_size = 1 if len(examples) == 1 else self.batch_size

        def run(batch: dict[int, np.ndarray]) -> Iterator[tuple[int, np.ndarray]]:
            x = np.stack(list(batch.values()))
            features = self.backbone.features(np.resize(x, (padded_size, *x.shape[1:])))
            return zip(batch, np.asarray(features), strict=False)

        batches_by_shape: dict[tuple[int, ...], dict[int, np.ndarray]] = {}
        for row, x in zip(rows, self._fitted(examples, rows, decoder), strict=True):
            batch = batches_by_shape.setdefault(x.shape, {})
            batch[row] = x
            if len(batch) == self.batch_size:
                yield from run(batches_by_shape.pop(x.shape))
        for batch in batches_by_shape.values():
            yield from run(batch)

    def _fitted(self, examples: Rows, rows: Sequence[int], decoder: Decoder) -> Iterator[np.ndarray]:
        """Yield these rows as the network takes them. Threads prepare a batch of images ahead of the caller."""
        preprocessing = self.backbone.preprocessing
        if self.reads_text:
            for row in rows:
                yield preprocessing.fitted(examples[row])
            return

        def fitted_image(row: int) -> np.ndarray:
            example = examples[row]
            pixels = decoder.read(example) if isinstance(example, Path) else example
            return preprocessing.fitted(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))

        # The decoder's threads each change the warning filters, so they are restored here.
        with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(THREADS) as threads:
            previous: Iterable[np.ndarray] = ()
            for start in range(0, len(rows), self.batch_size):
                upcoming = threads.map(fitted_image, rows[start : start + self.batch_size])
                yield from previous
                previous = upcoming
            yield from previous


def content_key(example: np.ndarray | Path | str) -> bytes:
    """Return the digest of a text, of an image's file, or of an array."""
    if isinstance(example, str):
        return hashlib.sha256(example.encode()).digest()
    if not isinstance(example, Path):
        return hashlib.sha256(repr(example.shape).encode() + example.tobytes()).digest()
    try:
        with example.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise InputError(f"cannot read the image {example}: {error.strerror}") from error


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
    return fitting.with_statistics(spec, source.x_train) if spec.kind == "features" else spec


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
    spec = fitting.byte_image_spec((height, width, channels))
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
