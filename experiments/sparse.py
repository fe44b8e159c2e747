"""Sparse XdA and its rivals, with no task label at test time. Name the parts to run; the tables show what is stored."""

import itertools
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import cl_jax
from cl_jax.data.readers.benchmarks import read_mnist
from cl_jax.report.tables import Number, TextTable
from cl_jax.storage.files import cache_folder
from experiments.harness import Experiment, parser, percent

SEEDS = (0, 1, 2)
MNIST = {"scenario": "domain", "data.train_per_task": 5000, "data.test_per_task": 1000, "data.test_every": 100}
PERMUTED = MNIST | {"benchmark": "permuted_mnist", "tasks": 100}
ROTATED = MNIST | {"benchmark": "rotated_mnist", "tasks": 20}
STREAM = PERMUTED | {"tasks": 20}
CIFAR = {"benchmark": "cifar", "model.widths": [16, 32, 64, 512, 512], "epochs": 40, "data.test_every": 10}
CIFAR |= {"si.strength": 0.1}
WIDE = {"model.widths": [4000, 400], "sxda.shares": [0.008, 0.16], "sxda.candidates": 1, "si.strength": 0.01}
LONG = {
    # Two passes over the 54,000 training images are 844 batches.
    250: {"data.train_per_task": 0, "data.test_per_task": 2000, "epochs": 2, "sxda.vote": 0.3}
    | {"train.learning_rate": 0.3, "train.schedule": "step", "train.milestones": [1], "train.rate_divisor": 5},
    1000: {"data.test_per_task": 256},
}
READOUTS = ("accuracy", "network_alone", "statistics_alone")
COSTS = ("training_seconds", "evaluation_seconds", "seconds", "state_bytes")
AS_XDG = {"sxda.choice": "random", "sxda.normalise": False, "sxda.shares": [0.2]}


def apart(tasks: int) -> dict[str, Any]:
    """No two contexts share a unit, and together they use as many weights as the 400-400 network has."""
    units = max(k for k in range(1, 400) if tasks * k * (784 + k + 10) <= 400 * (784 + 400 + 10))
    return {"model.widths": [tasks * units] * 2, "sxda.shares": [1 / tasks]}


def contestants(tasks: int) -> dict[str, tuple[str, dict[str, Any], list[float]]]:
    """Each one's method, settings and three strengths of SI."""
    return {
        "si_sxda": ("si_sxda", {}, [0.001, 0.003, 0.01]),
        "si_xdg, task found": ("si_sxda", AS_XDG, [0.003, 0.01, 0.03]),
        "separate networks, task found": ("si_sxda", apart(tasks), [0.002, 0.02, 0.2]),
        **{method: (method, {}, [0.01, 0.03, 0.1]) for method in ("si", "si_ln", "si_cos_axda")},
    }


def measure(name: str, experiment: Experiment, method: str, seed: int, settings: dict[str, Any]) -> dict[str, Any]:
    started = time.perf_counter()
    results = experiment.run(name, method, seeds=[seed], **settings)
    (run,) = results["runs"]
    (cost,) = results["cost"]
    cell = {name: own["average_accuracy"] for name, own in ({"accuracy": run} | run["readouts"]).items()}
    cell |= {key: run[key] for key in ("parameters", "contexts") if key in run}
    cell |= {"identified": run.get("readouts", {}).get("task_inferred", run).get("task_identification", [None])[-1]}
    return cell | cost | {"seconds": time.perf_counter() - started}


def compare(experiment: Experiment, part: str, protocol: dict[str, Any], only: list[str] | None) -> None:
    for label, (method, own, strengths) in contestants(protocol["tasks"]).items():
        if not only or label.partition(",")[0] in only:
            name = f"{part}/{label}"
            settings = protocol | own
            tuned = experiment.cell(f"{name}/tuning", experiment.tune, method, "si.strength", strengths, **settings)
            settings |= {"si.strength": tuned["chosen"]} | ({"sxda.compare": True} if label == "si_sxda" else {})
            for seed in SEEDS:
                experiment.cell(f"{name}/{seed}", measure, experiment, method, seed, settings)


def stream(experiment: Experiment) -> None:
    """The run with boundaries takes as many steps of the same size."""
    online = {"stream": "sharp", "stream.visits": 2, "stream.evaluations": 0}
    forms = {"stream": online, "boundaries": {"epochs": 2, "train.batch_size": 10}}
    for seed in SEEDS:
        for label, own in forms.items():
            experiment.cell(f"stream/{label}/{seed}", measure, experiment, "si_sxda", seed, STREAM | own)


