"""The base of the heads."""

from cl_jax.heads.base import Head as Solver  # noqa: F401
