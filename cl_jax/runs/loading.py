"""Finding the model of a run's last finished task, also while later tasks train or after their training has failed."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from cl_jax.engine import kernels
from cl_jax.engine.batches import Tables
from cl_jax.engine.checkpoints import Checkpoints, check_place
from cl_jax.engine.devices import Devices
from cl_jax.engine.evaluator import deploy
from cl_jax.engine.network import Clock
from cl_jax.engine.optimizer import Optimizer
from cl_jax.engine.stored_arrays import BODY, Arrays, overlay
from cl_jax.errors import InputError
from cl_jax.files import NewerFormat, read_json
from cl_jax.runs.build import build_method, build_network
from cl_jax.runs.custom import Custom
from cl_jax.runs.folder import MANIFEST, RunFolder, stored_contract
from cl_jax.runs.predictor import Predictor
from cl_jax.settings.request import ALL, BEFORE, parse_choices
from cl_jax.settings.resolve import check_candidate
from cl_jax.settings.setting import Settings

CHANGEABLE = ("imm.alphas", "imm.eps")  # they act only after training

log = logging.getLogger("cl_jax")


def load_predictor(folder: Path, custom: Custom, seed: int | None, changes: Mapping[str, Any]) -> Predictor:
    about, learned, arrays = _last_finished(folder, seed)
    settings, contract = _settings(about["config"], changes), stored_contract(about["preprocessing"], folder)
    if missing := about["custom"].keys() - {"optimizer"} - custom.describe().keys():
        raise InputError(f"{folder} was trained with your own {min(missing)}: pass that to cl_jax.load too")
    if learned < settings["tasks"]:
        log.warning(f"{folder} has finished {learned} of its {settings['tasks']} tasks, and predicts with those")

    tables = jax.device_put(Tables(*(arrays.get(f"tables/{name}") for name in Tables._fields)))  # type: ignore[arg-type]
    check_candidate(settings, contract.padded_shape)
    method = build_method(about["config"]["method"], settings, custom)
    outputs, clock = tables.class_ids.shape[1], Clock.at(0, learned - 1)
    network = build_network(method, settings, custom, outputs, contract, Devices())
    template = kernels.initialise.eval_shape(network, Optimizer(), method, tables, clock).learner
    learner = jax.device_put(overlay({"run": {"learner": template}}, arrays, fixed=(BODY,))["run"]["learner"])
    by_unit = [dict(zip(task["outputs"], task["classes"], strict=True)) for task in about["tasks"][:learned]]
    names = tuple(tuple(units.get(unit, "") for unit in range(outputs)) for units in by_unit)
    deployed = deploy(network, method, tables, learner, clock)
    return Predictor(method, tables, deployed, network, contract, names, settings["data.max_gb"])


def _last_finished(folder: Path, seed: int | None) -> tuple[dict[str, Any], int, Arrays]:
    """What is known about the model, how many tasks it has learned, and its arrays."""
    check_place(folder)
    results = _results(folder)
    places = _places(folder, results)
    seed = next(iter(places)) if seed is None else seed
    if seed not in places:
        raise InputError(f"{folder} has the seeds {' '.join(map(str, places))}, not {seed}")
    reported: list[Any] = next((run["tasks"] for run in results.get("runs", []) if run["seed"] == seed), [])
    if stored := Checkpoints(folder / places[seed]).serving():
        learned, about = stored.record["cursor"]["task"], stored.record["about"]
        if about and learned >= len(reported):
            return about, learned, stored.arrays
        if learned == len(reported):  # format 1 has these facts only in its results
            return results | {"tasks": reported}, learned, stored.arrays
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


def _settings(config: Settings, changes: Mapping[str, Any]) -> Settings:
    stored = {key: values[0] for key, values in parse_choices(config).items()}
    changed = parse_choices(changes)
    for key, values in changed.items():
        if key not in CHANGEABLE or key not in stored or len(values) > 1:
            raise InputError(
                f"cannot set {key}: after training, only IMM's {' and '.join(CHANGEABLE)} take a new value"
            )
        if not stored["imm.keep_tasks"]:
            raise InputError(f"{key} cannot change: with imm.keep_tasks=false the run kept only the merge")
    defaults = {key: setting.default for key, setting in ALL.items()} | BEFORE
    # Makes the readout with the task given available.
    return defaults | stored | {key: values[0] for key, values in changed.items()} | {"axda.compare": True}
