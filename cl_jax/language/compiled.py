"""The compiled functions of a language model."""

from cl_jax.language.loop import batch_scores as score

__all__ = ["score"]
