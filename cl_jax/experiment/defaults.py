"""Filling in defaults: the general ones, the model's, the benchmark's, then those tuned for the method."""

import itertools
import math
import tomllib
from functools import cache
from importlib import resources

from cl_jax.config import presets
from cl_jax.config.parsing import Choices, first_values, parse_choices
from cl_jax.config.schema import ALEXNET_SMALLEST_SIDE, MAX_TASKS, Config, is_shared, settings_that
from cl_jax.config.setting import Setting, Settings
from cl_jax.errors import InputError
from cl_jax.experiment.request import KNOWN, Request
from cl_jax.methods.names import BUILT_IN, parts_of

MAX_CANDIDATES = 1000


def shared_config(request: Request, stored: Settings | None = None) -> Config:
    """Return the settings that decide the tasks. `stored` holds the defaults with which a run began."""
    asked = request.config
    settings: Settings = {}
    if asked.chosen_benchmark:
        settings |= asked.chosen_benchmark.defaults
    settings |= request.presets
    settings |= {key: value for key, value in (stored or {}).items() if "." in key}
    if asked.task_order or len(asked.data.sources) > 1:
        settings["tasks"] = len(asked.task_order or asked.data.sources)
    elif asked.task_sizes:  # There are as many as the classes make, once those are known.
        settings["tasks"] = MAX_TASKS
    settings |= first_values(request.common)
    return Config.of({key: value for key, value in settings.items() if is_shared(key)})


def method_choices(
    request: Request, method: str, shared: Config, image_shape: tuple[int, ...], stored: Settings | None = None
) -> Choices:
    """Return every setting of one method.

    Args:
        request: what was given.
        method: one of the request's methods.
        shared: the settings that decide the tasks.
        image_shape: the shape of the inputs if they are images, and otherwise empty.
        stored: the defaults with which the run began.
    """
    given = request.choices(method)
    for key in ("model.kind", "train.optimizer"):
        if len(given.get(key, [])) > 1:
            raise InputError(f"{key} cannot be swept, because other defaults depend on it")
    declared = request.declared_settings(method)
    defaults = _method_defaults(method, declared, first_values(given), shared, image_shape) | (stored or {})
    choices = {key: given.get(key) or [defaults[key]] for key in settings_that("per_method") | declared}

    num_candidates = math.prod(map(len, choices.values()))
    if num_candidates > MAX_CANDIDATES:
        raise InputError(f"the sweep has more than {MAX_CANDIDATES} candidates")
    if num_candidates > 1 and not shared.data.valid_share:
        raise InputError("a sweep chooses on validation data, and data.valid_share=0 leaves none")
    return {key: [value] for key, value in shared.shared().items()} | choices


def candidates(method: str, choices: Choices) -> list[Config]:
    """Return a config for each combination of the swept values. Without a sweep, there is one."""
    configs = []
    for values in itertools.product(*choices.values()):
        settings = dict(zip(choices, values, strict=True))
        configs.append(Config.of({"method": method} | settings))
    return configs


def tuned_settings(benchmark: str, scenario: str, parts: tuple[str, ...]) -> Settings:
    """Return what is tuned for a method, or else for its parts. A scenario without any takes the task scenario's."""
    spellings = ["+".join(names) for names in itertools.product(*map(_tuned_as, parts))]
    for tuned_scenario in (scenario, "task"):
        by_method = _tuned().get(benchmark, {}).get(tuned_scenario, {})
        for name in spellings:
            if name in by_method:
                return first_values(parse_choices(by_method[name], KNOWN))

    settings: Settings = {}
    if len(parts) > 1:
        for part in parts:
            settings |= tuned_settings(benchmark, scenario, (part,))
    return settings


def check_candidate(config: Config, input_shape: tuple[int, ...]) -> None:
    """Check the rules that span several settings."""
    kind = config.model.kind
    train = config.train
    if kind == "alexnet" and not _fits_alexnet(input_shape):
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


def _method_defaults(
    method: str, declared: dict[str, Setting], given: Settings, shared: Config, image_shape: tuple[int, ...]
) -> Settings:
    """Return the defaults of one method. Each step below overrides those before it."""
    defaults = {key: setting.default for key, setting in settings_that("per_method").items()}
    for_data = _defaults_for_data(shared, image_shape)
    usual = defaults | for_data
    kind = given.get("model.kind", usual["model.kind"])
    optimizer = given.get("train.optimizer", usual["train.optimizer"])

    defaults |= presets.MODELS[kind]
    defaults["train.learning_rate"] = presets.LEARNING_RATES[optimizer]
    defaults |= {key: setting.default_for(kind) for key, setting in declared.items() if key not in given}
    defaults |= for_data

    # What suits the usual network and optimiser of this data says nothing about others.
    if kind != usual["model.kind"] or shared.backbone.id:
        defaults |= presets.MODELS[kind]
    elif shared.chosen_benchmark:
        defaults |= tuned_settings(shared.benchmark, shared.scenario, parts_of(method))
    if optimizer != usual["train.optimizer"]:
        defaults["train.learning_rate"] = presets.LEARNING_RATES[optimizer]

    if shared.is_stream:
        defaults |= presets.IN_STREAM
    if not shared.data.valid_share and defaults["train.schedule"] == "plateau":
        defaults["train.schedule"] = "fixed"
    return defaults


def _defaults_for_data(shared: Config, image_shape: tuple[int, ...]) -> Settings:
    if shared.chosen_benchmark and not shared.backbone.id:
        return shared.chosen_benchmark.defaults
    defaults = presets.OWN_DATA | {"model.kind": "alexnet" if _fits_alexnet(image_shape) else "mlp"}
    if shared.objective == "regression":
        defaults |= presets.REGRESSION
    if shared.backbone.rank:
        defaults |= presets.WITH_ADAPTERS
    return defaults


def _fits_alexnet(input_shape: tuple[int, ...]) -> bool:
    return len(input_shape) == 3 and min(input_shape[:2]) >= ALEXNET_SMALLEST_SIDE


def _tuned_as(part: str) -> tuple[str, ...]:
    """Return the names under which a part's tuned settings may stand, in order of preference."""
    if part in BUILT_IN and BUILT_IN[part].variant.tuned_as:
        return BUILT_IN[part].variant.tuned_as
    return (part,)


@cache
def _tuned() -> Settings:
    return tomllib.loads(resources.files(__package__).joinpath("tuned.toml").read_text("utf-8"))
