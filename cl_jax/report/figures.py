"""How all figures look, and those that every method gets: its accuracy, its confusions and its cost."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cl_jax.report.series import Series, estimate, series_of
from cl_jax.report.sweeps import SweptChoice
from cl_jax.storage.files import Content, replacing

# Colour-blind readers can tell these apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#6A3D9A", "#444444")
DASHES = ("-", "--", ":", "-.")
STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "savefig.dpi": 130,
    "text.parse_math": False,  # A $ in a user's name does not begin a formula.
}


@contextmanager
def styled() -> Iterator[None]:
    """Apply the style to the figures that are drawn and saved within this context."""
    with matplotlib.rc_context(STYLE):
        yield


def line_style(index: int) -> dict[str, Any]:
    """Return the colour and the dashes of a figure's line. The dashes change when the colours are used up."""
    cycle, colour = divmod(index, len(COLOURS))
    return {"color": COLOURS[colour], "linestyle": DASHES[cycle % len(DASHES)]}


def new_figure(width: float = 6.0, height: float = 3.6) -> Figure:
    """Return an empty figure of this size in inches."""
    return Figure((width, height), layout="constrained")


def add_legend(figure: Figure, labels: list[str]) -> None:
    """Put a legend below the axes, in as many columns as fit. The figure grows, so that the axes keep their size."""
    column_inches = 0.07 * max(map(len, labels)) + 0.6  # A column also holds the line beside the label.
    figure.set_figwidth(max(figure.get_figwidth(), column_inches))
    num_columns = int(figure.get_figwidth() // column_inches)
    num_rows = math.ceil(len(labels) / num_columns)
    figure.set_figheight(figure.get_figheight() + 0.2 * num_rows)
    figure.legend(loc="outside lower center", ncols=num_columns)


MAX_ROWS_LABELLED = 12  # A larger matrix gets a colour bar, in place of a number in each cell.
MAX_CLASSES_NAMED = 40
MAX_CLASSES_DRAWN = 300

# The measures of plasticity in a run's results. Each has a factor, an axis label and a caption.
PLASTICITY = {
    "online_accuracy": (100, "online accuracy (%)", "Accuracy on each training batch just before learning from it."),
    "dormant_share": (100, "dormant units (%)", "Hidden units that hardly respond to the task just learned."),
    "effective_rank": (1, "effective rank", "How many directions the features of the task just learned span."),
    "weight_size": (1, "mean absolute weight", "The size of the shared weights."),
}


class Captioned(NamedTuple):
    """A figure, with the name of its file and the sentence that stands below it."""

    name: str
    caption: str
    figure: Figure


def save_run_figure(results: Content, path: Path) -> None:
    """Save the picture that every run keeps: its accuracy matrix, beside its average accuracy after each task."""
    all_series = series_of(results)
    main = all_series[0]
    averages = {series.label: 100 * series.average_so_far() for series in all_series}
    margins = {"left": 0.06, "right": 0.98, "bottom": 0.12, "top": 0.9}  # Fixed margins halve the time to draw it.
    with styled(), replacing(path) as file:
        figure = Figure((9.5, 4))
        matrix_axes, curve_axes = figure.subplots(1, 2, gridspec_kw=margins)
        draw_matrix(matrix_axes, main.values("accuracy").mean(axis=0), "task", "after task")
        matrix_axes.set_title(f"{main.label}: test {main.measure} (%)")
        draw_curves(curve_axes, averages, f"average {main.measure} so far (%)")
        curve_axes.legend(loc="best")
        figure.savefig(file, format="png", dpi=100)


def curves_figure(curves: dict[str, np.ndarray], quantity: str) -> Figure:
    """Return a figure of `draw_curves`, with a legend."""
    figure = new_figure(6, 3.4)
    draw_curves(figure.subplots(), curves, quantity)
    add_legend(figure, list(curves))
    return figure


def draw_curves(axes: Axes, curves: dict[str, np.ndarray], quantity: str) -> None:
    """Draw each curve, which is `[seeds, tasks]`, with its 95% interval."""
    for index, (label, values) in enumerate(curves.items()):
        means, margins = estimate(values)
        if np.isnan(means).all():  # The curve still has its index, and so keeps its colour in the other figures.
            continue
        axes.set_xlim(-0.5, len(means) - 0.5)
        tasks = np.flatnonzero(np.isfinite(means))
        means = means[tasks]
        margins = margins[tasks]
        style = line_style(index)
        axes.plot(tasks, means, label=label, marker="o" if len(tasks) <= 20 else "", ms=3.5, **style)
        if len(tasks) == 1:
            axes.errorbar(tasks, means, margins, color=style["color"], capsize=3)
        axes.fill_between(tasks, means - margins, means + margins, color=style["color"], alpha=0.13, linewidth=0)
    axes.set(xlabel="after task", ylabel=quantity)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(axis="y", alpha=0.25)


def final_values_figure(values: dict[str, np.ndarray], quantity: str) -> Figure:
    """Draw a row for each method, with the mean of its seeds' values and their 95% interval."""
    figure = new_figure(6, 1.0 + 0.28 * len(values))
    axes = figure.subplots()
    for row, of_seeds in enumerate(values.values()):
        mean, margin = estimate(of_seeds)
        axes.errorbar(mean, row, xerr=np.nan_to_num(margin), marker="o", color=line_style(row)["color"], capsize=3)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(values)), list(values))
    axes.set(xlabel=quantity, ylim=(len(values) - 0.4, -0.6))
    axes.grid(axis="x", alpha=0.25)
    return figure


