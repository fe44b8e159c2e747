"""Features of many images: each is computed once, and cached by its content."""

import hashlib
import itertools
import sqlite3
import warnings
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
from tqdm import tqdm

from cl_jax.backbones.backbone import Backbone
from cl_jax.data.disk import Rows
from cl_jax.data.images import Decoder
from cl_jax.errors import InputError, RunError
from cl_jax.files import cache_folder

BATCH_SIZE = 8  # always full, so that an image's features do not depend on how many came with it
FORMAT = 1


class Encoder:
    def __init__(self, backbone: Backbone) -> None:
        self.backbone, self.identity = backbone, (backbone.revision, backbone.checksum)

    def encode(self, name: str, images: Rows | Sequence[Path], decoder: Decoder) -> tuple[np.ndarray, str]:
        """`images` are files, or bytes `[N, H, W, 1 or 3]`. It also gives a fingerprint of their content."""
        recipe = repr((FORMAT, self.backbone.checksum, self.backbone.preprocessing, decoder.file_range))
        path = cache_folder() / "features" / f"{hashlib.sha256(recipe.encode()).hexdigest()[:24]}.sqlite"
        keys = [_content_key(images[row]) for row in range(len(images))]
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # The decoder's threads each change the warning filters, so they are restored here.
            with closing(sqlite3.connect(path, timeout=60)) as cache, warnings.catch_warnings(action="ignore"):
                cache.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, crc INTEGER, value BLOB)")
                found = {key: value for key in keys if (value := _cached(cache, key))}
                missing = {key: row for row, key in enumerate(keys) if key not in found}
                computed = self._computed(name, images, list(missing.values()), decoder)
                for number, (key, features) in enumerate(zip(missing, computed, strict=True)):
                    found[key] = value = features.astype("<f4").tobytes()
                    cache.execute("REPLACE INTO features VALUES (?, ?, ?)", (key, zlib.crc32(key + value), value))
                    if (number + 1) % BATCH_SIZE == 0 or number + 1 == len(missing):
                        cache.commit()
        except (OSError, sqlite3.Error) as error:
            raise RunError(f"cannot use {path} ({error}): delete it, or point CL_JAX_CACHE elsewhere") from error
        features = np.frombuffer(b"".join(map(found.__getitem__, keys)), "<f4").reshape(len(keys), -1)
        return features, hashlib.sha256(b"".join(keys)).hexdigest()

    def _computed(
        self, name: str, images: Rows | Sequence[Path], rows: list[int], decoder: Decoder
    ) -> Iterator[np.ndarray]:
        """Threads decode one batch while the network runs on the one before."""

        def fitted(row: int) -> np.ndarray:
            image = decoder.read(own) if isinstance(own := images[row], Path) else own
            return self.backbone.preprocessing.fitted(np.broadcast_to(image, (*image.shape[:2], 3)))

        with ThreadPoolExecutor(BATCH_SIZE) as threads, tqdm(desc=name, total=len(rows), unit="image", delay=2) as bar:
            batches = (
                threads.map(fitted, rows[start : start + BATCH_SIZE]) for start in range(0, len(rows), BATCH_SIZE)
            )
            for decoding, _ in itertools.pairwise(itertools.chain(batches, [iter(())])):
                batch = np.stack(list(decoding))
                yield from np.asarray(self.backbone.features(np.resize(batch, (BATCH_SIZE, *batch.shape[1:]))))[
                    : len(batch)
                ]
                bar.update(len(batch))


def _content_key(image: np.ndarray | Path) -> bytes:
    if not isinstance(image, Path):
        return hashlib.sha256(repr(image.shape).encode() + image.tobytes()).digest()
    try:
        with image.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise InputError(f"cannot read the image {image}: {error.strerror}") from error


def _cached(cache: sqlite3.Connection, key: bytes) -> bytes | None:
    row = cache.execute("SELECT crc, value FROM features WHERE key = ?", (key,)).fetchone()
    return row[1] if row and row[0] == zlib.crc32(key + row[1]) else None
