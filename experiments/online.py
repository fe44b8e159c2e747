"""One pass over split CIFAR-10 with the reduced ResNet-18, beside Avalanche with the same settings.

Avalanche needs the environment that `experiments.speed` describes, and CIFAR's binary files.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from cl_jax.files import read_json
from cl_jax.report.tables import Table
from experiments.harness import Experiment, parser, percent

PEER = Path(__file__).with_name("online_peer.py")
SEEDS, SIDES = (0, 1, 2, 3, 4), ("avalanche", "cl_jax", "newest")
JOB = ("--benchmark", "split_cifar10", "--stream", "sharp", "--class-order", "natural")
SHARED = ("model.kind=resnet18_reduced", "data.valid_share=0", "stream.evaluations=0")
# Avalanche averages the new and the replayed batch's losses, where we add them: so half its rate is the same step.
METHODS = {
    "er": ("er.capacity=1000", "er.balanced=true", "train.learning_rate=0.05"),
    "er_ace": ("er_ace.capacity=1000", "er_ace.balanced=true", "er_ace.only_present=true", "train.learning_rate=0.05"),
    "gdumb": ("gdumb.capacity=1000", "gdumb.epochs=5", "train.learning_rate=0.1"),
}


def timed(*words: Any) -> tuple[float, str]:
    """Each process gets an empty cache, so that its time includes compiling."""
    with tempfile.TemporaryDirectory() as cache:
        started, environment = time.perf_counter(), os.environ | {"CL_JAX_CACHE": cache}
        output = subprocess.check_output([*map(str, words)], env=environment, stderr=subprocess.PIPE, text=True)
        return time.perf_counter() - started, output


def avalanche(name: str, method: str, seed: int, options: Any) -> dict[str, float]:
    seconds, output = timed(options.peer_python, PEER, method, seed, options.data_dir)
    return {"accuracy": float(output), "seconds": seconds}


def ours(name: str, method: str, seed: int, options: Any) -> dict[str, float]:
    python = options.newest_python if name.startswith("newest") else sys.executable
    with tempfile.TemporaryDirectory() as out:
        where = ("--seeds", seed, "--data-dir", options.data_dir, "--out", out)
        seconds, _ = timed(python, "run.py", "--method", method, *JOB, *where, "--set", *SHARED, *METHODS[method])
        return {"accuracy": read_json(Path(out, "results.json"))["runs"][0]["pooled_accuracy"], "seconds": seconds}


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--peer-python", required=True, help="the Python of Avalanche's environment")
    arguments.add_argument("--newest-python", help="for the side `newest`: a Python with cl_jax and the newest JAX")
    arguments.add_argument("--sides", nargs="+", default=SIDES[:2], choices=SIDES)
    arguments.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    arguments.add_argument("--methods", nargs="+", default=list(METHODS), choices=list(METHODS))
    options = arguments.parse_args()
    experiment, rows = Experiment("online"), []
    for method in options.methods:
        measured = {side: [] for side in options.sides}
        for seed, side in itertools.product(options.seeds, options.sides):  # The sides take turns.
            measure = avalanche if side == "avalanche" else ours
            measured[side].append(experiment.cell(f"{side}/{method}/{seed}", measure, method, seed, options))
        for side, cells in measured.items():
            seconds = ", ".join(f"{cell['seconds']:.0f}" for cell in cells)
            rows.append([method, side, percent([cell["accuracy"] for cell in cells]), seconds])
    print(Table(["method", "library", "final accuracy", "each seed's seconds"], rows).markdown())
