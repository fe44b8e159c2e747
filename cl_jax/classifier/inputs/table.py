"""Moved."""

from cl_jax.data.preprocessing.growing_table import FLAG
from cl_jax.data.preprocessing.growing_table import TablePreprocessor as TableInputs

__all__ = ["FLAG", "TableInputs"]
