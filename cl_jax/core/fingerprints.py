"""Recognising a user's code, so that a run is never continued with other code than it began with.

A fingerprint covers the instructions that Python has loaded, so it also works in a notebook, and ignores comments,
docstrings and layout. It follows the names that the code uses, and so covers its helpers but not the rest of its file.
"""

import dataclasses
import dis
import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

LIBRARIES = {"cl_jax", "jax", "flax", "optax", *sys.stdlib_module_names}
CONSTANTS = (bool, int, float, complex, str, bytes, type(None), np.generic)
CONTAINERS = (list, dict, set, np.ndarray, jax.Array)


def fingerprint(code: Any) -> str:
    """Return the fingerprint of a class, a function, or an object such as a method, a model or an optimiser."""
    package = str(getattr(code, "__module__", "")).partition(".")[0]
    words = _Reader(package).words(code)
    digest = hashlib.sha256("\n".join(words).encode(errors="backslashreplace")).hexdigest()[:16]
    return f"{sys.implementation.cache_tag} optax-{optax.__version__}:{digest}"


def was_edited(old: str, new: str) -> bool:
    """Compare two fingerprints. Another Python has other instructions, and another Optax other closures."""
    old_versions, _, old_digest = old.partition(":")
    new_versions, _, new_digest = new.partition(":")
    return old_versions == new_versions and old_digest != new_digest


class _Reader:
    """It turns code, and all the user's code that this refers to, into words."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._seen: list[Any] = []

    def words(self, value: Any) -> Iterator[str]:
        if isinstance(value, CONSTANTS):
            yield repr(value)
        elif isinstance(value, np.ndarray | jax.Array):
            is_numbers = not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key) and value.dtype != object
            yield hashlib.sha256(np.asarray(value).tobytes()).hexdigest() if is_numbers else "array"
        elif isinstance(value, set | frozenset):
            yield from sorted(word for item in value for word in self.words(item))
        elif isinstance(value, tuple):
            for item in value:
                yield from self.words(item)
        elif not any(value is earlier for earlier in self._seen):
            self._seen.append(value)
            yield from self._of_object(value)

    def _of_object(self, value: Any) -> Iterator[str]:
        if isinstance(value, list):
            yield from self.words(tuple(value))
        elif isinstance(value, dict):
            yield from self.words(tuple(value.items()))
        elif isinstance(value, type):
            yield from self._of_class(value)
        elif isinstance(value, functools.partial):
            yield from self.words((value.func, value.args, value.keywords))
        elif isinstance(value, nnx.Module):
            yield from self._of_nnx_module(value)
        elif dataclasses.is_dataclass(value):
            yield from self._of_dataclass(value)
        elif inspect.ismethod(value):
            yield from self.words((value.__func__, value.__self__))
        elif inspect.getattr_static(value, "__wrapped__", None) is not None:
            yield from self.words(value.__wrapped__)
        elif isinstance(value, FunctionType):
            yield from self._of_function(value)
        else:
            yield from self.words(type(value))

    def _of_nnx_module(self, module: nnx.Module) -> Iterator[str]:
        """Truth values are left out, because `train` and `eval` switch them."""
        for _, layer in nnx.iter_modules(module):
            yield from self.words(type(layer))
            if isinstance(layer, nnx.Dropout):
                yield from self.words(layer.rate)
            elif self._is_users(type(layer).__module__):
                fields = (value for name, value in sorted(vars(layer).items()) if not name.startswith("_"))
                yield from self.words(
                    tuple(value for value in fields if type(value) in (int, float, str, FunctionType))
                )

    def _of_dataclass(self, instance: Any) -> Iterator[str]:
        """Fields at their default are left out, so that a library may add one. A run describes cl_jax's own objects."""
        if type(instance).__module__.startswith("cl_jax."):
            return
        yield from self.words(type(instance))
        for field in dataclasses.fields(instance):
            value = getattr(instance, field.name, None)
            is_default = value is field.default or (isinstance(value, CONSTANTS) and repr(value) == repr(field.default))
            if field.name not in ("parent", "name") and not is_default:
                yield from self.words((field.name, value))

    def _of_class(self, kind: type) -> Iterator[str]:
        """Leave out what Python and Flax add to a class, which may differ from one version to the next."""
        yield kind.__name__
        if not self._is_users(kind.__module__):
            return
        yield from self.words(kind.__bases__)
        special = ("__call__", "__post_init__") if dataclasses.is_dataclass(kind) else ("__call__", "__init__")
        for name, member in sorted(vars(kind).items()):
            # A property and a cached property hold their function under these names.
            member = getattr(member, "fget", None) or getattr(member, "func", member)
            is_function = isinstance(member, FunctionType | staticmethod | classmethod)
            is_method = name in special or (is_function and not name.startswith("__"))
            is_value = (name.isupper() or not name.startswith("_")) and _is_fixed(name, member)
            if is_method or is_value:
                yield from self.words((name, member))

    def _of_function(self, function: FunctionType) -> Iterator[str]:
        """Of a library's function only the name counts, and of Optax's also the settings that it has enclosed."""
        yield function.__name__
        enclosed = _enclosed(function)
        if str(function.__module__).startswith("optax."):
            yield from self.words(tuple(enclosed.values()))
        if not self._is_users(function.__module__):
            return
        instructions = list(_instructions(function.__code__))
        yield from self.words((tuple(instructions), function.__defaults__, function.__kwdefaults__))
        loaded = [argument for operation, argument in instructions if operation in ("LOAD_GLOBAL", "LOAD_NAME")]
        attributes = [argument for operation, argument in instructions if operation in ("LOAD_ATTR", "LOAD_METHOD")]
        values = {name: function.__globals__.get(name) for name in loaded} | enclosed
        for operation, name in instructions:
            if operation in ("STORE_GLOBAL", "STORE_DEREF"):  # Such a variable changes while the code runs.
                values.pop(name, None)
        yield from self._of_names(values, attributes)

    def _of_names(self, values: dict[str, Any], attributes: list[str]) -> Iterator[str]:
        """Of a module that the code names, follow only the `attributes` that it uses."""
        pending = list(values.items())
        modules = []
        for name, value in pending:
            if not isinstance(value, ModuleType):
                yield from self.words(value) if _is_fixed(name, value) else ()
            elif value not in modules and self._is_users(value.__name__):
                modules.append(value)
                pending.extend((used, vars(value)[used]) for used in attributes if used in vars(value))

    def _is_users(self, module: str | None) -> bool:
        """An installed package counts only if the code itself lies in it, so that upgrading a library is no edit."""
        package = str(module).partition(".")[0]
        if package in LIBRARIES:
            return False
        folders = PurePath(getattr(sys.modules.get(package), "__file__", None) or "").parts
        return package == self._package or not {"site-packages", "dist-packages"}.intersection(folders)


def _is_fixed(name: str, value: Any) -> bool:
    """A list or the like may be a log that the code itself fills, so it counts only if it is named as a constant."""
    return name.isupper() or not isinstance(value, CONTAINERS)


def _enclosed(function: FunctionType) -> dict[str, Any]:
    """Return the values of the variables that a function takes from the one around it."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
    return values


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Yield each operation with its argument, also those of inner functions, but nothing that a line break changes."""
    instructions = [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")]
    for instruction in instructions:
        if isinstance(instruction.argval, CodeType):
            yield from _instructions(instruction.argval)
        elif instruction.opcode in dis.hasjrel:
            yield instruction.opname, sum(step.offset < instruction.argval for step in instructions)
        else:
            yield instruction.opname, instruction.argval
