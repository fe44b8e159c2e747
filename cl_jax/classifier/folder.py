"""Moved."""

from typing import Any

from cl_jax.classifier import store
from cl_jax.classifier.config import ClassifierConfig
from cl_jax.classifier.store import Change, change  # noqa: F401


class Stored(store.Stored):
    def __new__(cls, model: Any, options: Any) -> Any:
        return store.Stored(model, ClassifierConfig.from_parameters(options))
