"""A setting is a typed field with a default, a help text and a range. Pydantic checks and converts its values."""

import dataclasses
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, cached_property
from typing import Annotated, Any, ClassVar, Literal, dataclass_transform, get_args, get_origin, get_type_hints

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from cl_jax.errors import InputError, unknown

Settings = dict[str, Any]  # The keys are dotted, as `--set` takes them.

SHARE, POSITIVE, COUNT, AT_LEAST_ZERO = "[0, 1)", "(0, 1e30]", "[1, 1e9]", "[0, 1e30]"
ANY_NUMBER = "[-1e30, 1e30]"
COLUMN_SEPARATOR = "\n"  # A header may hold a comma, but the readers leave no line break in it.


def setting(default: Any, help: str, allowed: str | tuple[str, ...] = "", **options: Any) -> Any:
    """Declare a field as a setting, which is then checked, listed and swept.

    The field's annotation is its type: `bool`, `int`, `float`, `str`, a `Literal`, or a tuple of one of them. It is
    passed by keyword, and its key is the method's `name`, a dot, and the field's name.

    Args:
        default: the value where none is given.
        help: one line for `cl-jax list`.
        allowed: an interval such as `"[0, 1)"`, or the choices of a text.
        **options: `by_model` maps a `model.kind` to another default.

    Returns:
        The value to assign to the field.

    Examples:
        >>> import cl_jax
        >>> class Decay(cl_jax.Strategy):
        ...     rate: float = cl_jax.setting(0.1, "how fast the weights shrink", "[0, 1)")
        >>> Decay(rate=2)
        Traceback (most recent call last):
        cl_jax.errors.InputError: decay.rate must be a number in [0, 1), not '2'
    """
    return Setting(default, help, allowed, **options)


@dataclasses.dataclass(frozen=True)
class Setting:
    default: Any
    help: str
    allowed: str | tuple[str, ...] = ""
    by_model: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    annotation: Any = None  # Without one, the default's type is taken.
    key: str = ""  # It is needed only where the key does not follow from the field's name.
    required: bool = False
    or_names: bool = False  # Whether names joined by commas may stand in place of a choice.
    names_columns: bool = False  # Whether it takes one column or several, which `column_names` gives back.
    may_change: bool = False  # Whether a later command on the same folder may give another value.
    per_task: bool = False  # Whether each task may have a value of its own.
    saves_memory: bool = False  # Whether a task that did not fit may start again with another value.

    @property
    def is_list(self) -> bool:
        return isinstance(self.default, tuple)

    @cached_property
    def choices(self) -> tuple[str, ...]:
        if get_origin(self._item) is Literal:
            return get_args(self._item)
        return self.allowed if isinstance(self.allowed, tuple) else ()

    def default_for(self, model_kind: str) -> Any:
        if self.required:
            raise InputError(f"{self.key} has no default: set it, as in --set {self.key}=VALUE")
        return self.by_model.get(model_kind, self.default)

    def candidates(self, key: str, value: Any) -> list[Any]:
        """Return the one value that was given, or the several of a sweep."""
        values = _as_list(value)
        if self.or_names and "," in ",".join(map(str, values)) and not {*map(str, values)} <= {*self.choices}:
            values = [",".join(map(str, values))]
        elif (self.is_list or self.names_columns) and not any(isinstance(one, list | tuple) for one in values):
            values = [values]
        if not values:
            raise InputError(f"{key} needs a value")
        return list(dict.fromkeys(self.parse(key, one) for one in values))

    def parse(self, key: str, value: Any) -> Any:
        """Return one value in the setting's type, or raise an error that names the key."""
        if self.or_names and "," in str(value):
            return ",".join(name.strip() for name in value.split(",") if name.strip())
        if self.names_columns:
            names = [self._parse_item(key, name) for name in _as_list(value)]
            return COLUMN_SEPARATOR.join(dict.fromkeys(names))
        if self.is_list:
            return tuple(self._parse_item(key, item) for item in _as_list(value))
        return self._parse_item(key, value)

    @cached_property
    def _item(self) -> Any:
        """The type of the value, or of a list's items."""
        if self.is_list:
            return (*get_args(self.annotation), type((*self.default, 0.0)[0]))[0]
        return self.annotation or type(self.default)

    def _parse_item(self, key: str, value: Any) -> Any:
        try:
            return _adapter(self._item, self.choices or self.allowed).validate_python(value)
        except ValidationError as error:
            if self.choices and isinstance(value, str):
                raise unknown(key, value, self.choices) from error
            interval = self.allowed or ANY_NUMBER
            wanted = {bool: "true or false", int: f"a whole number in {interval}", float: f"a number in {interval}"}
            raise InputError(f"{key} must be {wanted.get(self._item, 'text')}, not '{value}'") from error


