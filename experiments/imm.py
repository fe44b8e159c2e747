"""The MNIST experiments of Lee et al. (2017): each transfer, each merge, the mixing ratio and the loss surface.

Mode-IMM keeps every task's weights, so one training gives both merges at every ratio.
"""

import itertools
from functools import cache
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import cl_jax
from cl_jax import ops
from cl_jax.data.readers.benchmarks import read_mnist
from cl_jax.report.figures import line_style, new_figure
from cl_jax.report.tables import TextTable
from cl_jax.storage.files import cache_folder
from experiments.harness import Experiment, parser, percent, save_figure

TRAINING = {"train.optimizer": "sgd", "train.learning_rate": 0.1, "train.balance_tail": True}
TRAINING |= {"data.train_per_task": 10_000, "imm.batches": 16}
PROTOCOLS: dict[str, dict[str, Any]] = {
    "disjoint": {"benchmark": "split_mnist", "scenario": "class", "tasks": 2, "data.classes_per_task": 5},
    "shuffled": {"benchmark": "permuted_mnist", "scenario": "domain", "tasks": 3},
}
TRANSFERS = {
    "none": {"imm.weight_transfer": False},
    "weight": {},
    "weight + L2": {"imm.l2_transfer": True},
    "weight + drop": {"imm.drop_transfer": True},
    "weight + L2 + drop": {"imm.l2_transfer": True, "imm.drop_transfer": True},
}
L2_STRENGTHS = [1e-4, 1e-3, 1e-2, 1e-1, 1]  # tried on weight + L2, with mean-IMM
SEEDS = (0, 1, 2)
LAST_SHARES = np.linspace(0, 1, 11)
PLANE = np.linspace(-0.25, 1.25, 19)  # shares of the second and the third solution
SURFACE_IMAGES = 500


@cache
def mnist_test(data_dir: str) -> tuple[jax.Array, jax.Array]:
    source = read_mnist("mnist", Path(data_dir) if data_dir else cache_folder() / "data")
    return jnp.asarray(source.x_test), jnp.asarray(source.y_test)


@jax.jit
def accuracy_and_loss(predict: Any, images: jax.Array, labels: jax.Array, tasks: jax.Array | None) -> jax.Array:
    """Over all tasks' permutations. Disjoint tasks have none, and are not told apart."""
    found = predict(images)[0] if tasks is None else jax.lax.map(lambda task: predict(images, task)[0], tasks)
    likelihood = found[..., jnp.arange(len(labels)), labels]
    return jnp.stack([jnp.mean(found.argmax(-1) == labels), -jnp.log(likelihood + 1e-12).mean()])


@jax.jit
def averaged(solutions: list[Any], ratios: jax.Array) -> Any:
    """Mean-IMM of loaded runs, which are pytrees. Unlike `imm.alphas`, a ratio may be negative."""

    # By their leaves, since each run's own ratios are part of its structure.
    merged = ops.imm_mean([jax.tree.leaves(solution) for solution in solutions], ratios)
    return jax.tree.unflatten(jax.tree.structure(solutions[0]), merged)


def measure(name: str, experiment: Experiment, protocol: str, transfer: str) -> dict[str, Any]:
    options = TRAINING | PROTOCOLS[protocol] | TRANSFERS[transfer]
    if "imm.l2_transfer" in options:
        tuning = (experiment.tune, "imm_mean", "imm.l2_strength", L2_STRENGTHS)
        options["imm.l2_strength"] = experiment.cell(f"tuning/{protocol}", *tuning, **options)["chosen"]
    experiment.run(name, "imm_mode", seeds=SEEDS, **options)
    count = PROTOCOLS[protocol]["tasks"]
    (images, labels) = mnist_test(experiment.data_dir)
    tasks = jnp.arange(count) if protocol == "shuffled" else None
    # Equal ratios first; then the last task's share grows, and the others split the rest.
    mixes = [[(1 - last) / (count - 1)] * (count - 1) + [last] for last in (1 / count, *LAST_SHARES)]

    def mode(seed: int, ratios: Any) -> Any:
        return cl_jax.load(experiment.runs / name, seed=seed, settings={"imm.alphas": [float(r) for r in ratios]})

    cell: dict[str, Any] = {"mean": [], "mode": []}
    for seed in SEEDS:
        solutions = [mode(seed, corner) for corner in np.eye(count)]
        for merge, accuracies in cell.items():
            merged = (mode(seed, mix) if merge == "mode" else averaged(solutions, jnp.array(mix)) for mix in mixes)
            accuracies.append([round(float(accuracy_and_loss(one, images, labels, tasks)[0]), 4) for one in merged])
    if tasks is not None and transfer in ("none", "weight"):
        points = (averaged(solutions, jnp.array([1 - a - b, a, b])) for b, a in itertools.product(PLANE, PLANE))
        losses = [accuracy_and_loss(one, images[:SURFACE_IMAGES], labels[:SURFACE_IMAGES], tasks)[1] for one in points]
        cell["surface"] = np.array(losses, float).round(3).reshape(len(PLANE), -1).tolist()
    return cell


