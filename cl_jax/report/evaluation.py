"""A classifier's figures on labelled examples, as text and as a page."""

import base64
import io
from pathlib import Path

import numpy as np

from cl_jax.errors import RunError
from cl_jax.report.tables import Number, Table
from cl_jax.storage.files import Content, replacing


def evaluation_text(figures: Content) -> str:
    return "\n\n".join([_headline(figures), *(f"{title}\n{table.text()}" for title, table in _tables(figures).items())])


def write_evaluation(path: Path, title: str, figures: Content, mistakes: list[Content]) -> None:
    from cl_jax.report.page import rendered

    content = {"headline": _headline(figures), "tables": _tables(figures), "figures": [_reliability(figures)]}
    try:
        with replacing(path) as file:
            file.write(rendered("evaluation.html.jinja", title=title, mistakes=mistakes, **content))
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from error


def _headline(figures: Content) -> str:
    return (
        f"Accuracy: {figures['accuracy']:.1%} of {figures['examples']:,} examples. "
        f"Calibration error: {figures['calibration_error']:.3f}."
    )


def _tables(figures: Content) -> dict[str, Table]:
    def percent(share: float | None) -> Number:
        return Number(np.nan if share is None else 100 * share)

    classes = sorted(figures["classes"], key=lambda own: 1 if own["recall"] is None else own["recall"])
    tables = {
        "Classes, the lowest recall first": Table(
            ["class", "examples", "precision (%)", "recall (%)"],
            [
                [c["class"], Number(c["examples"], digits=0), percent(c["precision"]), percent(c["recall"])]
                for c in classes
            ],
        ),
        "Commonest confusions": Table(
            ["class", "taken for", "examples"],
            [[own["true"], own["predicted"], Number(own["count"], digits=0)] for own in figures["confusions"]],
        ),
        "Calibration": Table(
            ["confidence (%)", "accuracy (%)", "examples"],
            [
                [percent(b["confidence"]), percent(b["accuracy"]), Number(b["examples"], digits=0)]
                for b in figures["calibration"]
            ],
        ),
    }
    return {title: table for title, table in tables.items() if table.rows}


def _reliability(figures: Content) -> dict[str, str]:
    from cl_jax.report.style import new_figure, styled

    confidence, accuracy, counts = np.array([[*own.values()] for own in figures["calibration"]]).T
    with styled():
        axes = (figure := new_figure(4.2, 3.6)).subplots()
        axes.plot([0, 100], [0, 100], color="0.6", linewidth=1)
        axes.scatter(100 * confidence, 100 * accuracy, 10 + 200 * counts / counts.max(), alpha=0.7, clip_on=False)
        axes.set(xlabel="confidence (%)", ylabel="accuracy (%)", xlim=(0, 100), ylim=(0, 100))
        figure.savefig(file := io.BytesIO(), format="png")
    caption = "A calibrated model lies on the line. Larger points hold more examples."
    return {"caption": caption, "png": base64.b64encode(file.getvalue()).decode()}
