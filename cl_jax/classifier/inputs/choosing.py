"""Choosing the kind of inputs from a model's first examples. Only texts and images import JAX."""

from pathlib import Path
from typing import Any

import numpy as np

from cl_jax.classifier.inputs.arrays import ArrayInputs, are_images
from cl_jax.classifier.inputs.base import Inputs
from cl_jax.classifier.inputs.table import TableInputs
from cl_jax.data.preprocessing.schema import users_decisions
from cl_jax.data.readers.images import EXTENSIONS
from cl_jax.data.readers.tables import Table
from cl_jax.settings.setting import Settings

TEXT_BACKBONE, IMAGE_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"


def default_backbone(x: Any, settings: Settings) -> str:
    """Return the one for texts or for image files, and none for anything else."""
    if settings["text"] or not are_images(x):
        return TEXT_BACKBONE * bool(settings["text"])
    first = next(iter(x))
    return TEXT_BACKBONE if isinstance(first, str) and Path(first).suffix.lower() not in EXTENSIONS else IMAGE_BACKBONE


def first_inputs(name: str, x: Any, settings: Settings) -> Inputs:
    if settings["backbone"]:
        from cl_jax.classifier.inputs.backbone import BackboneInputs

        return BackboneInputs.of(name, x, settings)
    if isinstance(x, Table) or hasattr(x, "columns"):
        return TableInputs(*users_decisions(settings))
    return ArrayInputs.of(name, x, settings)


def restored_inputs(kind: str, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> Inputs:
    if kind == "backbone":
        from cl_jax.classifier.inputs.backbone import BackboneInputs

        return BackboneInputs.restored(facts, arrays)
    return TableInputs.restored(facts, arrays) if kind == "table" else ArrayInputs.restored(facts, arrays)
