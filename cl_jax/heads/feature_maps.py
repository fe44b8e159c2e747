"""Random Fourier features (Rahimi and Recht, 2007), on which ridge regression draws curved boundaries.

No map depends on the labels or changes an earlier example's features. Each gives a constant, then its waves, then the
inputs themselves. The constants were chosen on validation data.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cl_jax.heads.solver import Array, named_random, seeded_random


class FeatureMap(NamedTuple):
    kind: str  # It takes embeddings, vectors in any units, or a table's inputs.
    waves: int
    linear: float  # The inputs themselves have this weight.
    ridge: float
    sharpness: float  # See `ridge.link`.

    def features(self, frequencies: Array, x: Array) -> Array:
        xp = x.__array_namespace__()
        if self.kind == "table":
            phases = x @ frequencies
            waves = [wave(phases) / self.waves**0.5 for wave in (xp.cos, xp.sin)]
        else:
            waves = [xp.cos(unit_length(x) @ frequencies) * (2 / self.waves) ** 0.5]
        inputs = unit_length(x) if self.kind == "embeddings" else x
        return xp.concatenate([xp.ones((x.shape[0], 1), x.dtype), *waves, self.linear * inputs], axis=1)

    @property
    def fixed(self) -> int:
        """The number of features before the inputs."""
        return 1 + self.waves * (2 if self.kind == "table" else 1)

    def frequencies(self, names: Sequence[str]) -> np.ndarray:
        """Return the frequencies, `[inputs, waves]`, for the inputs with these `names`."""
        if self.kind != "table":
            return _orthogonal(len(names), self.waves)
        return np.array([_table_frequencies(name, self.waves) for name in names]).reshape(-1, self.waves)


MAPS = {
    "embeddings": FeatureMap("embeddings", 2816, 0.3, 0.05, 2.8),
    "image embeddings": FeatureMap("embeddings", 2816, 0.3, 0.4, 2.8),
    "vectors": FeatureMap("vectors", 1024, 1.0, 0.05, 1.8),
    "table": FeatureMap("table", 1024, 2.0, 1.0, 1.8),
}


def unit_length(x: Array) -> Array:
    """`ops.unit_length` does the same, but importing it would make a table wait for JAX."""
    xp = x.__array_namespace__()
    length = xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True))
    return x / xp.where(length > 0, length, 1)


@lru_cache(4)
def _orthogonal(inputs: int, waves: int) -> np.ndarray:
    """Orthogonal blocks approximate the kernel better than independent draws (Yu et al., 2016)."""
    random = named_random("embeddings")
    sizes = np.diff([*range(0, waves, inputs), waves])
    return np.hstack([np.linalg.qr(random.randn(inputs, size))[0] for size in sizes]) * inputs**0.5


@lru_cache(4096)
def _table_frequencies(name: str, waves: int) -> np.ndarray:
    """Each wave sees a share of the columns, and has its own bandwidth."""
    column, share, seed = json.loads(name)
    seen = named_random(column).random_sample(waves) < share
    return seen * 1.8 * np.exp(named_random("bandwidths").randn(waves)) * seeded_random(seed).randn(waves)
