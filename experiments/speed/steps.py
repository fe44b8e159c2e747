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

from cl_jax import Average, Fit
from cl_jax.experiment import compiled
from cl_jax.experiment.job.batches import Chunk
from cl_jax.experiment.job.job import Job
from experiments.harness import make_job

PEERS = Path(__file__).with_name("peers.py")
STEPS = 8


class Stepper:
    """Runs a few batches of the second task again and again, through the same compiled code as an experiment."""

    def __init__(self, method: str, data_dir: str, settings: dict[str, Any] | None = None) -> None:
        given = {"benchmark": "split_cifar100", "data.classes_per_task": 20, "tasks": 2, "data_dir": data_dir}
        job = self.job = make_job(method, given | (settings or {}))
        self.batches = job.batches([1], "train")[:STEPS]
        self.chunk = Chunk(job.data, job.feed.resident, self.batches, np.int32(STEPS))
        self.stages = {type(stage.definition): stage for stage in job.stages(1)}
        state = job.learning(compiled.init(job.devices, job.trainer, np.uint32(0), job.classes_after(0)), 1)
        self.state = compiled.begin_stage(job.devices, job.trainer, state, self.stages[Fit], STEPS)

    def step_arguments(self) -> tuple[Any, ...]:
        return self.job.trainer, self.state, self.stages[Fit], self.chunk, np.float32(0.01)

    def compiled_text(self) -> str:
        return compiled.fit.lower(*self.step_arguments()).compile().as_text()

    def step_seconds(self) -> float:
        started = time.perf_counter()
        self.state, report = compiled.fit(*self.step_arguments())
        assert report.finite
        return (time.perf_counter() - started) / STEPS

    def fisher_arguments(self) -> tuple[Any, ...]:
        given = self.job.trainer, self.state, self.stages[Average], self.chunk
        return *given, compiled.zero_mean(*given), np.float32(64 * STEPS)

    def fisher_seconds(self) -> float:
        arguments, started = jax.block_until_ready(self.fisher_arguments()), time.perf_counter()
        self.state, _ = jax.block_until_ready(compiled.visit(*arguments))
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
        batch = stepper.job.data.batch(stepper.job.feed.resident, stepper.batches.reshape(-1, 4), mixed=False)
        np.savez(data := Path(folder, "batches.npz"), x=batch.inputs, y=batch.labels)
        sides = {peer: running.enter_context(peer_measure(peer_python, peer, method, str(data))) for peer in peers}
        if "autocast" in peers:
            sides["bfloat16"] = Stepper(method, data_dir, {"model.precision": "bfloat16"}).step_seconds
        timings = alternate(rounds, **sides, ours=stepper.step_seconds, peak_flops=peak_flops)
    return timings | {"flops": _step_flops(stepper.job)}


def fisher_cost(name: str, data_dir: str, rounds: int) -> dict[str, Any]:
    stepper = Stepper("ewc", data_dir)
    memory = compiled.visit.lower(*stepper.fisher_arguments()).compile().memory_analysis()
    timings = alternate(rounds, fisher=stepper.fisher_seconds, step=stepper.step_seconds)
    state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(stepper.state))  # The pass hands the state through.
    return timings | {"extra_bytes": memory.temp_size_in_bytes + memory.output_size_in_bytes - state_bytes}


def _step_flops(job: Job) -> int:
    """Three products a layer: forward, and backward to the kernel and to the input, which the first does not need."""
    shape, products = (64, *job.network.problem.input_shape), []
    for layer, site in zip(job.network.model.layers, job.network.problem.sites, strict=True):
        fan_in = layer.kernel**2 * shape[-1] if layer.kernel else np.prod(shape[1:])
        products.append(2 * 64 * int(np.prod(site)) * int(fan_in))
        shape = layer.output_shape(shape)
    return 3 * sum(products) - products[0]
