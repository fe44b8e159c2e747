"""One pass over split CIFAR-10 with the reduced ResNet-18, beside Avalanche with the same settings.

Avalanche needs the environment that `experiments.speed` describes, and CIFAR's binary files.
"""

import itertools
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from cl_jax.report.tables import TextTable
from experiments.harness import Experiment, parser, percent
from experiments.speed.processes import command

PEER = Path(__file__).with_name("online_peer.py")
SEEDS = (0, 1, 2, 3, 4)
SIDES = ("avalanche", "cl_jax", "newest")
JOB = ("--benchmark", "split_cifar10", "--stream", "sharp", "--class-order", "natural")
SHARED = ("model.kind=resnet18_reduced", "data.valid_share=0", "stream.evaluations=0")
# Avalanche averages the new and the replayed batch's losses, where we add them: so half its rate is the same step.
METHODS = {
    "er": ("er.capacity=1000", "er.balanced=true", "train.learning_rate=0.05"),
    "er_ace": ("er_ace.capacity=1000", "er_ace.balanced=true", "er_ace.only_present=true", "train.learning_rate=0.05"),
    "gdumb": ("gdumb.capacity=1000", "gdumb.epochs=5", "train.learning_rate=0.1"),
}


def avalanche(name: str, method: str, seed: int, options: Any) -> dict[str, float]:
    words = [options.peer_python, PEER, method, str(seed), options.data_dir]
    started = time.perf_counter()
    output = subprocess.run(words, check=True, capture_output=True, text=True).stdout
    return {"accuracy": float(output), "seconds": time.perf_counter() - started}


def ours(name: str, method: str, seed: int, options: Any) -> dict[str, float]:
    python = options.newest_python if name.startswith("newest") else sys.executable
    job = ("--method", method, *JOB, "--seeds", seed, "--data-dir", options.data_dir)
    run = command(*job, "--set", *SHARED, *METHODS[method], cold=True, python=python)
    return {"accuracy": run["accuracy"], "seconds": run["seconds"]}


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--peer-python", required=True, help="the Python of Avalanche's environment")
    arguments.add_argument("--newest-python", help="for the side `newest`: a Python with cl_jax and the newest JAX")
    arguments.add_argument("--sides", nargs="+", default=SIDES[:2], choices=SIDES)
    arguments.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    arguments.add_argument("--methods", nargs="+", default=list(METHODS), choices=list(METHODS))
    options = arguments.parse_args()
    experiment = Experiment("online")
    rows = []
    for method in options.methods:
        measured = {side: [] for side in options.sides}
        for seed, side in itertools.product(options.seeds, options.sides):  # The sides take turns.
            measure = avalanche if side == "avalanche" else ours
            measured[side].append(experiment.cell(f"{side}/{method}/{seed}", measure, method, seed, options))
        for side, cells in measured.items():
            seconds = ", ".join(f"{cell['seconds']:.0f}" for cell in cells)
            rows.append([method, side, percent([cell["accuracy"] for cell in cells]), seconds])
    print(TextTable(["method", "library", "final accuracy", "each seed's seconds"], rows).markdown())
