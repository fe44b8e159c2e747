"""Choosing a `Preprocessor` for a model's first examples, and restoring a stored one.

Only a backbone needs JAX, so its preprocessor is imported where it is chosen.
"""

from pathlib import Path
from typing import Any

import numpy as np

from cl_jax.config.schema import Config
from cl_jax.data.preprocessing.base import Preprocessor
from cl_jax.data.preprocessing.fixed_table import FixedTablePreprocessor
from cl_jax.data.preprocessing.growing_table import TablePreprocessor
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.preprocessing.plain_arrays import ArrayPreprocessor, are_images
from cl_jax.data.preprocessing.schema import users_decisions
from cl_jax.data.readers.images import EXTENSIONS
from cl_jax.data.readers.tables import Table

TEXT_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
IMAGE_BACKBONE = "facebook/dinov2-small"


def default_backbone(x: Any, config: Config) -> str:
    """Return the backbone for texts or for image files, and an empty name for anything else."""
    if config.text:
        return TEXT_BACKBONE
    if not are_images(x):
        return ""
    first = next(iter(x))
    is_text = isinstance(first, str) and Path(first).suffix.lower() not in EXTENSIONS
    return TEXT_BACKBONE if is_text else IMAGE_BACKBONE


def first_preprocessor(name: str, x: Any, config: Config) -> Preprocessor:
    """Return the preprocessor for a closed-form head whose first examples are `x`."""
    if config.backbone.id:
        from cl_jax.pretrained.preprocessor import BackbonePreprocessor

        return BackbonePreprocessor.of(name, x, config)
    if isinstance(x, Table) or hasattr(x, "columns"):
        return TablePreprocessor(*users_decisions(config))
    return ArrayPreprocessor.of(name, x, config)


def preprocessor_for(spec: InputSpec) -> Preprocessor:
    """Return the preprocessor of an experiment that has no backbone."""
    return FixedTablePreprocessor(spec) if spec.columns else ArrayPreprocessor(spec)


def restored_preprocessor(kind: str, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> Preprocessor:
    """Make a preprocessor again from its `kind`, and from what its `stored` returned."""
    if kind == "backbone":
        from cl_jax.pretrained.preprocessor import BackbonePreprocessor

        return BackbonePreprocessor.restored(facts, arrays)
    if kind == "table":
        return TablePreprocessor.restored(facts, arrays)
    if facts["columns"]:
        return FixedTablePreprocessor.restored(facts, arrays)
    return ArrayPreprocessor(InputSpec.from_stored(facts))
