"""Choosing the kind of inputs from a model's first examples. Only texts and images import JAX."""

from pathlib import Path
from typing import Any

import numpy as np

from cl_jax.classifier.inputs.arrays import ArrayInputs, are_images
from cl_jax.classifier.inputs.base import Inputs
from cl_jax.classifier.inputs.table import TableInputs
from cl_jax.config.schema import Config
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


def first_inputs(name: str, x: Any, config: Config) -> Inputs:
    if config.backbone.id:
        from cl_jax.classifier.inputs.backbone import BackboneInputs

        return BackboneInputs.of(name, x, config)
    if isinstance(x, Table) or hasattr(x, "columns"):
        return TableInputs(*users_decisions(config))
    return ArrayInputs.of(name, x, config)


def restored_inputs(kind: str, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> Inputs:
    if kind == "backbone":
        from cl_jax.classifier.inputs.backbone import BackboneInputs

        return BackboneInputs.restored(facts, arrays)
    return TableInputs.restored(facts, arrays) if kind == "table" else ArrayInputs.restored(facts, arrays)
