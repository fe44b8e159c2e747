"""`cl_jax.load`, which opens a stored run for predicting."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cl_jax.core.strategy import Strategy
from cl_jax.experiment.custom import Custom
from cl_jax.language.completing import Completer
from cl_jax.methods.names import as_name
from cl_jax.serving.loading import load_predictor
from cl_jax.storage.folder import open_folder


def load(
    folder: str | os.PathLike[str],
    *,
    model: Any = None,
    strategies: Sequence[Strategy] = (),
    method: str | Strategy | Sequence[str | Strategy] = "",
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Any:
    """Return a run's last finished model, as a pure function `predict(inputs, task=None) -> (probabilities, task)`.

    A run stores no code and imports none, so pass your own again.

    Args:
        folder: the run's folder, or that of one of its methods.
        model: your own model, as `run` got it.
        strategies: your own methods, as `run` got them.
        method: what `run` got, if that held a method of your own.
        seed: the seed whose network predicts. By default it is the run's first.
        settings: new values for settings that act only after training, such as `{"imm.alphas": [0.3, 0.7]}`.

    Returns:
        The function, which is also a pytree and has `class_names`. For a language model, it is a `Completer`.

    Examples:
        >>> import cl_jax, numpy as np, tempfile
        >>> x, y = np.tile(np.eye(4), (20, 1)) + np.linspace(0, 0.1, 80)[:, None], np.tile(np.arange(4), 20)
        >>> small = {"model.widths": [16], "train.learning_rate": 0.5, "epochs": 10, "reference": "none"}
        >>> with tempfile.TemporaryDirectory() as out:
        ...     results = cl_jax.run("sgd", data={"x_train": x, "y_train": y}, out=out, settings=small)
        ...     predict = cl_jax.load(out)
        >>> [predict.class_names()[output] for output in predict(x[:4]).probabilities.argmax(axis=1)]
        ['0', '1', '2', '3']
    """
    if open_folder(path := Path(folder).expanduser()).product == "language":
        return Completer(path, settings or {}, seed)
    named, model = (model, None) if isinstance(model, str) else ("", model)
    name, _, strategies = as_name(method or (), strategies)
    custom = Custom(strategies=strategies).with_model(model)
    return load_predictor(path, custom, seed, settings or {}, name if method else "", named)
