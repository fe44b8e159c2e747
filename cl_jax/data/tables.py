"""A table as a source: one column holds the labels, and the others, or one of texts, the inputs."""

import dataclasses
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from cl_jax.data.arrays import array_source
from cl_jax.data.columns import Column, settle_columns, table_features, with_categories
from cl_jax.data.previews import TEXT_LENGTH
from cl_jax.data.sheets import Sheet
from cl_jax.data.source import Source, check_size
from cl_jax.data.spellings import folded
from cl_jax.errors import InputError
from cl_jax.settings.setting import Settings


def table_source(sheet: Sheet, settings: Settings, columns: Sequence[Column]) -> tuple[Source, list[Column]]:
    """`columns` are those that the run has settled, if any. With `--text`, the inputs are the texts themselves."""
    if not settings["label"]:
        raise InputError(f"{sheet.name} is a table: give --label, one of {', '.join(list(sheet.columns)[:30])}")
    notes = list[str]()
    rows = {"x_train": np.arange(len(sheet)), "y_train": _labels(sheet, settings, notes)}
    source = array_source(sheet.name, rows, settings)
    train, test = source.x_train, source.x_test
    if settings["text"]:
        x = np.array(sheet.cells(settings["text"]), object)
        shown, columns = x[test], []
        notes.append(f"only the column '{settings['text']}' is read")
    else:
        columns = with_categories(columns or settle_columns(sheet, train, settings, notes), sheet)
        check_size(sheet.name, len(sheet), 4 * len(sheet) * sum(column.width for column in columns), settings)
        x, cells = table_features(columns, sheet, notes), {c.name: sheet.cells(c.name) for c in columns[:20]}
        shown = np.array([", ".join(f"{k}: {own[row]}" for k, own in cells.items())[:TEXT_LENGTH] for row in test])
    changes = {"x_train": x[train], "x_test": x[test], "shown": shown, "notes": (*source.notes, *notes)}
    return dataclasses.replace(source, **changes), columns  # type: ignore[arg-type]


def _labels(sheet: Sheet, settings: Settings, notes: list[str]) -> np.ndarray:
    column = settings["label"]
    if settings["objective"] != "classification":
        gaps = np.flatnonzero(np.isnan(values := sheet.numbers(column)))
    else:
        gaps = np.flatnonzero([not cell for cell in sheet.cells(column)])
    if gaps.size:
        raise InputError(f"{sheet.name}: row {gaps[0] + 1} below the header has no '{column}': fill it, or remove it")
    if settings["objective"] != "classification":
        return values
    labels = [re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell) for cell in sheet.cells(column)]
    counts = Counter(labels)
    if sheet.header(column) in counts and len(counts) > 1 and counts[sheet.header(column)] * 20 < len(labels):
        raise InputError(f"{sheet.name}: row {labels.index(sheet.header(column)) + 1} below the header repeats it")
    if len(counts) > max(20, len(labels) / 2):
        raise InputError(
            f"{sheet.name}: most rows have a '{column}' of their own. For numbers, give --objective regression"
        )
    usual: dict[str, str] = {}
    for label, _ in counts.most_common():  # typed labels differ in case by accident, but for single letters
        key = folded(label) if len(label) > 1 and settings["data.merge_names"] else label
        usual[label] = usual.setdefault(f"\0{key}", label)
        notes += [f"the class '{label}' is taken as '{usual[label]}'"] * (usual[label] != label)
    return np.array([usual[label] for label in labels])
