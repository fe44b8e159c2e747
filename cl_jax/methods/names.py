"""The names of methods: from a name and its settings to the objects, and back."""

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
    """The class, variant and settings that one name stands for."""

    kind: type[Strategy]
    variant: Variant
    fields: dict[str, Setting]  # The keys are the fields' names.

    @property
    def settings(self) -> dict[str, Setting]:
        """The settings by their keys, such as `ewc.strength`."""
        return {declared.key: declared for declared in self.fields.values()}

    @property
    def title(self) -> str:
        return self.variant.title or self.kind.title or self.kind.__name__

    def build(self, settings: Mapping[str, Any]) -> Strategy:
        values = {name: settings[declared.key] for name, declared in self.fields.items()}
        return self.kind(**values, **self.variant.fields)

    def describes(self, strategy: Strategy) -> bool:
        """Return whether the name and some settings could have made this object."""
        if type(strategy) is not self.kind:
            return False
        fields: Any = dataclasses.fields(self.kind)  # type: ignore[arg-type]
        fixed = {field.name: field.default for field in fields if field.name not in self.fields}
        fixed.update(self.variant.fields)
        return all(getattr(strategy, name) == value for name, value in fixed.items())

    def given_settings(self, strategy: Strategy) -> Settings:
        """Return the settings that were passed when the object was made, by their keys."""
        given = vars(strategy)["_given"]
        return {declared.key: getattr(strategy, name) for name, declared in self.fields.items() if name in given}


def _summary(kind: type) -> str:
    """Return the docstring's first line. A dataclass without one gets its signature, which is no summary."""
    line = inspect.cleandoc(kind.__doc__ or "").partition("\n")[0]
    return "" if line.startswith(f"{kind.__name__}(") else line.removesuffix(".")


def _is_strategy_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Strategy)


def entries_of(registry: ModuleType) -> dict[str, Entry]:
    """Return the entries of the methods that a module imports, by name and in the order of its lines."""
    entries = {}
    for kind in filter(_is_strategy_class, vars(registry).values()):
        variants = kind.variants or {kind.name: Variant(_summary(kind))}
        for name, variant in variants.items():
            entries[name] = Entry(kind, variant, declared_settings(kind))
    return entries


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
    if not _is_strategy_class(kind) or not hasattr(kind, "name"):
        raise InputError(f"{name} is not a subclass of cl_jax.Strategy")
    # A user's class may have plain fields, which become settings too.
    plain_fields = {key.partition(".")[2]: field for key, field in parameter_settings(kind, kind.name).items()}
    return Entry(kind, Variant(_summary(kind)), plain_fields | declared_settings(kind))


def method_name(typed: str) -> str:
    """Return a method's name as it is stored: without spaces, and in lower case unless it names a user's class."""
    names = re.sub(r"\s", "", typed).split("+")
    return "+".join(name if is_code(name) else normal_name(name) for name in names)


def parts_of(method: str) -> tuple[str, ...]:
    """Return the names of a method's parts in the order in which they run, without importing a user's code.

    Examples:
        >>> parts_of("ewc_xda"), parts_of("xda+ewc")
        (('ewc', 'xda'), ('ewc', 'xda'))
    """
    built_in: list[str] = []
    user_classes = []
    for name in method.split("+"):
        if is_code(name):
            user_classes.append(name)
        else:
            built_in.extend(_built_in_parts(name))
    return (*sorted(built_in, key=list(BUILT_IN).index), *sorted(user_classes))


def method_title(method: str) -> str:
    """Return what papers call a method. A name that is not built in stays as it is.

    Examples:
        >>> method_title("ewc_xda"), method_title("imm_mode+mine")
        ('EWC + XdA', 'Mode-IMM + mine')
    """
    titles = []
    for name in method.split("+"):
        try:
            titles += [BUILT_IN[part].title for part in _built_in_parts(name)] or ["SGD"]
        except InputError:
            titles.append(name.rpartition(":")[2])
    return " + ".join(titles)


def method_settings(method: str) -> dict[str, Setting]:
    """Return the settings of all of a method's parts, by their keys."""
    settings: dict[str, Setting] = {}
    for name in parts_of(method):
        settings |= entry_of(name).settings
    return settings


def build_method(name: str, settings: Mapping[str, Any], user_parts: Iterable[Strategy] = ()) -> Combination:
    """Return the combination of the named parts, followed by any that a user made."""
    named_parts = [entry_of(part).build(settings) for part in parts_of(name)]
    return Combination((*named_parts, *user_parts))


def as_name(
    method: Any, strategies: Iterable[Any] = (), known: Collection[tuple[str, Entry]] = BUILT_IN.items()
) -> tuple[str, Settings, tuple[Strategy, ...]]:
    """Split a caller's method into a name, the settings given to its built-in objects, and the user's own objects.

    A built-in object thus means exactly what its name means, with the same defaults for what was not given.
    """
    parts = method if isinstance(method, list | tuple) else [method]
    names = []
    settings: dict[str, Any] = {}
    user_parts = []
    for part in parts:
        if isinstance(part, str):
            names.append(method_name(part))
        elif matches := [(name, entry) for name, entry in known if entry.describes(part)]:
            name, entry = matches[0]
            names.append(name)
            settings |= entry.given_settings(part)
        else:
            user_parts.append(part)
    user_parts.extend(strategies)
    for part in user_parts:
        if not isinstance(part, Strategy):
            hint = f"write {part.__name__}()" if isinstance(part, type) else f"not {part!r}"
            raise InputError(f"a method is a name, or one of the instances of cl_jax.Strategy: {hint}")
    return "+".join(names) or "sgd", settings, tuple(user_parts)


def merged_settings(of_objects: Settings, given: Mapping[str, Any] | None) -> Settings:
    """Join the settings of a method's objects with those `given` beside them, and refuse any that both have."""
    given = given or {}
    for key in of_objects:
        if key in given:
            raise InputError(f"{key} is set twice: on the method, and in settings")
    return {**of_objects, **given}


def _built_in_parts(name: str) -> tuple[str, ...]:
    """Return the parts of one name: none for `sgd`, and two for a pair such as `ewc_xda`."""
    if name == "sgd":
        return ()
    if name in BUILT_IN:
        return (name,)
    for first in BUILT_IN:
        second = name.removeprefix(f"{first}_")
        if second in BUILT_IN:
            return first, second
    raise unknown("method", name, NAMES)
