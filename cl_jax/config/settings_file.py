"""Settings as a TOML file: `--config` reads one, and a run writes one that repeats it."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from cl_jax.config.parsing import Choices, as_tables, flatten, setting_key
from cl_jax.config.setting import Settings
from cl_jax.errors import InputError
from cl_jax.storage.files import check_format, replacing

SETTINGS_FILE = "settings.toml"
FORMAT = 1


def read_flat(path: Path) -> Settings:
    """Return a file's settings by their dotted keys, with their values still unchecked."""
    return {setting_key(key): value for key, value in flatten(read_tables(path))}


def read_tables(path: Path) -> dict[str, Any]:
    """Return a file's nested tables, in whichever Unicode encoding an editor has saved it."""
    try:
        text = path.read_text(json.detect_encoding(path.read_bytes()))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not Unicode text: save it as UTF-8") from error
    return parse_tables(text, path)


def parse_tables(text: str, path: Path) -> dict[str, Any]:
    """Return the nested tables of a file's text. An error names the `path`."""
    try:
        tables = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = "text needs straight quotes, true and false are lower case, and a Windows path needs 'single quotes'"
        raise InputError(f"{path} is not valid TOML: {error}. In TOML {hint}") from error
    check_format(tables.pop("format", FORMAT), FORMAT, path)
    return tables


def write_flat(path: Path, settings: Mapping[str, Any]) -> None:
    """Write settings that have one value each, so that `--config` reads them back."""
    tables = as_tables({key: [value] for key, value in settings.items()})
    with replacing(path) as file:
        file.write(tomli_w.dumps({"format": FORMAT} | tables).encode())


def settings_toml(choices_by_method: dict[str, Choices]) -> str:
    """Return the text of an experiment's file. Settings on which the methods disagree go into `[for.METHOD]` tables."""
    common: Choices = {}
    for choices in choices_by_method.values():
        for key, values in choices.items():
            if all(other.get(key, values) == values for other in choices_by_method.values()):
                common[key] = values

    document: dict[str, Any] = {"format": FORMAT, "method": list(choices_by_method)} | as_tables(common)
    for method, choices in choices_by_method.items():
        if differing := {key: values for key, values in choices.items() if key not in common}:
            document.setdefault("for", {})[method] = as_tables(differing)
    return tomli_w.dumps(document)
