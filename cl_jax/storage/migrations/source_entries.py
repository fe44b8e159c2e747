"""The sources that an experiment learned before format 3, whose entries in its manifest are marked as not exact.

Those releases held out examples row by row, and may have rounded a source's values or spelled its classes in another
way. So today's readers give such a source another fingerprint, and it is known by what the run kept of it.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from cl_jax.storage.disk import chunks
from cl_jax.storage.files import Content

if TYPE_CHECKING:
    from cl_jax.data.tasks.corpus import Source


def keeps_copies_together(entry: Content | None) -> bool:
    """Return whether equal examples go to the same split, as they do for a new source, which has no entry."""
    return entry is None or entry["exact"]


def recognised(
    source: "Source", fingerprint: str, entry: Content, read_kept: Callable[[], "Source | None"]
) -> tuple["Source", str]:
    """Return the source with the classes and the fingerprint that the run knows it by, if it is the same source."""
    if entry["exact"]:
        return source, fingerprint
    kept = read_kept()
    if kept is None or not _is_same(source, kept):
        return source, fingerprint
    return dataclasses.replace(source, classes=kept.classes), entry["fingerprint"]


def _is_same(source: "Source", kept: "Source") -> bool:
    if source.x_test.shape != kept.x_test.shape:
        return False
    if not np.array_equal(source.y_train, kept.y_train) or not np.array_equal(source.y_test, kept.y_test):
        return False
    parts = zip(chunks(source.x_test), chunks(kept.x_test), strict=True)
    return all(np.allclose(new, old, rtol=1e-3, atol=1e-3) for new, old in parts)
