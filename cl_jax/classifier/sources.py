"""Moved."""

from typing import Any

from cl_jax.data import sources
from cl_jax.data.sources import Labelled, typed_label

__all__ = ["Labelled", "read_inputs", "read_labelled", "typed_label"]


def read_labelled(name: str, origin: Any, model: Any, *rest: Any) -> Any:
    return sources.read_labelled(name, origin, model.inputs.schema if model else (), *rest)


def read_inputs(name: str, origin: Any, model: Any, *rest: Any) -> Any:
    return sources.read_input_table(name, origin, model.inputs.schema if model else (), *rest)
