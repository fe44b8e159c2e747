"""Moved."""

from cl_jax.data.preprocessing.scales import is_due

__all__ = ["is_due"]
