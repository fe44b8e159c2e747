"""The defaults that validation chose, and the time that a resumed run reports."""

import json
import re
import signal
import time

import jax
import numpy as np
import pytest
from flax import linen as nn

import cl_jax
from tests.helpers import ROOT, shipped_defaults

RESULTS = ROOT / "experiments" / "results"


def cells(name):
    return json.loads((RESULTS / f"{name}.json").read_text())["cells"]


def test_the_defaults_of_cifar_are_those_that_validated_best(cli):
    assert re.search(r"si\.strength +0\.01 ", cli("list", "cifar")[1])
    for method, cell in cells("thesis_strengths").items():
        best = cell["values"][np.argmax(cell["validation_accuracy"])]
        assert shipped_defaults("cifar", "task", method) == {cell["setting"]: best}


@pytest.mark.parametrize(
    ("method", "default"), [("cbp", cl_jax.methods.CBP().rate), ("redo", cl_jax.methods.ReDo().threshold)]
)
def test_the_defaults_of_the_resetting_methods_are_those_that_validated_best(method, default):
    tried = {name: cell["late"] for name, cell in cells("plasticity").items() if name.startswith(f"tuning/{method}/")}
    assert max(tried, key=tried.get) == f"tuning/{method}/{default}"


@pytest.mark.parametrize("takes_steps", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_training_time_of_a_resumed_run_is_the_total(monkeypatch, takes_steps):
    batches_seen = []  # On this test's clock, each batch takes a second and nothing else takes any time.
    monkeypatch.setattr(time, "perf_counter", lambda: float(len(batches_seen)))

    def tick():
        batches_seen.append(None)
        if len(batches_seen) == 3:
            signal.raise_signal(signal.SIGTERM)

    class Timed(cl_jax.Strategy):
        def plan(self, task, problem):
            return cl_jax.Plan() if takes_steps else cl_jax.Plan(fit=[cl_jax.Sweep(self.observe)])

        def observe(self, learner, step, ctx):
            jax.debug.callback(tick)
            return learner

    data = {"x_train": np.random.default_rng(0).normal(size=(100, 3)), "y_train": np.arange(100) % 2}
    options = {"epochs": 1, "reference": "none", "settings": {"train.batch_size": 8}, "out": "run"}
    with pytest.raises(KeyboardInterrupt):
        cl_jax.run(Timed(), model=nn.Dense(2), data=data, **options)
    assert len(batches_seen) < 9
    results = cl_jax.run(Timed(), model=nn.Dense(2), data=data, **options)
    assert results["cost"][0]["training_seconds"] == len(batches_seen) == 9
