"""Users' code, named as `module:Name`. Only a command may name it, so that no file or run ever causes an import."""

import inspect
import pkgutil
import re
from typing import Any

from cl_jax.config.setting import Setting
from cl_jax.errors import InputError

KINDS = {"bool": bool, "int": int, "float": float, "str": str}
FLAX_ARGUMENTS = ("parent", "name", "rngs")


def is_code(name: str) -> bool:
    return ":" in name


def imported(name: str) -> Any:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", name):
        raise InputError(f"'{name}' must be written module:Name, as in my_package.methods:MAS")
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:  # A user's module may raise anything.
        raise InputError(f"cannot import {name}: {type(error).__name__}: {error}") from error


def parameters(maker: Any) -> dict[str, inspect.Parameter]:
    """Return a function's or a class's parameters. NNX's metaclass hides the latter from `signature`."""
    if inspect.isclass(maker):
        return dict(list(inspect.signature(maker.__init__).parameters.items())[1:])
    return dict(inspect.signature(maker).parameters)


def parameter_settings(constructor: Any, section: str) -> dict[str, Setting]:
    """Return a setting for each parameter that is a bool, int, float or str, or a tuple of them."""
    settings = {}
    for name, parameter in parameters(constructor).items():
        if name in FLAX_ARGUMENTS or parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        required, written = parameter.default is parameter.empty, inspect.formatannotation(parameter.annotation)
        default = tuple(parameter.default) if isinstance(parameter.default, list) else parameter.default
        typed = re.fullmatch(rf"'?(?:[\w.]*(tuple|Tuple|Sequence)\[)?({'|'.join(KINDS)})(?:, \.\.\.)?\]?'?", written)
        if typed and default is not None:
            many, kind = bool(typed[1]), KINDS[typed[2]]
        else:
            many = isinstance(default, tuple)
            kind = type(default[0] if many and default else default)
        if kind in KINDS.values():
            value = (() if required else default) if many else kind() if required else kind(default)
            key, annotation = f"{section}.{name}", tuple[kind, ...] if many else kind  # type: ignore[valid-type]
            settings[key] = Setting(value, "", annotation=annotation, key=key, required=required)
        elif required:
            raise InputError(f"{section}.{name} needs a default, since a setting can only be a number, truth or text")
    return settings


def makes_model(named: Any) -> bool:
    return inspect.isclass(named) or inspect.isfunction(named)


def model_settings(name: str) -> dict[str, Setting]:
    """Return the settings of the class or function that makes the model, under its name. A module has none."""
    if not name or not makes_model(maker := imported(name)):
        return {}
    return parameter_settings(maker, maker.__name__.lower())
