"""The feature maps."""

from cl_jax.heads.ridge import MAPS  # noqa: F401
