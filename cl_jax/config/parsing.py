"""Reading settings as users type them, and writing them in the same way."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from cl_jax.config.schema import GENERAL, settings_that
from cl_jax.config.setting import COLUMN_SEPARATOR, Setting, Settings, normal_name
from cl_jax.errors import InputError, unknown

Choices = dict[str, list[Any]]  # Each key has its one value, or the several of a sweep.

# TOML cannot hold one key both as a value and as a table, so these keys have another name in a file.
FILE_NAMES = {"data.sources": "data", "model.name": "model", "backbone.name": "backbone", "stream.kind": "stream"}
CODE_FLAGS = tuple(settings_that("names_code"))
BRACKETED = r"[\[(]([^\[\]()]*)[\])]"


def parse_assignments(assignments: list[str]) -> Settings:
    """Read `KEY=VALUE` texts. Commas separate a sweep's values, and brackets enclose a list."""
    given: Settings = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE without spaces, not '{assignment}'")
        if normal_name(key) in given:
            raise InputError(f"{key} is set twice; to sweep it, write {key}=a,b")
        lists = re.findall(BRACKETED, text)
        if lists and re.sub(rf"{BRACKETED}|[,\s]", "", text):
            raise InputError(f"cannot read '{text}' for {key}: write a list as [a,b], and a sweep of lists as [a],[b]")
        given[normal_name(key)] = [_split(items) for items in lists] if lists else _split(text)
    return given


def parse_choices(given: Mapping[str, Any], known: Mapping[str, Setting]) -> Choices:
    """Check each key and each value against the `known` settings."""
    spelled = {normal_name(key): key for key in known}
    choices = {}
    for typed_key, value in flatten(given):
        key = spelled.get(setting_key(typed_key), setting_key(typed_key))
        if key not in known:
            field = key.rpartition(".")[2]
            namesakes = [other for other in known if other.endswith(f".{field}")]
            raise unknown("setting", key, namesakes or known)
        if key in choices:
            raise InputError(f"{key} is set twice")
        choices[key] = known[key].candidates(key, value)
        if len(choices[key]) > 1 and not can_sweep(key):
            raise InputError(f"{key} takes one value; only epochs and model, train and method settings can be swept")
    return choices


def can_sweep(key: str) -> bool:
    """Return whether a setting may take several values. Those of a method or of the user's model always may."""
    return key not in GENERAL or GENERAL[key].per_method


def first_values(choices: Choices) -> Settings:
    """Return each setting's only value, or the first of its sweep."""
    return {key: values[0] for key, values in choices.items()}


def plain(choices: Choices) -> Settings:
    """Return single values as they are, and a sweep's values as a list."""
    return {key: values[0] if len(values) == 1 else values for key, values in choices.items()}


def as_tables(choices: Choices) -> Settings:
    """Nest the settings by their sections, as a TOML file has them."""
    names = {key: name for name, key in FILE_NAMES.items()}
    tables: Settings = {}
    for key, value in plain(choices).items():
        section, _, name = names.get(key, key).rpartition(".")
        table = tables.setdefault(section, {}) if section else tables
        table[name] = value
    return tables


def typed(value: object) -> str:
    """Write a value as `--set` takes it."""
    if isinstance(value, tuple):
        return f"[{','.join(map(typed, value))}]"
    if isinstance(value, list):
        return ",".join(map(typed, value))
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.10g}"
    return str(value).replace(COLUMN_SEPARATOR, ",")


def describe_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """Say which of the `new` settings had another value in a folder, or nothing if none had.

    Examples:
        >>> describe_changes({"epochs": 3, "backbone": ""}, {"epochs": 5, "backbone": "patches", "tasks": 2})
        'epochs was 3, now 5; backbone was none, now patches'
    """
    changes = []
    for key, value in new.items():
        if key in old and old[key] != value:
            changes.append(f"{key} was {typed(old[key]) or 'none'}, now {typed(value) or 'none'}")
    return "; ".join(changes)


def setting_key(typed_key: str) -> str:
    """Return the key of a setting as a user or a file has spelled it."""
    return FILE_NAMES.get(normal_name(typed_key), normal_name(typed_key))


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the values of nested tables, each with its dotted key."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def check_local(flag: str, location: str) -> None:
    """Refuse an address. One slash is enough to tell, because a `Path` has lost the second."""
    if re.match(r"(?!tfds:)[a-z][a-z0-9+]+:/", location, re.IGNORECASE):
        raise InputError(f"{flag} takes a local path, not the address {location}: mount it, or copy it")


def _split(text: str) -> list[str]:
    """Return the values between the commas, without their quotes."""
    if re.search(r"\d,0\d", text):
        raise InputError(f"'{text}' is ambiguous: commas separate values, so write a number as 1000 or 0.05")
    return [item.strip().strip("'\"") for item in text.split(",") if item.strip()]
