"""What the user asks of an experiment, through flags, `--set` and a settings file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from cl_jax.config.benchmarks import BENCHMARKS
from cl_jax.config.code import is_code, model_settings
from cl_jax.config.parsing import CODE_FLAGS, Choices, can_sweep, first_values, flatten, parse_choices, setting_key
from cl_jax.config.presets import WITH_BACKBONE, WITH_TABLE
from cl_jax.config.schema import GENERAL, Config, Launch, is_shared, section_of
from cl_jax.config.setting import Setting, Settings, normal_name
from cl_jax.config.settings_file import read_tables
from cl_jax.errors import InputError
from cl_jax.experiment.conflicts import check_conflicts
from cl_jax.methods.names import METHOD_SETTINGS, entry_of, method_name, method_settings, parts_of

KNOWN: Mapping[str, Setting] = GENERAL | METHOD_SETTINGS


@dataclass(frozen=True)
class Request:
    """The settings that were given, checked and in their types, but with no default filled in.

    Attributes:
        common: those for all methods.
        by_method: those of a file's `[for.METHOD]` tables.
    """

    common: Choices
    by_method: dict[str, Choices]

    @cached_property
    def config(self) -> Config:
        """The settings that all methods share, before any benchmark's defaults."""
        settings = self.presets | first_values(self.common)
        return Config.of({key: value for key, value in settings.items() if is_shared(key)})

    @cached_property
    def launch(self) -> Launch:
        return section_of(Launch, self.presets | first_values(self.common))

    @property
    def presets(self) -> Settings:
        """The defaults that follow from other flags."""
        given = first_values(self.common)
        has_classes = given.get("objective", Config.objective) == "classification"
        presets: Settings = {}
        if given.get("backbone"):
            presets |= WITH_BACKBONE if has_classes else {"reference": "none"}
        elif given.get("label") and has_classes:
            presets |= WITH_TABLE
        if given.get("stream", "none") != "none":
            is_permuted = not given.get("data") and BENCHMARKS[given.get("benchmark", Config.benchmark)].permuted
            scenario = "domain" if is_permuted or not has_classes else "class"
            presets |= {"method": ("er",), "scenario": scenario, "reference": "none"}
        return presets

    @property
    def methods(self) -> list[str]:
        return [method_name(method) for method in self.launch.method]

    def choices(self, method: str) -> Choices:
        """Return all that was given for one method."""
        return self.common | self.by_method.get(method, {})

    def declared_settings(self, method: str) -> dict[str, Setting]:
        """Return the settings that the method's parts and the user's model declare. It imports the named code."""
        return method_settings(method) | model_settings(self.config.model.code)

    def without(self, keys: set[str]) -> "Request":
        """Return the request as if these settings had not been given."""

        def remaining(choices: Choices) -> Choices:
            return {key: values for key, values in choices.items() if key not in keys}

        by_method = {method: remaining(choices) for method, choices in self.by_method.items()}
        return Request(remaining(self.common), by_method)


def make_request(given: Mapping[str, Any], file: Path | None = None) -> Request:
    """Check the settings of a command and of its `--config` file.

    What is `given` wins over the file, and only that may name code.
    """
    known = {**KNOWN, **_settings_of_named_code(given)}
    flags = parse_choices(given, known)
    if "data" in flags and "benchmark" in flags:
        raise InputError("give either --benchmark or --data, not both")

    request = Request(flags, {})
    if file:
        in_file = request_from_tables(read_tables(file), file, known)
        _check_file_imports_nothing(file, in_file, flags)
        in_file = in_file.without(_replaced_by(flags))
        request = Request(in_file.common | flags, in_file.by_method)

    check_conflicts(request.config, request.launch, request.common, flags)
    used = {key for method in request.methods for key in request.declared_settings(method)}
    if unused := flags.keys() - GENERAL.keys() - used:
        raise InputError(f"{min(unused)} has no effect on {' or '.join(request.methods)}")
    return request


