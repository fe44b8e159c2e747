"""A classifier's options, and the empty model that they and the first examples decide."""

from typing import Any

from cl_jax.classifier.heads.choosing import REGULARISERS, first_head
from cl_jax.classifier.inputs.choosing import default_backbone, first_inputs
from cl_jax.classifier.inputs.table import TableInputs
from cl_jax.classifier.model import Model
from cl_jax.errors import InputError
from cl_jax.files import Content
from cl_jax.settings.request import ALL, parse_choices
from cl_jax.settings.setting import Settings

SETTINGS = (
    *("label", "encoding", "data.ignore", "data.categorical", "data.numeric", "data.decimal", "data.merge_names"),
    *("data.kind", "data.image_size", "data.channels", "data.pixel_range", "data.max_gb", "data.resident_gb"),
    *("backbone.crop", "backbone.size", "backbone.precision", "ranpac.width", *REGULARISERS.values()),
)
DEFAULTS: Content = dict.fromkeys(("backbone", "head", "text", "class_weight", "temperature", "settings"))


def settings_of(options: Content) -> Settings:
    """Return every setting that a classifier reads, checked and with its default."""
    given = parse_choices(options["settings"] or {})
    for key, values in given.items():
        if key not in SETTINGS or len(values) > 1:
            raise InputError(f"a classifier takes one value for each of {', '.join(SETTINGS)}; not {key}={values}")
    settings = {key: given.get(key, [ALL[key].default])[0] for key in SETTINGS}
    return settings | {"backbone": str(options["backbone"] or ""), "text": options["text"] or ""}


def check_options(options: Content) -> None:
    weights, temperature = options["class_weight"], options["temperature"]
    if weights not in (None, "balanced") and not (isinstance(weights, dict) and min(weights.values(), default=0) >= 0):
        raise InputError(f"class_weight must be None, 'balanced' or a dictionary of weights, not {weights!r}")
    if temperature is not None and not (isinstance(temperature, int | float) and temperature > 0):
        raise InputError(f"temperature must be None or above 0, not {temperature!r}")


def new_model(name: str, x: Any, options: Content, notes: list[str], picks_backbone: bool = True) -> Model:
    check_options(options)
    settings = settings_of(options)
    if not settings["backbone"] and picks_backbone and (backbone := default_backbone(x, settings)):
        settings["backbone"] = backbone
        notes.append(f"no backbone was named, so this model uses {backbone}")
    inputs = first_inputs(name, x, settings)
    head = first_head(options["head"], inputs, settings, options["temperature"])
    return Model(inputs, head, merges_names=settings["data.merge_names"])


def untrained_like(model: Model, options: Content) -> Model:
    """Return a model for the same kind of inputs that has drawn and tuned nothing from their values."""
    inputs = model.inputs
    inputs = TableInputs(inputs.kinds, inputs.decimal, inputs.schema) if isinstance(inputs, TableInputs) else inputs
    head = first_head(model.head.name, inputs, settings_of(options), options["temperature"])
    return Model(inputs, head, merges_names=model.merges_names)
