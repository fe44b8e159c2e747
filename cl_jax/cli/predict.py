"""The `predict` command."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cl_jax.classifier import folder
from cl_jax.classifier.model import DECLINED, Model
from cl_jax.classifier.sources import read_inputs
from cl_jax.cli import predictions
from cl_jax.cli.arguments import refuse_flags
from cl_jax.cli.classifier_commands import check_reading_flags, prepare_process, with_text_flag
from cl_jax.config.schema import Config
from cl_jax.config.setting import Settings
from cl_jax.data.readers.folders import ImageFolder, check_exists
from cl_jax.data.readers.images import Decoder
from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.tables import FORMATS, is_table
from cl_jax.errors import InputError
from cl_jax.storage.folder import open_folder

MOST_COLUMNS = 1000


def print_predictions(options: argparse.Namespace) -> None:
    if not 1 <= options.top <= MOST_COLUMNS:
        raise InputError(f"--top must be from 1 to {MOST_COLUMNS}, not {options.top}")
    check_reading_flags(options, options.inputs)
    notes: list[str] = []
    if open_folder(options.run).product == "classifier":
        rows = _rows(options, notes)
    else:
        from cl_jax.cli.predict_run import experiment_rows

        rows = experiment_rows(options, notes)
    predictions.print_rows(rows, notes)


def _rows(options: argparse.Namespace, notes: list[str]) -> Iterator[predictions.Row]:
    refuse_flags(options, "a classifier", "task", "seed", "method", "model")
    stored = folder.load(options.run)
    model = stored.model
    weights = _class_weight(options.settings) if options.settings else stored.options["class_weight"]
    config = with_text_flag(options, stored)
    prepare_process(model.inputs.kind == "backbone")
    asks_novelty, names = options.unknown or options.decline is not None, model.classes.names
    threshold = model.threshold(DECLINED if options.decline is None else options.decline) if asks_novelty else 0
    for path in options.inputs:
        x, rows = _read(path, model, config, options.keep, notes)
        shares, novelty = model.predict(str(path), x, notes, model.biases(weights), asks_novelty)
        for place, row in enumerate(rows):
            row |= predictions.class_columns(shares[place], names, options.top)
            yield predictions.with_novelty(row, novelty[place] - threshold) if asks_novelty else row


def _class_weight(settings: Settings) -> str | None:
    if other := settings.keys() - {"class_weight"}:
        raise InputError(f"cannot set {min(other)}: a classifier takes only class_weight=balanced or class_weight=none")
    if (value := ",".join(map(str, settings["class_weight"])).lower()) not in ("balanced", "none"):
        raise InputError("class_weight must be balanced or none")
    return None if value == "none" else value


def _read(path: Path, model: Model, config: Config, keep: list[str], notes: list[str]) -> tuple[Any, Any]:
    """Return the inputs, and the cells that name each in the output."""
    check_exists(path)
    if is_table(path):
        table = read_inputs(str(path), path, model, config, keep)
        return table, predictions.row_names(table, keep)
    if keep or model.inputs.kind == "table" or config.text:
        raise InputError(f"{'--keep' if keep else 'this model'} needs a table, but {path} is not {FORMATS}")
    if predictions.is_array_file(path):
        x = predictions.read_array(path, getattr(model.inputs, "spec", None), Limits.of(config))
        return x, ({"file": f"{path}[{row}]"} for row in range(len(x)))
    files = predictions.image_files(ImageFolder(path, Decoder()), notes)
    return np.array(files, object), ({"file": str(file)} for file in files)
