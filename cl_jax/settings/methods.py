"""The methods: the parts that they are made of, and each part's settings, as the strategies declare them."""

import __future__

import ast
import dataclasses
import re
from functools import cache
from importlib import resources
from typing import Any

from cl_jax.errors import InputError, unknown
from cl_jax.settings import declared, setting
from cl_jax.settings.code import imported, is_code, parameter_settings
from cl_jax.settings.declared import Declared, Offer
from cl_jax.settings.setting import Setting, Settings, normal_name

# The files in `strategies/`. Parts run in this order, however they are typed, and users' own come last.
FILES = (
    *("sgd_f", "joint", "er", "derpp", "agem", "ewc", "si", "imm", "xdg", "hat", "ln", "xda", "axda", "lfl", "lwf"),
    *("packnet", "pnn", "pathnet", "ncm", "slda", "fecam", "ranpac", "mas", "er_ace", "icarl", "gdumb", "sxda"),
)
# Stored sweeps have numbered their candidates with the settings in this order.
STORED_ORDER = (
    *("ewc", "si", "xda", "axda", "xdg", "hat", "packnet", "pnn", "pathnet", "lfl", "lwf", "imm"),
    *("er", "derpp", "agem"),
)


@dataclasses.dataclass(frozen=True)
class Part:
    offer: Offer
    location: str  # module:Class
    declaration: type[Declared]
    settings: dict[str, Setting]

    def build(self, settings: Settings) -> Any:
        fields = {key.partition(".")[2]: settings[key] for key in self.settings}
        return imported(self.location)(**fields, **self.offer.fixed)


@cache
def _declarations(file: str) -> dict[str, Any]:
    """A strategy's file without its functions and imports, which would load JAX and make `list` wait."""
    names = vars(setting) | vars(declared) | {"Strategy": Declared, "Growing": Declared}
    source = resources.files("cl_jax").joinpath("strategies", f"{file}.py")
    for node in ast.parse(source.read_bytes()).body:
        match node:
            case ast.ImportFrom(module=str(module)) if module.startswith("cl_jax.strategies."):
                names |= _declarations(module.rpartition(".")[2])
                continue
            case ast.ClassDef(bases=[ast.Name(id=base)]) if base != "NamedTuple":
                node.body = [line for line in node.body if not isinstance(line, ast.FunctionDef)] + [ast.Pass()]
            case ast.Assign(value=ast.Call(func=ast.Name(id="setting")) | ast.Tuple(elts=[ast.Call(), *_])):
                pass  # settings and charts that classes share
            case _:
                continue
        module_ = ast.fix_missing_locations(ast.Module([node], []))
        exec(compile(module_, str(source), "exec", __future__.annotations.compiler_flag), names)
        if isinstance(node, ast.ClassDef):
            names["strategy"] = names[node.name]  # a file's last class is its strategy
    return names


def _declared_settings(strategy: Any) -> dict[str, Setting]:
    found = {field.name: field.metadata.get("setting") for field in dataclasses.fields(strategy)}
    return {f"{own.section or strategy.name}.{name}": own for name, own in found.items() if own}


def _built_in(file: str) -> list[Part]:
    strategy = _declarations(file)["strategy"]
    location, settings = f"cl_jax.strategies.{file}:{strategy.__name__}", _declared_settings(strategy)
    offers = strategy.offers or [Offer(strategy.name, strategy.summary)]
    return [Part(offer, location, strategy, settings) for offer in offers]


def _in_stored_order(settings: dict[str, Setting]) -> dict[str, Setting]:
    places = {section: place for place, section in enumerate(STORED_ORDER)}
    return dict(sorted(settings.items(), key=lambda item: places.get(item[0].partition(".")[0], len(places))))


PARTS = {part.offer.name: part for file in FILES for part in _built_in(file)}
STEMS, SUFFIXES = ([n for n, part in PARTS.items() if part.declaration.affix == kind] for kind in ("stem", "suffix"))
METHODS: dict[str, tuple[str, ...]] = {
    "sgd": (),
    **{name: (name,) for name in PARTS},
    **{f"{stem}_{suffix}": (stem, suffix) for stem in STEMS for suffix in SUFFIXES},
}
METHOD_SETTINGS = _in_stored_order({key: own for part in PARTS.values() for key, own in part.settings.items()})


def part(name: str) -> Part:
    """It imports a user's class, so call it only for a name that the command gave."""
    if not is_code(name):
        return PARTS[name]
    strategy = imported(name)
    if not (isinstance(strategy, type) and issubclass(strategy, Declared) and hasattr(strategy, "name")):
        raise InputError(f"{name} is not a subclass of cl_jax.Strategy")
    offer = Offer(name, strategy.summary or (strategy.__doc__ or "").partition("\n")[0])
    return Part(offer, name, strategy, parameter_settings(strategy, strategy.name) | _declared_settings(strategy))


def method_name(typed: str) -> str:
    names = re.sub(r"\s", "", typed).split("+")
    return "+".join(name if is_code(name) else normal_name(name) for name in names)


def parts_of(method: str) -> tuple[str, ...]:
    """`ewc_xda`, `ewc+xda` and `xda+ewc` all give `("ewc", "xda")`. It imports nothing."""
    names = method.split("+")
    for name in names:
        if name not in METHODS and not is_code(name):
            raise unknown("method", name, METHODS)
    built_in = (part for name in names for part in METHODS.get(name, ()))
    return (*sorted(built_in, key=list(PARTS).index), *sorted(filter(is_code, names)))


def settings_of(*parts: str) -> dict[str, Setting]:
    """Those that these parts read."""
    return _in_stored_order({key: own for name in parts for key, own in part(name).settings.items()})
