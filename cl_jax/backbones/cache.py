"""Features on disk, by the content of their examples."""

import hashlib
import sqlite3
import time
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np

from cl_jax.errors import RunError
from cl_jax.files import cache_folder

FORMAT = 1
SECONDS_UNSAVED = 1


class FeatureCache:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self._unsaved, self._saved_at = database, list[tuple[bytes, int, bytes]](), time.monotonic()

    def get(self, key: bytes) -> np.ndarray | None:
        row = self._database.execute("SELECT crc, value FROM features WHERE key = ?", (key,)).fetchone()
        return np.frombuffer(row[1], "<f4") if row and row[0] == zlib.crc32(key + row[1]) else None

    def put(self, key: bytes, features: np.ndarray) -> None:
        value = features.astype("<f4").tobytes()
        self._unsaved.append((key, zlib.crc32(key + value), value))
        if time.monotonic() - self._saved_at > SECONDS_UNSAVED:
            self.save()

    def save(self) -> None:
        """In one short transaction, since other runs may be waiting to write."""
        with self._database:
            self._database.executemany("REPLACE INTO features VALUES (?, ?, ?)", self._unsaved)
        self._unsaved, self._saved_at = [], time.monotonic()


@contextmanager
def feature_cache(*recipe: object) -> Iterator[FeatureCache]:
    """`recipe` is all else that decides the features."""
    path = cache_folder() / "features" / f"{hashlib.sha256(repr((FORMAT, *recipe)).encode()).hexdigest()[:24]}.sqlite"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=60)) as database:
            database.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, crc INTEGER, value BLOB)")
            cache = FeatureCache(database)
            try:
                yield cache
            finally:
                cache.save()
    except (OSError, sqlite3.Error) as error:
        raise RunError(f"cannot use {path} ({error}): delete it, or point CL_JAX_CACHE elsewhere") from error
