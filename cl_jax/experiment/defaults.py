"""Filling in defaults: the general ones, the model's, the benchmark's, then those tuned for the method."""

import itertools
import math
import tomllib
from functools import cache
from importlib import resources
from typing import Any

from cl_jax.config import presets
from cl_jax.config.parsing import Choices, first_values, parse_choices
from cl_jax.config.schema import ALEXNET_SMALLEST_SIDE, MAX_TASKS, Config, is_shared, settings_that
from cl_jax.config.setting import Settings
from cl_jax.errors import InputError
from cl_jax.experiment.request import KNOWN, Request
from cl_jax.methods.names import BUILT_IN, parts_of

MAX_CANDIDATES = 1000


def shared_config(request: Request, stored: Settings | None = None) -> Config:
    """Return the settings that decide the tasks. `stored` holds the defaults with which a run began."""
    asked, defaults = request.config, dict[str, Any]()
    defaults |= asked.chosen_benchmark.defaults if asked.chosen_benchmark else {}
    defaults |= request.presets | {key: value for key, value in (stored or {}).items() if "." in key}
    if asked.task_order or len(asked.data.sources) > 1:
        defaults["tasks"] = len(asked.task_order or asked.data.sources)
    elif asked.task_sizes:  # There are as many as the classes make, once those are known.
        defaults["tasks"] = MAX_TASKS
    return Config.of({key: value for key, value in (defaults | first_values(request.common)).items() if is_shared(key)})


def method_choices(
    request: Request, method: str, shared: Config, image_shape: tuple[int, ...], stored: Settings | None = None
) -> Choices:
    """Return every setting of one method. `image_shape` is empty for inputs that are not images."""
    given, declared = request.choices(method), request.own_settings(method)
    for key in ("model.kind", "train.optimizer"):
        if len(given.get(key, [])) > 1:
            raise InputError(f"{key} cannot be swept, because other defaults depend on it")
    preset, defaults = (
        _preset(shared, image_shape),
        {key: setting.default for key, setting in settings_that("per_method").items()},
    )
    usual_kind, usual_optimizer = ((defaults | preset)[key] for key in ("model.kind", "train.optimizer"))
    (kind,), (optimizer,) = given.get("model.kind", [usual_kind]), given.get("train.optimizer", [usual_optimizer])
    defaults |= presets.MODELS[kind] | {"train.learning_rate": presets.LEARNING_RATES[optimizer]}
    defaults |= {key: setting.default_for(kind) for key, setting in declared.items() if key not in given} | preset
    if kind != usual_kind or shared.backbone.id:
        defaults |= presets.MODELS[kind]
    elif shared.chosen_benchmark:
        defaults |= tuned_settings(shared.benchmark, shared.scenario, parts_of(method))
    if optimizer != usual_optimizer:
        defaults["train.learning_rate"] = presets.LEARNING_RATES[optimizer]
    defaults |= presets.IN_STREAM if shared.is_stream else {}
    if not shared.data.valid_share and defaults["train.schedule"] == "plateau":
        defaults["train.schedule"] = "fixed"
    defaults |= stored or {}
    own = {key: given.get(key) or [defaults[key]] for key in (*settings_that("per_method"), *declared)}
    if math.prod(map(len, own.values())) > MAX_CANDIDATES:
        raise InputError(f"the sweep has more than {MAX_CANDIDATES} candidates")
    if not shared.data.valid_share and any(len(values) > 1 for values in own.values()):
        raise InputError("a sweep chooses on validation data, and data.valid_share=0 leaves none")
    return {key: [value] for key, value in shared.shared().items()} | own


def candidates(method: str, choices: Choices) -> list[Config]:
    combinations = itertools.product(*choices.values())
    return [Config.of({"method": method} | dict(zip(choices, values, strict=True))) for values in combinations]


def tuned_settings(benchmark: str, scenario: str, parts: tuple[str, ...]) -> Settings:
    """Return the method's own, or else those of its parts. A scenario without any takes the task scenario's."""
    tables = [_tuned().get(benchmark, {}).get(name, {}) for name in (scenario, "task")]
    aliases = [(BUILT_IN[name].variant.tuned_as if name in BUILT_IN else ()) or (name,) for name in parts]
    names = ["+".join(combination) for combination in itertools.product(*aliases)]
    if entries := [table[name] for table in tables for name in names if name in table]:
        return first_values(parse_choices(entries[0], KNOWN))
    each = [tuned_settings(benchmark, scenario, (part,)) for part in parts if len(parts) > 1]
    return {key: value for settings in each for key, value in settings.items()}


def fits_alexnet(input_shape: tuple[int, ...]) -> bool:
    return len(input_shape) == 3 and min(input_shape[:2]) >= ALEXNET_SMALLEST_SIDE


def check_candidate(config: Config, input_shape: tuple[int, ...]) -> None:
    """Check the rules that span several settings."""
    kind, train = config.model.kind, config.train
    if kind == "alexnet" and not fits_alexnet(input_shape):
        side = ALEXNET_SMALLEST_SIDE
        raise InputError(f"alexnet needs images of {side}x{side} or more, not {input_shape}: set model.kind=mlp")
    if kind.startswith("resnet") and len(input_shape) != 3:
        raise InputError(f"{kind} needs images, not inputs of shape {input_shape}: set model.kind=mlp")
    if train.schedule == "plateau" and not config.data.valid_share:
        raise InputError("train.schedule=plateau needs validation data, and data.valid_share=0 leaves none")
    if (train.schedule == "step") != bool(train.milestones or train.first_milestones):
        raise InputError("train.schedule=step and train.milestones, such as [50,80], need each other")
    config.model.check_layers()
    if train.momentum and train.optimizer != "sgd":
        raise InputError("train.momentum applies only to train.optimizer=sgd")


def _preset(shared: Config, image_shape: tuple[int, ...]) -> Settings:
    if shared.chosen_benchmark and not shared.backbone.id:
        return shared.chosen_benchmark.defaults
    preset = presets.OWN_DATA | {"model.kind": "alexnet" if fits_alexnet(image_shape) else "mlp"}
    preset |= presets.REGRESSION if shared.objective == "regression" else {}
    return preset | (presets.WITH_ADAPTERS if shared.backbone.rank else {})


@cache
def _tuned() -> Settings:
    return tomllib.loads(resources.files(__package__).joinpath("tuned.toml").read_text("utf-8"))
