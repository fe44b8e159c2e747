"""Finding the model of a run's last finished task, also while later tasks train or after their training has failed."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cl_jax.classifier.predictor import ClassifierPredictor
from cl_jax.config.code import is_code, model_settings
from cl_jax.config.parsing import first_values, parse_choices
from cl_jax.config.schema import LAUNCH, Config
from cl_jax.config.setting import Settings
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.errors import InputError
from cl_jax.experiment.accuracy import deploy
from cl_jax.experiment.backbone import backbone_of, check_filters
from cl_jax.experiment.batches import DeviceData
from cl_jax.experiment.build import build_trainer, state_shapes
from cl_jax.experiment.custom import Custom
from cl_jax.experiment.defaults import check_candidate
from cl_jax.experiment.folder import RunFolder
from cl_jax.experiment.request import KNOWN
from cl_jax.experiment.staging import finish_commit
from cl_jax.methods.names import build_method, method_name, method_settings, parts_of
from cl_jax.serving.predictor import BasePredictor, Calibration, Predictor
from cl_jax.storage.checkpoints import Checkpoint, Checkpoints, check_place
from cl_jax.storage.files import NewerFormat, is_present, read_json
from cl_jax.storage.folder import open_folder
from cl_jax.storage.stored_arrays import restored
from cl_jax.training.state import ENDED, blank_state

log = logging.getLogger("cl_jax")


def load_predictor(
    folder: Path, custom: Custom, seed: int | None, changes: Mapping[str, Any], method: str = "", model: str = ""
) -> BasePredictor:
    if open_folder(folder).product != "classifier":
        return load_experiment(folder, custom, seed, changes, method, model)
    if changes:
        raise InputError(f"cannot set {min(changes)}: {folder} holds a classifier, whose settings cannot change")
    if seed is not None:
        raise InputError(f"{folder} holds a classifier, which has no seeds")
    if model or custom != Custom():
        raise InputError(f"{folder} holds a classifier, which takes no model or strategies")
    return ClassifierPredictor.load(folder)


def load_experiment(
    folder: Path,
    custom: Custom,
    seed: int | None,
    changes: Mapping[str, Any],
    method_named: str = "",
    model_named: str = "",
) -> Predictor:
    about, stored = _last_finished(folder, seed)
    learned, arrays = stored.record["cursor"]["task"], stored.arrays
    spec = InputSpec.from_stored(about["preprocessing"])
    _check_named(folder, about, custom, method_named, model_named)
    config = _config(about["config"] | {"model": model_named, "augment": ()}, changes)
    if learned < config.tasks:
        log.warning(f"{folder} has finished {learned} of its {config.tasks} tasks, and predicts with those")

    fields = ("mean", "deviation", "permutations", "class_ids", "target_scale")
    data = jax.device_put(DeviceData(*(arrays.get(f"tables/{name}") for name in fields)))  # type: ignore[arg-type]
    check_candidate(config, spec.padded_shape)
    method, (capacity, outputs) = (
        build_method(config.method, config.parameters, custom.strategies),
        data.class_ids.shape,
    )
    backbone = backbone_of(config, spec, folder)
    check_filters(backbone, spec, folder)
    trainer = build_trainer(method, config, custom.with_adapters(backbone), outputs, spec)
    network, template = trainer.network(capacity), {"run": {"learner": state_shapes(trainer, capacity).learner}}
    state = blank_state(jax.random.key(0), data.class_ids >= 0)._replace(
        **jax.device_put(restored(template, arrays)["run"] | {"task": np.int32(learned - 1), "phase": np.int32(ENDED)})
    )
    by_unit = [dict(zip(task["outputs"], task["classes"], strict=True)) for task in about["tasks"][:learned]]
    names = tuple(tuple(units.get(unit, "") for unit in range(outputs)) for units in by_unit)
    state = deploy(network, data.devices, method, state)
    calibration = Calibration(**{} if changes else stored.record["record"].get("calibration", {}))
    return Predictor(method, data, state, network, spec, names, config, backbone, calibration)


def _last_finished(folder: Path, seed: int | None) -> tuple[dict[str, Any], Checkpoint]:
    """Return what is known about the model, and its checkpoint."""
    check_place(folder)
    finish_commit(folder)
    results = _results(folder)
    places = _places(folder, results)
    seed = next(iter(places)) if seed is None else seed
    if seed not in places:
        raise InputError(f"{folder} has the seeds {' '.join(map(str, places))}, not {seed}")
    reported: list[Any] = next((run["tasks"] for run in results.get("runs", []) if run["seed"] == seed), [])
    if stored := Checkpoints(folder / places[seed]).serving():
        learned, about = stored.record["cursor"]["task"], stored.record["about"]
        if about and learned >= len(reported):
            return about, stored
    state = "no intact checkpoint of its finished tasks" if reported else "finished no task yet"
    raise InputError(f"{folder} has {state}: run its training command again")


def _results(folder: Path) -> dict[str, Any]:
    try:
        return read_json(folder / "results.json")
    except NewerFormat:
        raise
    except InputError as error:
        if is_present(folder / "results.json"):
            log.warning(f"{error}; the run's training command writes it again")
        return {}


def _places(folder: Path, results: dict[str, Any]) -> dict[int, str]:
    """Return where each seed's checkpoints lie. Only results can say which candidate of a sweep was chosen."""
    if results:
        return {run["seed"]: place for run, place in zip(results["runs"], results["checkpoints"], strict=True)}
    if inner := sorted([*folder.glob("*/results.json"), *folder.glob("*/checkpoints")]):
        raise InputError(f"{folder} holds several runs: name one, such as {inner[0].parent}")
    if any(folder.glob("checkpoints/candidate-*")):
        raise InputError(f"{folder} holds a sweep that has not chosen yet: run its training command again")
    homes = [place for place in (folder, folder.parent) if open_folder(place).product]
    if not homes or not (stored := RunFolder(homes[0]).stored):
        raise InputError(f"{folder} holds no run: it has no results.json and no manifest")
    return {seed: f"checkpoints/seed-{seed}" for seed in stored.config.seeds}


