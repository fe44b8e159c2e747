"""Times cl_jax and its peers side by side, and measures its memory. Run it with nothing else running.

The peers need their own environment:
    python -m venv ../peers && ../peers/bin/pip install torch==2.14.1 torchvision==0.29.1 avalanche-lib==0.6.0
    ../peers/bin/pip install transformers timm onnxruntime onnxscript
So does the newest JAX:
    python3.13 -m venv ../newest && ../newest/bin/pip install -e '.[backbones]'
"""

import itertools
import sys
from typing import Any

import numpy as np

from cl_jax.report.tables import TextTable
from experiments.harness import Experiment, parser
from experiments.speed import backbones, processes, steps
from experiments.speed.steps import ratio

PEERS = {
    "ewc": ["avalanche", "eager", "compiled"],
    "si": ["avalanche", "eager", "compiled"],
    "si_xda": ["eager", "compiled"],
}


def rows(experiment: Experiment, options: Any) -> Any:
    data_dir = experiment.data_dir
    peer_python = options.peer_python
    rounds = options.rounds
    few = max(1, rounds // 3)
    # Whole runs come first: a process inherits its parent's peak memory, which the steps below raise.
    cell = experiment.cell("split_mnist", processes.compare_split_mnist, data_dir, peer_python, few)
    for side, label in {"ours": "compiled before", "cold": "first run"}.items():
        seconds = f"{np.median(cell[side]):.1f} against {np.median(cell['peer']):.1f} s"
        yield f"split_mnist ewc process, {label}, against Avalanche", ratio(cell["peer"], cell[side]), seconds

    cell = experiment.cell("many_tasks", processes.many_tasks, few)
    short, long = ([run["training_seconds"] / tasks for run in cell[str(tasks)]] for tasks in (10, 100))
    state, peak = ((cell["100"][0][key] - cell["10"][0][key]) / 90 for key in ("state_bytes", "peak_process_bytes"))
    yield (
        "training time a task, 100 tasks over 10",
        ratio(long, short),
        f"a task adds {state / 1e3:.1f} kB of state, {peak / 1e3:.0f} kB to the process",
    )

    first_runs = {
        "default_run": (sys.executable, "all"),
        "default_run/newest JAX": (options.newest_python, "all"),
        "default_run/final reference": (sys.executable, "final"),
    }
    for name, how in first_runs.items():
        cell = experiment.cell(name, processes.default_run, *how, few)
        seconds = np.median(cell["seconds"])
        saving = np.median(np.divide(cell["saving_seconds"], cell["seconds"]))
        detail = f"{seconds:.0f} s; checkpoints {saving:.1%}"
        yield f"{name}, in bare imports", ratio(cell["seconds"], cell["bare"]), detail

    cell = experiment.cell("full_size_cifar", processes.full_size_cifar, data_dir)
    yield "peak memory, si_xda on full-size cifar", f"{cell['peak_process_bytes'] / 1e9:.2f} GB", "120,000 images"

    for source, cost in experiment.cell("large_data", processes.large_data).items():
        yield f"own data, {source}", f"{cost['seconds']:.0f} s", f"{cost['peak_process_bytes'] / 1e9:.2f} GB"

    cell = experiment.cell("from_disk", processes.from_disk, few)
    disk, resident = ([run["training_seconds"] / cell["steps"] for run in cell[side]] for side in ("disk", "resident"))
    peak = max(run["peak_process_bytes"] for run in cell["disk"])
    detail = f"{1e3 * np.median(disk):.2f} against {1e3 * np.median(resident):.2f} ms; {peak / 1e9:.2f} GB"
    yield "a step on 12 GB from disk, over one from memory", ratio(disk, resident), detail

    cell = experiment.cell("vectorising", processes.vectorising, few)
    yield "four seeds under vmap, against one by one", ratio(cell["off"], cell["on"]), "si on the digits"

    for method, peers in PEERS.items():
        cell = experiment.cell(f"step/{method}", steps.compare_step, method, peers, data_dir, peer_python, rounds)
        ours = np.median(cell["ours"])
        peak = max(cell["peak_flops"])
        yield (
            f"AlexNet {method} step",
            f"{1e3 * ours:.0f} ms",
            f"{cell['flops'] / ours / peak:.0%} of {peak / 1e9:.0f} GFLOPS",
        )
        for peer in peers:
            yield f"  against {peer}", ratio(cell[peer], cell["ours"]), f"{1e3 * np.median(cell[peer]):.0f} ms"

    for size in steps.RESNETS:
        cell = experiment.cell(f"resnet/{size}", steps.compare_resnet, size, data_dir, options, rounds)
        peer = min(cell["contiguous_format"], cell["channels_last"], key=np.median)
        peak = max(cell["peak_flops"])
        for side, label in {"ours": "", "newest": ", newest JAX"}.items():
            ours = np.median(cell[side])
            share = cell["flops"] / ours / peak
            detail = f"{1e3 * ours:.0f} against {1e3 * np.median(peer):.0f} ms; {share:.0%} of the peak"
            yield f"{size} ResNet-18 step{label}, against PyTorch", ratio(peer, cell[side]), detail

    for kind, accuracies in experiment.cell("precision", processes.precision, data_dir).items():
        yield f"ewc on three permuted MNIST tasks, {kind}", f"{np.mean(accuracies):.2%}", "three seeds"

    for model in (*backbones.NAMES, backbones.TEXT_MODEL):
        cell = experiment.cell(f"features/{model}", backbones.compare_features, model, options, rounds)
        for ours, peer in itertools.product(("ours", "newest"), ("peer", "onnx")):
            if {ours, peer} <= cell.keys():
                rates = f"{1 / np.median(cell[ours]):.1f} against {1 / np.median(cell[peer]):.1f} a second"
                yield f"{model}, {ours} against {peer}", ratio(cell[peer], cell[ours]), rates

    cell = experiment.cell("learn", backbones.learn_a_class)
    yield "learn, for a class of 200 photos", f"{cell['rest']:.1f} s", f"beyond {cell['features']:.0f} s of features"

    cell = experiment.cell("fisher", steps.fisher_cost, data_dir, rounds)
    yield "Fisher pass, in epochs", ratio(cell["fisher"], cell["step"]), f"{cell['extra_bytes'] / 1e9:.2f} GB more"


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--peer-python", required=True, help="the Python of the peers' environment")
    arguments.add_argument("--newest-python", required=True, help="a Python that has cl_jax with the newest JAX")
    arguments.add_argument("--rounds", type=int, default=6, help="turns of each step; whole runs take a third as many")
    options = arguments.parse_args()
    measured = rows(Experiment("speed", options.data_dir), options)
    print(TextTable(["measure", "median (range)", "detail"], [list(row) for row in measured]).markdown())
