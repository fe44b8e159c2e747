"""The reference is built from the docstrings, so they must be whole."""

import inspect
import re

import pytest

import cl_jax
from tests.helpers import ROOT

MODULES = (cl_jax, cl_jax.layers, cl_jax.models, cl_jax.ops, cl_jax.transforms)
PUBLIC = {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}
METHODS = {name: value for name, value in vars(cl_jax.methods).items() if inspect.isclass(value)}
REFERENCE = (ROOT / "docs" / "reference.md").read_text()
# Of these classes, the reference shows only the listed members.
MEMBERS = {
    name: members.split(", ") for name, members in re.findall(r"::: (\S+)\n(?: .*\n)*? +members: \[(.*)\]", REFERENCE)
}


def test_the_reference_has_every_public_name():
    shown = set(re.findall(r"::: (\S+)", REFERENCE))
    assert [name for name in PUBLIC if name not in shown and name.rpartition(".")[0] not in shown] == []


@pytest.mark.parametrize("name", METHODS)
def test_every_built_in_method_has_a_docstring_of_its_own(name):
    """A dataclass without one gets its signature in its place."""
    assert not METHODS[name].__doc__.startswith(f"{name}(")


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_is_documented(name):
    value = PUBLIC[name]
    text = PUBLIC[name].__doc__
    assert text
    if inspect.isfunction(value):
        assert re.findall(r"^ +\**(\w+): ", inspect.getdoc(value), re.M) == list(inspect.signature(value).parameters)
        assert "Returns:" in text
    elif inspect.isclass(value):
        shown = MEMBERS.get(name, [key for key in vars(value) if key[0] != "_" and key not in ("replace", "activate")])
        own = {key: vars(value)[key] for key in shown if inspect.isfunction(vars(value)[key])}
        for key, function in own.items():
            arguments = set(inspect.signature(function).parameters) - {"self", "learner", "ctx"}
            assert function.__doc__ and arguments <= set(re.findall(r"\w+", function.__doc__)), key
