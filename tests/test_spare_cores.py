"""Joint references in threads beside the method."""

import threading

import pytest

import cl_jax
from cl_jax.experiment import study
from tests.helpers import SMALL


def test_references_on_spare_cores_change_no_figure_and_are_trained_once(monkeypatch, tmp_path):
    trained, learn_prefix, runs = [], study.learn_prefix, []

    def noted(session, last):
        trained.append((last, threading.current_thread() is threading.main_thread()))
        return learn_prefix(session, last)

    monkeypatch.setattr(study, "learn_prefix", noted)
    for spare in (2, 0):
        monkeypatch.setattr(study, "spare_cores", lambda job, spare=spare: spare)
        monkeypatch.setenv("CL_JAX_CACHE", str(tmp_path / f"cache-{spare}"))
        runs.append(cl_jax.run("sgd", tasks=3, out=f"run-{spare}", settings=SMALL | {"reference": "all"})["runs"])
    assert runs[0] == runs[1] and sorted(last for last, _ in trained[:3]) == [0, 1, 2] and len(trained) == 6
    assert not all(in_main for _, in_main in trained[:3]) and all(in_main for _, in_main in trained[3:])


def test_a_method_that_fails_stops_them(monkeypatch):
    def fail(*arguments):
        raise cl_jax.RunError("failed")

    monkeypatch.setattr(study, "spare_cores", lambda job: 1)
    monkeypatch.setattr(study, "learn_sequence", fail)
    endless = {"reference": "all", "epochs": 10**6, "train.schedule": "fixed"}
    with pytest.raises(cl_jax.RunError, match="failed"):
        cl_jax.run("sgd", tasks=3, out="run", settings=SMALL | endless)
