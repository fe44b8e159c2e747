"""The charts that a method declares, and those of inferred tasks, from the first seed."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cl_jax.config.charts import Chart
from cl_jax.report.figures import matrix_figure
from cl_jax.report.series import Series
from cl_jax.report.style import line_style, new_figure

HISTOGRAM_SPAN = 4.0
MAPS_SHOWN = 6

Captioned = tuple[str, str, Figure]  # A figure comes with its file's name and its caption.


def diagnostic_figures(series: Series) -> Iterator[Captioned]:
    run = series.runs[0]
    found = {key: np.array(value, float) for key, value in run.get("diagnostics", {}).items()}
    for chart in (Chart(**chart) for chart in series.results["charts"]) if found else ():
        key, label = next(iter(chart.values.items()))
        if chart.kind == "history":
            figure = _history(run["history"], key, label)
        elif not chart.values.keys() <= found.keys():
            continue
        elif chart.kind == "layers":
            figure = _by_layer(found[key], label, "task")
        elif chart.kind == "matrix":
            figure = matrix_figure(found[key], label, "task", "task")
        else:
            figure = {"histograms": _histograms, "maps": _maps}[chart.kind](found, chart.values)
        yield re.sub(r"\W", "-", chart.name), chart.caption, figure
    if "context_changes" in run:
        yield "contexts", "The context that the method chose for each batch, and the true task.", _contexts(series)
    if "task_confusion" in run:
        confusion = matrix_figure(np.array(run["task_confusion"]), "inferred tasks (%)", "inferred task", "true task")
        yield "confusion", "Which task single test examples were assigned to.", confusion
    if "layer_identification" in run:
        layers = _by_layer(np.array(run["layer_identification"]), "task identified (%)", "task")
        yield "identification", "How often each layer picked the right task.", layers


def _history(history: list[dict[str, Any]], key: str, quantity: str) -> Figure:
    figure = new_figure()
    axes = figure.subplots()
    for site, distances in enumerate(np.array([epoch[key] for epoch in history]).T):
        axes.plot(distances, label=f"layer {site + 1}", **line_style(site))
    for start in np.flatnonzero(np.diff([epoch["task"] for epoch in history])):
        axes.axvline(start + 0.5, color="0.85", linewidth=0.5, zorder=0)
    axes.set(xlabel="epoch (grey lines part the tasks)", ylabel=quantity, ylim=(0, None))
    figure.legend(loc="outside lower center", ncols=5)
    return figure


def _contexts(series: Series) -> Figure:
    run, figure = series.runs[0], new_figure()
    axes, changes = figure.subplots(), run["context_changes"]
    end = series.results["config"]["stream.visits"] * sum(task["n_train"] for task in run["tasks"])
    edges = [*(change["examples"] for change in changes), max(end, changes[-1]["examples"] + 1)]
    styles = {"task": {"color": "0.8", "linewidth": 5}, "context": line_style(0)}
    for (key, style), label in zip(styles.items(), ("true task", "chosen context"), strict=True):
        axes.stairs([change[key] for change in changes], edges, baseline=None, label=label, **style)
    axes.set(xlabel="examples", ylabel="task or context")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def _histograms(found: dict[str, np.ndarray], labels: dict[str, str]) -> Figure:
    _, sites, bins = found[next(iter(labels))].shape
    figure, edges = new_figure(6, 0.9 + 1.1 * sites), np.linspace(-HISTOGRAM_SPAN, HISTOGRAM_SPAN, bins + 1)
    panels = figure.subplots(sites, sharex=True, squeeze=False)[:, 0]
    for site, axes in enumerate(panels):
        for index, (key, label) in enumerate(labels.items()):
            axes.stairs(
                100 * found[key][:, site].mean(axis=0), edges, label=None if site else label, **line_style(index)
            )
        axes.set_ylabel(f"layer {site + 1} (%)")
    panels[-1].set_xlabel("value (the outermost bins hold all beyond)")
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def _by_layer(shares: np.ndarray, quantity: str, position: str) -> Figure:
    figure = new_figure()
    axes = figure.subplots()
    for site, values in enumerate(shares.T):
        axes.plot(100 * values, label=f"layer {site + 1}", marker="o", ms=3, clip_on=False, **line_style(site))
    axes.set(xlabel=position, ylabel=quantity, ylim=(0, 100))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.legend(loc="outside lower center", ncols=5)
    return figure


def _maps(found: dict[str, np.ndarray], labels: dict[str, str]) -> Figure:
    images, *stages = (found[key] for key in labels)
    count = min(MAPS_SHOWN, len(images))
    figure = new_figure(0.4 + 1.15 * count, 3.7)
    panels = figure.subplots(len(labels), count, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for task, (top, *maps) in enumerate(panels.T):
        image = images[task]
        image = image if image.shape[-1] == 3 else image.mean(axis=-1)
        top.imshow((image - image.min()) / (np.ptp(image) or 1), cmap="gray")
        top.set_title(f"task {task}")
        limit = np.abs(stages[0][task]).max()
        for axes, values in zip(maps, stages, strict=True):
            axes.imshow(values[task], cmap="RdBu_r", vmin=-limit, vmax=limit)
    for axes, label in zip(panels[:, 0], labels.values(), strict=True):
        axes.set_ylabel(label)
    return figure
