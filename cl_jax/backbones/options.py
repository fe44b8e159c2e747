"""Refusing, by name, an option in a model's files that would change its features and that cl_jax lacks."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from cl_jax.errors import InputError


def unsupported(file: str, option: str, value: Any, supported: Collection[Any] = ()) -> InputError:
    hint = f" (it supports {', '.join(map(json.dumps, supported))})" if any(supported) else ""
    return InputError(
        f"the backbone's {file} sets {option} to {json.dumps(value)}, which cl_jax does not support{hint}"
    )


def check_options(file: str, options: Mapping[str, Any], supported: Mapping[str, Collection[Any]]) -> None:
    """Refuse the first option whose value is not supported. One that is left out, null or empty always passes."""
    for option, values in supported.items():
        if options.get(option) not in (None, {}, [], *values):
            raise unsupported(file, option, options[option], values)


def with_defaults(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the options that are left out or null."""
    return {**defaults, **{option: value for option, value in options.items() if value is not None}}
