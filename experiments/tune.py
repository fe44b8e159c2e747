"""Chooses the defaults that ship with the digit and MNIST benchmarks, and writes them to `tuned.toml`.

Every method gets the same budget: five values of its main setting, on one seed, judged by validation accuracy. While
the best lies at an end of the grid, the next value beyond is tried too.
"""

from pathlib import Path

import tomli_w

from cl_jax.experiment import request
from cl_jax.methods.names import parts_of
from experiments.harness import Experiment, parser

GRIDS = {
    "xda.strength": [1, 3, 10, 30, 100],
    "xdg.share": [0.2, 0.35, 0.5, 0.65, 0.8],
    "hat.strength": [0.1, 0.25, 0.75, 1.5, 3],
    "packnet.prune": [0.5, 0.6, 0.7, 0.8, 0.9],
    "lfl.strength": [0.001, 0.01, 0.05, 0.3, 1],
    "lwf.strength": [0.1, 0.3, 1, 3, 10],
    "er.strength": [0.3, 1, 3, 10, 30],
    "derpp.alpha": [0.01, 0.03, 0.1, 0.3, 1],
    "mas.strength": [0.001, 0.01, 0.1, 1, 10],
    "icarl.strength": [0.1, 0.3, 1, 3, 10],
}
# The better a task is solved, the smaller its Fisher, and the larger the strength must be.
BENCHMARKS = {
    "permuted_digits": ({"ewc.strength": [3, 10, 30, 100, 300], "si.strength": [0.03, 0.1, 0.3, 1, 3]}, {}),
    "split_mnist": (
        {"ewc.strength": [1e2, 1e3, 1e4, 1e5, 1e6], "si.strength": [1, 10, 100, 1e3, 1e4]},
        {"data.train_per_task": 4000},
    ),
    "permuted_mnist": (
        {"ewc.strength": [0.1, 0.3, 1, 3, 10], "si.strength": [0.001, 0.003, 0.01, 0.03, 0.1]},
        {"data.train_per_task": 5000, "data.test_per_task": 2000},
    ),
    "split_digits": ({"ewc.strength": [10, 1e2, 1e3, 1e4, 1e5], "si.strength": [0.1, 1, 10, 100, 1e3]}, {}),
}
EVERYWHERE = ["ewc", "si", "lfl", "lwf", "er", "derpp", "mas", "icarl"]
WITH_TASK = [f"{base}_{suffix}" for suffix in ("xda", "ln", "1xda", "xdg") for base in ("ewc", "si")]
WITH_TASK += ["xda", "xdg", "hat", "packnet"]
WITHOUT_TASK = ["ewc_cos_axda", "si_cos_axda"]
SGD_RATES = [0.001, 0.003, 0.01, 0.03, 0.1]


def tune(benchmark: str, data_dir: str, only: list[str] | None) -> None:
    experiment = Experiment(f"tuning_{benchmark}", data_dir)
    (grids, sample) = BENCHMARKS[benchmark]
    for scenario in ("task", "domain", "class") if benchmark.startswith("split") else ("task",):
        for method in EVERYWHERE + (WITH_TASK if scenario == "task" else WITHOUT_TASK):
            if only and method not in only:
                continue
            key, values = next(
                item for item in (grids | GRIDS).items() if item[0].startswith(f"{parts_of(method)[0]}.")
            )
            options = {"benchmark": benchmark, "scenario": scenario, **sample}
            experiment.tuned(f"{scenario}/{method}", method, key, values, **options)
    if benchmark == "permuted_digits":
        # A baseline, and not a default: all methods share one rate, so that they share their joint references.
        experiment.tuned("baseline/sgd", "sgd", "train.learning_rate", SGD_RATES, benchmark=benchmark)


def write_defaults() -> None:
    tables: dict[str, dict[str, dict[str, dict[str, float]]]] = {}
    for benchmark in BENCHMARKS:
        for name, cell in Experiment(f"tuning_{benchmark}").cells.items():
            scenario, method = name.split("/")
            if scenario != "baseline":
                methods = tables.setdefault(benchmark, {}).setdefault(scenario, {})
                methods["+".join(parts_of(method))] = {cell["setting"]: cell["chosen"]}
    for method, cell in Experiment("thesis_strengths").cells.items():  # `experiments.thesis tuned` searches these.
        methods = tables.setdefault("cifar", {}).setdefault("task", {})
        methods["+".join(parts_of(method))] = {cell["setting"]: cell["chosen"]}
    header = "# Written by experiments/tune.py: [benchmark.scenario.method], chosen on validation data.\n\n"
    Path(request.__file__).with_name("tuned.toml").write_text(header + tomli_w.dumps(tables))


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--benchmarks", nargs="*", default=list(BENCHMARKS), choices=list(BENCHMARKS))
    arguments.add_argument("--methods", nargs="+", help="only these")
    options = arguments.parse_args()
    for benchmark in options.benchmarks:
        tune(benchmark, options.data_dir, options.methods)
    write_defaults()
