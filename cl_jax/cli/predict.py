"""The `predict` command."""

import argparse
import csv
import itertools
import logging
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np

from cl_jax.backbones.encoder import Encoder
from cl_jax.cli.process import tune_process
from cl_jax.core.objectives import CLASSIFICATION, OBJECTIVES, Objective
from cl_jax.data.arrays import checked_numbers
from cl_jax.data.contract import Contract
from cl_jax.data.encoded import as_pictures
from cl_jax.data.folders import ImageFolder, check_exists
from cl_jax.data.images import Decoder
from cl_jax.data.npz import open_npy, read_npz
from cl_jax.data.sheets import is_sheet, read_sheet
from cl_jax.data.source import check_size
from cl_jax.errors import InputError
from cl_jax.report.tables import spreadsheet_text
from cl_jax.runs.custom import Custom
from cl_jax.runs.loading import load_predictor
from cl_jax.runs.predictor import Prediction, Predictor
from cl_jax.settings.setting import Settings

BATCH_SIZE = 64
INPUT_KEYS = ("x", "x_test", "arr_0")  # of an .npz, in order of preference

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
    examples = (example for path in options.inputs for example in _examples(path, predictor, notes))
    while batch := list(itertools.islice(examples, BATCH_SIZE)):
        padded = np.resize(
            np.stack([x for _, x in batch], dtype=predictor._tables.mean.dtype), (BATCH_SIZE, *batch[0][1].shape)
        )
        (probabilities, tasks), novelties = jax.device_get(predict(predictor, padded, task))
        novelties = [None] * BATCH_SIZE if novelties is None else novelties
        for (name, _), shares, number, excess in zip(batch, probabilities, tasks.tolist(), novelties, strict=False):
            row = {"file": spreadsheet_text(name), **_columns(objective, shares, class_names[number])}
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


def _examples(path: Path, predictor: Predictor, notes: list[str]) -> Iterator[tuple[str, np.ndarray]]:
    check_exists(path)
    contract, settings = predictor._contract, dict(predictor._reading) | {"data.resident_gb": math.inf}
    folder = ImageFolder(path, Decoder(contract.file_range, contract.format_1))

    def read(name: str, x: np.ndarray, decoded: bool = False) -> np.ndarray:
        if predictor._backbone:
            pictures, limits = as_pictures(name, x, settings, notes), settings | {"data.resident_gb": 1}
            return Encoder(predictor._backbone).encode(name, pictures, folder.decoder, limits)[0]
        contract.check_scale(name, x := contract.read(name, x, notes, decoded))
        return x

    if contract.columns or settings["text"]:
        if not is_sheet(path):
            raise InputError(f"this run learned from a table, but {path} is no .csv, .tsv or .parquet file")
        x = predictor._values_of_sheet(read_sheet(str(path), path, settings), notes)
        yield from ((f"{path}[{row}]", example) for row, example in enumerate(x))
        return
    if is_sheet(path):
        raise InputError(f"{path} is a table, but this run did not learn from one")
    if path.is_file() and path.suffix.lower() in (".npy", ".npz"):
        x = read(str(path), _array(path, contract, settings))
        yield from ((f"{path}[{row}]", x[row]) for row in range(len(x)))
        return
    if not (files := folder.images_below(path) if path.is_dir() else [path]):
        raise InputError("; ".join([f"{path} holds no images", *folder.notes()]))
    notes += folder.notes()
    if predictor._backbone:
        x = read(str(path), np.array(files, object))
        yield from ((str(file), x[row]) for row, file in enumerate(files))
    else:
        yield from ((str(file), read(str(file), folder.decoder.read(file)[None], decoded=True)[0]) for file in files)


def _array(path: Path, contract: Contract, settings: Settings) -> np.ndarray:
    if path.suffix.lower() == ".npy":
        x = np.asarray(open_npy(path))
        check_size(str(path), math.prod(x.shape[:1]), x.nbytes, settings)
    else:
        arrays = read_npz(path, settings, INPUT_KEYS)
        x = next(arrays[key] for key in INPUT_KEYS if key in arrays)
    if not x.size or not x.ndim:
        raise InputError(f"{path} holds no examples")
    if contract.backbone:  # one grey or RGB picture
        return checked_numbers(str(path), x[None] if x.ndim == 2 or (x.ndim == 3 and x.shape[-1] == 3) else x)
    for batch in (x, x[None]):  # a single example may be saved without a batch axis
        with suppress(InputError):
            contract.arrange(str(path), batch)
            return checked_numbers(str(path), batch)
    return checked_numbers(str(path), x)
