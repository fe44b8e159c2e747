"""A classifier's settings, as the estimator's parameters or a command's flags give them."""

import dataclasses
import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

from cl_jax.classifier.classes import Label
from cl_jax.config.parsing import first_values, flatten, parse_choices, setting_key
from cl_jax.config.schema import GENERAL, BackboneConfig, Config, DataConfig, settings_that
from cl_jax.config.setting import Settings, column_names
from cl_jax.errors import InputError, nearest
from cl_jax.heads import HEAD_SETTINGS

ClassWeight = Literal["balanced"] | dict[Label, float] | None

# These are what `--set` and `settings=` take. The others have a flag or a parameter of their own.
SETTINGS = settings_that("for_classifier") | HEAD_SETTINGS


@dataclasses.dataclass(frozen=True)
class ClassifierConfig:
    """All that a user may decide about a classifier.

    Attributes:
        head: the head's name. If it is empty, the first examples decide.
        head_settings: the settings that the heads declare, such as `slda.shrinkages`.
        temperature: a fixed one, in place of the one that cross-validation chooses.
        class_weight: what multiplies the classes' priors.
        label: a table's column of classes.
        text: a table's columns of texts.
        encoding: the encoding of a table's file.
        data: how tables and arrays are read.
        backbone: the network whose features are learned from.
    """

    head: str
    head_settings: Settings
    temperature: float | None
    class_weight: ClassWeight
    label: str
    text: str
    encoding: str
    data: DataConfig
    backbone: BackboneConfig

    def __post_init__(self) -> None:
        check_probability_settings(self.class_weight, self.temperature)

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "ClassifierConfig":
        """Make one from dotted keys. What is missing has its default."""
        general = Config.of({key: value for key, value in settings.items() if key in GENERAL})
        return cls(
            head=settings.get("head") or "",
            head_settings={key: settings.get(key, declared.default) for key, declared in HEAD_SETTINGS.items()},
            temperature=settings.get("temperature"),
            class_weight=settings.get("class_weight"),
            label=general.label,
            text=general.text,
            encoding=general.encoding,
            data=general.data,
            backbone=general.backbone,
        )

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> "ClassifierConfig":
        """Make one from the estimator's parameters, which are also the form in which it is stored."""
        named = {key: parameters[key] for key in ("head", "temperature", "class_weight")}
        named["backbone"] = os.fspath(parameters["backbone"] or "")
        named["text"] = parameters["text"] or ""
        return cls.of(parse_settings(parameters["settings"] or {}) | named)

    def parameters(self) -> dict[str, Any]:
        """Return the estimator's parameters, in types that JSON can hold."""
        class_weight = self.class_weight
        if isinstance(class_weight, dict):
            class_weight = {str(label): float(weight) for label, weight in class_weight.items()}
        columns = column_names(self.text)
        return {
            "backbone": self.backbone.id or None,
            "head": self.head or None,
            "text": columns if len(columns) > 1 else self.text or None,
            "class_weight": class_weight,
            "temperature": self.temperature,
            "settings": self.given_settings() or None,
        }

    def flat(self) -> Settings:
        """Return every setting under its dotted key."""
        values = self.reading.flat() | self.head_settings
        return {key: values[key] for key in SETTINGS} | {
            "backbone": self.backbone.id,
            "head": self.head,
            "text": self.text,
            "class_weight": self.class_weight,
            "temperature": self.temperature,
        }

    def given_settings(self) -> Settings:
        """Return those of the `SETTINGS` that differ from their defaults."""
        values = self.flat()
        return {key: values[key] for key, declared in SETTINGS.items() if values[key] != declared.default}

    def changed(self, settings: Mapping[str, Any]) -> "ClassifierConfig":
        return self.of({**self.flat(), **settings})

    def for_source(self, label: str | None, encoding: str | None, text: Any = None) -> "ClassifierConfig":
        """Return the config for reading a source whose columns or encoding may differ from the remembered ones."""
        return self.changed(
            {"label": label or self.label, "encoding": encoding or self.encoding, "text": text or self.text}
        )

    @cached_property
    def reading(self) -> Config:
        """The same settings in the form that the readers take from every product."""
        return Config(
            label=self.label,
            text=self.text,
            encoding=self.encoding,
            data=self.data,
            backbone=self.backbone,
        )


def parse_settings(given: Mapping[str, Any]) -> Settings:
    """Check what `--set` or `settings=` gives, and return each setting's value in its type."""
    for spelling, _ in flatten(given):
        key = setting_key(spelling)
        if key not in SETTINGS:
            raise InputError(
                f"a classifier takes the settings {', '.join(SETTINGS)}; not {spelling}. "
                f"The nearest is '{nearest(key, SETTINGS)}'"
            )
    choices = parse_choices(given, SETTINGS)
    for key, values in choices.items():
        if len(values) > 1:
            raise InputError(f"a classifier cannot sweep a setting, so {key} takes one value")
    return first_values(choices)


def check_probability_settings(class_weight: Any, temperature: Any) -> None:
    """Refuse a class weight or a temperature that cannot be applied."""
    are_weights = isinstance(class_weight, dict) and min(class_weight.values(), default=0) >= 0
    if not are_weights and class_weight not in (None, "balanced"):
        raise InputError(f"class_weight must be None, 'balanced' or a dictionary of weights, not {class_weight!r}")
    is_positive = isinstance(temperature, int | float) and temperature > 0
    if temperature is not None and not is_positive:
        raise InputError(f"temperature must be None or above 0, not {temperature!r}")
