"""The report that compares stored runs: `report.html`, with its figures and tables as files beside it."""

import logging
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from cl_jax.config.parsing import check_local
from cl_jax.errors import InputError, RunError
from cl_jax.report import figures, tables
from cl_jax.report.diagnostics import diagnostic_figures
from cl_jax.report.figures import Captioned, styled
from cl_jax.report.page import Picture, render
from cl_jax.report.protocols import Protocol, read_protocols
from cl_jax.report.series import Series, as_text
from cl_jax.report.sweeps import SweptChoice, swept_choices
from cl_jax.report.tables import TextTable
from cl_jax.storage.files import Content, replacing

log = logging.getLogger("cl_jax")


def write_report(folders: Sequence[Path], out: Path, title_of: Callable[[str], str], baseline: str = "") -> Path:
    """Write the report on the runs in these folders, with a section for each protocol, and return its path.

    `title_of` gives a method's label. Differences are taken from the method `baseline`, or else from `sgd`, or else
    from the first.
    """
    check_local("--out", str(out))
    protocols = read_protocols(folders, title_of)
    methods = dict.fromkeys(series.results["method"] for protocol in protocols for series in protocol.series)
    baseline_title = title_of(baseline or "sgd")
    if baseline and baseline_title not in map(title_of, methods):
        raise InputError(f"--baseline must be one of the reported methods, {', '.join(methods)}, not {baseline}")
    differing = _differing_settings(protocols)
    if differing:
        names = ", ".join(differing)
        log.warning(f"the runs follow {len(protocols)} protocols, reported apart; they differ in {names}")
    if out.is_file():
        out = out.parent
    try:
        sections = []
        with styled(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # A user's names may be in any script.
            for number, protocol in enumerate(protocols, start=1):
                prefix = f"protocol{number}-" if differing else ""
                named = [series for series in protocol.series if title_of(series.results["method"]) == baseline_title]
                reference = (named or protocol.series)[0]
                sections.append(_protocol_section(protocol, reference, differing, out, prefix))
        with replacing(out / "report.html") as file:
            file.write(render("comparison.html.jinja", title="cl_jax report", sections=sections))
    except OSError as error:
        raise RunError(f"cannot write to {out}: {error.strerror}") from error
    return out / "report.html"


def _differing_settings(protocols: list[Protocol]) -> list[str]:
    keys = dict.fromkeys(key for protocol in protocols for key in protocol.settings)
    differing = []
    for key in keys:
        values = {str(protocol.settings.get(key)) for protocol in protocols}
        if len(values) > 1:
            differing.append(key)
    return differing


def _protocol_section(protocol: Protocol, baseline: Series, differing: list[str], out: Path, prefix: str) -> Content:
    """Save a protocol's tables and figures under names with the `prefix`, and return what the page shows of it."""
    settings = dict(protocol.settings)
    if "data" in settings:  # A path may hold the name of its user.
        settings["data"] = [Path(name).name for name in settings["data"]]
    source = settings.get("benchmark") or ", ".join(settings["data"])

    overviews = {
        "summary": tables.summary_table(protocol.series, baseline),
        "tasks": tables.task_table(protocol.series),
        "cost": tables.cost_table(protocol.series),
    }
    chosen = tables.sweep_table(protocol.series)
    if chosen.rows:
        overviews["chosen"] = chosen
    for name, table in overviews.items():
        _save_table(table, out, prefix + name)
    pictures = _save_figures(_comparison_figures(protocol.series), out, prefix)

    methods = []
    for number, series in enumerate(protocol.series, start=1):
        name = _as_file_name(series.results["method"])
        methods.append(_method_section(series, out, f"{prefix}{number}-{name}-"))
    return {
        "title": f"{source}: {settings['tasks']} tasks, {settings['scenario']} scenario",
        "differing": [(key, as_text(settings[key])) for key in differing if key in settings],
        "settings": [(key, as_text(value)) for key, value in settings.items()],
        "tables": overviews,
        "pictures": pictures,
        "methods": methods,
    }


def _method_section(series: Series, out: Path, prefix: str) -> Content:
    """Save one method's tables and figures under names with the `prefix`, and return what the page shows of it."""
    pictures = _save_figures(_method_figures(series), out, prefix)
    section: Content = {"label": series.label, "seeds": series.seeds, "pictures": pictures}
    if "classes" in series.runs[0]:
        section["classes"] = tables.class_table(series.runs[0]["classes"])
        section["mistakes"] = series.results.get("mistakes", [])
        _save_table(section["classes"], out, f"{prefix}classes")
    return section


def _comparison_figures(all_series: list[Series]) -> Iterator[Captioned]:
    measure = all_series[0].measure
    averages = {series.label: 100 * series.average_so_far() for series in all_series}
    caption = f"Average test {measure} on the tasks learned so far."
    yield Captioned("average_accuracy", caption, figures.curves_figure(averages, f"average {measure} (%)"))

    ratios = {series.label: series.values("forgetting_ratio") for series in all_series}
    caption = "Forgetting ratio: 0 is as good as joint training, −1 as bad as guessing."
    if any(np.isfinite(values[:, :-1]).any() for values in ratios.values()):
        yield Captioned("forgetting_ratio", caption, figures.curves_figure(ratios, "forgetting ratio"))
    elif any(np.isfinite(values).any() for values in ratios.values()):
        last_ratios = {label: values[:, -1] for label, values in ratios.items()}
        figure = figures.final_values_figure(last_ratios, "forgetting ratio after the last task")
        yield Captioned("forgetting_ratio", caption, figure)

    yield from _sweep_figures(all_series)

    caption = f"Test {measure} on each task after the last."
    yield Captioned("task_accuracy", caption, figures.task_bars_figure(all_series))

    for key, (scale, quantity, caption) in figures.PLASTICITY.items():
        curves = {series.label: scale * series.by_task(key) for series in all_series}
        if any(np.isfinite(values.sum(axis=0)).any() for values in curves.values()):
            yield Captioned(key, caption, figures.curves_figure(curves, quantity))

    caption = "Time in training steps, and the size of all that training carries."
    yield Captioned("cost", caption, figures.cost_figure(all_series))


def _sweep_figures(all_series: list[Series]) -> Iterator[Captioned]:
    """Yield a figure for each swept number, with a line for each method that has swept it."""
    by_key: dict[str, dict[int, SweptChoice]] = {}
    for index, series in enumerate(all_series):
        for choice in swept_choices(series.results):
            if choice.is_numeric and not series.is_readout:
                by_key.setdefault(choice.key, {})[index] = choice
    for key, choices in by_key.items():
        caption = f"Validation {all_series[0].measure} against {key}. A star is the chosen value."
        yield Captioned(f"sweep_{_as_file_name(key)}", caption, figures.sweep_figure(all_series, choices))


def _method_figures(series: Series) -> Iterator[Captioned]:
    accuracy = series.values("accuracy").mean(axis=0)
    matrix = figures.matrix_figure(accuracy, f"test {series.measure} (%)", "task", "after task")
    yield Captioned("matrix", f"Test {series.measure} on each task after each task, averaged over seeds.", matrix)

    classes = series.runs[0].get("classes")
    if classes and len(classes["names"]) <= figures.MAX_CLASSES_DRAWN:
        caption = "What each class's test examples were taken for after the last task (%)."
        yield Captioned("classes", caption, figures.confusion_figure(classes))
    yield from diagnostic_figures(series)


def _as_file_name(label: str) -> str:
    return re.sub(r"[^a-z0-9_+]+", "-", label.lower())[:60].strip("-")


def _save_table(table: TextTable, out: Path, name: str) -> None:
    formats = {"md": table.markdown(), "csv": table.csv(), "tex": table.latex()}
    for suffix, text in formats.items():
        with replacing(out / "tables" / f"{name}.{suffix}") as file:
            file.write(text.encode())


def _save_figures(drawn: Iterable[Captioned], out: Path, prefix: str) -> list[Picture]:
    """Save each figure as PNG and PDF, and return the pictures for the page."""
    pictures = []
    for name, caption, figure in drawn:
        paths = {suffix: out / "figures" / f"{prefix}{name}.{suffix}" for suffix in ("png", "pdf")}
        for suffix, path in paths.items():
            with replacing(path) as file:
                figure.savefig(file, format=suffix)
        pictures.append(Picture(caption, paths["png"].read_bytes()))
    return pictures
