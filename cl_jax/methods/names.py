"""This module turns a method's name and settings into its objects, and back."""

import dataclasses
import inspect
import re
from collections.abc import Collection, Iterable, Mapping
from types import ModuleType
from typing import Any

from cl_jax import methods
from cl_jax.config.code import imported, is_code, parameter_settings
from cl_jax.config.setting import Setting, Settings, declared_settings, normal_name
from cl_jax.core.composition import Combination
from cl_jax.core.strategy import Strategy, Variant
from cl_jax.errors import InputError, unknown


@dataclasses.dataclass(frozen=True)
class Entry:
    """An entry says which class, variant and settings one name stands for."""

    kind: type[Strategy]
    variant: Variant
    fields: dict[str, Setting]  # The keys are the fields' names.

    @property
    def settings(self) -> dict[str, Setting]:
        return {declared.key: declared for declared in self.fields.values()}

    def build(self, settings: Mapping[str, Any]) -> Strategy:
        return self.kind(**{name: settings[own.key] for name, own in self.fields.items()}, **self.variant.fields)

    def describes(self, strategy: Strategy) -> bool:
        """Return whether the name and some settings could have made this object."""
        fields: Any = dataclasses.fields(self.kind)  # type: ignore[arg-type]
        others = {field.name: field.default for field in fields if field.name not in self.fields}
        wanted = {**others, **self.variant.fields}
        return type(strategy) is self.kind and all(getattr(strategy, name) == wanted[name] for name in wanted)


def _summary(kind: type) -> str:
    """Return the docstring's first line. A dataclass without one gets its signature, which is no summary."""
    line = inspect.cleandoc(kind.__doc__ or "").partition("\n")[0]
    return "" if line.startswith(f"{kind.__name__}(") else line.removesuffix(".")


def entries_of(registry: ModuleType) -> dict[str, Entry]:
    return {
        name: Entry(kind, variant, declared_settings(kind))
        for kind in vars(registry).values()
        if isinstance(kind, type) and issubclass(kind, Strategy)
        for name, variant in (kind.variants or {kind.name: Variant(_summary(kind))}).items()
    }


BUILT_IN = entries_of(methods)
METHOD_SETTINGS = {key: declared for entry in BUILT_IN.values() for key, declared in entry.settings.items()}
# An underscore may join any two names. These are the pairs that the literature uses, and that `list` shows.
PAIRS = [f"{stem}_{name}" for stem in ("ewc", "si") for name, entry in BUILT_IN.items() if entry.kind.needs_sites]
NAMES = ["sgd", *BUILT_IN, *PAIRS]


def entry_of(name: str) -> Entry:
    """Return the entry for a name. This imports a user's class, so pass only a name that the command gave."""
    if not is_code(name):
        return BUILT_IN[name]
    kind = imported(name)
    if not (isinstance(kind, type) and issubclass(kind, Strategy) and hasattr(kind, "name")):
        raise InputError(f"{name} is not a subclass of cl_jax.Strategy")
    plain = {key.partition(".")[2]: own for key, own in parameter_settings(kind, kind.name).items()}
    return Entry(kind, Variant(_summary(kind)), plain | declared_settings(kind))


def method_name(typed: str) -> str:
    names = re.sub(r"\s", "", typed).split("+")
    return "+".join(name if is_code(name) else normal_name(name) for name in names)


def parts_of(method: str) -> tuple[str, ...]:
    """Return `("ewc", "xda")` for each of `ewc_xda`, `ewc+xda` and `xda+ewc`. It imports nothing."""
    names = method.split("+")
    built_in = [part for name in names if not is_code(name) for part in _built_in_parts(name)]
    return (*sorted(built_in, key=list(BUILT_IN).index), *sorted(filter(is_code, names)))


def method_settings(method: str) -> dict[str, Setting]:
    return {key: declared for name in parts_of(method) for key, declared in entry_of(name).settings.items()}


def build_method(name: str, settings: Mapping[str, Any], own: Iterable[Strategy] = ()) -> Combination:
    return Combination((*(entry_of(part).build(settings) for part in parts_of(name)), *own))


def as_name(
    method: Any, strategies: Iterable[Any] = (), known: Collection[tuple[str, Entry]] = BUILT_IN.items()
) -> tuple[str, Settings, tuple[Strategy, ...]]:
    """Return what a caller's objects are as a name, the settings that were given to them, and the objects of their own.

    A built-in object so means exactly what its name means, with the same defaults for what was not given.
    """
    names, settings, own = list[str](), dict[str, Any](), []
    for part in method if isinstance(method, list | tuple) else [method]:
        if isinstance(part, str):
            names.append(method_name(part))
        elif found := next((own for own in known if own[1].describes(part)), None):
            given = {field: own for field, own in found[1].fields.items() if field in vars(part)["_given"]}
            names.append(found[0])
            settings |= {declared.key: getattr(part, field) for field, declared in given.items()}
        else:
            own.append(part)
    for part in (*own, *strategies):
        if not isinstance(part, Strategy):
            hint = f"write {part.__name__}()" if isinstance(part, type) else f"not {part!r}"
            raise InputError(f"a method is a name, or one of the instances of cl_jax.Strategy: {hint}")
    return "+".join(names) or "sgd", settings, (*own, *strategies)


def merged_settings(of_objects: Settings, given: Mapping[str, Any] | None) -> Settings:
    for key in of_objects.keys() & (given or {}).keys():
        raise InputError(f"{key} is set twice: on the method, and in settings")
    return {**of_objects, **(given or {})}


def _built_in_parts(name: str) -> tuple[str, ...]:
    if name == "sgd" or name in BUILT_IN:
        return (name,) if name in BUILT_IN else ()
    for first in BUILT_IN:
        if name.startswith(f"{first}_") and name.removeprefix(f"{first}_") in BUILT_IN:
            return first, name.removeprefix(f"{first}_")
    raise unknown("method", name, NAMES)
