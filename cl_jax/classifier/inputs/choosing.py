"""Moved."""

from cl_jax.data.preprocessing.factory import IMAGE_BACKBONE, TEXT_BACKBONE, default_backbone
from cl_jax.data.preprocessing.factory import first_preprocessor as first_inputs
from cl_jax.data.preprocessing.factory import restored_preprocessor as restored_inputs

__all__ = ["IMAGE_BACKBONE", "TEXT_BACKBONE", "default_backbone", "first_inputs", "restored_inputs"]
