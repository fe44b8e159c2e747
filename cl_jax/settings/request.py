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
from cl_jax.settings.benchmarks import BENCHMARKS, WITH_BACKBONE, WITH_TABLE
from cl_jax.settings.code import is_code, model_settings
from cl_jax.settings.conflicts import check_request
from cl_jax.settings.general import DATA, EXECUTION, GENERAL, RUN, TRAINING
from cl_jax.settings.methods import METHOD_SETTINGS, method_name, parts_of, settings_of
from cl_jax.settings.setting import Setting, Settings, normal_name

ALL = RUN | DATA | TRAINING | METHOD_SETTINGS | EXECUTION
FORMAT = 1  # of settings files
BEFORE = {key: setting.before for key, setting in ALL.items() if setting.before is not None}
UNSWEEPABLE = GENERAL.keys() - {"epochs", *TRAINING}
# TOML cannot hold one key both as a value and as a table.
FILE_NAMES = {"data.sources": "data", "model.name": "model", "backbone.name": "backbone", "stream.kind": "stream"}
CODE_FLAGS = ("method", "model", "metric", "augment")

Choices = dict[str, list[Any]]  # each key's one value, or the several of a sweep


@dataclass(frozen=True)
class Request:
    common: Choices
    by_method: dict[str, Choices]

    def get(self, key: str) -> Any:
        return self.common.get(key, [self.presets.get(key, ALL[key].default)])[0]

    @property
    def presets(self) -> Settings:
        """The defaults that follow from other flags."""
        given = {key: values[0] for key, values in self.common.items()}
        classes, presets = given.get("objective", "classification") == "classification", dict[str, Any]()
        if given.get("backbone"):
            presets |= WITH_BACKBONE if classes else {"reference": "none"}
        elif given.get("label") and classes:
            presets |= WITH_TABLE
        if given.get("stream", "none") != "none":
            shared = not given.get("data") and BENCHMARKS[given.get("benchmark", RUN["benchmark"].default)].permuted
            presets |= {
                "method": ("er",),
                "scenario": "domain" if shared or not classes else "class",
                "reference": "none",
            }
        return presets

    @property
    def methods(self) -> list[str]:
        return [method_name(method) for method in self.get("method")]

    def choices(self, method: str) -> Choices:
        return self.common | self.by_method.get(method, {})

    def own_settings(self, method: str) -> dict[str, Setting]:
        """Those that the method's parts and the user's model declare. It imports the code that the request names."""
        return settings_of(*parts_of(method)) | model_settings(self.get("model"))


def make_request(given: Mapping[str, Any], config: Path | None = None) -> Request:
    """`given` wins over the file, and only it may name code."""
    named = Request(
        parse_choices({k: v for k, v in given.items() if normal_name(k) in CODE_FLAGS and not isinstance(v, Mapping)}),
        {},
    )
    known = ALL | _declared_by(named)
    flags = parse_choices(given, known)
    if "data" in flags and "benchmark" in flags:
        raise InputError("give either --benchmark or --data, not both")
    stored = read_settings_file(config, known) if config else Request({}, {})
    for flag in CODE_FLAGS:
        if flag not in flags and (names := " ".join(filter(is_code, _names(stored.get(flag))))):
            raise InputError(f"{config} names the code {names}, which no file may import: repeat it after --{flag}")
    replaced = {*flags, *(["data", "benchmark"] if flags.keys() & {"data", "benchmark"} else [])}
    if "data" in flags and len(flags["data"][0]) > 1:
        replaced.add("tasks")

    def surviving(choices: Choices) -> Choices:
        return {key: values for key, values in choices.items() if key not in replaced}

    request = Request(surviving(stored.common) | flags, {m: surviving(c) for m, c in stored.by_method.items()})
    check_request(request, flags)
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


def parse_choices(given: Mapping[str, Any], known: Mapping[str, Setting] = ALL) -> Choices:
    choices, pairs = {}, [(_key(key), value) for key, value in _flatten(given)]
    spelled = {normal_name(key): key for key in known}
    for key, value in pairs:
        key = spelled.get(key, key)
        if key not in known:
            raise unknown(
                "setting", key, [other for other in known if other.endswith(f".{key.split('.')[-1]}")] or known
            )
        if key in choices:
            raise InputError(f"{key} is set twice")
        choices[key] = known[key].candidates(key, value)
        if len(choices[key]) > 1 and key in UNSWEEPABLE:
            raise InputError(f"{key} takes one value; only epochs and model, train and method settings can be swept")
    return choices


def read_settings_file(path: Path, known: Mapping[str, Setting] = ALL) -> Request:
    try:
        return parse_settings(path.read_text(json.detect_encoding(path.read_bytes())), path, known)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not Unicode text: save it as UTF-8") from error


def parse_settings(text: str, path: Path, known: Mapping[str, Setting] = ALL) -> Request:
    """It imports nothing, so it passes over the settings of code that the file names but the command does not."""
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
        names_code = any(is_code(str(value)) for key, value in _flatten(table) if _key(key) in CODE_FLAGS)

        def parse(own: Mapping[str, Any]) -> Choices:
            flat = list(_flatten(own))
            if len({_key(key) for key, _ in flat}) < len(flat) or not names_code:
                return parse_choices(own, known)
            return parse_choices({key: value for key, value in flat if key in known or not _is_foreign(key)}, known)

        request = Request(parse(table), {method_name(method): parse(own) for method, own in by_method.items()})
        for method, own in request.by_method.items():
            parts_of(method)
            if misplaced := own.keys() & UNSWEEPABLE:
                raise InputError(f"{min(misplaced)} is the same for all methods, and cannot stand in [for.{method}]")
        for location in (request.get("out"), request.get("data_dir"), *request.get("data")):
            if re.search(r"[\x00-\x1f]", location):
                raise InputError(f"a backslash in {location!r} was read as an escape: put the path in 'single quotes'")
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return request


def _declared_by(named: Request) -> dict[str, Setting]:
    """Two classes of one name could not be told apart in a key."""
    owners = [(name, settings_of(name)) for method in named.methods for name in parts_of(method)]
    owners.append((named.get("model"), model_settings(named.get("model"))))
    sections = {key.partition(".")[0]: "cl_jax" for key in GENERAL}
    for name, own in sorted(owners, key=lambda owner: is_code(owner[0])):
        for section in {key.partition(".")[0] for key in own}:
            if sections.setdefault(section, name) != name and is_code(name):
                raise InputError(f"{name} and {sections[section]} both have settings under '{section}': rename yours")
    return {key: setting for _, own in owners for key, setting in own.items()}


def _names(value: str | tuple[str, ...]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value


def _key(typed: str) -> str:
    return FILE_NAMES.get(normal_name(typed), normal_name(typed))


def _is_foreign(key: str) -> bool:
    return "." in key and not any(other.startswith(_key(key).partition(".")[0] + ".") for other in GENERAL)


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
