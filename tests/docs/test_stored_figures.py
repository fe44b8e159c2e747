"""The figures under `experiments/results` say what made them, and can be measured again."""

import json

import pytest

import cl_jax
from experiments import harness
from tests.helpers import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/results/*.json")), ids=lambda path: path.stem)
def test_each_stored_figure_names_its_version_and_commit(path):
    stored = json.loads(path.read_text())
    assert stored["origins"].keys() == stored["cells"].keys()
    assert all(origin["cl_jax"] and origin["commit"] for origin in stored["origins"].values())


def test_a_figure_is_measured_once_and_again_with_the_flag(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(harness, "RESULTS", tmp_path)
    monkeypatch.setattr(harness, "tune_process", lambda: None)
    monkeypatch.setattr(harness.Experiment, "afresh", False)
    readings = iter([1, 2, 3])

    def figure():
        return harness.Experiment("demo").cell("speed", lambda name, size: next(readings), size=7)

    assert [figure(), figure()] == [1, 1]
    origin = json.loads((tmp_path / "demo.json").read_text())["origins"]["speed"]
    assert origin["cl_jax"] == cl_jax.__version__ and origin["arguments"] == [{"size": 7}]

    monkeypatch.setattr(cl_jax, "__version__", "9.0")
    assert figure() == 1 and "--afresh measures again" in capsys.readouterr().err
    monkeypatch.setattr(harness.Experiment, "measured", set())
    harness.parser("").parse_args(["--afresh"])
    assert [figure(), figure()] == [2, 2]
