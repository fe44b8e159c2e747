"""Does a network keep learning over 200 permuted MNIST tasks, and can it remember as well?

Each method has one setting tuned, on the permutations of a seed of its own.
"""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from cl_jax.config.settings_file import read_flat
from cl_jax.methods import XdA
from cl_jax.report.figures import PLASTICITY, add_legend, draw_curves, line_style, new_figure
from cl_jax.report.tables import Number, TextTable
from experiments.harness import TUNING_SEED, Experiment, parser, percent, save_figure

PROTOCOL = read_flat(Path(__file__).parent / "protocols" / "plasticity.toml")
SEEDS = (0, 1, 2)
WINDOW = 10
LEARNING = {  # The middle three values are tried, and an outer one if the best lies next to it.
    "l2_init": ("l2_init.strength", [1e-4, 1e-3, 1e-2, 1e-1, 1.0]),
    "shrink_perturb": ("shrink_perturb.shrink", [1e-6, 1e-5, 1e-4, 1e-3, 1e-2]),
    "redo": ("redo.threshold", [0.0, 0.025, 0.1, 0.4, 0.8]),
    "cbp": ("cbp.rate", [1e-6, 1e-5, 1e-4, 1e-3, 1e-2]),
}
REMEMBERING = {
    **dict.fromkeys(("si", "si_ln", "si_xda", "si_sxda"), ("si.strength", [0.001, 0.003, 0.01, 0.03, 0.1])),
    "er": ("er.strength", [0.1, 0.3, 1.0, 3.0, 10.0]),
    "gpm": ("gpm.shares", [[0.5], [0.6], [0.7], [0.8], [0.9]]),
}
CONTROL = "si_ln"  # It shows what XdA owes to layer norm, and runs only alone.
FEWER_TESTS = {"data.test_per_task": 256}  # Finding an example's task among 200 is slow.


class OneHeadXdA(XdA):
    """XdA with the head that the others have. The task chooses only its thresholds."""

    @property
    def needs_task(self) -> bool:
        return False


def measure(name: str, experiment: Experiment, method: str, seed: int, settings: dict[str, Any]) -> dict[str, Any]:
    parts = [own for part in method.split("+") for own in (["si", OneHeadXdA()] if part == "si_xda" else [part])]
    given = {key: value for key, value in PROTOCOL.items() if key != "method"} | settings
    given |= FEWER_TESTS if method.split("+")[0] in REMEMBERING else {}
    (run,) = experiment.run(name, parts, seeds=[seed], settings=given)["runs"]
    online = run["online_accuracy"]
    cell = {"early": np.mean(online[:WINDOW]), "late": np.mean(online[-WINDOW:])}
    if seed == TUNING_SEED:
        return cell | {"validation": run["validation_accuracy"]}
    curves = {
        key: np.round(run[key], 3).tolist() for key in PLASTICITY if method not in REMEMBERING and "+" not in method
    }
    return cell | {"final": run["average_accuracy"], "final_of_first": np.mean(run["accuracy"][-1][:WINDOW])} | curves


def tuned(experiment: Experiment, method: str) -> dict[str, Any]:
    """Return the best setting: by late online accuracy, or for a method that remembers by final validation accuracy."""
    if method not in LEARNING | REMEMBERING:
        return {}
    key, values = (LEARNING | REMEMBERING)[method]
    criterion = "late" if method in LEARNING else "validation"

    def score(value: Any) -> float:
        name = f"tuning/{method}/{np.ravel(value)[0]:g}"
        return experiment.cell(name, measure, experiment, method, TUNING_SEED, {key: value})[criterion]

    place = values.index(max(values[1:-1], key=score))
    return {key: max(values[place - 1 : place + 2], key=score)}


def best_for_learning(experiment: Experiment) -> str:
    def score(method: str) -> float:
        (value,) = tuned(experiment, method).values()
        return experiment.cells[f"tuning/{method}/{value:g}"]["late"]

    return max(LEARNING, key=score)


def seed_result(experiment: Experiment, method: str, seed: int) -> dict[str, Any]:
    settings = {key: value for part in method.split("+") for key, value in tuned(experiment, part).items()}
    return experiment.cell(f"{method}/{seed}", measure, experiment, method, seed, settings)


def over_seeds(experiment: Experiment, method: str) -> dict[str, np.ndarray]:
    cells = [seed_result(experiment, method, seed) for seed in SEEDS]
    return {key: np.array([cell[key] for cell in cells]) for key in cells[0]}


def signs_figure(results: dict[str, dict[str, np.ndarray]]) -> Figure:
    """Each point is the mean over a window of tasks."""
    figure = new_figure(8, 5.6)
    for axes, (key, (scale, quantity, _)) in zip(figure.subplots(2, 2).flat, PLASTICITY.items(), strict=True):
        windows = {name: own[key].reshape(len(SEEDS), -1, WINDOW).mean(axis=2) for name, own in results.items()}
        draw_curves(axes, {name: scale * values for name, values in windows.items()}, quantity)
        axes.xaxis.set_major_formatter(lambda window, _: f"{WINDOW * (window + 1):.0f}")
        axes.set_xticks(np.arange(4, 20, 5))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(results))
    return figure


def trade_off_figure(results: dict[str, dict[str, np.ndarray]], best: str) -> Figure:
    figure = new_figure(6, 4.2)
    axes = figure.subplots()
    names = ["sgd", *REMEMBERING]
    for index, name in enumerate(names):
        arms = [own for own in (name, best if name == "sgd" else f"{name}+{best}") if own in results]
        points = np.array([[100 * results[arm][key] for key in ("final", "late")] for arm in arms])
        colour = line_style(index)["color"]
        for seeds, marker, label in zip(points, "o^", (name, None), strict=False):
            axes.plot(*seeds, marker, color=colour, label=label)
        axes.plot(*points.mean(axis=2).T, color=colour, linewidth=0.8)
    axes.set(xlabel="final accuracy on all 200 tasks (%)", ylabel="online accuracy on the last ten (%)")
    axes.set_title(f"circles: alone; triangles: with {best}")
    add_legend(figure, names)
    return figure


if __name__ == "__main__":
    experiment = Experiment("plasticity", parser(__doc__).parse_args().data_dir)
    best = best_for_learning(experiment)
    learning = {method: over_seeds(experiment, method) for method in ("sgd", "ln", *LEARNING)}
    rows = [
        [name, str(tuned(experiment, name) or ""), percent(own["early"]), percent(own["late"])]
        + [
            Number(scale * own[key][:, -WINDOW:].mean(), digits=3 if key == "weight_size" else 0)
            for key, (scale, *_) in [*PLASTICITY.items()][1:]
        ]
        for name, own in learning.items()
    ]
    print(TextTable(["method", "setting", "first ten", "last ten", "dormant", "rank", "weights"], rows).markdown())
    save_figure("plasticity", signs_figure, learning)

    names = [own for method in REMEMBERING for own in (method, f"{method}+{best}") if own != f"{CONTROL}+{best}"]
    both = {name: over_seeds(experiment, name) for name in ("sgd", best, *names)}
    keys = ("early", "late", "final", "final_of_first")
    rows = [
        [name, str(tuned(experiment, name) or ""), *(percent(own[key]) for key in keys)] for name, own in both.items()
    ]
    print(TextTable(["method", "setting", "first ten", "last ten", "final", "final, first ten"], rows).markdown())
    save_figure("learning_and_remembering", trade_off_figure, both, best)
