"""The names that the classifier still imports from here."""

from cl_jax.config.schema import check_effects
from cl_jax.config.setting import InputKind

__all__ = ["InputKind", "check_effects"]
