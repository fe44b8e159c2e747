"""Settings as a TOML file: `--config` reads one, and each run writes all of its own."""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from cl_jax.config.code import is_code
from cl_jax.config.parsing import CODE_FLAGS, UNSWEEPABLE, Choices, as_tables, flatten, parse_choices, setting_key
from cl_jax.config.schema import GENERAL
from cl_jax.config.setting import Setting
from cl_jax.errors import InputError
from cl_jax.experiment.request import Request
from cl_jax.methods.names import method_name, parts_of
from cl_jax.storage.files import check_format

FORMAT = 1


def settings_toml(choices: dict[str, Choices]) -> str:
    """Settings on which the methods disagree go into a `[for.METHOD]` table."""
    common: Choices = {}
    for own in choices.values():
        common |= {k: v for k, v in own.items() if all(other.get(k, v) == v for other in choices.values())}
    differing = {method: {k: v for k, v in own.items() if k not in common} for method, own in choices.items()}
    by_method = {method: as_tables(own) for method, own in differing.items() if own}
    document = {"format": FORMAT, "method": list(choices)} | as_tables(common)
    return tomli_w.dumps(document | ({"for": by_method} if by_method else {}))


def read_settings_file(path: Path, known: Mapping[str, Setting]) -> Request:
    return parse_settings(_text(path), path, known)


def read_flat(path: Path) -> dict[str, Any]:
    """Return a file's settings by their keys, with their values still unchecked."""
    return {setting_key(key): value for key, value in flatten(_table(_text(path), path))}


def parse_settings(text: str, path: Path, known: Mapping[str, Setting]) -> Request:
    """It imports nothing, so it passes over the settings of code that the file names but the command does not."""
    table = _table(text, path)
    try:
        return _request_of(table, table.pop("for", {}), known)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _text(path: Path) -> str:
    try:
        return path.read_text(json.detect_encoding(path.read_bytes()))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not Unicode text: save it as UTF-8") from error


def _table(text: str, path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = "text needs straight quotes, true and false are lower case, and a Windows path needs 'single quotes'"
        raise InputError(f"{path} is not valid TOML: {error}. In TOML {hint}") from error
    check_format(table.pop("format", FORMAT), FORMAT, path)
    return table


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
        if misplaced := own.keys() & UNSWEEPABLE:
            raise InputError(f"{min(misplaced)} is the same for all methods, and cannot stand in [for.{method}]")
    for location in (request.launch.out, request.launch.data_dir, *request.config.data.sources):
        if re.search(r"[\x00-\x1f]", location):
            raise InputError(f"a backslash in {location!r} was read as an escape: put the path in 'single quotes'")
    return request


def _is_foreign(key: str) -> bool:
    return "." in key and not any(other.startswith(setting_key(key).partition(".")[0] + ".") for other in GENERAL)
