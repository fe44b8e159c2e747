"""A run holds many images or texts as their features, each computed once. With adapters, it holds the inputs."""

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
from tqdm import tqdm

from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.readers.images import Decoder
from cl_jax.data.readers.limits import Limits
from cl_jax.errors import InputError
from cl_jax.pretrained.backbone import Backbone
from cl_jax.pretrained.cache import feature_cache
from cl_jax.pretrained.images import draw_patch_filters
from cl_jax.storage.disk import Rows, gathered

THREADS = 8
IMAGES_DRAWN_FROM = 5000
NO_LIMITS = Limits(math.inf, math.inf)


class Encoder:
    """An encoder runs a backbone on texts, image files, or bytes `[N, H, W, 1 or 3]`."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone, self.reads_text, self.batch_size = backbone, backbone.reads_text, backbone.batch_size

    @property
    def is_drawn(self) -> bool:
        return bool(self.backbone.weights)

    def draw(self, images: Rows, rows: np.ndarray, decoder: Decoder) -> None:
        """Draw the filters of the `patches` backbone from these `rows` of the images."""
        some = rows[:: math.ceil(len(rows) / IMAGES_DRAWN_FROM)].tolist()
        filters = draw_patch_filters(np.stack([*self._fitted(images, some, decoder)]))
        self.backbone = self.backbone.with_filters(filters)

    def spec(self) -> InputSpec:
        """Return the spec of what `encode` gives."""
        backbone, preprocessing = self.backbone, self.backbone.preprocessing
        identity = (backbone.revision, backbone.checksum)
        if not backbone.rank:
            return InputSpec("features", (backbone.width,), backbone=identity)
        if self.reads_text:
            return InputSpec("tokens", preprocessing.shape, backbone=identity)
        mean, deviation = (
            tuple(255.0 * value for value in own) for own in (preprocessing.mean, preprocessing.deviation)
        )
        return InputSpec(
            "images", preprocessing.shape, pixel_range=255, mean=mean, deviation=deviation, backbone=identity
        )

    def encode(
        self, name: str, examples: Rows, decoder: Decoder, limits: Limits = NO_LIMITS, remember: bool = True
    ) -> tuple[Rows, str]:
        """Return the encoded examples, and a fingerprint of their content. With `remember`, features are cached."""
        backbone, count = self.backbone, len(examples)
        size = count * math.prod(shape := self.spec().shape) * (1 if len(shape) == 3 else 4)
        on_disk = bool(backbone.rank) and size > limits.resident_gb * 1e9
        limits.check(name, count, 0 if on_disk else size)
        keys = [content_key(examples[row]) for row in range(count)]
        fingerprint = hashlib.sha256(b"".join(keys)).hexdigest()
        if backbone.rank:
            pad = backbone.preprocessing.padded if self.reads_text else np.asarray
            return gathered(
                name, lambda: (pad(x)[None] for x in self._fitted(examples, range(count), decoder)), count, on_disk
            ), fingerprint
        return self.features(name, examples, decoder, keys, remember), fingerprint

    def notes_on_cuts(self, name: str, examples: Iterable[Any]) -> list[str]:
        """Return a note that counts the texts which are too long for the backbone, if any is."""
        if not self.reads_text:
            return []
        tokeniser = self.backbone.preprocessing
        texts = list(examples)
        if not (count := tokeniser.count_cut(texts)):
            return []
        kept = "last" if tokeniser.cuts_start else "first"
        return [
            f"{name}: {count:,} of {len(texts):,} text(s) are cut, and only their {kept} {tokeniser.length:,} tokens "
            "are read. Split or shorten them, or train with a larger backbone.size"
        ]

    def recipe(self, decoder: Decoder) -> tuple[object, ...]:
        """Return all that decides an example's features."""
        return self.backbone.checksum, self.backbone.preprocessing, self.backbone.precision, decoder

    def features(
        self, name: str, examples: Rows, decoder: Decoder, keys: list[bytes] | None, remember: bool
    ) -> np.ndarray:
        """Look the examples up by their `keys`, if there are any, and compute the rest."""
        features = np.empty((len(examples), self.backbone.width), np.float32)
        names: Sequence[Any] = keys or range(len(examples))
        first = {key: row for row, key in reversed([*enumerate(names)])}
        with feature_cache(*self.recipe(decoder)) if keys else nullcontext() as cache:
            missing = []
            for key, row in first.items():
                if (found := cache.get(key) if cache else None) is None:
                    missing.append(row)
                else:
                    features[row] = found
            computed = self._computed(examples, sorted(missing), decoder)
            for row, own in tqdm(computed, name, len(missing), unit="example", delay=2, disable=None):
                features[row] = own
                if cache and remember:
                    cache.put(names[row], own)
        return features if len(first) == len(names) else features[[first[key] for key in names]]

    def _computed(self, examples: Rows, rows: list[int], decoder: Decoder) -> Iterator[tuple[int, np.ndarray]]:
        def run(batch: dict[int, np.ndarray]) -> Iterator[tuple[int, np.ndarray]]:
            x, size = np.stack([*batch.values()]), 1 if len(examples) == 1 else self.batch_size
            return zip(batch, np.asarray(self.backbone.features(np.resize(x, (size, *x.shape[1:])))), strict=False)

        by_shape: dict[tuple[int, ...], dict[int, np.ndarray]] = {}
        for row, x in zip(rows, self._fitted(examples, rows, decoder), strict=True):
            by_shape.setdefault(x.shape, {})[row] = x
            if len(by_shape[x.shape]) == self.batch_size:
                yield from run(by_shape.pop(x.shape))
        for batch in by_shape.values():
            yield from run(batch)

    def _fitted(self, examples: Rows, rows: Sequence[int], decoder: Decoder) -> Iterator[np.ndarray]:
        """Threads prepare one batch while the caller works on the one before."""

        def fitted(row: int) -> np.ndarray:
            x = decoder.read(own) if isinstance(own := examples[row], Path) else own
            return self.backbone.preprocessing.fitted(x if self.reads_text else np.broadcast_to(x, (*x.shape[:2], 3)))

        if self.reads_text:
            yield from map(fitted, rows)
            return
        # The decoder's threads each change the warning filters, so they are restored here.
        with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(THREADS) as threads:
            batches = (
                threads.map(fitted, rows[start : start + self.batch_size])
                for start in range(0, len(rows), self.batch_size)
            )
            for batch, _ in itertools.pairwise(itertools.chain(batches, [iter(())])):
                yield from batch


def content_key(example: np.ndarray | Path | str) -> bytes:
    if isinstance(example, str):
        return hashlib.sha256(example.encode()).digest()
    if not isinstance(example, Path):
        return hashlib.sha256(repr(example.shape).encode() + example.tobytes()).digest()
    try:
        with example.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise InputError(f"cannot read the image {example}: {error.strerror}") from error
