"""A classifier's scores on labelled examples, as text and as a page."""

import io
from pathlib import Path

import numpy as np

from cl_jax.report.page import Picture, write_page
from cl_jax.report.tables import Cell, Number, TextTable
from cl_jax.storage.files import Content


def evaluation_text(scores: Content) -> str:
    """Return the scores as a headline and tables, for a terminal."""
    tables = [f"{title}\n{table.text()}" for title, table in _tables(scores).items()]
    return "\n\n".join([_headline(scores), *tables])


def write_evaluation(path: Path, title: str, scores: Content, mistakes: list[Content]) -> None:
    """Write the scores as a page, with a reliability diagram and the `mistakes`."""
    diagram = _reliability_diagram(scores["calibration"])
    write_page(path, title, _headline(scores), _tables(scores), [diagram], mistakes)


def _headline(scores: Content) -> str:
    return (
        f"Accuracy: {scores['accuracy']:.1%} of {scores['examples']:,} examples. "
        f"Calibration error: {scores['calibration_error']:.3f}."
    )


def _tables(scores: Content) -> dict[str, TextTable]:
    tables = {
        "Classes, the lowest recall first": _recall_table(scores["classes"]),
        "Commonest confusions": _confusion_table(scores["confusions"]),
        "Calibration": _calibration_table(scores["calibration"]),
    }
    return {title: table for title, table in tables.items() if table.rows}


def _recall_table(classes: list[Content]) -> TextTable:
    def recall(entry: Content) -> float:
        return 1 if entry["recall"] is None else entry["recall"]  # A class with no example has none, and comes last.

    rows: list[list[Cell]] = []
    for entry in sorted(classes, key=recall):
        examples = Number(entry["examples"], digits=0)
        rows.append([entry["class"], examples, _percent(entry["precision"]), _percent(entry["recall"])])
    return TextTable(["class", "examples", "precision (%)", "recall (%)"], rows)


def _confusion_table(confusions: list[Content]) -> TextTable:
    rows = [[pair["true"], pair["predicted"], Number(pair["count"], digits=0)] for pair in confusions]
    return TextTable(["class", "taken for", "examples"], rows)


def _calibration_table(bins: list[Content]) -> TextTable:
    rows: list[list[Cell]] = []
    for entry in bins:
        rows.append([_percent(entry["confidence"]), _percent(entry["accuracy"]), Number(entry["examples"], digits=0)])
    return TextTable(["confidence (%)", "accuracy (%)", "examples"], rows)


def _percent(share: float | None) -> Number:
    return Number(np.nan if share is None else 100 * share)


def _reliability_diagram(bins: list[Content]) -> Picture:
    """Plot the accuracy in each bin of confidence."""
    from cl_jax.report.figures import new_figure, styled  # Matplotlib is slow to import, and only the page needs it.

    confidence = np.array([entry["confidence"] for entry in bins])
    accuracy = np.array([entry["accuracy"] for entry in bins])
    counts = np.array([entry["examples"] for entry in bins])
    areas = 10 + 200 * counts / counts.max()
    file = io.BytesIO()
    with styled():
        figure = new_figure(4.2, 3.6)
        axes = figure.subplots()
        axes.plot([0, 100], [0, 100], color="0.6", linewidth=1)
        axes.scatter(100 * confidence, 100 * accuracy, areas, alpha=0.7, clip_on=False)
        axes.set(xlabel="confidence (%)", ylabel="accuracy (%)", xlim=(0, 100), ylim=(0, 100))
        figure.savefig(file, format="png")
    return Picture("A calibrated model lies on the line. Larger points hold more examples.", file.getvalue())
