"""What only a GPU or a cluster would show, checked on the programs and settings that they would get."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import pytest

import cl_jax
from experiments import accelerator
from tests.helpers import ROOT, set_steps_per_chunk, small_run


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    def switch():
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        jax.clear_caches()

    yield switch
    jax.clear_caches()


def test_memory_is_checked_against_the_devices(monkeypatch):
    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", lambda device: {"bytes_limit": 10**6})
    with pytest.raises(cl_jax.InputError, match=r"the device has 0\.001 GB"):
        small_run("si", model__widths=[512, 512])


def test_steps_a_dispatch_do_not_change_the_weights(monkeypatch):
    many = small_run("sgd", tasks=2, model__dropout=0.2)
    set_steps_per_chunk(monkeypatch, 7)
    assert small_run("sgd", tasks=2, model__dropout=0.2)["params_sha256"] == many["params_sha256"]


@pytest.mark.parametrize(
    ("visible", "tasks", "rank", "expected"),
    [
        ("0,1,2,3", "1(x2)", 0, [0, 1, 2, 3]),
        ("0,1,2,3", "2(x2)", 1, [1, 3]),
        ("0,1,2,3", "4", 2, [2]),
        ("3", "4", 3, [0]),
    ],
)
def test_under_srun_a_process_takes_its_whole_share_of_the_gpus(cli, monkeypatch, visible, tasks, rank, expected):
    for name, value in {
        "CUDA_VISIBLE_DEVICES": visible,
        "SLURM_STEP_TASKS_PER_NODE": tasks,
        "SLURM_LOCALID": rank,
    }.items():
        monkeypatch.setenv(name, str(value))
    calls = []
    monkeypatch.setattr(jax.config, "update", lambda name, value: None)

    def initialize(*cluster, **options):
        calls.append(options)
        raise ValueError("there is no cluster")

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    assert "found no cluster" in cli("--distributed")[2]
    assert calls == [{"local_device_ids": expected}]


@pytest.mark.slow
def test_the_accelerator_check_runs_every_path_and_names_the_device():
    environment = os.environ | {"XLA_FLAGS": "", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "experiments.accelerator"]
    subprocess.run(command, env=environment, check=True, capture_output=True, timeout=900)
    found = json.loads(Path("runs", "accelerator-cpu.json").read_text())
    assert found["device"] == "cpu" and list(found["paths"]) == list(accelerator.PATHS)
    assert all(path["agrees"] and path["seconds"] > 0 for path in found["paths"].values())


@pytest.mark.slow
def test_the_accelerator_check_accepts_xlas_convolution_and_notices_a_wrong_one(as_on_a_gpu, monkeypatch):
    small = {"small": partial(accelerator.network_step, "sgd", "alexnet", 4)}
    monkeypatch.setattr(accelerator, "PATHS", small)
    on_a_cpu = {"small": small["small"]().values}
    as_on_a_gpu()
    right = accelerator.check(["small"], on_a_cpu)["small"]
    assert right["agrees"] and right["difference"] > 0

    convolve = jax.lax.conv_general_dilated
    monkeypatch.setattr(jax.lax, "conv_general_dilated", lambda x, k, *a, **o: convolve(x, k[::-1], *a, **o))
    as_on_a_gpu()
    wrong = accelerator.check(["small"], on_a_cpu)["small"]
    assert not wrong["agrees"] and wrong["difference"] > accelerator.TOLERANCE
