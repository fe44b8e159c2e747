"""The AlexNet's training step and Fisher pass, on one 20-class CIFAR task."""

import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.core.composition import Hook
from cl_jax.core.stages import Fit
from cl_jax.engine import kernels
from cl_jax.engine.batches import index_batches
from cl_jax.engine.job import Job
from cl_jax.runs.custom import Custom
from cl_jax.runs.prepare import prepare
from cl_jax.settings.request import make_request
from cl_jax.settings.resolve import candidates
from cl_jax.training.building import build_method
from cl_jax.training.step import Fitting

PEERS = Path(__file__).with_name("peers.py")
STEPS = 8


class Stepper:
    """Runs a few batches of the second task, again and again."""

    def __init__(self, method: str, data_dir: str) -> None:
        given = {"method": method, "benchmark": "split_cifar100", "data.classes_per_task": 20, "tasks": 2}
        study = prepare(make_request(given | {"data_dir": data_dir, "out": "runs/unused"}), Custom())
        (settings,) = candidates(study.choices[method])
        job = self.job = study.job(build_method(method, settings), settings, 0)
        self.batches, clock = index_batches({1: job.tasks[1].train}, 64, 64)[:STEPS], job.clock(1)
        self.state = kernels.initialise(job.network, job.optimizer, job.method, job.tables, clock)
        self.work = kernels.Work(job.method, job.tables, clock, self.batches, *np.int32([STEPS, 0, STEPS]))

    def step_seconds(self) -> float:
        job, started = self.job, time.perf_counter()
        fitting = Fitting(job.network, job.optimizer, Fit())
        self.state, report = kernels.fit(fitting, job.feed.resident, self.state, self.work, np.float32(0.01))
        assert report.finite
        return (time.perf_counter() - started) / STEPS

    def fisher_arguments(self) -> tuple[Any, ...]:
        fixed, given = (self.job.network, Hook("ewc", "fisher")), (self.state.learner, self.work)
        return *fixed, self.job.feed.resident, *given, kernels.zero_mean(*fixed, *given), np.float32(64 * STEPS), False

    def fisher_seconds(self) -> float:
        arguments, started = jax.block_until_ready(self.fisher_arguments()), time.perf_counter()
        jax.block_until_ready(kernels.average(*arguments))
        return (time.perf_counter() - started) / STEPS


def alternate(rounds: int, **measures: Callable[[], float]) -> dict[str, list[float]]:
    """After one round to warm up. Taking turns spreads a noisy machine's slow spells over all sides."""
    timings = [[measure() for measure in measures.values()] for _ in range(rounds + 1)][1:]
    return dict(zip(measures, np.transpose(timings).tolist(), strict=True))


def compare_step(name: str, method: str, data_dir: str, peer_python: str, rounds: int) -> dict[str, Any]:
    stepper, matrix = Stepper(method, data_dir), jnp.ones((2048, 2048))

    def peak_flops() -> float:
        started = time.perf_counter()
        (matrix @ matrix).block_until_ready()
        return 2 * 2048**3 / (time.perf_counter() - started)

    with tempfile.TemporaryDirectory() as folder:
        batch = stepper.job.tables.batch(stepper.job.feed.resident, stepper.batches.reshape(-1, 4), mixed=False)
        np.savez(data := Path(folder, "batches.npz"), x=batch.inputs, y=batch.labels)
        command = [peer_python, str(PEERS), "steps", method, str(data)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

            def peer_seconds() -> float:
                print(file=peer.stdin, flush=True)
                return float(peer.stdout.readline())

            timings = alternate(rounds, peer=peer_seconds, ours=stepper.step_seconds, peak_flops=peak_flops)
    return timings | {"flops": _step_flops(stepper.job)}


def fisher_cost(name: str, data_dir: str, rounds: int) -> dict[str, Any]:
    stepper = Stepper("ewc", data_dir)
    memory = kernels.average.lower(*stepper.fisher_arguments()).compile().memory_analysis()
    timings = alternate(rounds, fisher=stepper.fisher_seconds, step=stepper.step_seconds)
    return timings | {"extra_bytes": memory.temp_size_in_bytes + memory.output_size_in_bytes}


def _step_flops(job: Job) -> int:
    """Three products a layer: forward, and backward to the kernel and to the input, which the first does not need."""
    shape, products = (64, *job.network.problem.input_shape), []
    for layer, site in zip(job.network.model.layers, job.network.problem.sites, strict=True):
        fan_in = layer.kernel**2 * shape[-1] if layer.kernel else np.prod(shape[1:])
        products.append(2 * 64 * int(np.prod(site)) * int(fan_in))
        shape = layer.output_shape(shape)
    return 3 * sum(products) - products[0]
