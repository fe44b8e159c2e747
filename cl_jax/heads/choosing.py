"""Choosing a head for a preprocessor."""

from typing import Any

from cl_jax.heads import HEADS, FeatureKind, Head, new_head, restored_head  # noqa: F401


def first_head(name: str | None, inputs: Any, config: Any, temperature: float | None) -> Head:
    kind: FeatureKind = inputs.kind
    if inputs.kind == "backbone":
        kind = "texts" if inputs.backbone.reads_text else "images"
    return new_head(name, kind, len(inputs.names), config.parameters, temperature)
