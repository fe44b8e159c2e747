"""The `learn` and `predict` commands on an experiment."""

import argparse
import itertools
from collections.abc import Iterator

import numpy as np

from cl_jax.cli import predictions
from cl_jax.cli.arguments import refuse_flags, task_number
from cl_jax.cli.predictions import Row
from cl_jax.config.schema import GENERAL
from cl_jax.errors import InputError
from cl_jax.experiment.learning import ClassAccuracy, describe_new_sources, learn_sources, open_for_learning
from cl_jax.experiment.predictor import ExperimentPredictor, load_experiment
from cl_jax.experiment.results import RESULTS
from cl_jax.experiment.user_code import UserCode
from cl_jax.report.tables import Number, TextTable
from cl_jax.runtime.process import tune_process

BATCH_SIZE = 64


def learn(options: argparse.Namespace) -> None:
    """Add the sources as tasks, and print what that did to each class."""
    predictions.check_reading_flags(options, options.sources)
    text = options.text and GENERAL["text"].parse("text", options.text)
    folder = open_for_learning(options.run, {"backbone": options.backbone, "text": text} | options.settings)
    refuse_flags(options, "an experiment, whose method cannot change", "head", "class_weight")
    names = ("method", "model", "augment", "encoding", "label")
    flags = {name: getattr(options, name) for name in names if getattr(options, name)}
    if options.dry_run:
        print(describe_new_sources(folder, options.sources, flags))
        return
    tune_process()
    if accuracies := learn_sources(folder, options.sources, flags):
        _print_accuracies(accuracies)
    print(f"Results: {options.run / RESULTS}")


def predict(options: argparse.Namespace) -> None:
    """Print a row of CSV for each example in the inputs."""
    predictions.check_predict_flags(options)
    options.task = task_number(options)
    if options.decline is not None:
        raise InputError("--decline needs a classifier's folder; an experiment has only the threshold of --unknown")
    tune_process()
    predictor = load_experiment(options.run, UserCode(), options.seed, options.settings, options.method, options.model)
    if not predictor.config.text:
        refuse_flags(options, "a run that did not learn from texts", "text")
    elif options.text:
        predictor = predictor.with_text(options.text)
    if options.task is not None and not 0 <= options.task < predictor.num_tasks:
        raise InputError(f"--task must be from 0 to {predictor.num_tasks - 1}, not {options.task}")
    if options.top > 1 and predictor.config.objective != "classification":
        raise InputError("--top needs a model of classes")
    notes: list[str] = []
    predictions.print_rows(_predicted_rows(predictor, options, notes), notes)


def _print_accuracies(accuracies: list[ClassAccuracy]) -> None:
    rows: list[list[str | Number]] = [
        [name, Number(100 * before), Number(100 * after), Number(examples, digits=0)]
        for name, before, after, examples in accuracies
    ]
    table = TextTable(["class", "before", "after", "examples"], rows)
    print(f"\nTest accuracy (%) of each class\n{table.text()}\n")


def _predicted_rows(predictor: ExperimentPredictor, options: argparse.Namespace, notes: list[str]) -> Iterator[Row]:
    class_names = {task: predictor.class_names(task) for task in range(-1, predictor.num_tasks)}
    examples = _encoded_examples(predictor, options, notes)
    while batch := list(itertools.islice(examples, BATCH_SIZE)):
        rows, encoded = zip(*batch, strict=True)
        outcomes = predictor.predict_batch(encoded, BATCH_SIZE, options.task, options.unknown)
        for row, (outputs, task, novelty) in zip(rows, outcomes, strict=True):
            row |= predictions.output_columns(predictor.config.objective, outputs, class_names[task], options.top)
            if options.task is None and task >= 0:
                row["task"] = str(task)
            yield row if novelty is None else predictions.with_novelty(row, novelty)


def _encoded_examples(
    predictor: ExperimentPredictor, options: argparse.Namespace, notes: list[str]
) -> Iterator[tuple[Row, np.ndarray]]:
    """Yield each example of the inputs, encoded, with the cells that name it in the output."""
    array_spec = None if predictor.backbone else predictor.spec
    for file in predictions.read_input_files(options, predictor.config, predictor.spec.schema, array_spec, notes):
        yield from zip(file.rows, predictor.encode_examples(file.name, file.examples, notes), strict=True)
