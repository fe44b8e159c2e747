"""A classifier's options, and the empty model that they and the first examples decide."""

from typing import Any

from cl_jax.classifier.inputs.base import Inputs
from cl_jax.classifier.inputs.choosing import default_backbone, first_inputs
from cl_jax.classifier.inputs.table import TableInputs
from cl_jax.classifier.model import Model
from cl_jax.config.effects import InputKind, check_effects
from cl_jax.config.parsing import first_values, flatten, parse_choices, setting_key
from cl_jax.config.schema import GENERAL, Config
from cl_jax.errors import InputError, nearest
from cl_jax.heads.choosing import first_head
from cl_jax.heads.settings import HEAD_SETTINGS
from cl_jax.storage.files import Content

SETTINGS = (
    *("label", "encoding", "data.ignore", "data.categorical", "data.numeric", "data.decimal", "data.merge_names"),
    *("data.kind", "data.image_size", "data.channels", "data.pixel_range", "data.max_gb", "data.resident_gb"),
    *("backbone.crop", "backbone.size", "backbone.precision", *HEAD_SETTINGS),
)
DEFAULTS: Content = dict.fromkeys(("backbone", "head", "text", "class_weight", "temperature", "settings"))


def config_of(options: Content, **changes: Any) -> Config:
    """Return what a classifier reads, checked and with its defaults. A command's `changes` count unless empty."""
    for key, _ in flatten(options["settings"] or {}):
        if setting_key(key) not in SETTINGS:
            advice = f"The nearest is '{nearest(setting_key(key), SETTINGS)}'"
            raise InputError(f"a classifier takes the settings {', '.join(SETTINGS)}; not {key}. {advice}")
    given = parse_choices(options["settings"] or {}, GENERAL | HEAD_SETTINGS)
    for key, values in given.items():
        if len(values) > 1:
            raise InputError(f"a classifier cannot sweep a setting, so {key} takes one value")
    settings = {key: declared.default for key, declared in HEAD_SETTINGS.items()} | first_values(given)
    settings |= {"backbone": str(options["backbone"] or ""), "text": options["text"] or ""}
    return Config.of(settings | {key: value for key, value in changes.items() if value})


def check_options(options: Content) -> None:
    weights, temperature = options["class_weight"], options["temperature"]
    if weights not in (None, "balanced") and not (isinstance(weights, dict) and min(weights.values(), default=0) >= 0):
        raise InputError(f"class_weight must be None, 'balanced' or a dictionary of weights, not {weights!r}")
    if temperature is not None and not (isinstance(temperature, int | float) and temperature > 0):
        raise InputError(f"temperature must be None or above 0, not {temperature!r}")


def new_model(name: str, x: Any, options: Content, notes: list[str], picks_backbone: bool = True) -> Model:
    check_options(options)
    config = config_of(options)
    if not config.backbone.id and picks_backbone and (backbone := default_backbone(x, config)):
        config = config_of(options, backbone=backbone)
        notes.append(f"no backbone was named, so this model uses {backbone}")
    inputs = first_inputs(name, x, config)
    _check_settings_matter(config, inputs)
    head = first_head(options["head"], inputs, config, options["temperature"])
    return Model(inputs, head, merges_names=config.data.merge_names)


def _input_kind(inputs: Any) -> InputKind:
    if inputs.kind == "backbone":
        return "texts" if inputs.backbone.reads_text else "images that a backbone reads"
    return "a table" if inputs.kind == "table" else "arrays or images"


def _check_settings_matter(config: Config, inputs: Inputs) -> None:
    """Refuse a setting that differs from its default, but that these inputs would not read."""
    values = config.flat()
    changed = [key for key in ("text", *SETTINGS) if key in GENERAL and values[key] != GENERAL[key].default]
    check_effects(changed, _input_kind(inputs))


def untrained_like(model: Model, options: Content) -> Model:
    """Return a model for the same kind of inputs that has drawn and tuned nothing from their values."""
    inputs = model.inputs
    inputs = TableInputs(inputs.kinds, inputs.decimal, inputs.schema) if isinstance(inputs, TableInputs) else inputs
    head = first_head(model.head.name, inputs, config_of(options), options["temperature"])
    return Model(inputs, head, merges_names=model.merges_names)
