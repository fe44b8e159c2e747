"""A cache of features on disk, by the content of their examples. When it is full, the oldest are evicted.

Each recipe, which is everything besides the example that decides its features, has one SQLite file.
"""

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

from cl_jax.data.readers.images import Decoder
from cl_jax.errors import InputError, RunError
from cl_jax.pretrained.backbone import Backbone
from cl_jax.storage.files import cache_folder, listed

FORMAT = 2
SECONDS_UNSAVED = 1
DEFAULT_GB = 4
SHARE_AFTER_EVICTION = 0.9  # Evicting leaves some room, so that it is not needed again at once.


class FeatureCache:
    """The features of one recipe. A row whose CRC is wrong counts as missing."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._unsaved: list[tuple[bytes, int, bytes]] = []
        self._saved_at = time.monotonic()

    def get(self, key: bytes) -> np.ndarray | None:
        row = self._database.execute("SELECT crc, value FROM features WHERE key = ?", (key,)).fetchone()
        if row is None:
            return None
        crc, value = row
        return np.frombuffer(value, "<f4") if crc == zlib.crc32(key + value) else None

    def put(self, key: bytes, features: np.ndarray) -> None:
        value = features.astype("<f4").tobytes()
        self._unsaved.append((key, zlib.crc32(key + value), value))
        if time.monotonic() - self._saved_at > SECONDS_UNSAVED:
            self.save()

    def save(self) -> None:
        """Write the new features in one short transaction, since other runs may be waiting to write."""
        with self._database:
            self._database.executemany("REPLACE INTO features VALUES (?, ?, ?)", self._unsaved)
        self._unsaved = []
        self._saved_at = time.monotonic()


def describe_recipe(backbone: Backbone, decoder: Decoder) -> str:
    """Return the text whose digest names a recipe's file.

    Stored classifiers look their examples up in that file, so its words are fixed, and are not the code's names.
    """
    steps = backbone.preprocessing
    if backbone.reads_text:
        preprocessing = f"Tokeniser(length={steps.length}, cuts_start={steps.cuts_start}, prompt={steps.prompt!r})"
    else:
        preprocessing = (
            f"Preprocessing(size={steps.size}, short_side={steps.short_side}, filter={steps.filter!r}, "
            f"mean={steps.mean}, deviation={steps.deviation}, rounds={steps.rounds})"
        )
    return f"({FORMAT}, {backbone.checksum!r}, {preprocessing}, {backbone.precision!r}, {decoder!r})"


@contextmanager
def open_cache(recipe: str) -> Iterator[FeatureCache]:
    """Open the cache of a recipe. When the block ends, save it and keep all caches within their limit."""
    name = hashlib.sha256(recipe.encode()).hexdigest()[:24]
    path = _folder() / f"{name}.sqlite"
    with _open_database(path) as database:
        cache = FeatureCache(database)
        try:
            yield cache
        finally:
            cache.save()
            _evict(path, database)


def cached_features(recipe: str, keys: Sequence[bytes]) -> np.ndarray | None:
    """Return the features of all these examples, or None if one is missing."""
    with open_cache(recipe) as cache:
        rows = [cache.get(key) for key in keys]
    if any(row is None for row in rows):
        return None
    return np.array(rows, float)


def remove_from_caches(keys: Sequence[bytes]) -> None:
    """Erase these examples' features, whichever backbone computed them."""
    for path in listed(_folder()):
        if path.suffix == ".sqlite":
            with _open_database(path) as database, database:  # The second `with` is the transaction.
                database.executemany("DELETE FROM features WHERE key = ?", ((key,) for key in keys))


def _folder() -> Path:
    return cache_folder() / "features"


@contextmanager
def _open_database(path: Path) -> Iterator[sqlite3.Connection]:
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
    """Shrink the cache to its limit. Other recipes' files go first, and then the oldest rows of this one."""
    try:
        limit = float(os.environ.get("CL_JAX_FEATURE_CACHE_GB") or DEFAULT_GB) * 1e9
    except ValueError as error:
        raise InputError("CL_JAX_FEATURE_CACHE_GB must be a number") from error

    statuses = {file: file.stat() for file in _folder().glob("*.sqlite")}
    size = sum(status.st_size for status in statuses.values())
    for other in sorted(statuses.keys() - {path}, key=lambda file: statuses[file].st_mtime):
        if size > limit:
            other.unlink(missing_ok=True)
            size -= statuses[other].st_size

    if size > limit:
        (count,) = database.execute("SELECT count(*) FROM features").fetchone()
        excess = math.ceil(count * (1 - SHARE_AFTER_EVICTION * limit / size))
        oldest = "SELECT rowid FROM features ORDER BY rowid LIMIT ?"
        with database:
            database.execute(f"DELETE FROM features WHERE rowid IN ({oldest})", (excess,))
