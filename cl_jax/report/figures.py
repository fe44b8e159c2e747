"""The figures that every method gets."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cl_jax.report.series import Series, estimate, series_of
from cl_jax.report.style import add_legend, line_style, new_figure, styled
from cl_jax.storage.files import replacing

LABELLED_CELLS = 12


def save_run_figure(results: dict[str, Any], path: Path) -> None:
    series = series_of(results)
    with styled(), replacing(path) as file:
        figure = Figure((9.5, 4))  # Fixed margins halve the time that every run spends here.
        matrix, curve = figure.subplots(1, 2, gridspec_kw={"left": 0.06, "right": 0.98, "bottom": 0.12, "top": 0.9})
        draw_matrix(matrix, series[0].values("accuracy").mean(axis=0), "task", "after task")
        matrix.set_title(f"{series[0].label}: test {series[0].measure} (%)")
        draw_curves(
            curve, {one.label: 100 * one.average_so_far() for one in series}, f"average {series[0].measure} so far (%)"
        )
        curve.legend(loc="best")
        figure.savefig(file, format="png", dpi=100)


def curves_figure(curves: dict[str, np.ndarray], quantity: str) -> Figure:
    figure = new_figure(6, 3.4)
    draw_curves(figure.subplots(), curves, quantity)
    add_legend(figure, list(curves))
    return figure


def draw_curves(axes: Axes, curves: dict[str, np.ndarray], quantity: str) -> None:
    """Draw each curve, which is `[seeds, tasks]`, with its 95% interval."""
    for index, (label, values) in enumerate(curves.items()):
        (mean, margin), style = estimate(values), line_style(index)
        if np.isnan(mean).all():  # It keeps its colour for the other figures.
            continue
        axes.set_xlim(-0.5, len(mean) - 0.5)
        tasks = np.flatnonzero(np.isfinite(mean))
        mean, margin = mean[tasks], margin[tasks]
        axes.plot(tasks, mean, label=label, marker="o" if len(tasks) <= 20 else "", ms=3.5, **style)
        if len(tasks) == 1:
            axes.errorbar(tasks, mean, margin, color=style["color"], capsize=3)
        axes.fill_between(tasks, mean - margin, mean + margin, color=style["color"], alpha=0.13, linewidth=0)
    axes.set(xlabel="after task", ylabel=quantity)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(axis="y", alpha=0.25)


def matrix_figure(shares: np.ndarray, title: str, columns: str, rows: str) -> Figure:
    figure = new_figure(4.4, 4)
    axes = figure.subplots()
    draw_matrix(axes, shares, columns, rows)
    axes.set_title(title, wrap=True)
    return figure


def draw_matrix(axes: Axes, shares: np.ndarray, columns: str, rows: str) -> None:
    """Draw shares from 0 to 1 as percentages, on one fixed scale."""
    image = axes.imshow(100 * shares, vmin=0, vmax=100, cmap="viridis")
    axes.set(xlabel=columns, ylabel=rows)
    if len(shares) > LABELLED_CELLS:
        axes.figure.colorbar(image, ax=axes, shrink=0.8)
        return
    axes.set(xticks=range(len(shares)), yticks=range(len(shares)))
    for row, column in np.argwhere(np.isfinite(shares)):
        share = shares[row, column]
        axes.text(column, row, f"{100 * share:.0f}", ha="center", va="center", size=8, c="k" if share > 0.55 else "w")


def task_bars_figure(all_series: list[Series]) -> Figure:
    figure = new_figure(7, 3.4)
    axes, width = figure.subplots(), 0.84 / len(all_series)
    positions = np.arange(len(all_series[0].runs[0]["tasks"]))
    for index, series in enumerate(all_series):
        (mean, margin), style = estimate(100 * series.values("accuracy")[:, -1]), line_style(index)
        offsets, hatch = positions - 0.42 + (index + 0.5) * width, None if style["linestyle"] == "-" else "////"
        errors = {"yerr": np.nan_to_num(margin), "error_kw": {"linewidth": 0.6}}
        axes.bar(offsets, mean, width, label=series.label, color=style["color"], hatch=hatch, **errors)  # type: ignore[arg-type]
    chance = 100 * all_series[0].chance().mean(axis=0)
    axes.hlines(chance, positions - 0.48, positions + 0.48, "k", "dashed", linewidth=1.2, label="chance")
    axes.set(xlabel="task", ylabel=f"final {all_series[0].measure} (%)", ylim=(0, 100))
    axes.xaxis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
    add_legend(figure, ["chance", *(series.label for series in all_series)])
    return figure


def cost_figure(all_series: list[Series]) -> Figure:
    trained = [series for series in all_series if not series.is_readout]
    figure = new_figure(6, 1.2 + 0.28 * len(trained))
    panels = (("training_seconds", 1, "training time (s)"), ("state_bytes", 1e-6, "weights and state (MB)"))
    for axes, (key, scale, quantity) in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        costs = [scale * np.mean([cost[key] for cost in series.results["cost"]]) for series in trained]
        colours = [line_style(all_series.index(series))["color"] for series in trained]
        axes.barh([series.label for series in trained], costs, color=colours)
        axes.set(xlabel=quantity, ylim=(len(trained) - 0.4, -0.6))
    return figure
