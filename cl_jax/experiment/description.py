"""Moved."""

from cl_jax.data.tasks.description import describe_data, describe_sources

__all__ = ["describe_data", "describe_sources"]
