"""What a run keeps of users' data, so that later tasks can be added once the earlier files are gone.

The run keeps each source's test and validation examples and its labels, and none of the examples that it trained on.
"""

import math
from pathlib import Path

import numpy as np

from cl_jax.config.schema import Config
from cl_jax.data.previews import previews
from cl_jax.data.readers.arrays import read_npz
from cl_jax.data.readers.limits import Limits
from cl_jax.data.tasks.corpus import Corpus, Source
from cl_jax.data.tasks.curriculum import validation_rows
from cl_jax.errors import InputError
from cl_jax.storage.disk import Rows, selected, write_npz
from cl_jax.storage.files import NewerFormat, check_format, reading

FORMAT = 1
ARRAYS = ("x_train", "y_train", "x_test", "y_test", "kept_rows")
LIMITS = Limits(max_gb=math.inf, resident_gb=Limits().resident_gb / 4)


def keep_sources(folder: Path, corpus: Corpus, config: Config) -> None:
    """Write what the run keeps of each source, unless an intact copy has every seed's examples."""
    for index, source in enumerate(corpus.sources):
        if source.kept_rows is not None:
            continue
        rows = np.unique(np.concatenate([validation_rows(source, config, seed) for seed in config.seeds]))
        kept = read_kept_source(folder, index, source.name)
        if kept and np.isin(rows, np.asarray(kept.kept_rows)).all():
            continue
        arrays = {"format": np.array(FORMAT), "classes": np.array(source.classes)}
        if source.groups is not None:
            arrays["groups"] = source.groups
        if source.shown is not None and len(source.shown) and config.data.show_examples:
            arrays["shown"] = previews(source.shown, corpus.spec.decoder)
        arrays |= {
            "x_train": selected(source.x_train, rows),
            "y_train": source.y_train,
            "x_test": source.x_test,
            "y_test": source.y_test,
            "kept_rows": rows,
        }
        write_npz(kept_source_path(folder, index), arrays)


def read_kept_source(folder: Path, index: int, name: str) -> Source | None:
    """Return what the run kept of a source, or None if that is missing or damaged."""
    file = read_kept_arrays(kept_source_path(folder, index), ("classes", *ARRAYS), optional=("shown", "groups"))
    if file is None:
        return None
    arrays = {key: file[key] for key in ARRAYS}
    return Source(name, tuple(file["classes"].tolist()), **arrays, groups=file.get("groups"), shown=file.get("shown"))


def kept_source_path(folder: Path, index: int) -> Path:
    return folder / "kept" / f"source-{index}.npz"


def read_kept_arrays(path: Path, needed: tuple[str, ...], optional: tuple[str, ...] = ()) -> dict[str, Rows] | None:
    """Read a file in `kept/`, or return None if it is missing or fails its archive's checksums."""
    try:
        with reading(path):
            file = read_npz(path, LIMITS, ("format", *needed, *optional))
        check_format(file["format"].item(), FORMAT, path)
    except NewerFormat:
        raise
    except (InputError, KeyError):
        return None
    return file if file.keys() >= set(needed) else None
