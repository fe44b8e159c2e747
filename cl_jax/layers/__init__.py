"""XdA and sparse XdA as Flax layers, Linen or NNX, for your own training loop."""

from cl_jax.layers.xda import NnxSparseXdA, NnxXdA, SparseXdA, XdA, total_penalty
from cl_jax.layers.xda import XdAStat as XdAStat

__all__ = ["NnxSparseXdA", "NnxXdA", "SparseXdA", "XdA", "total_penalty"]
