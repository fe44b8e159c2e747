"""Moved."""

from cl_jax.data.preprocessing.plain_arrays import ArrayPreprocessor as ArrayInputs
from cl_jax.data.preprocessing.plain_arrays import are_images

__all__ = ["ArrayInputs", "are_images"]
