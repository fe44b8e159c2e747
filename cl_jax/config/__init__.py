"""Typed settings, with their defaults and ranges. Nothing here imports NumPy or JAX."""
