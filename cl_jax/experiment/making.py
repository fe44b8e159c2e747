"""The name that other files still import from here."""

from cl_jax.experiment.request import make_request

__all__ = ["make_request"]
