"""What a run keeps of users' data, so that later tasks can be added once the earlier files are gone.

It keeps each source's test and validation examples and its labels, and none of the examples that it trained on.
"""

import dataclasses
import logging
import math
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from cl_jax.config.schema import Config
from cl_jax.data.previews import previews
from cl_jax.data.readers.arrays import read_npz
from cl_jax.data.readers.limits import Limits
from cl_jax.data.tasks.corpus import Corpus
from cl_jax.data.tasks.curriculum import validation_rows
from cl_jax.data.tasks.source import Source
from cl_jax.errors import InputError
from cl_jax.storage.disk import chunks, selected, write_npz
from cl_jax.storage.files import NewerFormat, check_format, is_present, reading

FORMAT = 1
ARRAYS = ("x_train", "y_train", "x_test", "y_test", "kept_rows")
LIMITS = Limits(math.inf, Limits().resident_gb / 4)

log = logging.getLogger("cl_jax")


def keep_sources(folder: Path, corpus: Corpus, config: Config) -> None:
    for index, source in enumerate(corpus.sources):
        path = _path(folder, index)
        if source.kept_rows is None and not _is_intact(folder, index):
            rows = np.unique(np.concatenate([validation_rows(source, config, seed) for seed in config.seeds]))
            arrays = (selected(source.x_train, rows), source.y_train, source.x_test, source.y_test, rows)
            about = {"format": np.array(FORMAT), "classes": np.array(source.classes)}
            if source.groups is not None:
                about["groups"] = source.groups
            if source.shown is not None and len(source.shown) and config.data.show_examples:
                about["shown"] = previews(source.shown, range(len(source.shown)), corpus.spec.decoder)
            write_npz(path, about | dict(zip(ARRAYS, arrays, strict=True)))


def with_kept_sources(
    folder: Path, stored: list[dict[str, str]], names: Sequence[str], origins: Sequence[Any]
) -> list[Any]:
    """Put what was kept in the place of each earlier source that is gone."""
    found = list(origins)
    for index, (name, origin) in enumerate(zip(names, origins, strict=True)):
        known = index < len(stored) and (origin is None or PurePath(name).name == PurePath(stored[index]["name"]).name)
        if origin is None and not known:
            raise InputError(f"data[{index}] is None, which may only stand for a task that the run has learned")
        if known and (origin is None or is_gone(origin)):
            if origin is not None:
                log.info(f"{name} is gone: using its test and validation examples that the run kept")
            found[index] = (read_source(folder, index, stored[index]["name"]), stored[index]["fingerprint"])
    return found


def recognised(folder: Path, stored: list[dict[str, Any]], corpus: Corpus) -> Corpus:
    """Know the sources that have no exact fingerprint by what the run kept of them.

    An earlier release may have rounded their values, or spelled their classes, in another way.
    """
    sources, fingerprints = list(corpus.sources), list(corpus.fingerprints)
    for index, (source, entry) in enumerate(zip(corpus.sources, stored, strict=False)):
        if not entry["exact"] and _is_intact(folder, index):
            kept = read_source(folder, index, "")
            labels = [(source.y_train, kept.y_train), (source.y_test, kept.y_test)]
            values = zip(chunks(source.x_test), chunks(kept.x_test), strict=True)
            if (
                source.x_test.shape == kept.x_test.shape
                and all(np.array_equal(new, old) for new, old in labels)
                and all(np.allclose(new, old, 1e-3, 1e-3) for new, old in values)
            ):
                sources[index] = dataclasses.replace(source, classes=kept.classes)
                fingerprints[index] = entry["fingerprint"]
    return dataclasses.replace(corpus, sources=sources, fingerprints=fingerprints)


def is_gone(origin: Any) -> bool:
    is_path = isinstance(origin, str) and not origin.lower().startswith("tfds:")
    return is_path and not is_present(Path(origin).expanduser())


def _path(folder: Path, index: int) -> Path:
    return folder / "kept" / f"source-{index}.npz"


def _is_intact(folder: Path, index: int) -> bool:
    try:
        return bool(read_source(folder, index, ""))
    except NewerFormat:
        raise
    except InputError:
        return False


def read_source(folder: Path, index: int, name: str) -> Source:
    """Reading an array checks it against the archive's checksum."""
    path = _path(folder, index)
    try:
        with reading(path):
            file = read_npz(path, LIMITS, ("format", "classes", "shown", "groups", *ARRAYS))
        version, classes, arrays = file["format"].item(), file["classes"].tolist(), {key: file[key] for key in ARRAYS}
    except (InputError, KeyError) as error:
        raise InputError(f"{name} is gone, and {path}, which stands in for it, is missing or damaged") from error
    check_format(version, FORMAT, path)
    return Source(name, tuple(classes), **arrays, groups=file.get("groups"), shown=file.get("shown"))