def _check_named(folder: Path, about: dict[str, Any], custom: Custom, method: str, model: str) -> None:
    """A run's folder never causes an import: the caller must name the same code again."""
    trained = about["config"]["method"]
    wanted, given = (set(filter(is_code, parts_of(name))) for name in (trained, method_name(method or "sgd")))
    if wanted != given or (method and not set(parts_of(method_name(method))) <= set(parts_of(trained))):
        raise InputError(f"{folder} was trained with {trained}: pass --method {trained}, or method= to cl_jax.load")
    if model and not (about["config"].get("model") or "model" in about["custom"]):
        raise InputError(f"{folder} was not trained with a model of your own: leave out --model, or model=")
    if (named := about["config"].get("model")) and not (custom.model or model):
        raise InputError(f"{folder} was trained with your own model: pass --model {named}, or model= to cl_jax.load")
    if (
        missing := about["custom"].keys()
        - {"optimizer", "augment", *["model"] * bool(model)}
        - custom.describe().keys()
    ):
        raise InputError(f"{folder} was trained with your own {min(missing)}: pass that to cl_jax.load too")


def _config(stored: Settings, changes: Mapping[str, Any]) -> Config:
    known = {**KNOWN, **method_settings(stored["method"]), **model_settings(stored["model"])}
    settings = {key: setting.default for key, setting in known.items() if key not in LAUNCH}
    settings |= first_values(parse_choices({key: value for key, value in stored.items() if key in settings}, known))
    parts = build_method(stored["method"], settings).parts
    adjustable = [f"{part.name}.{field}" for part in parts for field in part.adjustable]
    for key, values in parse_choices(changes, known).items():
        if key not in adjustable or len(values) > 1:
            others = f"only {' and '.join(adjustable)} take a new value" if adjustable else "no setting can change"
            raise InputError(f"cannot set {key}: after this run's training, {others}")
        settings[key] = values[0]
    return Config.of(settings | {"method": stored["method"]})
