"""What a method declares about itself: its names, settings and charts. Reading them needs no JAX."""

import dataclasses
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar, Literal, NamedTuple, dataclass_transform

from cl_jax.settings.setting import Setting


def setting(default: Any, help: str, allowed: str | tuple[str, ...] = "", **options: Any) -> Any:
    """Declares a strategy's field as a setting, which is checked, listed and swept like ours.

    The field is passed by keyword, and its key is the strategy's `name`, a dot, and the field's.

    Args:
        default: a bool, int, float or str, or a tuple of them. Its type is the setting's.
        help: one line for `cl-jax list`.
        allowed: an interval such as `"[0, 1)"`, or the choices of a text.
        **options: `item`, the type of a tuple's entries.

    Returns:
        The value to assign to the field.
    """
    return Setting(default, help, allowed, **options)


class Offer(NamedTuple):
    """One name under which a strategy can be chosen."""

    name: str
    summary: str
    fixed: Mapping[str, Any] = MappingProxyType({})  # fields that the name decides
    tuned_as: tuple[str, ...] = ()  # names that train alike, whose tuned settings it takes


class Chart(NamedTuple):
    """A figure of the report. Results store it under these names."""

    name: str
    kind: Literal["history", "histograms", "layers", "matrix", "maps"]
    values: dict[str, str]  # a key of the diagnostics or the history -> its label
    caption: str


@dataclass_transform(frozen_default=True)
class Declared:
    """Subclasses become frozen dataclasses. An `abstract` one lends them no name."""

    name: ClassVar[str]
    summary: ClassVar[str] = ""
    offers: ClassVar[tuple[Offer, ...]] = ()  # in place of its `name` and `summary`
    affix: ClassVar[Literal["", "stem", "suffix"]] = ""  # each `stem_suffix` is short for `stem+suffix`
    charts: ClassVar[tuple[Chart, ...]] = ()

    def __init_subclass__(cls, abstract: bool = False) -> None:
        if not abstract:
            cls.name = getattr(cls, "name", cls.__name__.lower())
        for name, value in list(vars(cls).items()):
            if isinstance(value, Setting):
                setattr(cls, name, dataclasses.field(default=value.default, kw_only=True, metadata={"setting": value}))
        dataclasses.dataclass(frozen=True)(cls)
