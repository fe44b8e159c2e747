"""Moved."""

from cl_jax.classifier.store import repeats_unrecorded as repeats_experiment  # noqa: F401
from cl_jax.storage.migrations.classifier import can_convert  # noqa: F401
