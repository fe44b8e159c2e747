"""The `evaluate` command."""

import argparse
import json
import logging
from pathlib import Path
from typing import Any

import numpy as np

from cl_jax.classifier import folder
from cl_jax.classifier.evaluation import evaluation
from cl_jax.classifier.sources import read_labelled
from cl_jax.cli.classifier_commands import check_reading_flags, prepare_process, with_text_flag
from cl_jax.data.preprocessing.labels import encode_labels
from cl_jax.data.preprocessing.values import table_texts
from cl_jax.data.readers.tables import Table
from cl_jax.errors import InputError
from cl_jax.experiment.inputs.previews import example_preview
from cl_jax.report.evaluation import evaluation_text, write_evaluation

MISTAKES = 24

log = logging.getLogger("cl_jax")


def evaluate(options: argparse.Namespace) -> None:
    page = options.report and (options.report if options.report.suffix else options.report / "report.html")
    if page and page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report takes a folder or a file that ends in .html, not {page}")
    check_reading_flags(options, [options.source])
    stored = folder.load(options.run)
    model = stored.model
    config = with_text_flag(options, stored)
    prepare_process(model.inputs.kind == "backbone")
    notes, name = list[str](), options.source
    train, test = read_labelled(name, name, model, config, notes)
    source = test or train
    shares, _ = model.predict(name, source.x, notes, model.biases(stored.options["class_weight"]))
    names, truth = encode_labels(name, source.labels, model.classes.names, model.merges_names, notes)
    figures = evaluation([*names], truth, shares)
    figures["learned_before"] = model.count_learned(name, source.x)
    if figures["learned_before"]:
        notes.append(f"{figures['learned_before']:,} of these examples equal learned ones, so new data may score lower")
    if unknown := figures["unknown_classes"]:
        notes.append(f"the model does not know the class(es) {', '.join(unknown[:10])}, which count as mistakes")
    if page:
        predicted, confidence = shares.argmax(axis=1), shares.max(axis=1)
        worst = [row for row in np.argsort(-confidence, kind="stable") if predicted[row] != truth[row]][:MISTAKES]
        mistakes = [
            {"true": names[truth[row]], "predicted": names[predicted[row]], "confidence": confidence[row]}
            | _shown(source.x, row, config.text)
            for row in worst
        ]
        write_evaluation(page, f"{options.run.resolve().name} on {Path(name).name}", figures, mistakes)
        notes.append(f"the report, which shows some of the examples, is {page}")
    for note in dict.fromkeys(notes):
        log.info(note)
    print(json.dumps(figures) if options.json else evaluation_text(figures))


def _shown(x: Any, row: int, text: str) -> dict[str, str]:
    if isinstance(x, Table):
        one = x.taken(np.array([row]))
        if text:
            return example_preview(table_texts(one, text)[0])
        return example_preview(", ".join(f"{header}: {column.iloc[0]}" for header, column in one.frame.items()))
    return example_preview(x[row] if x.dtype == object or x.ndim > 2 else f"example {row + 1}")
