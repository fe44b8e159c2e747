"""A corpus holds all of a run's examples in one pool of rows, in memory or on disk. Tasks only point into it."""

import dataclasses
from itertools import pairwise

import numpy as np

from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.tasks.source import Source
from cl_jax.storage.disk import Joined, is_on_disk


@dataclasses.dataclass(frozen=True)
class Corpus:
    """All of a run's sources.

    Attributes:
        pool: the inputs of every example.
        sources: the sources, whose inputs are parts of the pool.
        starts: for each source, the rows at which its training and its test examples begin.
        fingerprints: a hash of each source's content.
        spec: what the inputs mean.
    """

    pool: np.ndarray | Joined
    sources: list[Source]
    starts: list[tuple[int, int]]
    fingerprints: list[str]
    spec: InputSpec

    @classmethod
    def of(cls, sources: list[Source], fingerprints: list[str], spec: InputSpec) -> "Corpus":
        """Pool the sources. If all are in memory, they are padded and copied into one array."""
        parts = [x for source in sources for x in (source.x_train, source.x_test)]
        edges = np.cumsum([0, *map(len, parts)]).tolist()
        starts = list(zip(edges[::2], edges[1::2], strict=False))
        if any(map(is_on_disk, parts)):
            return cls(Joined(parts), sources, starts, fingerprints, spec)

        pool = np.empty((edges[-1], *spec.padded_shape), np.result_type(*parts))
        views = [pool[start:end] for start, end in pairwise(edges)]
        for view, part in zip(views, parts, strict=True):
            view[:] = spec.pad(part)
        pooled = [
            dataclasses.replace(source, x_train=x_train, x_test=x_test)
            for source, x_train, x_test in zip(sources, views[::2], views[1::2], strict=True)
        ]
        return cls(pool, pooled, starts, fingerprints, spec)

    def targets(self) -> np.ndarray | None:
        """Return a row of targets for each of the pool's, unless the examples have classes."""
        if self.sources[0].y_train.ndim == 1:
            return None
        parts = []
        for source in self.sources:
            parts.append(source.y_train if source.kept_rows is None else source.y_train[source.kept_rows])
            parts.append(source.y_test)
        return np.concatenate(parts)