def request_from_tables(tables: dict[str, Any], path: Path, known: Mapping[str, Setting]) -> Request:
    """Check the tables of a settings file. Nothing is imported, and an error names the `path`."""
    common = dict(tables)
    by_method = common.pop("for", {})
    try:
        return _parse_tables(common, by_method, known)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _parse_tables(common: dict[str, Any], by_method: Any, known: Mapping[str, Setting]) -> Request:
    if not isinstance(by_method, dict) or not all(isinstance(table, dict) for table in by_method.values()):
        raise InputError("'for' holds one table per method, such as [for.ewc_xda]")
    names_code = any(is_code(str(value)) for key, value in flatten(common) if setting_key(key) in CODE_FLAGS)

    def parse(table: Mapping[str, Any]) -> Choices:
        """Pass over the settings of any code that the file names but the command does not."""
        items = list(flatten(table))
        has_repeats = len({setting_key(key) for key, _ in items}) < len(items)
        if has_repeats or not names_code:
            return parse_choices(table, known)
        return parse_choices({key: value for key, value in items if key in known or _is_general(key)}, known)

    request = Request(parse(common), {method_name(method): parse(table) for method, table in by_method.items()})
    for method, choices in request.by_method.items():
        parts_of(method)  # This refuses an unknown method.
        if misplaced := [key for key in choices if not can_sweep(key)]:
            raise InputError(f"{min(misplaced)} is the same for all methods, and cannot stand in [for.{method}]")
    for location in (request.launch.out, request.launch.data_dir, *request.config.data.sources):
        if re.search(r"[\x00-\x1f]", location):
            raise InputError(f"a backslash in {location!r} was read as an escape: put the path in 'single quotes'")
    return request


def _is_general(key: str) -> bool:
    """Return whether a key is a flag or lies in a general section, so that it cannot belong to the user's code."""
    section = setting_key(key).partition(".")[0]
    return "." not in key or any(other.startswith(f"{section}.") for other in GENERAL)


def _check_file_imports_nothing(file: Path, in_file: Request, flags: Choices) -> None:
    for flag in CODE_FLAGS:
        if flag in flags or flag not in in_file.common:
            continue
        (value,) = in_file.common[flag]
        names = [value] if isinstance(value, str) else value
        if code := " ".join(filter(is_code, names)):
            raise InputError(f"{file} names the code {code}, which no file may import: repeat it after --{flag}")


def _replaced_by(flags: Choices) -> set[str]:
    """Return the settings of a file that these flags replace."""
    replaced = set(flags)
    if "data" in flags or "benchmark" in flags:
        replaced |= {"data", "benchmark"}
    if "data" in flags and len(flags["data"][0]) > 1:  # Several sources are one task each.
        replaced.add("tasks")
    return replaced


def _settings_of_named_code(given: Mapping[str, Any]) -> dict[str, Setting]:
    """Return the settings of the methods and the model that a command names.

    Two classes of one name are refused, because a key could not tell them apart.
    """
    code_flags = {key: value for key, value in given.items() if normal_name(key) in CODE_FLAGS}
    code_flags = {key: value for key, value in code_flags.items() if not isinstance(value, Mapping)}
    named = Request(parse_choices(code_flags, GENERAL), {})
    model = named.config.model.code
    declarations = [(part, entry_of(part).settings) for method in named.methods for part in parts_of(method)]
    declarations.append((model, model_settings(model)))

    owners = {key.partition(".")[0]: "cl_jax" for key in GENERAL}
    settings: dict[str, Setting] = {}
    # The built-in methods come first, so that a clash is blamed on the user's class.
    for name, declared in sorted(declarations, key=lambda declaration: is_code(declaration[0])):
        for section in {key.partition(".")[0] for key in declared}:
            owner = owners.setdefault(section, name)
            if owner != name and is_code(name):
                raise InputError(f"{name} and {owner} both have settings under '{section}': rename yours")
        settings |= declared
    return settings
