"""The reference is built from the docstrings, so they must be whole."""

import inspect
import re

import pytest

import cl_jax
from tests.helpers import ROOT

MODULES = (cl_jax, cl_jax.layers, cl_jax.models, cl_jax.ops, cl_jax.transforms)
PUBLIC = {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}


def test_the_reference_has_every_public_name():
    shown = set(re.findall(r"::: (\S+)", (ROOT / "docs" / "reference.md").read_text()))
    assert [name for name in PUBLIC if name not in shown and name.rpartition(".")[0] not in shown] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_is_documented(name):
    value, text = PUBLIC[name], PUBLIC[name].__doc__
    assert text
    if inspect.isfunction(value):
        assert re.findall(r"^ +\**(\w+): ", inspect.getdoc(value), re.M) == list(inspect.signature(value).parameters)
        assert "Returns:" in text
    elif inspect.isclass(value):
        own = {
            key: f
            for key, f in vars(value).items()
            if inspect.isfunction(f) and key[0] != "_" and key not in ("replace", "activate")
        }
        for key, function in own.items():
            arguments = set(inspect.signature(function).parameters) - {"self", "learner", "ctx"}
            assert function.__doc__ and arguments <= set(re.findall(r"\w+", function.__doc__)), key