def measure_regmean(name: str, experiment: Experiment, protocol: str) -> list[float]:
    """Return each seed's accuracy. The tasks train as they do for IMM with weight-transfer."""
    options = {key: value for key, value in (TRAINING | PROTOCOLS[protocol]).items() if key != "imm.batches"}
    experiment.run(name, "regmean", seeds=SEEDS, **options | {"regmean.batches": TRAINING["imm.batches"]})
    images, labels = mnist_test(experiment.data_dir)
    tasks = jnp.arange(PROTOCOLS[protocol]["tasks"]) if protocol == "shuffled" else None
    merges = [cl_jax.load(experiment.runs / name, seed=seed) for seed in SEEDS]
    return [round(float(accuracy_and_loss(merge, images, labels, tasks)[0]), 4) for merge in merges]


def ratios_figure(cells: dict[tuple[str, str], Any]) -> Figure:
    figure = new_figure(8, 6)
    panels = figure.subplots(2, 2, sharex=True, sharey=True)
    for axes, (protocol, merge) in zip(panels.flat, itertools.product(PROTOCOLS, ("mean", "mode")), strict=True):
        for index, transfer in enumerate(TRANSFERS):
            accuracy = 100 * np.mean(cells[protocol, transfer][merge], axis=0)[1:]
            axes.plot(LAST_SHARES, accuracy, marker="o", ms=3, label=transfer, **line_style(index))
        axes.set(title=f"{protocol} MNIST, {merge}-IMM", xlabel="the last task's mixing ratio", ylabel="accuracy (%)")
        axes.label_outer()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5, title="transfer")
    return figure


def surface_figure(surfaces: dict[str, Any]) -> Figure:
    figure = new_figure(8, 3.3)
    second, third = np.meshgrid(PLANE, PLANE)
    panels = figure.subplots(1, 2)
    levels = np.linspace(0, 3, 16)
    for axes, (title, losses) in zip(panels, surfaces.items(), strict=True):
        filled = axes.contourf(second + third / 2, third * 3**0.5 / 2, losses, levels, cmap="viridis_r", extend="max")
        for label, x, y in (("task 0", 0, 0), ("task 1", 1, 0), ("task 2", 0.5, 3**0.5 / 2), ("mean", 0.5, 3**0.5 / 6)):
            axes.plot(x, y, "wo", mec="k")
            axes.annotate(
                label, (x, y), (0, 7), textcoords="offset points", ha="center", bbox={"fc": "w", "lw": 0, "pad": 1}
            )
        axes.set(title=title, aspect="equal")
        axes.set_axis_off()
    figure.colorbar(filled, ax=panels, label="test loss on all three tasks", shrink=0.8)
    return figure


if __name__ == "__main__":
    experiment = Experiment("imm", parser(__doc__).parse_args().data_dir)
    keys = itertools.product(PROTOCOLS, TRANSFERS)
    cells = {key: experiment.cell("/".join(key), measure, experiment, *key) for key in keys}
    save_figure("imm_ratios", ratios_figure, cells)
    titles = {"weight": "with weight-transfer", "none": "each task from new weights"}
    save_figure("imm_surface", surface_figure, {titles[key]: cells["shuffled", key]["surface"] for key in titles})
    columns = {"last task's weights": ("mean", -1), "mean-IMM": ("mean", 0), "mode-IMM": ("mode", 0)}
    rows = []
    for (protocol, transfer), cell in cells.items():
        regmean = [np.nan]
        if transfer == "weight":
            regmean = experiment.cell(f"regmean/{protocol}", measure_regmean, experiment, protocol)
        merges = [percent(np.array(cell[merge])[:, mix]) for merge, mix in columns.values()]
        rows.append([protocol, transfer, *merges, percent(regmean)])
    print(TextTable(["MNIST", "transfer", *columns, "RegMean"], rows).markdown())
