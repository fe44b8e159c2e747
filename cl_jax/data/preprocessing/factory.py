"""Choosing the kind of inputs from a model's first examples. Only texts and images import JAX."""

from pathlib import Path
from typing import Any

import numpy as np

from cl_jax.config.schema import Config
from cl_jax.data.preprocessing.base import Preprocessor
from cl_jax.data.preprocessing.growing_table import TablePreprocessor
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.preprocessing.plain_arrays import ArrayPreprocessor, are_images
from cl_jax.data.preprocessing.schema import users_decisions
from cl_jax.data.readers.images import EXTENSIONS
from cl_jax.data.readers.tables import Table

TEXT_BACKBONE, IMAGE_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"


def default_backbone(x: Any, config: Config) -> str:
    """Return the one for texts or for image files, and none for anything else."""
    if config.text or not are_images(x):
        return TEXT_BACKBONE * bool(config.text)
    first = next(iter(x))
    return TEXT_BACKBONE if isinstance(first, str) and Path(first).suffix.lower() not in EXTENSIONS else IMAGE_BACKBONE


def first_preprocessor(name: str, x: Any, config: Config) -> Preprocessor:
    if config.backbone.id:
        from cl_jax.pretrained.preprocessor import BackbonePreprocessor

        return BackbonePreprocessor.of(name, x, config)
    if isinstance(x, Table) or hasattr(x, "columns"):
        return TablePreprocessor(*users_decisions(config))
    return ArrayPreprocessor.of(name, x, config)


def preprocessor_for(spec: InputSpec) -> Preprocessor:
    """Return the preprocessor of an experiment that has no backbone."""
    return ArrayPreprocessor(spec)


def restored_preprocessor(kind: str, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> Preprocessor:
    if kind == "backbone":
        from cl_jax.pretrained.preprocessor import BackbonePreprocessor

        return BackbonePreprocessor.restored(facts, arrays)
    return TablePreprocessor.restored(facts, arrays) if kind == "table" else ArrayPreprocessor.restored(facts, arrays)
