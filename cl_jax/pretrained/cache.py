"""This cache keeps features on disk, by the content of their examples. When it is full, the oldest are evicted."""

import hashlib
import math
import os
import sqlite3
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from cl_jax.errors import InputError, RunError
from cl_jax.storage.files import cache_folder, listed

FORMAT = 2
SECONDS_UNSAVED = 1
DEFAULT_GB = 4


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
        """Write the new features in one short transaction, since other runs may be waiting to write."""
        with self._database:
            self._database.executemany("REPLACE INTO features VALUES (?, ?, ?)", self._unsaved)
        self._unsaved, self._saved_at = [], time.monotonic()


@contextmanager
def feature_cache(*recipe: object) -> Iterator[FeatureCache]:
    """Open the cache for a `recipe`, which is everything besides the example that decides its features."""
    path = _folder() / f"{hashlib.sha256(repr((FORMAT, *recipe)).encode()).hexdigest()[:24]}.sqlite"
    with _opened(path) as database:
        cache = FeatureCache(database)
        try:
            yield cache
        finally:
            cache.save()
            _evict(path, database)


def cached_features(recipe: tuple[object, ...], keys: Sequence[bytes]) -> np.ndarray | None:
    """Return the features of all these examples, or None if one is missing."""
    with feature_cache(*recipe) as cache:
        found = [cache.get(key) for key in keys]
    return None if any(own is None for own in found) else np.array(found, float)


def remove_from_caches(keys: Sequence[bytes]) -> None:
    """Erase these examples' features, whichever backbone computed them."""
    for path in listed(_folder()):
        if path.suffix == ".sqlite":
            with _opened(path) as database, database:
                database.executemany("DELETE FROM features WHERE key = ?", zip(keys))


def _folder() -> Path:
    return cache_folder() / "features"


@contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    """Open the database so that deleted rows are overwritten, and give their space back."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=60)) as database:
            if not path.stat().st_size:
                database.execute("PRAGMA auto_vacuum = FULL")
            database.execute("PRAGMA secure_delete = ON")
            database.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, crc INTEGER, value BLOB)")
            yield database
    except (OSError, sqlite3.Error) as error:
        raise RunError(f"cannot use {path} ({error}): delete it, or point CL_JAX_CACHE elsewhere") from error


def _evict(path: Path, database: sqlite3.Connection) -> None:
    """Shrink the cache to its limit. Other backbones' files go first, and then the oldest rows of this one."""
    try:
        limit = float(os.environ.get("CL_JAX_FEATURE_CACHE_GB") or DEFAULT_GB) * 1e9
    except ValueError as error:
        raise InputError("CL_JAX_FEATURE_CACHE_GB must be a number") from error
    files = {other: other.stat() for other in _folder().glob("*.sqlite")}
    size = sum(file.st_size for file in files.values())
    for other in sorted(files.keys() - {path}, key=lambda other: files[other].st_mtime):
        if size > limit:
            other.unlink(missing_ok=True)
            size -= files[other].st_size
    if size > limit:
        (count,) = database.execute("SELECT count(*) FROM features").fetchone()
        oldest = "SELECT rowid FROM features ORDER BY rowid LIMIT ?"
        with database:
            excess = math.ceil(count * (1 - 0.9 * limit / size))
            database.execute(f"DELETE FROM features WHERE rowid IN ({oldest})", (excess,))
