"""Moved."""

from typing import Any

from cl_jax.classifier import model
from cl_jax.classifier.config import SETTINGS, ClassifierConfig  # noqa: F401


def config_of(options: Any) -> Any:
    return ClassifierConfig.from_parameters(options).reading


def new_model(name: str, x: Any, options: Any, notes: list[str], picks_backbone: bool) -> Any:
    return model.new_model(name, x, ClassifierConfig.from_parameters(options), notes, picks_backbone)


def untrained_like(trained: Any, options: Any) -> Any:
    return trained.untrained(ClassifierConfig.from_parameters(options))