def long(experiment: Experiment, tasks: int) -> None:
    settings = PERMUTED | WIDE | {"data.test_every": tasks} | LONG[tasks]
    experiment.cell(f"{tasks}/si_sxda/0", measure, experiment, "si_sxda", 0, settings | {"tasks": tasks})
    if tasks == 1000:
        experiment.cell("1000/predicting", predicting, experiment, settings)


def predicting(name: str, experiment: Experiment, settings: dict[str, Any]) -> dict[str, Any]:
    """Seconds for a batch of 256 digits from tasks at random, in turns; and how often the shortlist is exact."""
    experiment.run("10", "si_sxda", **settings | {"tasks": 10})
    longest = experiment.runs / "1000/si_sxda/0"
    models = {"10": cl_jax.load(experiment.runs / "10"), "1000": cl_jax.load(longest)}
    models["exact"] = cl_jax.load(longest, settings={"sxda.shortlist": 0})
    digits = read_mnist("mnist", Path(experiment.data_dir or cache_folder() / "data")).x_test.reshape(-1, 784)

    def batches(model: Any) -> np.ndarray:
        orders = np.asarray(model._data.permutations)
        chosen = orders[np.random.default_rng(0).integers(len(orders), size=2560)]
        return np.take_along_axis(digits[:2560], chosen, 1).reshape(10, 256, 28, 28)

    inputs = {key: batches(model) for key, model in models.items()}
    predict = jax.jit(lambda model, x: model(x))
    seconds: dict[str, list[float]] = {key: [] for key in models}
    found: dict[str, list[np.ndarray]] = {key: [] for key in models}
    for turn in range(10):
        for key, model in models.items():
            started = time.perf_counter()
            found[key].append(jax.device_get(predict(model, inputs[key][turn])).task)
            seconds[key] += [time.perf_counter() - started] * (turn > 0)
    return seconds | {"agreement": float(np.mean(np.equal(found["1000"], found["exact"])))}


def tables(experiment: Experiment) -> None:
    groups: dict[str, list[dict[str, Any]]] = {}
    for name, cell in experiment.cells.items():
        group, _, seed = name.rpartition("/")
        if seed.isdecimal():
            groups.setdefault(group, []).append(cell)
            if "task_inferred" in cell:
                inferred = {key: cell[f"task_inferred_{key}".removesuffix("_accuracy")] for key in READOUTS}
                groups.setdefault(f"{group}, task inferred", []).append(cell | inferred)
    rows: list[Any] = []
    for name, cells in sorted(groups.items()):
        strength = experiment.cells.get(f"{name}/tuning", {}).get("chosen", "")
        shares = [percent([cell.get(key) for cell in cells]) for key in (*READOUTS, "identified")]
        contexts = " ".join(str(cell.get("contexts", "")) for cell in cells).strip()
        steps, testing, whole, size = (np.mean([cell[key] for cell in cells]) for key in COSTS)
        learning = whole - testing if whole > steps + testing else np.nan  # a resumed run timed only its last piece
        rows.append([name, str(strength), *shares, contexts, *map(Number, (steps, learning, testing, size / 1e6))])
    costs = ["steps (s)", "all but testing (s)", "testing (s)", "state (MB)"]
    print(TextTable(["run", "strength", *READOUTS, "identified", "contexts", *costs], rows).markdown())
    cells = experiment.cells
    thesis = Experiment("thesis_small").cells
    seeds = [seed for seed in SEEDS if f"cifar/si_sxda/{seed}" in cells]
    for readout, rival in itertools.product(READOUTS[:2], ("si_ln", "hat")):
        gaps = [cells[f"cifar/si_sxda/{seed}"][readout] - thesis[f"{rival}/{seed}"][rival]["final"] for seed in seeds]
        print(f"CIFAR, task given, {readout} over {rival}: {percent(gaps or [None])}")
    if cell := cells.get("1000/predicting"):
        print({key: float(np.median(values)) for key, values in cell.items()})


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("parts", nargs="*", help="permuted, rotated, stream, cifar, 250 or 1000")
    arguments.add_argument("--only", nargs="+", help="these contestants, up to their comma")
    options = arguments.parse_args()
    experiment = Experiment("sparse", options.data_dir)
    for part in options.parts:
        if part in ("permuted", "rotated"):
            compare(experiment, part, PERMUTED if part == "permuted" else ROTATED, options.only)
        elif part == "stream":
            stream(experiment)
        elif part == "cifar":
            for seed in SEEDS:
                experiment.cell(
                    f"cifar/si_sxda/{seed}", measure, experiment, "si_sxda", seed, CIFAR | {"sxda.compare": True}
                )
        else:
            long(experiment, int(part))
    tables(experiment)
