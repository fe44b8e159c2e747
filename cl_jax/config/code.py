"""Users' code, named as `module:Name`. Only a command may name it, so that no file or run ever causes an import."""

import inspect
import pkgutil
import re
from typing import Any

from cl_jax.config.setting import Setting
from cl_jax.errors import InputError

TYPES = {"bool": bool, "int": int, "float": float, "str": str}
# An annotation is read as text, such as `int` or `Sequence[float]`, because a module may postpone its annotations.
ANNOTATION = r"'?(?:[\w.]*(?P<list>tuple|Tuple|Sequence)\[)?(?P<item>bool|int|float|str)(?:, \.\.\.)?\]?'?"
FLAX_ARGUMENTS = ("parent", "name", "rngs")


def is_code(name: str) -> bool:
    return ":" in name


def imported(name: str) -> Any:
    """Import and return what `module:Name` names."""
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
        key = f"{section}.{name}"
        if declared := _setting_of(parameter, key):
            settings[key] = declared
        elif parameter.default is parameter.empty:
            raise InputError(f"{key} needs a default, since a setting can only be a number, truth or text")
    return settings


def _setting_of(parameter: inspect.Parameter, key: str) -> Setting | None:
    """Return the setting for a parameter, or None if no setting has its type."""
    required = parameter.default is parameter.empty
    default = tuple(parameter.default) if isinstance(parameter.default, list) else parameter.default
    item_type, is_list = _type_of(parameter.annotation, default)
    if item_type not in TYPES.values():
        return None
    if is_list:
        annotation = tuple[item_type, ...]  # type: ignore[valid-type]
        return Setting(() if required else default, "", annotation=annotation, key=key, required=required)
    value = item_type() if required else item_type(default)
    return Setting(value, "", annotation=item_type, key=key, required=required)


def _type_of(annotation: Any, default: Any) -> tuple[type, bool]:
    """Return the type of a parameter or of its items, and whether it is a list. The annotation comes first."""
    annotated = re.fullmatch(ANNOTATION, inspect.formatannotation(annotation))
    if annotated and default is not None:
        return TYPES[annotated["item"]], bool(annotated["list"])
    if isinstance(default, tuple) and default:
        return type(default[0]), True
    return type(default), False


def makes_model(named: Any) -> bool:
    """Return whether this must be called to get the model, as opposed to being the model."""
    return inspect.isclass(named) or inspect.isfunction(named)


def model_settings(name: str) -> dict[str, Setting]:
    """Return the settings of the class or function that makes the model, under its name. A module has none."""
    if not name:
        return {}
    maker = imported(name)
    return parameter_settings(maker, maker.__name__.lower()) if makes_model(maker) else {}
