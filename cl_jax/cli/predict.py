"""The `predict` command."""

import argparse
import csv
import itertools
import logging
import math
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np

from cl_jax.backbones.encoder import Encoder
from cl_jax.backbones.sources import as_pictures
from cl_jax.cli.process import tune_process
from cl_jax.core.objectives import CLASSIFICATION, OBJECTIVES, Objective
from cl_jax.data.preprocessing.arrays import checked_numbers
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.readers.folders import ImageFolder, check_exists
from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.npz import open_npy, read_npz
from cl_jax.data.readers.tables import FORMATS, Table, is_table
from cl_jax.errors import InputError
from cl_jax.report.tables import spreadsheet_text
from cl_jax.runs.custom import Custom
from cl_jax.runs.loading import load_predictor
from cl_jax.runs.predictor import Prediction, Predictor
from cl_jax.runs.table_source import read_inputs
from cl_jax.settings.setting import Settings

BATCH_SIZE = 64
INPUT_KEYS = ("x", "x_test", "arr_0")  # of an .npz, in order of preference
OWN_COLUMNS = re.compile(r"(file|class|confidence|task|novelty|best_guess|value|labels|probability)(_\d+)?")

log = logging.getLogger("cl_jax")


def print_predictions(options: argparse.Namespace, changes: Settings) -> None:
    """Prints nothing until every input has been read, so that a bad file leaves no half of a table."""
    tune_process()
    predictor = load_predictor(options.run, Custom(), options.seed, changes, options.method, options.model)
    learned, task, objective = len(predictor._names), options.task, predictor._network.problem.objective
    if task is not None and not 0 <= task < learned:
        raise InputError(f"--task must be from 0 to {learned - 1}, not {task}")
    rows, notes = [], list[str]()

    @jax.jit
    def predict(predictor: Predictor, x: jax.Array, task: int | None) -> tuple[Prediction, jax.Array | None]:
        """One program, in which the two share their pass."""
        return predictor._on_values(x, task), predictor._novelty(x, task) if options.unknown else None

    class_names = {number: predictor.class_names(number) for number in range(-1, learned)}
    examples = (example for path in options.inputs for example in _examples(path, predictor, options, notes))
    while batch := list(itertools.islice(examples, BATCH_SIZE)):
        padded = np.resize(
            np.stack([x for _, x in batch], dtype=predictor._tables.mean.dtype), (BATCH_SIZE, *batch[0][1].shape)
        )
        (probabilities, tasks), novelties = jax.device_get(predict(predictor, padded, task))
        novelties = [None] * BATCH_SIZE if novelties is None else novelties
        for (names, _), shares, number, excess in zip(batch, probabilities, tasks.tolist(), novelties, strict=False):
            row = {key: spreadsheet_text(text) for key, text in names.items()}
            row |= _columns(objective, shares, class_names[number])
            row |= {"task": str(number)} if task is None and number >= 0 else {}
            row |= {} if excess is None else {"novelty": f"{excess:.6g}"} | ({"class": ""} if excess > 0 else {})
            rows.append(row)
    for note in notes:
        log.warning(note)
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    csv.writer(sys.stdout, lineterminator="\n").writerows([rows[0].keys(), *(row.values() for row in rows)])


def _columns(objective: Objective, outputs: np.ndarray, names: list[str]) -> dict[str, str]:
    if objective == CLASSIFICATION:
        return {"class": spreadsheet_text(names[outputs.argmax()]), "confidence": f"{outputs.max():.4f}"}
    if objective == OBJECTIVES["regression"]:
        return {"value" + f"_{column}" * (len(outputs) > 1): f"{value:.7g}" for column, value in enumerate(outputs)}
    labels = "|".join(name for name, share in zip(names, outputs, strict=True) if share > 0.5)
    return {"labels": labels} | {f"probability_{column}": f"{share:.4f}" for column, share in enumerate(outputs)}


def _examples(
    path: Path, predictor: Predictor, options: argparse.Namespace, notes: list[str]
) -> Iterator[tuple[dict[str, str], np.ndarray]]:
    """Yield the cells that name each example in the output, and its values."""
    check_exists(path)
    spec, settings = predictor._spec, dict(predictor._reading)
    folder, limits = ImageFolder(path, spec.decoder), Limits(settings["data.max_gb"], math.inf)

    def read(name: str, x: np.ndarray, decoded: bool = False) -> np.ndarray:
        if predictor._backbone:
            pictures = as_pictures(name, x, settings, notes)
            return Encoder(predictor._backbone).encode(name, pictures, folder.decoder, Limits(limits.max_gb))[0]
        spec.check_scale(name, x := spec.read(name, x, notes, decoded))
        return x

    if spec.columns or settings["text"]:
        if not is_table(path):
            raise InputError(f"this run learned from a table, but {path} is not {FORMATS}")
        settings["encoding"] = options.encoding or settings["encoding"]
        table = read_inputs(str(path), path, spec.schema, settings, options.keep)
        yield from zip(row_names(table, options.keep), predictor._values_of_table(table, notes), strict=True)
        return
    if is_table(path) or options.keep:
        raise InputError(f"this run did not learn from a table, so it takes no {'--keep' if options.keep else path}")
    if path.is_file() and path.suffix.lower() in (".npy", ".npz"):
        x = read(str(path), _array(path, spec, limits))
        yield from (({"file": f"{path}[{row}]"}, x[row]) for row in range(len(x)))
        return
    if not (files := folder.images_below(path) if path.is_dir() else [path]):
        raise InputError("; ".join([f"{path} holds no images", *folder.notes()]))
    notes += folder.notes()
    folder.decoder = folder.decoder.for_source(files)
    if predictor._backbone:
        x = read(str(path), np.array(files, object))
        yield from (({"file": str(file)}, x[row]) for row, file in enumerate(files))
    else:
        for file in files:
            yield {"file": str(file)}, read(str(file), folder.decoder.read(file)[None], decoded=True)[0]


def row_names(table: Table, keep: list[str]) -> Iterator[dict[str, str]]:
    """Name each row by its place below the header, and by the columns to `keep`."""
    kept = {f"{name}_input" if OWN_COLUMNS.fullmatch(name) else name: table.texts(name).tolist() for name in keep}
    for place, index in enumerate(table.frame.index):
        yield {"file": f"{table.name}[{index}]"} | {name: cells[place] for name, cells in kept.items()}


def _array(path: Path, spec: InputSpec, limits: Limits) -> np.ndarray:
    if path.suffix.lower() == ".npy":
        x = np.asarray(open_npy(path))
        limits.check(str(path), math.prod(x.shape[:1]), x.nbytes)
    else:
        arrays = read_npz(path, limits, INPUT_KEYS)
        x = next(arrays[key] for key in INPUT_KEYS if key in arrays)
    if not x.size or not x.ndim:
        raise InputError(f"{path} holds no examples")
    if spec.backbone:  # one grey or RGB picture
        return checked_numbers(str(path), x[None] if x.ndim == 2 or (x.ndim == 3 and x.shape[-1] == 3) else x)
    for batch in (x, x[None]):  # a single example may be saved without a batch axis
        with suppress(InputError):
            spec.arrange(str(path), batch)
            return checked_numbers(str(path), batch)
    return checked_numbers(str(path), x)
