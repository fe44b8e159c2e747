"""`report.html`, with its figures and tables as files beside it."""

import base64
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from cl_jax.config.parsing import check_local
from cl_jax.errors import RunError
from cl_jax.report import figures, tables
from cl_jax.report.classes import class_table, confusion_figure
from cl_jax.report.diagnostics import Captioned, diagnostic_figures
from cl_jax.report.protocols import Protocol, as_text, read_protocols
from cl_jax.report.series import Series
from cl_jax.report.style import styled
from cl_jax.report.tables import Table
from cl_jax.storage.files import replacing

log = logging.getLogger("cl_jax")

PLASTICITY = {  # Each has a factor, an axis label and a caption.
    "online_accuracy": (100, "online accuracy (%)", "Accuracy on each training batch just before learning from it."),
    "dormant_share": (100, "dormant units (%)", "Hidden units that hardly respond to the task just learned."),
    "effective_rank": (1, "effective rank", "How many directions the features of the task just learned span."),
    "weight_size": (1, "mean absolute weight", "The size of the shared weights."),
}


def write_report(folders: Sequence[Path], out: Path) -> Path:
    check_local("--out", str(out))
    protocols = read_protocols(folders)
    keys = dict.fromkeys(key for protocol in protocols for key in protocol.settings)
    differing = [key for key in keys if len({str(protocol.settings.get(key)) for protocol in protocols}) > 1]
    if differing:
        log.warning(
            f"the runs follow {len(protocols)} protocols, reported apart; they differ in {', '.join(differing)}"
        )
    out = out.parent if out.is_file() else out
    try:
        with styled(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            prefixes = [f"protocol{number + 1}-" if differing else "" for number in range(len(protocols))]
            sections = [_section(*pair, differing, out) for pair in zip(protocols, prefixes, strict=True)]
        with replacing(out / "report.html") as file:
            file.write(rendered("report.html.jinja", title="cl_jax report", sections=sections))
    except OSError as error:
        raise RunError(f"cannot write to {out}: {error.strerror}") from error
    return out / "report.html"


def write_page(path: Path, title: str, headline: str, tables: dict[str, Table]) -> None:
    """Write a page that has a paragraph, and tables under their headings."""
    content = rendered("evaluation.html.jinja", title=title, headline=headline, tables=tables, figures=[], mistakes=[])
    try:
        with replacing(path) as file:
            file.write(content)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from error


def rendered(template: str, **content: Any) -> bytes:
    pages = jinja2.Environment(loader=jinja2.PackageLoader("cl_jax.report", ""), autoescape=True)
    return pages.get_template(template).render(**content).encode()


def _section(protocol: Protocol, prefix: str, differing: list[str], out: Path) -> dict[str, Any]:
    settings, series = dict(protocol.settings), protocol.series
    if "data" in settings:  # A path may hold the name of its user.
        settings["data"] = [Path(name).name for name in settings["data"]]
    source = settings.get("benchmark") or ", ".join(settings["data"])
    all_tables = {
        "summary": tables.summary_table(series),
        "tasks": tables.task_table(series),
        "cost": tables.cost_table(series),
    }
    classes = {index: one.runs[0]["classes"] for index, one in enumerate(series) if "classes" in one.runs[0]}
    by_class = {index: class_table(own) for index, own in classes.items()}
    for name, table in (all_tables | {f"{_stem(series[i], i)}classes": own for i, own in by_class.items()}).items():
        for suffix, text in {"md": table.markdown(), "csv": table.csv(), "tex": table.latex()}.items():
            with replacing(out / "tables" / f"{prefix}{name}.{suffix}") as file:
                file.write(text.encode())

    def saved(stem: str, drawn: Iterator[Captioned]) -> list[dict[str, str]]:
        return [_save(out / "figures" / f"{prefix}{stem}{name}", *rest) for name, *rest in drawn]  # type: ignore[arg-type]

    return {
        "title": f"{source}: {settings['tasks']} tasks, {settings['scenario']} scenario",
        "differing": [(key, as_text(settings[key])) for key in differing if key in settings],
        "settings": [(key, as_text(value)) for key, value in settings.items()],
        "tables": all_tables,
        "figures": saved("", _comparisons(series)),
        "methods": [
            {"label": one.label, "seeds": one.seeds, "figures": saved(_stem(one, index), _details(one))}
            | ({"classes": by_class[index], "mistakes": one.results.get("mistakes", [])} if index in by_class else {})
            for index, one in enumerate(series)
        ],
    }


def _comparisons(series: list[Series]) -> Iterator[Captioned]:
    measure = series[0].measure
    averages = figures.curves_figure(
        {one.label: 100 * one.average_so_far() for one in series}, f"average {measure} (%)"
    )
    yield "average_accuracy", f"Average test {measure} on the tasks learned so far.", averages
    ratios = {one.label: one.values("forgetting_ratio") for one in series}
    if any(np.isfinite(values).any() for values in ratios.values()):
        caption = "Forgetting ratio: 0 is as good as joint training, −1 as bad as guessing."
        yield "forgetting_ratio", caption, figures.curves_figure(ratios, "forgetting ratio")
    yield "task_accuracy", f"Test {measure} on each task after the last.", figures.task_bars_figure(series)
    for key, (scale, quantity, caption) in PLASTICITY.items():
        curves = {one.label: scale * one.by_task(key) for one in series}
        if any(np.isfinite(values.sum(axis=0)).any() for values in curves.values()):
            yield key, caption, figures.curves_figure(curves, quantity)
    yield "cost", "Time in training steps, and the size of all that training carries.", figures.cost_figure(series)


def _details(series: Series) -> Iterator[Captioned]:
    title = f"test {series.measure} (%)"
    matrix = figures.matrix_figure(series.values("accuracy").mean(axis=0), title, "task", "after task")
    yield "matrix", f"Test {series.measure} on each task after each task, averaged over seeds.", matrix
    if "classes" in series.runs[0] and (figure := confusion_figure(series.runs[0]["classes"])):
        yield "classes", "What each class's test examples were taken for after the last task (%).", figure
    yield from diagnostic_figures(series)


def _stem(series: Series, index: int) -> str:
    return f"{index + 1}-{re.sub(r'[^a-z0-9_+]+', '-', series.label.lower())[:60].strip('-')}-"


def _save(stem: Path, caption: str, figure: Any) -> dict[str, str]:
    for suffix in ("png", "pdf"):
        with replacing(stem.with_name(f"{stem.name}.{suffix}")) as file:
            figure.savefig(file, format=suffix)
    return {"caption": caption, "png": base64.b64encode(stem.with_name(f"{stem.name}.png").read_bytes()).decode()}
