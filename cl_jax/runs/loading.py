"""Finding the model of a run's last finished task, also while later tasks train or after their training has failed."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.engine import kernels
from cl_jax.engine.batches import Tables
from cl_jax.engine.evaluator import deploy
from cl_jax.errors import InputError
from cl_jax.files import NewerFormat, from_stored, read_json
from cl_jax.runs.backbone import backbone_of, check_filters
from cl_jax.runs.build import build_problem
from cl_jax.runs.classifier_predictor import ClassifierPredictor
from cl_jax.runs.custom import Custom
from cl_jax.runs.folder import MANIFEST, RunFolder
from cl_jax.runs.predictor import BasePredictor, Calibration, Predictor, clock_after
from cl_jax.runs.staging import finish_commit
from cl_jax.settings.code import is_code, model_settings
from cl_jax.settings.methods import method_name, parts_of, settings_of
from cl_jax.settings.request import ALL, BEFORE, parse_choices
from cl_jax.settings.resolve import check_candidate
from cl_jax.settings.setting import Settings
from cl_jax.storage.checkpoints import Checkpoint, Checkpoints, check_place
from cl_jax.storage.migrations.input_spec import current_input_spec
from cl_jax.storage.stored_arrays import BODY, overlay
from cl_jax.storage.versions import is_classifier
from cl_jax.training.building import build_method
from cl_jax.training.network import make_network
from cl_jax.training.optimizer import Optimizer

log = logging.getLogger("cl_jax")


def load_predictor(
    folder: Path, custom: Custom, seed: int | None, changes: Mapping[str, Any], method: str = "", model: str = ""
) -> BasePredictor:
    if not is_classifier(folder):
        return load_experiment(folder, custom, seed, changes, method, model)
    if changes:
        raise InputError(f"cannot set {min(changes)}: {folder} holds a classifier, whose settings cannot change")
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
    config, spec = about["config"], InputSpec.from_stored(current_input_spec(about["preprocessing"], folder))
    _check_named(folder, about, custom, method_named, model_named)
    settings = _settings(config | {"model": model_named}, changes)
    if learned < settings["tasks"]:
        log.warning(f"{folder} has finished {learned} of its {settings['tasks']} tasks, and predicts with those")

    tables = jax.device_put(from_stored(Tables, {name: arrays.get(f"tables/{name}") for name in Tables._stored}))  # type: ignore[attr-defined]
    check_candidate(settings, spec.padded_shape)
    method = build_method(config["method"], settings, custom.strategies)
    (room, outputs), clock = tables.class_ids.shape, clock_after(learned, tables)
    backbone = backbone_of(settings, spec, folder)
    check_filters(backbone, spec, folder)
    model, problem = build_problem(method, settings, custom.with_adapters(backbone), outputs, spec)
    network = make_network(model, method, dataclasses.replace(problem, tasks=room))
    template = kernels.initialise.eval_shape(network, Optimizer(), method, tables, clock).learner
    learner = jax.device_put(overlay({"run": {"learner": template}}, arrays, fixed=(BODY,))["run"]["learner"])
    by_unit = [dict(zip(task["outputs"], task["classes"], strict=True)) for task in about["tasks"][:learned]]
    names = tuple(tuple(units.get(unit, "") for unit in range(outputs)) for units in by_unit)
    deployed = deploy(network, method, tables, learner, clock)
    reading = tuple(
        (key, settings[key]) for key in ("data.max_gb", "data.channels", "data.pixel_range", "text", "encoding")
    )
    calibration = Calibration(**{} if changes else stored.record["record"].get("calibration", {}))
    return Predictor(method, tables, deployed, network, spec, names, reading, backbone, calibration)


def _last_finished(folder: Path, seed: int | None) -> tuple[dict[str, Any], Checkpoint]:
    """What is known about the model, and its checkpoint."""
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
        if learned == len(reported):  # format 1 has these facts only in its results
            return results | {"tasks": reported}, stored
    state = "no intact checkpoint of its finished tasks" if reported else "finished no task yet"
    raise InputError(f"{folder} has {state}: run its training command again")


def _results(folder: Path) -> dict[str, Any]:
    try:
        return read_json(folder / "results.json")
    except NewerFormat:
        raise
    except InputError as error:
        if (folder / "results.json").exists():
            log.warning(f"{error}; the run's training command writes it again")
        return {}


def _places(folder: Path, results: dict[str, Any]) -> dict[int, str]:
    """Each seed's checkpoints. Only results can say which candidate of a sweep was chosen."""
    if results:
        return {run["seed"]: place for run, place in zip(results["runs"], results["checkpoints"], strict=True)}
    if inner := sorted([*folder.glob("*/results.json"), *folder.glob("*/checkpoints")]):
        raise InputError(f"{folder} holds several runs: name one, such as {inner[0].parent}")
    if any(folder.glob("checkpoints/candidate-*")):
        raise InputError(f"{folder} holds a sweep that has not chosen yet: run its training command again")
    homes = [place for place in (folder, folder.parent) if (place / MANIFEST).exists()]
    if not homes or not (stored := RunFolder(homes[0]).stored):
        raise InputError(f"{folder} holds no run: it has no results.json and no {MANIFEST}")
    return {seed: f"checkpoints/seed-{seed}" for seed in stored.get("seeds")}


def _check_named(folder: Path, about: dict[str, Any], custom: Custom, method: str, model: str) -> None:
    """A run's folder never causes an import: the caller must name the same code again."""
    trained = about["config"]["method"]
    wanted, given = (set(filter(is_code, parts_of(name))) for name in (trained, method_name(method or "sgd")))
    if wanted != given or (method and not set(parts_of(method_name(method))) <= set(parts_of(trained))):
        raise InputError(f"{folder} was trained with {trained}: pass --method {trained}, or method= to cl_jax.load")
    if (named := about["config"].get("model")) and not (custom.model or model):
        raise InputError(f"{folder} was trained with your own model: pass --model {named}, or model= to cl_jax.load")
    if (
        missing := about["custom"].keys()
        - {"optimizer", "augment", *["model"] * bool(model)}
        - custom.describe().keys()
    ):
        raise InputError(f"{folder} was trained with your own {min(missing)}: pass that to cl_jax.load too")


def _settings(config: Settings, changes: Mapping[str, Any]) -> Settings:
    own = settings_of(*parts_of(config["method"])) | model_settings(config["model"])
    known = ALL | own
    stored = parse_choices({key: value for key, value in config.items() if key in known}, known)
    settings = {key: setting.default for key, setting in known.items()} | BEFORE
    settings |= {key: values[0] for key, values in stored.items()}
    parts = build_method(config["method"], settings).parts
    adjustable = [f"{part.name}.{field}" for part in parts for field in part.adjustable]
    for key, values in parse_choices(changes, known).items():
        if key not in adjustable or len(values) > 1:
            others = f"only {' and '.join(adjustable)} take a new value" if adjustable else "no setting can change"
            raise InputError(f"cannot set {key}: after this run's training, {others}")
        settings[key] = values[0]
    return settings
