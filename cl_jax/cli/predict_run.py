"""The `predict` command on an experiment."""

import argparse
import dataclasses
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from cl_jax.backbones.encoder import Encoder
from cl_jax.backbones.sources import as_pictures
from cl_jax.cli import predictions
from cl_jax.cli.arguments import refuse_flags
from cl_jax.cli.process import tune_process
from cl_jax.core.objectives import CLASSIFICATION, OBJECTIVES, Objective
from cl_jax.data.readers.folders import ImageFolder, check_exists
from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.tables import FORMATS, is_table
from cl_jax.errors import InputError
from cl_jax.experiment.custom import Custom
from cl_jax.experiment.inputs.table_source import read_inputs
from cl_jax.serving.loading import load_experiment
from cl_jax.serving.predictor import Prediction, Predictor

BATCH_SIZE = 64


def experiment_rows(options: argparse.Namespace, notes: list[str]) -> Iterator[predictions.Row]:
    if options.decline is not None:
        raise InputError("--decline needs a classifier's folder; an experiment has only the threshold of --unknown")
    tune_process()
    predictor = load_experiment(options.run, Custom(), options.seed, options.settings, options.method, options.model)
    if not predictor._config.text:
        refuse_flags(options, "a run that did not learn from texts", "text")
    elif options.text:
        predictor = dataclasses.replace(predictor, _config=predictor._config.changed({"text": options.text}))
    learned, task, objective = len(predictor._names), options.task, predictor._network.problem.objective
    if task is not None and not 0 <= task < learned:
        raise InputError(f"--task must be from 0 to {learned - 1}, not {task}")
    if options.top > 1 and objective != CLASSIFICATION:
        raise InputError("--top needs a model of classes")

    @jax.jit
    def predict(predictor: Predictor, x: jax.Array, task: int | None) -> tuple[Prediction, jax.Array | None]:
        """Compile both into one program, so that they share their forward pass."""
        return predictor._on_values(x, task), predictor._novelty(x, task) if options.unknown else None

    class_names = {number: predictor.class_names(number) for number in range(-1, learned)}
    examples = (example for path in options.inputs for example in _examples(path, predictor, options, notes))
    while batch := list(itertools.islice(examples, BATCH_SIZE)):
        padded = np.resize(
            np.stack([x for _, x in batch], dtype=predictor._data.mean.dtype), (BATCH_SIZE, *batch[0][1].shape)
        )
        (probabilities, tasks), novelties = jax.device_get(predict(predictor, padded, task))
        novelties = [None] * BATCH_SIZE if novelties is None else novelties
        for (names, _), shares, number, excess in zip(batch, probabilities, tasks.tolist(), novelties, strict=False):
            row = names | _columns(objective, shares, class_names[number], options.top)
            row |= {"task": str(number)} if task is None and number >= 0 else {}
            yield row if excess is None else predictions.with_novelty(row, excess)


def _columns(objective: Objective, outputs: np.ndarray, names: list[str], top: int) -> dict[str, str]:
    if objective == CLASSIFICATION:
        return predictions.class_columns(outputs, names, top)
    if objective == OBJECTIVES["regression"]:
        return {"value" + f"_{column}" * (len(outputs) > 1): f"{value:.7g}" for column, value in enumerate(outputs)}
    labels = "|".join(name for name, share in zip(names, outputs, strict=True) if share > 0.5)
    return {"labels": labels} | {f"probability_{column}": f"{share:.4f}" for column, share in enumerate(outputs)}


def _examples(
    path: Path, predictor: Predictor, options: argparse.Namespace, notes: list[str]
) -> Iterator[tuple[dict[str, str], np.ndarray]]:
    """Yield the cells that name each example in the output, and its values."""
    check_exists(path)
    spec, config = predictor._spec, predictor._config
    folder, limits = ImageFolder(path, spec.decoder), Limits(config.data.max_gb, math.inf)

    def read(name: str, x: np.ndarray, decoded: bool = False) -> np.ndarray:
        if predictor._backbone:
            pictures = as_pictures(name, x, config, notes)
            return Encoder(predictor._backbone).encode(name, pictures, folder.decoder, Limits(limits.max_gb), False)[0]
        spec.check_scale(name, x := spec.read(name, x, notes, decoded))
        return x

    if spec.columns or config.text:
        if not is_table(path):
            raise InputError(f"this run learned from a table, but {path} is not {FORMATS}")
        config = config.changed({"encoding": options.encoding or config.encoding})
        table = read_inputs(str(path), path, spec.schema, config, options.keep)
        yield from zip(
            predictions.row_names(table, options.keep), predictor._values_of_table(table, notes), strict=True
        )
        return
    if is_table(path) or options.keep:
        raise InputError(f"this run did not learn from a table, so it takes no {'--keep' if options.keep else path}")
    if predictions.is_array_file(path):
        x = read(str(path), predictions.read_array(path, None if spec.backbone else spec, limits))
        yield from (({"file": f"{path}[{row}]"}, x[row]) for row in range(len(x)))
        return
    files = predictions.image_files(folder, notes)
    folder.decoder = folder.decoder.for_source(files)
    if predictor._backbone:
        x = read(str(path), np.array(files, object))
        yield from (({"file": str(file)}, x[row]) for row, file in enumerate(files))
    else:
        for file in files:
            yield {"file": str(file)}, read(str(file), folder.decoder.read(file)[None], decoded=True)[0]
