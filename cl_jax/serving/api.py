"""`cl_jax.load`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cl_jax.core.strategy import Strategy
from cl_jax.experiment.custom import Custom
from cl_jax.methods.names import as_name
from cl_jax.serving.loading import load_predictor
from cl_jax.serving.predictor import BasePredictor


def load(
    folder: str | os.PathLike[str],
    *,
    model: Any = None,
    strategies: Sequence[Strategy] = (),
    method: str | Strategy | Sequence[str | Strategy] = "",
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
) -> BasePredictor:
    """A run's last finished model, as a pure function `predict(inputs, task=None) -> (probabilities, task)`.

    A run stores no code and imports none, so pass your own again.

    Args:
        folder: the run's, or that of one of its methods.
        model: your own, as `run` got it.
        strategies: your own, as `run` got them.
        method: as `run` got it, if it held a method of your own.
        seed: which seed's network; the run's first by default.
        settings: those that act only after training, such as `{"imm.alphas": [0.3, 0.7]}`.

    Returns:
        The function, which is also a pytree and has `class_names`.
    """
    named, model = (model, None) if isinstance(model, str) else ("", model)
    name, _, strategies = as_name(method or (), strategies)
    custom = Custom(strategies=strategies).with_model(model)
    return load_predictor(Path(folder), custom, seed, settings or {}, name if method else "", named)
