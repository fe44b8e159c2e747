"""`cl_jax.run` and `cl_jax.load`, which call one of the three products."""

import os
from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import optax

from cl_jax.classifier.trial import classifier_folder, run_classifier
from cl_jax.core.objectives import PerExample
from cl_jax.core.strategy import Strategy
from cl_jax.data.readers.arrays import is_records
from cl_jax.data.readers.tables import is_table
from cl_jax.errors import InputError
from cl_jax.experiment.custom import Custom
from cl_jax.experiment.making import make_request
from cl_jax.experiment.predictor import load_predictor
from cl_jax.experiment.prepare import prepare
from cl_jax.experiment.study import run_study
from cl_jax.language.completing import Completer
from cl_jax.language.config import METHODS, as_language
from cl_jax.language.learning import run_language
from cl_jax.methods.names import BUILT_IN, as_name, merged_settings
from cl_jax.storage.folder import open_folder

Location = str | os.PathLike[str]
Data = Location | Mapping[str, Any] | Sized

OPTIMIZER_SETTINGS = ("train.optimizer", "train.learning_rate", "train.momentum", "train.weight_decay")


def run(
    method: str | Strategy | Sequence[str | Strategy] | None = None,
    *,
    out: Location,
    data: Data | Sequence[Data | None] | None = None,
    model: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    strategies: Sequence[Strategy] = (),
    settings: Mapping[str, Any] | None = None,
    metrics: Mapping[str, PerExample] | None = None,
    **flags: Any,
) -> dict[str, Any]:
    """Train a method on a sequence of tasks, and return what `results.json` holds.

    The same call on the same folder resumes the run, and a call with more tasks or sources continues it. Bad input
    raises an `InputError` before anything is written.

    Args:
        method: an object of `cl_jax.methods` or your own `Strategy`; a name such as `"ewc_xda"`; or a list of these. A
            field that is not given takes the default that is tuned for the benchmark. By default the method is `"sgd"`,
            or with a `backbone` the command's closed-form head.
        out: the run's folder.
        data: one source, or a list with one for each task, in which `None` may stand for a task already learned. A
            source is a path; a data frame, with `label=`; a mapping of `x_train`, `y_train` and optionally `x_test`,
            `y_test`, which may be memory-mapped; or a Grain or TFDS data source of `(x, y)`, or a mapping of `train`
            and `test` to such.
        model: a Flax Linen or NNX module that returns features, one of `cl_jax.models`, or `"module:Name"`. A bound
            Linen module starts from its own variables.
        optimizer: any Optax optimiser.
        strategies: your own methods, which are combined with `method`.
        settings: what `--set` takes, such as `{"ewc.strength": 100}`. A list of values is a sweep.
        metrics: by name, functions from the outputs `[examples, outputs]` and the targets to `[examples]`. Their means
            on the test data are reported under `metrics`, in the shape of `accuracy`.
        **flags: the command's other flags, such as `benchmark`, `tasks`, `epochs` or `seeds`. `augment` may be a
            function of a key and one example. With `dry_run` it prints how it read the data, and returns `{}`.

    Returns:
        The content of `results.json`.

    Examples:
        >>> import cl_jax, numpy as np, tempfile
        >>> x, y = np.tile(np.eye(4), (20, 1)) + np.linspace(0, 0.1, 80)[:, None], np.tile(np.arange(4), 20)
        >>> small = {"model.widths": [16], "train.learning_rate": 0.5, "epochs": 10, "reference": "none"}
        >>> with tempfile.TemporaryDirectory() as out:
        ...     results = cl_jax.run("si", data={"x_train": x, "y_train": y}, tasks=2, out=out, settings=small)
        >>> results["runs"][0]["accuracy"]
        [[1.0, None], [1.0, 1.0]]
    """
    is_language = as_language({**(settings or {}), **flags, "out": out}) is not None
    known = [*BUILT_IN.items(), *(METHODS.items() if is_language else ())]
    name, of_objects, strategies = as_name(() if method is None else method, strategies, known)
    given = {**merged_settings(of_objects, {**(settings or {}), **flags}), "out": out}
    if method is not None or strategies or not (given.get("backbone") or is_language):
        given["method"] = name
    if isinstance(model, str):
        given["model"], model = model, None
    augment = given.pop("augment") if callable(given.get("augment")) else None
    origins = None
    if data is not None:
        several = isinstance(data, list | tuple)
        sources: list[Any] = list(data) if several else [data]  # type: ignore[call-overload]
        sources = [{"train": source} if is_records(source) else source for source in sources]
        if not sources or not all(
            isinstance(source, str | os.PathLike | Mapping | None) or is_table(source) for source in sources
        ):
            raise InputError(
                "data must be a path, a mapping of x_train and y_train, a data frame or source, or a list of these"
            )
        origins = [os.fspath(source) if isinstance(source, os.PathLike) else source for source in sources]
        given["data"] = [origin if isinstance(origin, str) else f"data[{i}]" for i, origin in enumerate(origins)]
    if is_language:
        if model or optimizer or metrics or augment:
            raise InputError(
                "a pretrained language model takes no model, optimizer, metrics or augment: use cl_jax.trainer"
            )
        return run_language(given, origins or [], strategies)[0]
    request = make_request(given)
    for key in request.common:
        if (model is not None and key.startswith("model.")) or (optimizer is not None and key in OPTIMIZER_SETTINGS):
            raise InputError(f"{key} has no effect on your own {'model' if key.startswith('model.') else 'optimizer'}")
    if len(request.methods) > 1:
        raise InputError("run takes one method a call; join parts with +")
    custom = Custom(None, "", optimizer, strategies, tuple((metrics or {}).items()), augment).with_model(model)
    if folder := classifier_folder(request, custom):
        return run_classifier(folder, request, origins)
    study = prepare(request, custom, origins)
    if request.launch.dry_run:
        print(study.describe())
        return {}
    return run_study(study)[0]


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