@dataclass_transform(frozen_default=True)
class Section:
    """A subclass becomes a frozen dataclass, whose settings are checked when it is made."""

    name: ClassVar[str]  # The keys begin with it. By default it is the class's name in lower case.

    def __init_subclass__(cls, abstract: bool = False) -> None:
        if not abstract:
            cls.name = getattr(cls, "name", cls.__name__.lower())
        for name, value in list(vars(cls).items()):
            if isinstance(value, Setting):
                setattr(cls, name, dataclasses.field(default=value.default, kw_only=True, metadata={"setting": value}))
        dataclasses.dataclass(frozen=True)(cls)

    def __post_init__(self) -> None:
        for name, declared in declared_settings(type(self)).items():
            if not hasattr(value := getattr(self, name), "aval"):  # A JAX array may be traced, and cannot be checked.
                object.__setattr__(self, name, declared.parse(declared.key, value))


def declared_settings(section: Any) -> dict[str, Setting]:
    """Return the settings of a `Section` by their fields' names, each with its key and its annotation."""
    return _declared_settings(section)


@cache
def _declared_settings(section: Any) -> dict[str, Setting]:
    hints, settings = get_type_hints(section), {}
    for field in dataclasses.fields(section):
        if declared := field.metadata.get("setting"):
            key = declared.key or f"{section.name}.{field.name}".lstrip(".")
            settings[field.name] = dataclasses.replace(declared, key=key, annotation=hints[field.name])
    return settings


def settings_by_key(*sections: Any) -> dict[str, Setting]:
    return {declared.key: declared for section in sections for declared in declared_settings(section).values()}


def column_names(text: str) -> list[str]:
    """Return the columns that the value of a setting such as `text` names."""
    return [name for name in text.split(COLUMN_SEPARATOR) if name]


def normal_name(name: str) -> str:
    return name.strip().lower().replace("-", "_")


@cache
def _adapter(kind: Any, allowed: str | tuple[str, ...]) -> TypeAdapter[Any]:
    annotation: Any = kind
    if isinstance(allowed, tuple):
        annotation = Annotated[Literal[allowed], BeforeValidator(lambda value: normal_name(str(value)))]
    elif kind is str:
        annotation = Annotated[str, BeforeValidator(lambda x: os.fspath(x) if isinstance(x, os.PathLike) else x)]
    elif kind in (int, float):
        interval = allowed or ANY_NUMBER
        low, high = (kind(float(bound)) for bound in interval[1:-1].split(","))
        bounds: Any = {"ge" if interval[0] == "[" else "gt": low, "le" if interval[-1] == "]" else "lt": high}
        annotation = Annotated[kind, Field(**bounds), BeforeValidator(_number)]
    return TypeAdapter(annotation)


def _number(value: Any) -> Any:
    """Pydantic would take `True` for 1, and would refuse `1e3` as a whole number."""
    if isinstance(value, bool):
        raise ValueError("a truth value is no number")
    with suppress(TypeError, OverflowError):
        return float(value)
    return value


def _as_list(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple | range) else [value]
