"""Moved."""

from cl_jax.data.sources import read_input_table as read_inputs

__all__ = ["read_inputs"]
