"""A corpus holds all of a run's examples in one pool of rows, in memory or on disk. Tasks only point into it."""

import dataclasses
from itertools import pairwise

import numpy as np

from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.tasks.source import Source
from cl_jax.storage.disk import Joined, is_on_disk


@dataclasses.dataclass(frozen=True)
class Corpus:
    pool: np.ndarray | Joined
    sources: list[Source]  # Their inputs are the pool's.
    starts: list[tuple[int, int]]  # Each source's training and test examples begin at these rows.
    fingerprints: list[str]
    spec: InputSpec

    @classmethod
    def of(cls, sources: list[Source], fingerprints: list[str], spec: InputSpec) -> "Corpus":
        parts = [x for source in sources for x in (source.x_train, source.x_test)]
        edges = np.cumsum([0, *map(len, parts)]).tolist()
        starts = list(zip(edges[::2], edges[1::2], strict=False))
        if any(map(is_on_disk, parts)):
            return cls(Joined(parts), sources, starts, fingerprints, spec)
        pool = np.empty((edges[-1], *spec.padded_shape), np.result_type(*parts))
        views = [pool[start:end] for start, end in pairwise(edges)]
        for view, part in zip(views, parts, strict=True):
            view[:] = spec.pad(part)
        sources = [dataclasses.replace(s, x_train=views[2 * i], x_test=views[2 * i + 1]) for i, s in enumerate(sources)]
        return cls(pool, sources, starts, fingerprints, spec)

    def targets(self) -> np.ndarray | None:
        """Return a row of targets for each of the pool's, unless the examples have classes."""
        if self.sources[0].y_train.ndim == 1:
            return None
        splits = [(s.y_train if s.kept_rows is None else s.y_train[s.kept_rows], s.y_test) for s in self.sources]
        return np.concatenate([y for pair in splits for y in pair])
