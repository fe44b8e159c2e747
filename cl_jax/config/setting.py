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

InputKind = Literal["a table", "texts", "images that a backbone reads", "arrays or images", "a benchmark"]

SHARE = "[0, 1)"
POSITIVE = "(0, 1e30]"
COUNT = "[1, 1e9]"
AT_LEAST_ZERO = "[0, 1e30]"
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
    """One setting, with all that the program knows about it.

    Attributes:
        by_model: other defaults, by `model.kind`.
        annotation: its type. Without one, the default's type is taken.
        key: its dotted key, where that does not follow from the field's name.
        required: whether it has no default.
        or_names: whether names joined by commas may stand in place of a choice.
        names_columns: whether it takes one column or several, which `column_names` gives back.
        names_code: whether it may name the user's code, as `module:Name`.
        affects: the kinds of input on which it has an effect. By default these are all.
        may_change: whether a later command on the same folder may give another value.
        per_method: whether each method of an experiment may have its own value, or sweep several.
        per_task: whether each task of a language model may have its own value.
        per_source: whether each source of a classifier may have its own value.
        saves_memory: whether a task that did not fit may start again with another value.
        for_classifier: whether a classifier takes it as a setting, and stores it.
        needs_experiment: whether a value asks for an experiment, where the command would otherwise make a classifier.
        only_experiment: whether a command that makes a classifier refuses it, because it would have no effect.
        in_protocol: whether runs that differ in it are reported apart. The data's fingerprints stand in for some.
    """

    default: Any
    help: str
    allowed: str | tuple[str, ...] = ""
    by_model: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    annotation: Any = None
    key: str = ""
    required: bool = False
    or_names: bool = False
    names_columns: bool = False
    names_code: bool = False
    affects: tuple[InputKind, ...] = get_args(InputKind)
    may_change: bool = False
    per_method: bool = False
    per_task: bool = False
    per_source: bool = False
    saves_memory: bool = False
    for_classifier: bool = False
    needs_experiment: bool = False
    only_experiment: bool = False
    in_protocol: bool = True

    @property
    def is_list(self) -> bool:
        return isinstance(self.default, tuple)

    @cached_property
    def choices(self) -> tuple[str, ...]:
        if get_origin(self._item_type) is Literal:
            return get_args(self._item_type)
        return self.allowed if isinstance(self.allowed, tuple) else ()

    def default_for(self, model_kind: str) -> Any:
        """Return the default with this kind of model, or refuse a setting that has none."""
        if self.required:
            raise InputError(f"{self.key} has no default: set it, as in --set {self.key}=VALUE")
        return self.by_model.get(model_kind, self.default)

    def candidates(self, key: str, value: Any) -> list[Any]:
        """Return the one value that was given, or the several of a sweep."""
        values = _as_list(value)
        words = [str(item) for item in values]
        joined = ",".join(words)
        has_inner_lists = any(isinstance(item, list | tuple) for item in values)
        if self.or_names and "," in joined and not set(words) <= set(self.choices):
            values = [joined]
        elif (self.is_list or self.names_columns) and not has_inner_lists:
            values = [values]
        if not values:
            raise InputError(f"{key} needs a value")
        return list(dict.fromkeys(self.parse(key, item) for item in values))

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
    def _item_type(self) -> Any:
        """The type of the value, or of a list's items."""
        if not self.is_list:
            return self.annotation or type(self.default)
        if item_types := get_args(self.annotation):
            return item_types[0]
        return type(self.default[0]) if self.default else float

    def _parse_item(self, key: str, value: Any) -> Any:
        try:
            return _adapter(self._item_type, self.choices or self.allowed).validate_python(value)
        except ValidationError as error:
            if self.choices and isinstance(value, str):
                raise unknown(key, value, self.choices) from error
            interval = self.allowed or ANY_NUMBER
            wanted = {bool: "true or false", int: f"a whole number in {interval}", float: f"a number in {interval}"}
            raise InputError(f"{key} must be {wanted.get(self._item_type, 'text')}, not '{value}'") from error


@dataclass_transform(frozen_default=True)
class Section:
    """A group of settings. A subclass becomes a frozen dataclass, whose values are checked when it is made."""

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
            value = getattr(self, name)
            if not hasattr(value, "aval"):  # A JAX array may be traced, and cannot be checked.
                object.__setattr__(self, name, declared.parse(declared.key, value))


def declared_settings(section: Any) -> dict[str, Setting]:
    """Return the settings of a `Section` by their fields' names, each with its key and its annotation."""
    return _declared_settings(section)


@cache
def _declared_settings(section: Any) -> dict[str, Setting]:
    hints = get_type_hints(section)
    settings = {}
    for field in dataclasses.fields(section):
        if declared := field.metadata.get("setting"):
            key = declared.key or f"{section.name}.{field.name}".lstrip(".")
            settings[field.name] = dataclasses.replace(declared, key=key, annotation=hints[field.name])
    return settings


def settings_by_key(*sections: Any) -> dict[str, Setting]:
    """Return the settings of these sections by their dotted keys."""
    return {declared.key: declared for section in sections for declared in declared_settings(section).values()}


def column_names(text: str) -> list[str]:
    """Return the columns that the value of a setting such as `text` names."""
    return [name for name in text.split(COLUMN_SEPARATOR) if name]


def normal_name(name: str) -> str:
    """Return a name in the one spelling in which it is compared: lower case, with underscores."""
    return name.strip().lower().replace("-", "_")


@cache
def _adapter(kind: Any, allowed: str | tuple[str, ...]) -> TypeAdapter[Any]:
    """Return what converts a value to this type, and checks it against an interval or the choices."""
    annotation: Any = kind
    if isinstance(allowed, tuple):
        annotation = Annotated[Literal[allowed], BeforeValidator(lambda value: normal_name(str(value)))]
    elif kind is str:
        annotation = Annotated[str, BeforeValidator(lambda x: os.fspath(x) if isinstance(x, os.PathLike) else x)]
    elif kind in (int, float):
        interval = allowed or ANY_NUMBER
        low, high = (kind(float(bound)) for bound in interval[1:-1].split(","))
        lower_bound = "ge" if interval.startswith("[") else "gt"
        upper_bound = "le" if interval.endswith("]") else "lt"
        bounds: Any = {lower_bound: low, upper_bound: high}
        annotation = Annotated[kind, Field(**bounds), BeforeValidator(_number)]
    return TypeAdapter(annotation)


def _number(value: Any) -> Any:
    """Read a number. Pydantic alone would take `True` for 1, and would refuse `1e3` as a whole number."""
    if isinstance(value, bool):
        raise ValueError("a truth value is no number")
    with suppress(TypeError, OverflowError):
        return float(value)
    return value


def _as_list(value: Any) -> list[Any]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(value) if isinstance(value, list | tuple | range) else [value]
