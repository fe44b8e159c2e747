"""One setting: its type, its range, and how to read a value for it."""

import math
import os
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from cl_jax.errors import InputError, unknown

Settings = dict[str, Any]  # flat, with dotted keys

SHARE, POSITIVE, COUNT, AT_LEAST_ZERO = "[0, 1)", "(0, 1e30]", "[1, 1e9]", "[0, 1e30]"


@dataclass(frozen=True)
class Setting:
    default: Any  # its type is the setting's; a tuple makes it a list
    help: str
    allowed: str | tuple[str, ...] = ""  # an interval such as "[0, 1)", or the choices
    item: type | None = None  # the type of a list's items
    before: Any = None  # for a setting added after the first release: what the runs stored without it did
    or_names: bool = False  # in place of a choice, it takes names joined by commas
    required: bool = False  # then the default only gives the type
    section: str = ""  # of a strategy's setting, where that is not the strategy's name
    on_model: Settings = field(default_factory=dict, compare=False)  # other defaults, by `model.kind`

    def candidates(self, key: str, value: Any) -> list[Any]:
        """The one value that was given, or the several of a sweep."""
        values = _as_list(value)
        if (
            self.or_names
            and "," in (names := ",".join(map(str, values)))
            and not {*map(str, values)} <= {*self.allowed}
        ):
            return [",".join(name.strip() for name in names.split(",") if name.strip())]
        if self.item is None and not isinstance(self.default, tuple):
            parsed = [self._parse(key, one, type(self.default)) for one in values]
        else:
            lists = values if any(isinstance(one, list | tuple) for one in values) else [values]
            kind = self.item or type((*self.default, 0.0)[0])
            parsed = [tuple(self._parse(key, item, kind) for item in _as_list(one)) for one in lists]
        if not parsed:
            raise InputError(f"{key} needs a value")
        return list(dict.fromkeys(parsed))

    def _parse(self, key: str, value: Any, kind: type) -> Any:
        if kind is bool:
            if (word := str(value).lower()) not in ("true", "false", "yes", "no", "1", "0"):
                raise InputError(f"{key} must be true or false, not '{value}'")
            return word in ("true", "yes", "1")
        return self._text(key, value) if kind is str else self._number(key, value, kind)

    def _text(self, key: str, value: Any) -> str:
        if not isinstance(value, str | os.PathLike):
            raise InputError(f"{key} must be text, not {value!r}")
        if not self.allowed:
            return str(value)
        if (choice := normal_name(str(value))) not in self.allowed:
            raise unknown(key, str(value), self.allowed)
        return choice

    def _number(self, key: str, value: Any, kind: type) -> float:
        try:
            number = float(value) if isinstance(value, str | Real) and not isinstance(value, bool) else math.nan
        except (ValueError, OverflowError):
            number = math.nan
        interval = str(self.allowed or "[-1e30, 1e30]")
        low, high = map(float, interval[1:-1].split(","))
        inside = low < number < high or (number, interval[0]) == (low, "[") or (number, interval[-1]) == (high, "]")
        if not inside or (kind is int and not number.is_integer()):
            raise InputError(f"{key} must be a {'whole ' * (kind is int)}number in {interval}, not '{value}'")
        return kind(number)


def normal_name(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def _as_list(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple | range) else [value]
