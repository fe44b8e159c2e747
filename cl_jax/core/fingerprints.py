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
    words = _CodeWalker(package).words(code)
    digest = hashlib.sha256("\n".join(words).encode(errors="backslashreplace")).hexdigest()[:16]
    return f"{sys.implementation.cache_tag} optax-{optax.__version__}:{digest}"


def was_edited(old: str, new: str) -> bool:
    """Return whether two fingerprints show that the code has changed.

    Another Python has other instructions, and another Optax other closures, so such fingerprints show nothing.
    """
    old_versions, _, old_digest = old.partition(":")
    new_versions, _, new_digest = new.partition(":")
    return old_versions == new_versions and old_digest != new_digest


class _CodeWalker:
    """A walk through some code, and all the user's code that it refers to, which yields the words to be hashed."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._seen: list[Any] = []

    def words(self, value: Any) -> Iterator[str]:
        """Yield the words of any value. An object is visited only once, because code may refer to itself."""
        if isinstance(value, CONSTANTS):
            yield repr(value)
        elif isinstance(value, np.ndarray | jax.Array):
            holds_numbers = not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key) and value.dtype != object
            yield hashlib.sha256(np.asarray(value).tobytes()).hexdigest() if holds_numbers else "array"
        elif isinstance(value, set | frozenset):
            yield from sorted(word for item in value for word in self.words(item))
        elif isinstance(value, tuple):
            for item in value:
                yield from self.words(item)
        elif not any(value is earlier for earlier in self._seen):
            self._seen.append(value)
            yield from self._object_words(value)

    def _object_words(self, value: Any) -> Iterator[str]:
        if isinstance(value, list):
            yield from self.words(tuple(value))
        elif isinstance(value, dict):
            yield from self.words(tuple(value.items()))
        elif isinstance(value, type):
            yield from self._class_words(value)
        elif isinstance(value, functools.partial):
            yield from self.words((value.func, value.args, value.keywords))
        elif isinstance(value, nnx.Module):
            yield from self._nnx_module_words(value)
        elif dataclasses.is_dataclass(value):
            yield from self._dataclass_words(value)
        elif inspect.ismethod(value):
            yield from self.words((value.__func__, value.__self__))
        elif inspect.getattr_static(value, "__wrapped__", None) is not None:
            yield from self.words(value.__wrapped__)
        elif isinstance(value, FunctionType):
            yield from self._function_words(value)
        else:
            yield from self.words(type(value))

    def _nnx_module_words(self, module: nnx.Module) -> Iterator[str]:
        """Yield each layer's class and settings. Truth values are left out, because `train` and `eval` switch them."""
        for _, layer in nnx.iter_modules(module):
            yield from self.words(type(layer))
            if isinstance(layer, nnx.Dropout):
                yield from self.words(layer.rate)
            elif self._is_user_module(type(layer).__module__):
                for name, value in sorted(vars(layer).items()):
                    if not name.startswith("_") and type(value) in (int, float, str, FunctionType):
                        yield from self.words(value)

    def _dataclass_words(self, instance: Any) -> Iterator[str]:
        """Yield the class and the fields that are not at their default, so that a library may add a field.

        The objects of cl_jax yield nothing, because a run's settings describe them.
        """
        if type(instance).__module__.startswith("cl_jax."):
            return
        yield from self.words(type(instance))
        for field in dataclasses.fields(instance):
            value = getattr(instance, field.name, None)
            is_default = value is field.default or (isinstance(value, CONSTANTS) and repr(value) == repr(field.default))
            if field.name not in ("parent", "name") and not is_default:
                yield from self.words((field.name, value))

    def _class_words(self, kind: type) -> Iterator[str]:
        """Yield a class's name, bases and members, but not what Python and Flax add, which varies between versions."""
        yield kind.__name__
        if not self._is_user_module(kind.__module__):
            return
        yield from self.words(kind.__bases__)
        special = ("__call__", "__post_init__") if dataclasses.is_dataclass(kind) else ("__call__", "__init__")
        for name, member in sorted(vars(kind).items()):
            # A property and a cached property hold their function under these names.
            member = getattr(member, "fget", None) or getattr(member, "func", member)
            is_function = isinstance(member, FunctionType | staticmethod | classmethod)
            is_method = name in special or (is_function and not name.startswith("__"))
            is_value = (name.isupper() or not name.startswith("_")) and _is_constant(name, member)
            if is_method or is_value:
                yield from self.words((name, member))

    def _function_words(self, function: FunctionType) -> Iterator[str]:
        """Yield a function's name, and for a user's function also its instructions and the values that they use."""
        yield function.__name__
        closure = _closure_values(function)
        if str(function.__module__).startswith("optax."):  # An optimiser's settings lie in its closure.
            yield from self.words(tuple(closure.values()))
        if not self._is_user_module(function.__module__):
            return
        instructions = list(_instructions(function.__code__))
        yield from self.words((tuple(instructions), function.__defaults__, function.__kwdefaults__))

        def arguments_of(*operations: str) -> list[str]:
            return [argument for operation, argument in instructions if operation in operations]

        variables = {name: function.__globals__.get(name) for name in arguments_of("LOAD_GLOBAL", "LOAD_NAME")}
        variables |= closure
        for name in arguments_of("STORE_GLOBAL", "STORE_DEREF"):  # Such a variable changes while the code runs.
            variables.pop(name, None)
        yield from self._variable_words(variables, arguments_of("LOAD_ATTR", "LOAD_METHOD"))

    def _variable_words(self, variables: dict[str, Any], attributes: list[str]) -> Iterator[str]:
        """Yield the words of the `variables`. Of a module among them, follow only the `attributes` that are used."""
        pending = list(variables.items())
        visited_modules = []
        while pending:
            name, value = pending.pop(0)
            if not isinstance(value, ModuleType):
                if _is_constant(name, value):
                    yield from self.words(value)
            elif value not in visited_modules and self._is_user_module(value.__name__):
                visited_modules.append(value)
                members = vars(value)
                pending += [(attribute, members[attribute]) for attribute in attributes if attribute in members]

    def _is_user_module(self, module: str | None) -> bool:
        """Return whether a module holds the user's code.

        An installed package counts only if the code itself lies in it, so that upgrading a library is no edit.
        """
        package = str(module).partition(".")[0]
        if package in LIBRARIES:
            return False
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        is_installed = any(folder in ("site-packages", "dist-packages") for folder in PurePath(file).parts)
        return package == self._package or not is_installed


def _is_constant(name: str, value: Any) -> bool:
    """Return whether a variable counts. A container may be a log that the code fills, unless it is in capitals."""
    return name.isupper() or not isinstance(value, CONTAINERS)


def _closure_values(function: FunctionType) -> dict[str, Any]:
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
            # A jump's target is counted in the instructions that are kept, and not in bytes.
            target = sum(step.offset < instruction.argval for step in instructions)
            yield instruction.opname, target
        else:
            yield instruction.opname, instruction.argval
