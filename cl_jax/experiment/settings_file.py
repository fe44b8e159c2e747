"""Settings as a TOML file: `--config` reads one, and each run writes all of its own."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cl_jax.config.code import is_code
from cl_jax.config.parsing import CODE_FLAGS, Choices, can_sweep, flatten, parse_choices, setting_key
from cl_jax.config.schema import GENERAL
from cl_jax.config.setting import Setting
from cl_jax.config.settings_file import parse_tables, read_flat, read_tables, settings_toml
from cl_jax.errors import InputError
from cl_jax.experiment.request import Request
from cl_jax.methods.names import method_name, parts_of

__all__ = ["parse_settings", "read_flat", "read_settings_file", "settings_toml"]


def read_settings_file(path: Path, known: Mapping[str, Setting]) -> Request:
    return _checked(read_tables(path), path, known)


def parse_settings(text: str, path: Path, known: Mapping[str, Setting]) -> Request:
    return _checked(parse_tables(text, path), path, known)


def _checked(table: dict[str, Any], path: Path, known: Mapping[str, Setting]) -> Request:
    try:
        return _request_of(table, table.pop("for", {}), known)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _request_of(table: dict[str, Any], by_method: Any, known: Mapping[str, Setting]) -> Request:
    if not isinstance(by_method, dict) or not all(isinstance(own, dict) for own in by_method.values()):
        raise InputError("'for' holds one table per method, such as [for.ewc_xda]")
    names_code = any(is_code(str(value)) for key, value in flatten(table) if setting_key(key) in CODE_FLAGS)

    def parse(own: Mapping[str, Any]) -> Choices:
        flat = list(flatten(own))
        if len({setting_key(key) for key, _ in flat}) < len(flat) or not names_code:
            return parse_choices(own, known)
        return parse_choices({key: value for key, value in flat if key in known or not _is_foreign(key)}, known)

    request = Request(parse(table), {method_name(method): parse(own) for method, own in by_method.items()})
    for method, own in request.by_method.items():
        parts_of(method)
        if misplaced := [key for key in own if not can_sweep(key)]:
            raise InputError(f"{min(misplaced)} is the same for all methods, and cannot stand in [for.{method}]")
    for location in (request.launch.out, request.launch.data_dir, *request.config.data.sources):
        if re.search(r"[\x00-\x1f]", location):
            raise InputError(f"a backslash in {location!r} was read as an escape: put the path in 'single quotes'")
    return request


def _is_foreign(key: str) -> bool:
    return "." in key and not any(other.startswith(setting_key(key).partition(".")[0] + ".") for other in GENERAL)
