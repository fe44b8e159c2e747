"""Moved."""

from cl_jax.data.preprocessing.base import SHARDS, Arrival
from cl_jax.data.preprocessing.base import CheckedInputs as Examples
from cl_jax.data.preprocessing.base import Preprocessor as Inputs

__all__ = ["SHARDS", "Arrival", "Examples", "Inputs"]
