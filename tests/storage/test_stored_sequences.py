"""Runs that began when gates saw a sequence as a whole, and `cbp` left the next bias alone, go on as they began."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cl_jax
from tests.helpers import ROOT

# Release 0.2.0 wrote these runs, and what they predicted before and after a second task. Never make them anew.
STORED = ROOT / "tests" / "fixtures" / "format-3-sequences"
METHODS = ["xda+cbp", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ln", "sxda"))]


@pytest.fixture(autouse=True)
def stored(own_folder, monkeypatch, tmp_path):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("stepwise", None)


def assert_predicts_as_released(folder, moment):
    found = cl_jax.load(folder, model="stepwise:Net")(np.load("first.npz")["x_train"][:4], 0).probabilities
    assert_allclose(found, json.loads(Path("predicted.json").read_text())[folder][moment], atol=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_a_stored_run_predicts_as_its_release_did(method):
    assert_predicts_as_released(method.replace("+", "-"), "stored")


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_stored_run_goes_on_as_its_release_would_have(cli, method):
    folder = method.replace("+", "-")
    command = ["--config", f"{folder}/settings.toml", "--model", "stepwise:Net", "--out", folder]
    status, _, errors = cli(*command, "--data", "first.npz", "second.npz")
    assert status == 0, errors
    assert_predicts_as_released(folder, "continued")
