"""A run is never continued, or its results printed, for other code than that which trained it."""

import importlib
import sys
from pathlib import Path

import numpy as np
import optax
import pytest

import cl_jax
from tests.helpers import snapshot

SOURCE = '''
import optax
from flax import linen as nn

import cl_jax
import edited_helpers

FACTORS = {"body": 2.0}
UNUSED = 1
calls = []


class Decay(cl_jax.Strategy):
    """Shrinks the weights."""

    strength: float = 0.01

    def penalty(self, learner, ctx):
        calls.append(ctx)
        return self.strength * FACTORS["body"] * edited_helpers.size(learner.shared)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.relu(nn.Dense(4)(x))


def jitter(key, example):
    return example * 1.5


def largest(outputs, targets):
    return outputs.max(axis=1)
'''
HELPERS = """
import optax


def size(tree):
    return optax.tree.norm(tree, squared=True)
"""
EDITS = [
    ("self.strength * F", "self.strength / F", "edited:Decay"),
    ("float = 0.01", "float = 0.5", "edited:Decay"),
    ('"body": 2.0', '"body": 3.0', "edited:Decay"),
    ("squared=True", "squared=False", "edited:Decay"),
    ("nn.relu", "nn.tanh", "edited:Net"),
    ("* 1.5", "* 2.5", "edited:jitter"),
    ("outputs.max", "outputs.min", "the metric largest"),
]
COMMAND = "--method edited:Decay --model edited:Net --augment edited:jitter --metric edited:largest"
COMMAND += " --data data.npz --epochs 1 --reference none --out run"
DATA = {"x_train": np.random.default_rng(0).normal(size=(40, 3)), "y_train": np.arange(40) % 2}


@pytest.fixture
def write_code(monkeypatch, tmp_path):
    """It writes the modules with some replacements, and makes Python forget them, as a new process would have."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    np.savez("data.npz", **DATA)

    def write(*replacements):
        for name, text in {"edited": SOURCE, "edited_helpers": HELPERS}.items():
            for old, new in replacements:
                text = text.replace(old, new)
            Path(f"{name}.py").write_text(text)
            sys.modules.pop(name, None)
        importlib.invalidate_caches()

    yield write
    write()


def test_edited_code_is_refused_and_a_comment_is_not(cli, write_code):
    write_code()
    status, results, errors = cli(*COMMAND.split())
    assert status == 0, errors
    before = snapshot("run")
    for old, new, name in EDITS:
        write_code((old, new))
        status, output, errors = cli(*COMMAND.split())
        assert (status, output) == (2, "") and f"other code: {name} changed" in errors, old
    write_code(("Shrinks", "It shrinks"), ("UNUSED = 1", "UNUSED = 2"), ("calls.app", "# A note.\n\n        calls.app"))
    assert cli(*COMMAND.split())[:2] == (0, results)
    assert snapshot("run") == before


@pytest.mark.slow
def test_code_that_has_trained_nothing_may_be_mended(cli, write_code):
    write_code(("example * 1.5", "example * float('nan')"))
    assert cli(*COMMAND.split())[0] == 1
    write_code()
    assert cli(*COMMAND.split())[0] == 0
    write_code(("* 1.5", "* 2.5"))
    assert cli(*COMMAND.split())[0] == 2


@pytest.mark.slow
def test_objects_are_compared_too(write_code):
    def run(*replacements, last_step=100):
        write_code(*replacements)
        code = importlib.import_module("edited")
        optimizer = optax.sgd(optax.piecewise_constant_schedule(0.1, {last_step: 0.5}))
        options = {"data": DATA, "epochs": 1, "reference": "none", "out": "run"}
        return cl_jax.run(code.Decay(), model=code.Net(), optimizer=optimizer, **options)

    assert run() == run()
    with pytest.raises(cl_jax.InputError, match="the method decay changed"):
        run(("squared=True", "squared=False"))
    with pytest.raises(cl_jax.InputError, match="the model changed"):
        run(("nn.relu", "nn.tanh"))
    with pytest.raises(cl_jax.InputError, match="the optimizer changed"):
        run(last_step=50)
