"""Choosing a head by its name, or by the kind of data. Only the published heads import JAX."""

from typing import Any

import numpy as np

from cl_jax.classifier.inputs.base import Inputs
from cl_jax.config.schema import Config
from cl_jax.errors import InputError
from cl_jax.heads.feature_maps import MAPS
from cl_jax.heads.ridge import Ridge
from cl_jax.heads.solver import Solver

HEADS = ("ridge", "ncm", "slda", "fecam", "ranpac")
REGULARISERS = {"slda": "slda.shrinkages", "fecam": "fecam.shrinkages", "ranpac": "ranpac.ridges"}
EMBEDDING_WIDTHS = range(256, 4096)  # Wider features need no waves, and narrower ones are seldom embeddings.
MAX_WIDTH = 30_000


def first_head(name: str | None, inputs: Inputs, config: Config, temperature: float | None) -> Solver:
    width = len(inputs.names)
    name = name or ("slda" if inputs.kind != "table" and width >= EMBEDDING_WIDTHS.stop else "ridge")
    if name not in HEADS:
        raise InputError(f"unknown head '{name}'; choose one of {', '.join(HEADS)}")
    if width > MAX_WIDTH and name != "ncm":
        raise InputError(f"the examples have {width:,} features; the limit is {MAX_WIDTH:,}. Use a backbone, or ncm")
    if name == "ridge":
        return Ridge(MAPS[_feature_map(inputs)], temperature)
    from cl_jax.heads.tuned import Tuned

    if not (regularisers := config.parameters[REGULARISERS[name]] if name in REGULARISERS else (0.0,)):
        raise InputError(f"{name} needs one value or more to choose its regularisation from")
    return Tuned(name, regularisers, config.parameters["ranpac.width"] * (name == "ranpac"), temperature)


def _feature_map(inputs: Any) -> str:
    if inputs.kind == "backbone":
        return "embeddings" if inputs.backbone.reads_text else "image embeddings"
    if inputs.kind == "table":
        return "table"
    return "embeddings" if len(inputs.names) >= EMBEDDING_WIDTHS.start else "vectors"


def restored_head(name: str, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> Solver:
    if name == "ridge":
        return Ridge.restored(facts, arrays)
    from cl_jax.heads.tuned import Tuned

    return Tuned.restored(facts, arrays)
