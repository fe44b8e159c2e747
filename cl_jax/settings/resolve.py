"""Filling in defaults: the general ones, the model's, the benchmark's, then those tuned for the method."""

import itertools
import math
import tomllib
from functools import cache
from importlib import resources
from typing import Any

from cl_jax.errors import InputError
from cl_jax.settings.benchmarks import (
    ALEXNET_KERNELS,
    ALEXNET_SMALLEST_SIDE,
    BENCHMARKS,
    IN_STREAM,
    LEARNING_RATES,
    MODELS,
    OWN_DATA,
    REGRESSION,
    WITH_ADAPTERS,
)
from cl_jax.settings.general import DATA, MAX_TASKS, RUN, TRAINING
from cl_jax.settings.methods import PARTS, parts_of
from cl_jax.settings.request import ALL, GENERAL, Choices, Request, parse_choices
from cl_jax.settings.setting import Setting, Settings

MAX_CANDIDATES = 1000


def data_settings(request: Request, earlier: Settings | None = None) -> Settings:
    """The settings that decide the tasks, which all methods share. `earlier` holds a stored run's own defaults."""
    own_data, order = request.get("data"), request.get("task_order")
    defaults = ({} if own_data else BENCHMARKS[request.get("benchmark")].defaults) | request.presets | (earlier or {})
    if order or len(own_data) > 1:
        defaults = defaults | {"tasks": len(order or own_data)}
    elif request.get("task_sizes"):  # as many as the classes make, once they are known
        defaults = defaults | {"tasks": MAX_TASKS}
    keys = [key for key in RUN | DATA if key not in ("method", "epochs", "benchmark" if own_data else "data")]
    return {key: request.common.get(key, [defaults.get(key, ALL[key].default)])[0] for key in keys}


def method_choices(
    request: Request, method: str, common: Settings, image_shape: tuple[int, ...], earlier: Settings | None = None
) -> Choices:
    """Every setting of one method. `image_shape` is empty for other inputs."""
    given, parts = request.choices(method), parts_of(method)
    for key in ("model.kind", "train.optimizer"):
        if len(given.get(key, [])) > 1:
            raise InputError(f"{key} cannot be swept, because other defaults depend on it")
    if "benchmark" in common and not common["backbone"]:
        preset = BENCHMARKS[common["benchmark"]].defaults
    else:
        preset = OWN_DATA | {"model.kind": "alexnet" if fits_alexnet(image_shape) else "mlp"}
        preset |= REGRESSION if common["objective"] == "regression" else {}
        preset |= WITH_ADAPTERS | {"model.kind": "mlp"} if common["backbone.rank"] else {}
    defaults, declared = {key: setting.default for key, setting in GENERAL.items()}, request.own_settings(method)
    usual_kind, usual_optimizer = ((defaults | preset)[key] for key in ("model.kind", "train.optimizer"))
    (kind,), (optimizer,) = given.get("model.kind", [usual_kind]), given.get("train.optimizer", [usual_optimizer])
    defaults |= (
        MODELS[kind] | {key: default_on(kind, key, own) for key, own in declared.items() if key not in given} | preset
    )
    if kind == usual_kind and not common["backbone"]:
        defaults |= tuned_settings(common.get("benchmark", ""), common["scenario"], parts)
    else:
        defaults |= MODELS[kind]
    if optimizer != usual_optimizer:
        defaults["train.learning_rate"] = LEARNING_RATES[optimizer]
    defaults |= IN_STREAM if common["stream"] != "none" else {}
    if not common["data.valid_share"] and defaults["train.schedule"] == "plateau":
        defaults["train.schedule"] = "fixed"
    defaults |= earlier or {}
    own = {key: given.get(key) or [defaults[key]] for key in ("epochs", *TRAINING, *declared)}
    if math.prod(map(len, own.values())) > MAX_CANDIDATES:
        raise InputError(f"the sweep has more than {MAX_CANDIDATES} candidates")
    if not common["data.valid_share"] and any(len(values) > 1 for values in own.values()):
        raise InputError("a sweep chooses on validation data, and data.valid_share=0 leaves none")
    return {key: [value] for key, value in common.items()} | own


def default_on(model_kind: str, key: str, setting: Setting) -> Any:
    if setting.required:
        raise InputError(f"{key} has no default: set it, as in --set {key}=VALUE")
    return setting.on_model.get(model_kind, setting.default)


def candidates(choices: Choices) -> list[Settings]:
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def tuned_settings(benchmark: str, scenario: str, parts: tuple[str, ...]) -> Settings:
    """The method's own, else those of its parts; the scenario's own, else the task scenario's."""
    tables = [_tuned().get(benchmark, {}).get(name, {}) for name in (scenario, "task")]
    aliases = [(PARTS[name].offer.tuned_as if name in PARTS else ()) or (name,) for name in parts]
    names = ["+".join(combination) for combination in itertools.product(*aliases)]
    if entries := [table[name] for table in tables for name in names if name in table]:
        return {key: values[0] for key, values in parse_choices(entries[0]).items()}
    each = [tuned_settings(benchmark, scenario, (part,)) for part in parts if len(parts) > 1]
    return {key: value for settings in each for key, value in settings.items()}


def fits_alexnet(input_shape: tuple[int, ...]) -> bool:
    return len(input_shape) == 3 and min(input_shape[:2]) >= ALEXNET_SMALLEST_SIDE


def check_candidate(settings: Settings, input_shape: tuple[int, ...]) -> None:
    """The rules that span several settings."""
    if settings["model.kind"] == "alexnet" and not fits_alexnet(input_shape):
        side = ALEXNET_SMALLEST_SIDE
        raise InputError(f"alexnet needs images of {side}x{side} or more, not {input_shape}: set model.kind=mlp")
    if settings["model.kind"].startswith("resnet") and len(input_shape) != 3:
        raise InputError(
            f"{settings['model.kind']} needs images, not inputs of shape {input_shape}: set model.kind=mlp"
        )
    if settings["train.schedule"] == "plateau" and not settings["data.valid_share"]:
        raise InputError("train.schedule=plateau needs validation data, and data.valid_share=0 leaves none")
    if (settings["train.schedule"] == "step") != bool(
        settings["train.milestones"] or settings["train.first_milestones"]
    ):
        raise InputError("train.schedule=step and train.milestones, such as [50,80], need each other")
    check_layers(settings["model.kind"], settings["model.widths"], settings["model.dropout"])
    if settings["train.momentum"] and settings["train.optimizer"] != "sgd":
        raise InputError("train.momentum applies only to train.optimizer=sgd")


def check_layers(kind: str, widths: tuple[int, ...], dropout: tuple[float, ...]) -> None:
    if kind == "alexnet" and len(widths) <= len(ALEXNET_KERNELS):
        raise InputError("model.widths for alexnet lists three convolutions, then one or more dense layers")
    if kind.startswith("resnet") and any(dropout):
        raise InputError(f"{kind} has no dropout: leave out model.dropout")
    if not widths or not dropout:
        raise InputError(f"model.{'dropout' if widths else 'widths'} needs at least one entry")
    if any(rate != dropout[len(widths) - 1] for rate in dropout[len(widths) :]):
        raise InputError(f"model.dropout has {len(dropout)} rates for {len(widths)} layers")


@cache
def _tuned() -> Settings:
    return tomllib.loads(resources.files("cl_jax.settings").joinpath("tuned.toml").read_text("utf-8"))
