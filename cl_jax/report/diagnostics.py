"""The charts that a method declares, and those of inferred tasks. All show the first seed."""

import re
from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cl_jax.config.charts import Chart
from cl_jax.report.figures import Captioned, line_style, matrix_figure, new_figure
from cl_jax.report.series import Series
from cl_jax.storage.files import Content

HISTOGRAM_SPAN = 4.0
MAX_MAPS = 6


def diagnostic_figures(series: Series) -> Iterator[Captioned]:
    """Yield each chart for which the first seed has stored its values."""
    run = series.runs[0]
    if run.get("diagnostics"):
        for fields in series.results["charts"]:
            chart = Chart(**fields)
            if figure := _declared_figure(chart, run):
                yield Captioned(re.sub(r"\W", "-", chart.name), chart.caption, figure)
    if "context_changes" in run:
        caption = "The context that the method chose for each batch, and the true task."
        yield Captioned("contexts", caption, _contexts_figure(series))
    if "task_confusion" in run:
        figure = matrix_figure(np.array(run["task_confusion"]), "inferred tasks (%)", "inferred task", "true task")
        yield Captioned("confusion", "Which task single test examples were assigned to.", figure)
    if "layer_identification" in run:
        figure = _layers_figure(np.array(run["layer_identification"]), "task identified (%)")
        yield Captioned("identification", "How often each layer picked the right task.", figure)


def _declared_figure(chart: Chart, run: Content) -> Figure | None:
    """Draw a chart that a method declares, or return None if the run lacks its values."""
    first_key, first_label = next(iter(chart.values.items()))
    if chart.kind == "history":
        return _history_figure(run["history"], first_key, first_label)
    if not chart.values.keys() <= run["diagnostics"].keys():
        return None
    arrays = [np.array(run["diagnostics"][key], float) for key in chart.values]
    labels = list(chart.values.values())
    match chart.kind:
        case "layers":
            return _layers_figure(arrays[0], first_label)
        case "matrix":
            return matrix_figure(arrays[0], first_label, "task", "task")
        case "histograms":
            return _histograms_figure(arrays, labels)
        case "maps":
            return _maps_figure(arrays, labels)


def _history_figure(history: list[Content], key: str, quantity: str) -> Figure:
    """Draw a value of each layer over all epochs."""
    figure = new_figure()
    axes = figure.subplots()
    by_layer = np.array([epoch[key] for epoch in history]).T
    for layer, values in enumerate(by_layer):
        axes.plot(values, label=f"layer {layer + 1}", **line_style(layer))
    tasks = [epoch["task"] for epoch in history]
    for last_epoch in np.flatnonzero(np.diff(tasks)):
        axes.axvline(last_epoch + 0.5, color="0.85", linewidth=0.5, zorder=0)
    axes.set(xlabel="epoch (grey lines part the tasks)", ylabel=quantity, ylim=(0, None))
    figure.legend(loc="outside lower center", ncols=5)
    return figure


def _contexts_figure(series: Series) -> Figure:
    """Draw the true task and the chosen context along a stream."""
    run = series.runs[0]
    changes = run["context_changes"]
    starts = [change["examples"] for change in changes]
    num_examples = series.results["config"]["stream.visits"] * sum(task["n_train"] for task in run["tasks"])
    edges = [*starts, max(num_examples, starts[-1] + 1)]
    tasks = [change["task"] for change in changes]
    contexts = [change["context"] for change in changes]

    figure = new_figure()
    axes = figure.subplots()
    axes.stairs(tasks, edges, baseline=None, label="true task", color="0.8", linewidth=5)
    axes.stairs(contexts, edges, baseline=None, label="chosen context", **line_style(0))
    axes.set(xlabel="examples", ylabel="task or context")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def _histograms_figure(histograms: list[np.ndarray], labels: list[str]) -> Figure:
    """Draw histograms of shape `[tasks, layers, bins]`, averaged over the tasks, with a panel for each layer."""
    _, num_layers, num_bins = histograms[0].shape
    edges = np.linspace(-HISTOGRAM_SPAN, HISTOGRAM_SPAN, num_bins + 1)
    figure = new_figure(6, 0.9 + 1.1 * num_layers)
    panels = figure.subplots(num_layers, sharex=True, squeeze=False)[:, 0]
    for layer, axes in enumerate(panels):
        for index, histogram in enumerate(histograms):
            label = labels[index] if layer == 0 else None  # The legend names each only once.
            axes.stairs(100 * histogram[:, layer].mean(axis=0), edges, label=label, **line_style(index))
        axes.set_ylabel(f"layer {layer + 1} (%)")
    panels[-1].set_xlabel("value (the outermost bins hold all beyond)")
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def _layers_figure(shares: np.ndarray, quantity: str) -> Figure:
    """Draw shares of shape `[tasks, layers]` as percentages, with a line for each layer."""
    figure = new_figure()
    axes = figure.subplots()
    for layer, values in enumerate(shares.T):
        axes.plot(100 * values, label=f"layer {layer + 1}", marker="o", ms=3, clip_on=False, **line_style(layer))
    axes.set(xlabel="task", ylabel=quantity, ylim=(0, 100))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.legend(loc="outside lower center", ncols=5)
    return figure


def _maps_figure(arrays: list[np.ndarray], labels: list[str]) -> Figure:
    """Draw an image of each task, and below it a feature map at each stage. The first array holds the images."""
    images, *stages = arrays
    num_tasks = min(MAX_MAPS, len(images))
    figure = new_figure(0.4 + 1.15 * num_tasks, 3.7)
    panels = figure.subplots(len(labels), num_tasks, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for task in range(num_tasks):
        image_axes, *stage_axes = panels[:, task]
        image = images[task]
        if image.shape[-1] != 3:
            image = image.mean(axis=-1)
        image_axes.imshow((image - image.min()) / (np.ptp(image) or 1), cmap="gray")
        image_axes.set_title(f"task {task}")
        limit = np.abs(stages[0][task]).max()
        for axes, maps in zip(stage_axes, stages, strict=True):
            axes.imshow(maps[task], cmap="RdBu_r", vmin=-limit, vmax=limit)
    for axes, label in zip(panels[:, 0], labels, strict=True):
        axes.set_ylabel(label)
    return figure
