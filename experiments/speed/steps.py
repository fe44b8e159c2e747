"""The AlexNet's training step and Fisher pass, on one 20-class CIFAR task."""

import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.core.composition import Hook
from cl_jax.core.stages import Fit
from cl_jax.experiment import compiled as kernels
from cl_jax.experiment.job.batches import index_batches
from cl_jax.experiment.job.job import Job
from cl_jax.experiment.custom import Custom
from cl_jax.experiment.prepare import prepare
from cl_jax.experiment.request.request import make_request
from cl_jax.experiment.request.defaults import candidates
from cl_jax.training.building import build_method
from cl_jax.training.step import Fitting

PEERS = Path(__file__).with_name("peers.py")
STEPS = 8


class Stepper:
    """Runs a few batches of the second task, again and again."""

    def __init__(self, method: str, data_dir: str, settings: dict[str, Any] | None = None) -> None:
        given = {"method": method, "benchmark": "split_cifar100", "data.classes_per_task": 20, "tasks": 2}
        study = prepare(make_request(given | (settings or {}) | {"data_dir": data_dir, "out": "runs/unused"}), Custom())
        (settings,) = candidates(study.choices[method])
        job = self.job = study.job(build_method(method, settings), settings, 0)
        size, clock = job.problem.batch_size, job.clock(1)
        self.batches = index_batches({1: job.tasks[1].train}, size, size)[:STEPS]
        self.state = kernels.initialise(job.network, job.optimizer, job.method, job.tables, clock)
        self.work = kernels.Work(job.method, job.tables, clock, self.batches, *np.int32([STEPS, 0, STEPS]))

    def step_arguments(self) -> tuple[Any, ...]:
        job = self.job
        return Fitting(job.network, job.optimizer, Fit()), job.feed.resident, self.state, self.work, np.float32(0.01)

    def compiled_text(self) -> str:
        return kernels.fit.lower(*self.step_arguments()).compile().as_text()

    def step_seconds(self) -> float:
        started = time.perf_counter()
        self.state, report = kernels.fit(*self.step_arguments())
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


def ratio(numerators: Any, denominators: Any) -> str:
    ratios = np.divide(numerators, denominators)
    return f"{np.median(ratios):.2f}× ({ratios.min():.2f} to {ratios.max():.2f})"


@contextmanager
def peer_measure(peer_python: str, *arguments: str) -> Iterator[Callable[[], float]]:
    command = [peer_python, str(PEERS), *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def seconds() -> float:
            print(file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        yield seconds


def compare_step(
    name: str, method: str, peers: list[str], data_dir: str, peer_python: str, rounds: int
) -> dict[str, Any]:
    """With the peer `autocast`, our step is also taken in bfloat16."""
    stepper, matrix = Stepper(method, data_dir), jnp.ones((2048, 2048))

    def peak_flops() -> float:
        started = time.perf_counter()
        (matrix @ matrix).block_until_ready()
        return 2 * 2048**3 / (time.perf_counter() - started)

    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        batch = stepper.job.tables.batch(stepper.job.feed.resident, stepper.batches.reshape(-1, 4), mixed=False)
        np.savez(data := Path(folder, "batches.npz"), x=batch.inputs, y=batch.labels)
        sides = {peer: running.enter_context(peer_measure(peer_python, peer, method, str(data))) for peer in peers}
        if "autocast" in peers:
            sides["bfloat16"] = Stepper(method, data_dir, {"model.precision": "bfloat16"}).step_seconds
        timings = alternate(rounds, **sides, ours=stepper.step_seconds, peak_flops=peak_flops)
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
