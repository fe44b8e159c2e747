"""What a classifier holds, as a few lines and as the page of `report`."""

from pathlib import Path

import numpy as np

from cl_jax.classifier.learning import first_of, model_lines
from cl_jax.classifier.model import ClassifierModel
from cl_jax.errors import InputError
from cl_jax.report.page import write_page
from cl_jax.report.tables import Number, TextTable, history_table
from cl_jax.storage.files import Content, is_present

HISTORY_COUNTS = ("examples", "classes")  # Each entry of a classifier's history has these numbers.


def page_path(location: Path, given_as: str) -> Path:
    """Return the page that a folder or an HTML file stands for. `given_as` names the flag or the argument."""
    if not location.suffix or location.is_dir():
        return location / "report.html"
    if location.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{given_as} takes a folder or a file that ends in .html, not {location}")
    return location


def has_results(folder: Path) -> bool:
    """Return whether a folder has the main command's results, which are reported like an experiment's."""
    return is_present(folder / "results.json")


def default_page(folder: Path, out: Path | None = None) -> Path:
    """Return the path of a folder's summary, in `out` or in the folder. The page of its results keeps its name."""
    return (out or folder) / ("classifier.html" if has_results(folder) else "report.html")


def holdings(model: ClassifierModel) -> str:
    """Return the end of a sentence that counts the model's examples and classes."""
    return f"holds {model.examples:,} example(s) of {len(model.classes.predicted):,} class(es)."


def summary_lines(name: str, model: ClassifierModel, history: list[Content]) -> list[str]:
    """Say what the model holds, how it reads its inputs, how accurate it is and what last changed it."""
    lines = [f"{name} {holdings(model)}", *model_lines(model)]
    if classes := _largest_classes_first(model):
        lines.append("Classes: " + first_of([f"{label} ({size:,})" for label, size in classes]))
    lines.append(_accuracy_sentence(model))
    if history:
        last = history[-1]
        lines.append(f"History: {len(history):,} change(s). The last was {last['action']}: {last['summary']}.")
    return lines


def write_summary(page: Path, name: str, model: ClassifierModel, history: list[Content]) -> None:
    """Write the same as a page, with every class and every change. It shows no example."""
    class_rows: list[list[str | Number]] = []
    for label, size in _largest_classes_first(model):
        class_rows.append([label, Number(size, digits=0), Number(100 * size / model.examples)])
    tables = {
        "Classes": TextTable(["class", "examples", "share (%)"], class_rows),
        "Inputs": TextTable(["what is read"], [[line] for line in model.inputs.describe()]),
        "History": history_table(history, HISTORY_COUNTS),
    }
    headline = f"It {holdings(model)} Its head is {model.head.name}. {_accuracy_sentence(model)}"
    write_page(page, name, headline, {title: table for title, table in tables.items() if table.rows})


def _largest_classes_first(model: ClassifierModel) -> list[tuple[str, int]]:
    names = model.classes.names
    sizes = model.class_sizes
    return [(names[place], round(sizes[place])) for place in np.argsort(-sizes, kind="stable")]


def _accuracy_sentence(model: ClassifierModel) -> str:
    if not model.examples or not len(model.hits):
        return "It has no accuracy by cross-validation: `evaluate` measures one on labelled examples."
    return (
        f"Accuracy by cross-validation: {model.hits.mean():.1%} of the latest {len(model.hits):,} example(s), "
        "each tested when it was learned."
    )
