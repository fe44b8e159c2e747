"""What the user asked for, from flags, `--set` and a settings file: checked, but with no defaults filled in."""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cl_jax.errors import InputError, unknown
from cl_jax.files import check_format
from cl_jax.settings.general import DATA, EXECUTION, RUN, TRAINING
from cl_jax.settings.methods import METHOD_SETTINGS, keys_of, method_name, parts_of
from cl_jax.settings.setting import Settings, normal_name

ALL = RUN | DATA | TRAINING | METHOD_SETTINGS | EXECUTION
FORMAT = 1  # of settings files
BEFORE = {key: setting.before for key, setting in ALL.items() if setting.before is not None}
SWEEPABLE = {"epochs", *TRAINING, *METHOD_SETTINGS}
FILE_NAMES = {"data.sources": "data"}  # TOML cannot hold `data` both as a value and as a table

Choices = dict[str, list[Any]]  # each key's one value, or the several of a sweep


@dataclass(frozen=True)
class Request:
    common: Choices
    by_method: dict[str, Choices]

    def get(self, key: str) -> Any:
        return self.common.get(key, [ALL[key].default])[0]

    @property
    def methods(self) -> list[str]:
        return [method_name(method) for method in self.get("method")]

    def choices(self, method: str) -> Choices:
        return self.common | self.by_method.get(method, {})


def make_request(given: Mapping[str, Any], config: Path | None = None) -> Request:
    """`given` wins over the file."""
    flags = parse_choices(given)
    if "data" in flags and "benchmark" in flags:
        raise InputError("give either --benchmark or --data, not both")
    stored = read_settings_file(config) if config else Request({}, {})
    replaced = {*flags, *(["data", "benchmark"] if flags.keys() & {"data", "benchmark"} else [])}
    if "data" in flags and len(flags["data"][0]) > 1:
        replaced.add("tasks")

    def surviving(choices: Choices) -> Choices:
        return {key: values for key, values in choices.items() if key not in replaced}

    request = Request(surviving(stored.common) | flags, {m: surviving(c) for m, c in stored.by_method.items()})
    _check(request, flags)
    return request


def parse_assignments(assignments: list[str]) -> Settings:
    """`KEY=VALUE` texts. Commas separate a sweep's values, and brackets enclose a list."""
    given: Settings = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE without spaces, not '{assignment}'")
        if normal_name(key) in given:
            raise InputError(f"{key} is set twice; to sweep it, write {key}=a,b")
        lists = re.findall(r"[\[(]([^\[\]()]*)[\])]", text)
        if lists and re.sub(r"[\[(][^\[\]()]*[\])]|[,\s]", "", text):
            raise InputError(f"cannot read '{text}' for {key}: write a list as [a,b], and a sweep of lists as [a],[b]")
        given[normal_name(key)] = [_split(items) for items in lists] if lists else _split(text)
    return given


def parse_choices(given: Mapping[str, Any]) -> Choices:
    choices = {}
    for typed, value in _flatten(given):
        key = FILE_NAMES.get(normal_name(typed), normal_name(typed))
        if key not in ALL:
            raise unknown("setting", typed, [known for known in ALL if known.endswith(f".{key}")] or ALL)
        if key in choices:
            raise InputError(f"{key} is set twice")
        choices[key] = ALL[key].candidates(key, value)
        if len(choices[key]) > 1 and key not in SWEEPABLE:
            raise InputError(f"{key} takes one value; only epochs and model, train and method settings can be swept")
    return choices


def read_settings_file(path: Path) -> Request:
    try:
        return parse_settings(path.read_text(json.detect_encoding(path.read_bytes())), path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not Unicode text: save it as UTF-8") from error


def parse_settings(text: str, path: Path) -> Request:
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = "text needs straight quotes, true and false are lower case, and a Windows path needs 'single quotes'"
        raise InputError(f"{path} is not valid TOML: {error}. In TOML {hint}") from error
    check_format(table.pop("format", FORMAT), FORMAT, path)
    by_method = table.pop("for", {})
    try:
        if not isinstance(by_method, dict) or not all(isinstance(own, dict) for own in by_method.values()):
            raise InputError("'for' holds one table per method, such as [for.ewc_xda]")
        request = Request(parse_choices(table), {method_name(m): parse_choices(own) for m, own in by_method.items()})
        for method, own in request.by_method.items():
            parts_of(method)
            if misplaced := own.keys() - SWEEPABLE:
                raise InputError(f"{min(misplaced)} is the same for all methods, and cannot stand in [for.{method}]")
        for location in (request.get("out"), request.get("data_dir"), *request.get("data")):
            if re.search(r"[\x00-\x1f]", location):
                raise InputError(f"a backslash in {location!r} was read as an escape: put the path in 'single quotes'")
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return request


def _check(request: Request, flags: Choices) -> None:
    methods = [parts_of(method) for method in request.methods]
    for key, values in {"method": methods, "seeds": request.get("seeds")}.items():
        if not values or len(set(values)) < len(values):
            raise InputError(f"--{key} needs one or more values, each given once")
    if request.get("data") and "benchmark" in request.common:
        raise InputError("give either a benchmark or data, not both")
    for source in request.get("data"):
        if not source.strip():
            raise InputError("--data is empty: give an .npz, an image folder or tfds:NAME")
        if re.search("[\ud800-\udfff]", source):
            raise InputError(f"the path {source!a} is not UTF-8, so a run cannot store it: rename it")
    for flag, locations in {"data": request.get("data"), "out": [request.get("out")]}.items():
        for location in locations:
            check_local(f"--{flag}", location)
    used = keys_of(*(part for parts in methods for part in parts))
    for key in flags.keys() & METHOD_SETTINGS.keys() - set(used):
        raise InputError(f"{key} has no effect on {' or '.join(request.methods)}")


def check_local(flag: str, location: str) -> None:
    """A `Path` has lost the second slash."""
    if re.match(r"(?!tfds:)[a-z][a-z0-9+]+:/", location, re.IGNORECASE):
        raise InputError(f"{flag} takes a local path, not the address {location}: mount it, or copy it")


def _split(text: str) -> list[str]:
    if re.search(r"\d,0\d", text):
        raise InputError(f"'{text}' is ambiguous: commas separate values, so write a number as 1000 or 0.05")
    return [item.strip().strip("'\"") for item in text.split(",") if item.strip()]


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
