"""Whole runs, each in a process of its own."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import cl_jax
from cl_jax.data.readers.benchmarks import LAYOUTS
from cl_jax.storage.files import read_json
from experiments.speed.steps import PEERS
from experiments.speed.timing import alternate, timed


def command(*arguments: Any, cold: bool = False, python: str = sys.executable) -> dict[str, Any]:
    """The run's wall time, final accuracy and stored costs. `cold` leaves it no compiled code from earlier runs."""
    with tempfile.TemporaryDirectory() as out:
        environment = os.environ | ({"CL_JAX_CACHE": f"{out}/cache"} if cold else {})
        started = time.perf_counter()
        words = [python, "run.py", "--reference", "none", "--out", out, *map(str, arguments)]
        subprocess.run(words, env=environment, check=True, capture_output=True)
        seconds = time.perf_counter() - started
        results = read_json(Path(out, "results.json"))
        return {"seconds": seconds, "accuracy": results["runs"][0]["pooled_accuracy"]} | results["cost"][0]


def compare_split_mnist(name: str, data_dir: str, peer_python: str, rounds: int) -> dict[str, Any]:
    peer = [peer_python, str(PEERS), "split_mnist", data_dir]
    avalanche = timed(lambda: subprocess.run(peer, check=True, capture_output=True))
    job = ("--method", "ewc", "--benchmark", "split_mnist", "--scenario", "domain", "--data-dir", data_dir)
    job += ("--set", "ewc.batches=0", "ewc.labels=sampled")  # like the peer's: all examples, one backward pass each
    ours, cold = (lambda cold=cold: command(*job, cold=cold)["seconds"] for cold in (False, True))
    return alternate(rounds, peer=avalanche, ours=ours, cold=cold)


def many_tasks(name: str, rounds: int) -> dict[str, Any]:
    job = ("--method", "si_xda", "--epochs", 10, "--set", "train.schedule=fixed")
    runs = {tasks: [] for tasks in (10, 100)}
    for tasks in [10, 100] + [10, 100] * rounds:  # the first two fill the cache of compiled code
        runs[tasks].append(command(*job, "--tasks", tasks))
    return {str(tasks): costs[1:] for tasks, costs in runs.items()}


def default_run(name: str, python: str, reference: str, rounds: int) -> dict[str, Any]:
    """Its first run, with bare imports before and after."""
    bare = timed(lambda: subprocess.run([python, "-c", "import jax, flax, optax, orbax.checkpoint"], check=True))
    bare()
    first_run = partial(command, "--reference", reference, cold=True, python=python)
    turns = [([bare(), bare()], first_run(), [bare(), bare()]) for _ in range(rounds)]
    costs = {key: [cost[key] for _, cost, _ in turns] for key in ("seconds", "saving_seconds")}
    return costs | {"bare": [float(np.mean(before + after)) for before, _, after in turns]}


def precision(name: str, data_dir: str) -> dict[str, Any]:
    job = {"benchmark": "permuted_mnist", "tasks": 3, "seeds": [0, 1, 2], "epochs": 2, "data.train_per_task": 10_000}
    with tempfile.TemporaryDirectory() as out:
        runs = {
            kind: cl_jax.run(
                "ewc",
                out=Path(out, kind),
                data_dir=data_dir,
                reference="none",
                settings=job | {"model.precision": kind},
            )["runs"]
            for kind in ("float32", "bfloat16")
        }
    return {kind: [run["average_accuracy"] for run in own] for kind, own in runs.items()}


def full_size_cifar(name: str, data_dir: str) -> dict[str, Any]:
    """All images are in memory, but few steps are taken: memory does not depend on their number."""
    with tempfile.TemporaryDirectory() as folder:
        for binary, _ in LAYOUTS.values():
            source = Path(data_dir, binary.folder)
            target = Path(folder, binary.folder)
            target.mkdir()
            (target / binary.names).write_bytes((source / binary.names).read_bytes())
            for batch in binary.batches:
                count = 50_000 if batch == "train.bin" else 10_000
                records = np.fromfile(source / batch, np.uint8).reshape(-1, 3072 + binary.label_bytes)
                records[np.arange(count) % len(records)].tofile(target / batch)
        few = ("--epochs", 2, "--checkpoint-every", 5, "--set", "data.train_per_task=320", "data.test_per_task=256")
        return command("--method", "si_xda", "--benchmark", "cifar", "--data-dir", folder, *few)


def vectorising(name: str, rounds: int) -> dict[str, Any]:
    job = ("--method", "si", "--tasks", 2, "--seeds", 0, 1, 2, 3, "--vectorize")
    return alternate(rounds, **{mode: lambda mode=mode: command(*job, mode)["seconds"] for mode in ("off", "on")})


def large_data(name: str) -> dict[str, Any]:
    """One epoch of a small MLP on noise, at CIFAR's size and at ten times that, so that reading the data dominates."""
    costs = {}
    job = ("--method", "sgd", "--epochs", 1, "--set", "model.kind=mlp", "model.widths=[16]")
    for kind, count in (("npz", 60_000), ("npz", 600_000), ("folder", 6_000), ("folder", 60_000)):
        with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as helper:
            # In another process, or the run would inherit this one's peak memory.
            source = helper.apply(_write_noise, (Path(folder), kind, count))
            costs[f"{kind} of {count:,} images"] = command(*job, "--data", source)
    return costs


def from_disk(name: str, rounds: int) -> dict[str, Any]:
    """One epoch of SI on the default MLP, over 12 GB of images on disk and over 0.9 GB of them in memory."""
    job = ("--method", "si", "--epochs", 1, "--set", "model.kind=mlp", "data.valid_share=0.01")
    costs = {}
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as helper:
        counts = {"resident": 280_000, "disk": 3_900_000}
        sources = {side: helper.apply(_write_arrays, (Path(folder, side), n)) for side, n in counts.items()}
        few = ("data.train_per_task=256000",)  # drawn from all over the file
        for side in ["resident", *["disk", "resident"] * rounds]:  # the first fills the cache of compiled code
            costs.setdefault(side, []).append(command(*job, *few, "--data", sources[side]))
    return {"steps": 256_000 // 64, "disk": costs["disk"], "resident": costs["resident"][1:]}


def _write_arrays(folder: Path, count: int) -> Path:
    folder.mkdir()
    for split, size in {"train": count, "test": 10_000}.items():
        np.save(folder / f"y_{split}.npy", np.arange(size) % 10)
        x = np.lib.format.open_memmap(folder / f"x_{split}.npy", "w+", np.uint8, (size, 32, 32, 3))
        noise = np.random.default_rng(0).integers(256, size=(10_000, 32, 32, 3), dtype=np.uint8)
        for start in range(0, size, len(noise)):
            x[start : start + len(noise)] = noise
        x.flush()
    return folder


def _write_noise(folder: Path, kind: str, count: int) -> Path:
    images = np.random.default_rng(0).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
    labels = np.arange(count) % 10
    if kind == "npz":
        np.savez(folder / "noise.npz", x_train=images, y_train=labels)
        return folder / "noise.npz"
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / str(label)).mkdir(exist_ok=True)
        Image.fromarray(image).save(folder / str(label) / f"{index}.jpg")
    return folder
