"""Each class's accuracy, and what it is mistaken for, from the first seed."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from cl_jax.report.figures import draw_matrix
from cl_jax.report.style import new_figure
from cl_jax.report.tables import Number, Table

NAMED, DRAWN = 40, 300


def class_table(classes: dict[str, Any]) -> Table:
    """Tabulate the classes, with the least accurate first."""
    names, found = classes["names"], dict[int, dict[int, int]]()
    for true, predicted, count in classes["confusions"]:
        found.setdefault(true, {})[predicted] = count
    shares = {true: counts.get(true, 0) / sum(counts.values()) for true, counts in found.items()}
    rows: list[list[str | Number]] = []
    for true in sorted(found, key=shares.__getitem__):
        wrong = {names[predicted]: count for predicted, count in found[true].items() if predicted != true}
        tested = Number(sum(found[true].values()), digits=0)
        rows.append([names[true], tested, Number(100 * shares[true]), max(wrong, key=wrong.__getitem__, default="")])
    return Table(["class", "test examples", "accuracy", "most often taken for"], rows)


def confusion_figure(classes: dict[str, Any]) -> Figure | None:
    names = [name if len(name) < 20 else f"{name[:18]}…" for name in classes["names"]]
    if len(names) > DRAWN:
        return None
    counts = np.zeros((len(names), len(names)))
    true, predicted, found = np.transpose(classes["confusions"])
    counts[true, predicted] = found
    figure = new_figure(5.4, 5)
    draw_matrix(
        axes := figure.subplots(), counts / counts.sum(axis=1, keepdims=True).clip(1), "predicted", "true class"
    )
    if len(names) <= NAMED:
        style: dict[str, Any] = {"size": min(9, 240 / len(names)), "parse_math": False}
        axes.set_xticks(range(len(names)), names, rotation=90, **style)
        axes.set_yticks(range(len(names)), names, **style)
    return figure
