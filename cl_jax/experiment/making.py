"""Making a request from flags and a settings file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cl_jax.config.code import is_code, model_settings
from cl_jax.config.parsing import CODE_FLAGS, Choices, parse_choices
from cl_jax.config.schema import GENERAL
from cl_jax.config.setting import Setting, normal_name
from cl_jax.errors import InputError
from cl_jax.experiment.conflicts import check_request
from cl_jax.experiment.request import KNOWN, Request
from cl_jax.experiment.settings_file import read_settings_file
from cl_jax.methods.names import entry_of, parts_of


def make_request(given: Mapping[str, Any], file: Path | None = None) -> Request:
    """What is `given` wins over the file, and only that may name code."""
    code = {
        key: value for key, value in given.items() if normal_name(key) in CODE_FLAGS and not isinstance(value, Mapping)
    }
    known = {**KNOWN, **_declared_by(Request(parse_choices(code, GENERAL), {}))}
    flags = parse_choices(given, known)
    if "data" in flags and "benchmark" in flags:
        raise InputError("give either --benchmark or --data, not both")
    stored = read_settings_file(file, known) if file else Request({}, {})
    for flag in (flag for flag in CODE_FLAGS if flag in stored.common and flag not in flags):
        (value,) = stored.common[flag]
        if names := " ".join(filter(is_code, [value] if isinstance(value, str) else value)):
            raise InputError(f"{file} names the code {names}, which no file may import: repeat it after --{flag}")
    replaced = {*flags, *(["data", "benchmark"] if flags.keys() & {"data", "benchmark"} else [])}
    if "data" in flags and len(flags["data"][0]) > 1:
        replaced.add("tasks")

    def surviving(choices: Choices) -> Choices:
        return {key: values for key, values in choices.items() if key not in replaced}

    request = Request(surviving(stored.common) | flags, {m: surviving(c) for m, c in stored.by_method.items()})
    check_request(request, flags)
    return request


def _declared_by(named: Request) -> dict[str, Setting]:
    """Return the settings of the code that is named. Two classes of one name could not be told apart in a key."""
    owners = [(name, entry_of(name).settings) for method in named.methods for name in parts_of(method)]
    owners.append((named.config.model.code, model_settings(named.config.model.code)))
    sections = {key.partition(".")[0]: "cl_jax" for key in GENERAL}
    for name, own in sorted(owners, key=lambda owner: is_code(owner[0])):
        for section in {key.partition(".")[0] for key in own}:
            if sections.setdefault(section, name) != name and is_code(name):
                raise InputError(f"{name} and {sections[section]} both have settings under '{section}': rename yours")
    return {key: setting for _, own in owners for key, setting in own.items()}
