"""The training steps of AlexNet and ResNet-18, and the Fisher pass, on one 20-class CIFAR task."""

import tempfile
import time
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cl_jax import Average, Fit
from cl_jax.experiment import compiled
from cl_jax.experiment.batches import Chunk
from cl_jax.experiment.job import Job
from experiments.harness import make_job
from experiments.speed.timing import Worker, alternate, worker

PEERS = Path(__file__).with_name("peers.py")
STEPS = 8
RESNETS = {  # Each has its settings, and the steps of one turn.
    "reduced": ({"model.kind": "resnet18_reduced", "train.batch_size": 20}, STEPS),
    "full": ({"model.kind": "resnet18", "train.batch_size": 32}, 2),
}


class Stepper:
    """Runs a few batches of the second task again and again, through the same compiled code as an experiment."""

    def __init__(self, job: Job, steps: int = STEPS) -> None:
        self.job = job
        self.steps = steps
        self.batches = job.batches([1], "train")[:steps]
        self.chunk = Chunk(job.data, job.feed.resident, self.batches, np.int32(steps))
        self.stages = {type(stage.definition): stage for stage in job.stages(1)}
        state = job.within(job.untrained(), 1)
        self.state = compiled.begin_stage(job.devices, job.trainer, state, self.stages[Fit], steps)

    @classmethod
    def on_cifar(
        cls, method: str, data_dir: str, settings: dict[str, Any] | None = None, steps: int = STEPS
    ) -> "Stepper":
        given = {"benchmark": "split_cifar100", "data.classes_per_task": 20, "tasks": 2, "data_dir": data_dir}
        return cls(make_job(method, given | (settings or {})), steps)

    def step_arguments(self) -> tuple[Any, ...]:
        return self.job.trainer, self.state, self.stages[Fit], self.chunk, np.float32(0.01)

    def compiled_text(self) -> str:
        return compiled.fit.lower(*self.step_arguments()).compile().as_text()

    def step_seconds(self) -> float:
        started = time.perf_counter()
        self.state, report = compiled.fit(*self.step_arguments())
        assert report.finite
        return (time.perf_counter() - started) / self.steps

    def fisher_arguments(self) -> tuple[Any, ...]:
        given = self.job.trainer, self.state, self.stages[Average], self.chunk
        return *given, compiled.zero_mean(*given), np.float32(64 * self.steps)

    def fisher_seconds(self) -> float:
        arguments = jax.block_until_ready(self.fisher_arguments())
        started = time.perf_counter()
        self.state, _ = jax.block_until_ready(compiled.visit(*arguments))
        return (time.perf_counter() - started) / self.steps


def peer_measure(peer_python: str, *arguments: str) -> AbstractContextManager[Worker]:
    return worker(peer_python, PEERS, *arguments)


def own_measure(python: str, *arguments: str) -> AbstractContextManager[Worker]:
    """Return cl_jax's side as another environment runs it, with its own version of JAX."""
    return worker(python, "-m", "experiments.speed.other_jax", *arguments)


def compare_step(
    name: str, method: str, peers: list[str], data_dir: str, peer_python: str, rounds: int
) -> dict[str, Any]:
    stepper = Stepper.on_cifar(method, data_dir)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        batch = stepper.job.data.batch(stepper.job.feed.resident, stepper.batches.reshape(-1, 4), mixed=False)
        np.savez(data := Path(folder, "batches.npz"), x=batch.inputs, y=batch.labels)
        sides = {peer: running.enter_context(peer_measure(peer_python, peer, method, str(data))) for peer in peers}
        return alternate(rounds, **sides, ours=stepper.step_seconds)


def compare_resnet(name: str, size: str, data_dir: str, pythons: Any, rounds: int) -> dict[str, Any]:
    """Plain SGD, beside PyTorch in both of its memory formats."""
    stepper = Stepper.on_cifar("sgd", data_dir, *RESNETS[size])
    shape = [*map(str, (stepper.job.config.model.widths[0], stepper.job.problem.batch_size, stepper.steps))]
    with ExitStack() as running:
        sides = {
            layout: running.enter_context(peer_measure(pythons.peer_python, "resnet", layout, *shape))
            for layout in ("contiguous_format", "channels_last")
        }
        sides["newest"] = running.enter_context(own_measure(pythons.newest_python, "resnet", size, data_dir))
        return alternate(rounds, **sides, ours=stepper.step_seconds)


def fisher_cost(name: str, data_dir: str, rounds: int) -> dict[str, Any]:
    stepper = Stepper.on_cifar("ewc", data_dir)
    memory = compiled.visit.lower(*stepper.fisher_arguments()).compile().memory_analysis()
    timings = alternate(rounds, fisher=stepper.fisher_seconds, step=stepper.step_seconds)
    state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(stepper.state))  # The pass hands the state through.
    return timings | {"extra_bytes": memory.temp_size_in_bytes + memory.output_size_in_bytes - state_bytes}
