"""How time and memory grow with the tasks and the data, where there is no peer. Run it with nothing else running."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cl_jax.report.tables import TextTable
from experiments.harness import Experiment, parser
from experiments.speed import backbones, classifier, processes, steps
from experiments.speed.timing import ratio

FEW_ROUNDS = 2
ROUNDS = 6


def rows(experiment: Experiment, files: Path) -> Iterator[tuple[str, str, str]]:
    data_dir = experiment.data_dir
    # Whole runs come first: a process inherits its parent's peak memory, which the later measures raise.
    cell = experiment.cell("many_tasks", processes.many_tasks, FEW_ROUNDS)
    short, long = ([run["training_seconds"] / tasks for run in cell[str(tasks)]] for tasks in (10, 100))
    state, peak = ((cell["100"][0][key] - cell["10"][0][key]) / 90 for key in ("state_bytes", "peak_process_bytes"))
    yield (
        "training time a task, 100 tasks over 10",
        ratio(long, short),
        f"a task adds {state / 1e3:.1f} kB of state, {peak / 1e3:.0f} kB to the process",
    )

    cell = experiment.cell("full_size_cifar", processes.full_size_cifar, data_dir)
    yield "peak memory, si_xda on full-size cifar", f"{cell['peak_process_bytes'] / 1e9:.2f} GB", "120,000 images"

    for source, cost in experiment.cell("large_data", processes.large_data).items():
        yield f"own data, {source}", f"{cost['seconds']:.0f} s", f"{cost['peak_process_bytes'] / 1e9:.2f} GB"

    cell = experiment.cell("from_disk", processes.from_disk, FEW_ROUNDS)
    disk, resident = ([run["training_seconds"] / cell["steps"] for run in cell[side]] for side in ("disk", "resident"))
    peak = max(run["peak_process_bytes"] for run in cell["disk"])
    detail = f"{1e3 * np.median(disk):.2f} against {1e3 * np.median(resident):.2f} ms; {peak / 1e9:.2f} GB"
    yield "a step on 12 GB from disk, over one from memory", ratio(disk, resident), detail

    cell = experiment.cell("vectorising", processes.vectorising, FEW_ROUNDS)
    yield "four seeds under vmap, against one by one", ratio(cell["off"], cell["on"]), "si on the digits"

    for kind, accuracies in experiment.cell("precision", processes.precision, data_dir).items():
        yield f"ewc on three permuted MNIST tasks, {kind}", f"{np.mean(accuracies):.2%}", "three seeds"

    cell = experiment.cell("learn", backbones.learn_a_class)
    yield "learn, for a class of 200 photos", f"{cell['rest']:.1f} s", f"beyond {cell['features']:.0f} s of features"

    cell = experiment.cell("fisher", steps.fisher_cost, data_dir, ROUNDS)
    yield "Fisher pass, in epochs", ratio(cell["fisher"], cell["step"]), f"{cell['extra_bytes'] / 1e9:.2f} GB more"

    cell = experiment.cell("one_text_at_a_time", classifier.one_text_at_a_time, files)
    for calls, seconds, memory in zip((100, 1000), cell["seconds"], cell["bytes"], strict=True):
        yield (
            f"partial_fit and predict on one text, by call {calls}",
            f"{1e3 * seconds:.0f} ms",
            f"{memory / 1e9:.2f} GB",
        )


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--files", type=Path, default=Path("data"), help="it holds text/clinc150_train.csv")
    options = arguments.parse_args()
    measured = rows(Experiment("speed", options.data_dir), options.files)
    print(TextTable(["measure", "median (range)", "detail"], [list(row) for row in measured]).markdown())