def sweep_figure(all_series: list[Series], choices: dict[int, SweptChoice]) -> Figure:
    """Draw the validation accuracy against one swept setting, for the series at the places in `choices`."""
    figure = new_figure(6, 3.4)
    axes = figure.subplots()
    for index, choice in choices.items():
        order = np.argsort(choice.values)
        values = np.array(choice.values)[order]
        accuracies = 100 * np.array(choice.accuracies, float)[order]
        style = line_style(index)
        axes.plot(values, accuracies, label=all_series[index].label, marker="o", ms=3.5, **style)
        axes.plot(choice.chosen, accuracies[values == choice.chosen], marker="*", ms=11, color=style["color"])

    sizes = [abs(value) for choice in choices.values() for value in choice.values]
    smallest = min(size for size in sizes if size)
    if max(sizes) >= 10 * smallest:
        if all(value > 0 for choice in choices.values() for value in choice.values):
            axes.set_xscale("log")
        else:
            axes.set_xscale("symlog", linthresh=smallest)
        axes.xaxis.set_major_formatter("{x:g}")  # The usual labels are formulas, which this style does not parse.
        axes.xaxis.set_minor_formatter("")
    axes.set(xlabel=choice.key, ylabel=f"validation {all_series[0].measure} (%)")
    axes.grid(axis="y", alpha=0.25)
    add_legend(figure, [all_series[index].label for index in choices])
    return figure


def matrix_figure(shares: np.ndarray, title: str, xlabel: str, ylabel: str) -> Figure:
    """Return a figure of `draw_matrix`, with a title."""
    figure = new_figure(4.4, 4)
    axes = figure.subplots()
    draw_matrix(axes, shares, xlabel, ylabel)
    axes.set_title(title, wrap=True)
    return figure


def draw_matrix(axes: Axes, shares: np.ndarray, xlabel: str, ylabel: str) -> None:
    """Draw shares from 0 to 1 as percentages, on one fixed scale."""
    image = axes.imshow(100 * shares, vmin=0, vmax=100, cmap="viridis")
    axes.set(xlabel=xlabel, ylabel=ylabel)
    if len(shares) > MAX_ROWS_LABELLED:
        axes.figure.colorbar(image, ax=axes, shrink=0.8)
        return
    axes.set(xticks=range(len(shares)), yticks=range(len(shares)))
    for row, column in np.argwhere(np.isfinite(shares)):
        share = shares[row, column]
        colour = "black" if share > 0.55 else "white"
        axes.text(column, row, f"{100 * share:.0f}", ha="center", va="center", size=8, color=colour)


def confusion_figure(classes: Content) -> Figure:
    """Draw what share of each class's test examples was taken for each class."""
    names = [name if len(name) < 20 else f"{name[:18]}…" for name in classes["names"]]
    counts = np.zeros((len(names), len(names)))
    for true, predicted, count in classes["confusions"]:
        counts[true, predicted] = count
    shares = counts / counts.sum(axis=1, keepdims=True).clip(1)

    figure = new_figure(5.4, 5)
    axes = figure.subplots()
    draw_matrix(axes, shares, "predicted", "true class")
    if len(names) <= MAX_CLASSES_NAMED:
        style: dict[str, Any] = {"size": min(9, 240 / len(names)), "parse_math": False}
        axes.set_xticks(range(len(names)), names, rotation=90, **style)
        axes.set_yticks(range(len(names)), names, **style)
    return figure


def task_bars_figure(all_series: list[Series]) -> Figure:
    """Draw the final accuracy on each task, with a bar for each method and a line for chance."""
    figure = new_figure(7, 3.4)
    axes = figure.subplots()
    tasks = np.arange(all_series[0].num_tasks)
    group_width = 0.84
    bar_width = group_width / len(all_series)
    for index, series in enumerate(all_series):
        means, margins = estimate(100 * series.values("accuracy")[:, -1])
        style = line_style(index)
        axes.bar(
            tasks - group_width / 2 + (index + 0.5) * bar_width,
            means,
            bar_width,
            label=series.label,
            color=style["color"],
            hatch=None if style["linestyle"] == "-" else "////",
            yerr=np.nan_to_num(margins),
            error_kw={"linewidth": 0.6},
        )
    chance = 100 * all_series[0].chance().mean(axis=0)
    axes.hlines(chance, tasks - 0.48, tasks + 0.48, "k", "dashed", linewidth=1.2, label="chance")
    axes.set(xlabel="task", ylabel=f"final {all_series[0].measure} (%)", ylim=(0, 100))
    axes.xaxis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
    add_legend(figure, ["chance", *(series.label for series in all_series)])
    return figure


def cost_figure(all_series: list[Series]) -> Figure:
    """Draw each method's training time beside the size of its state."""
    trained = {index: series for index, series in enumerate(all_series) if not series.is_readout}
    labels = [series.label for series in trained.values()]
    colours = [line_style(index)["color"] for index in trained]
    costs = {
        "training time (s)": [series.mean_cost("training_seconds") for series in trained.values()],
        "weights and state (MB)": [1e-6 * series.mean_cost("state_bytes") for series in trained.values()],
    }
    figure = new_figure(6, 1.2 + 0.28 * len(trained))
    for axes, quantity in zip(figure.subplots(1, 2, sharey=True), costs, strict=True):
        axes.barh(labels, costs[quantity], color=colours)
        axes.set(xlabel=quantity, ylim=(len(trained) - 0.4, -0.6))
    return figure
