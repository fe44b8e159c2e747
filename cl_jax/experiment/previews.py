"""Moved."""

from cl_jax.data.previews import example_preview, preview

__all__ = ["example_preview", "preview"]
