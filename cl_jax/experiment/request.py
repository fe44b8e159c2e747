"""What the user asked for, from flags, `--set` and a settings file. It is checked, but holds no defaults."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from cl_jax.config.benchmarks import BENCHMARKS
from cl_jax.config.code import model_settings
from cl_jax.config.parsing import Choices, first_values
from cl_jax.config.presets import WITH_BACKBONE, WITH_TABLE
from cl_jax.config.schema import GENERAL, Config, Launch, is_shared, section_of
from cl_jax.config.setting import Setting, Settings
from cl_jax.methods.names import METHOD_SETTINGS, method_name, method_settings

KNOWN: Mapping[str, Setting] = GENERAL | METHOD_SETTINGS


@dataclass(frozen=True)
class Request:
    common: Choices
    by_method: dict[str, Choices]

    @cached_property
    def config(self) -> Config:
        """The settings that all methods share, before any benchmark's defaults."""
        return Config.of(
            {key: own for key, own in (self.presets | first_values(self.common)).items() if is_shared(key)}
        )

    @cached_property
    def launch(self) -> Launch:
        return section_of(Launch, self.presets | first_values(self.common))

    @property
    def presets(self) -> Settings:
        """The defaults that follow from other flags."""
        given, presets = first_values(self.common), dict[str, object]()
        has_classes = given.get("objective", Config.objective) == "classification"
        if given.get("backbone"):
            presets |= WITH_BACKBONE if has_classes else {"reference": "none"}
        elif given.get("label") and has_classes:
            presets |= WITH_TABLE
        if given.get("stream", "none") != "none":
            permuted = not given.get("data") and BENCHMARKS[given.get("benchmark", Config.benchmark)].permuted
            scenario = "domain" if permuted or not has_classes else "class"
            presets |= {"method": ("er",), "scenario": scenario, "reference": "none"}
        return presets

    @property
    def methods(self) -> list[str]:
        return [method_name(method) for method in self.launch.method]

    def choices(self, method: str) -> Choices:
        return self.common | self.by_method.get(method, {})

    def own_settings(self, method: str) -> dict[str, Setting]:
        """Return those that the method's parts and the user's model declare. It imports the code that is named."""
        return method_settings(method) | model_settings(self.config.model.code)
