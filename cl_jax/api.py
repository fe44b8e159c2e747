"""`cl_jax.run` and `cl_jax.load`, and the choice among the three products that the main command shares with them."""

import os
from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, NamedTuple

import optax

from cl_jax.classifier.predictor import load_classifier
from cl_jax.config.setting import Settings
from cl_jax.core.objectives import PerExample
from cl_jax.core.strategy import Strategy
from cl_jax.data.readers.arrays import is_records
from cl_jax.data.readers.tables import is_table
from cl_jax.errors import InputError
from cl_jax.experiment.predictor import load_experiment
from cl_jax.experiment.prepare import prepare
from cl_jax.experiment.request import Request, make_request
from cl_jax.experiment.running import run_experiment
from cl_jax.experiment.user_code import UserCode
from cl_jax.head_runs import classifier_folder, run_classifier
from cl_jax.language.completing import Completer
from cl_jax.language.config import METHODS, as_language
from cl_jax.language.learning import run_language
from cl_jax.methods.names import BUILT_IN, as_name, merged_settings
from cl_jax.storage.folder import open_folder

Location = str | os.PathLike[str]
Data = Location | Mapping[str, Any] | Sized

OPTIMIZER_SETTINGS = ("train.optimizer", "train.learning_rate", "train.momentum", "train.weight_decay")


class ForLanguage(NamedTuple):
    settings: Settings


class ForClassifier(NamedTuple):
    request: Request
    folder: Path


class ForExperiment(NamedTuple):
    request: Request


def choose_product(
    given: Settings, user_code: UserCode, file: Path | None = None, is_distributed: bool = False
) -> ForLanguage | ForClassifier | ForExperiment:
    """Return the product that these settings, and those of a `--config` file, ask for or continue."""
    language_settings = as_language(given, file)
    if language_settings is not None:
        return ForLanguage(language_settings)
    request = make_request(given, file)
    folder = None if is_distributed else classifier_folder(request, user_code)
    return ForClassifier(request, folder) if folder else ForExperiment(request)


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
    given, strategies = _with_method({**(settings or {}), **flags, "out": out}, method, strategies)
    origins = None
    if data is not None:
        origins = _origins(data)
        given["data"] = [origin if isinstance(origin, str) else f"data[{i}]" for i, origin in enumerate(origins)]
    if isinstance(model, str):
        given["model"] = model
        model = None
    augment = given.pop("augment") if callable(given.get("augment")) else None
    named_metrics = tuple((metrics or {}).items())
    user_code = UserCode(optimizer=optimizer, strategies=strategies, metrics=named_metrics, augment=augment)
    user_code = user_code.with_model(model)

    match choose_product(given, user_code):
        case ForLanguage(language_settings):
            if user_code != UserCode(strategies=strategies):
                raise InputError(
                    "a pretrained language model takes no model, optimizer, metrics or augment: use cl_jax.trainer"
                )
            return run_language(language_settings, origins or [], strategies)[0]
        case ForClassifier(request, folder):
            return run_classifier(folder, request, origins)
        case ForExperiment(request):
            return _run_experiment(request, user_code, origins)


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
    path = Path(folder).expanduser()
    product = open_folder(path).product
    if product == "language":
        return Completer(path, settings or {}, seed)

    method_name, _, strategies = as_name(method or (), strategies)
    if product == "classifier":
        if settings:
            raise InputError(f"cannot set {min(settings)}: {path} holds a classifier, whose settings cannot change")
        if seed is not None:
            raise InputError(f"{path} holds a classifier, which has no seeds")
        if model or strategies:
            raise InputError(f"{path} holds a classifier, which takes no model or strategies")
        return load_classifier(path)

    model_name = model if isinstance(model, str) else ""
    module = None if isinstance(model, str) else model
    user_code = UserCode(strategies=strategies).with_model(module)
    return load_experiment(path, user_code, seed, settings or {}, method_name if method else "", model_name)


def _with_method(given: Settings, method: Any, strategies: Sequence[Strategy]) -> tuple[Settings, tuple[Strategy, ...]]:
    """Add the built-in parts of a method to the settings, and return those together with the user's own parts."""
    is_language = as_language(given) is not None
    known = list(BUILT_IN.items())
    if is_language:
        known += METHODS.items()
    name, of_objects, user_parts = as_name(() if method is None else method, strategies, known)
    given = merged_settings(of_objects, given)
    # A backbone and a language model have default methods of their own.
    has_default_method = given.get("backbone") or is_language
    if method is not None or user_parts or not has_default_method:
        given["method"] = name
    return given, user_parts


def _origins(data: Any) -> list[Any]:
    """Return each source as a path in a text, a mapping, a table, or None."""
    sources = data if isinstance(data, list | tuple) else [data]
    origins: list[Any] = []
    for source in sources:
        if is_records(source):
            origins.append({"train": source})
        elif isinstance(source, os.PathLike):
            origins.append(os.fspath(source))
        else:
            origins.append(source)
    if not origins or not all(isinstance(origin, str | Mapping | None) or is_table(origin) for origin in origins):
        raise InputError(
            "data must be a path, a mapping of x_train and y_train, a data frame or source, or a list of these"
        )
    return origins


def _run_experiment(request: Request, user_code: UserCode, origins: list[Any] | None) -> dict[str, Any]:
    for key in request.common:
        if user_code.model and key.startswith("model."):
            raise InputError(f"{key} has no effect on your own model")
        if user_code.optimizer and key in OPTIMIZER_SETTINGS:
            raise InputError(f"{key} has no effect on your own optimizer")
    if len(request.methods) > 1:
        raise InputError("run takes one method a call; join parts with +")
    experiment = prepare(request, user_code, origins)
    if request.launch.dry_run:
        print(experiment.describe())
        return {}
    return run_experiment(experiment)[0]
