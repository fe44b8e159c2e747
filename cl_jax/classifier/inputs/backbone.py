"""Moved."""

from cl_jax.data.preprocessing.base import Encoded
from cl_jax.pretrained.preprocessor import BackbonePreprocessor as BackboneInputs
from cl_jax.pretrained.preprocessor import stored_settings

__all__ = ["BackboneInputs", "Encoded", "stored_settings"]
