"""The commands on an experiment."""

import argparse
import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from cl_jax.cli import predictions
from cl_jax.cli.arguments import refuse_flags
from cl_jax.config.schema import GENERAL
from cl_jax.core.objectives import CLASSIFICATION, OBJECTIVES, Objective
from cl_jax.data.readers.folders import ImageFolder, check_exists
from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.tables import FORMATS, is_table
from cl_jax.data.tasks.corpus import Corpus
from cl_jax.errors import InputError
from cl_jax.experiment import staging
from cl_jax.experiment.custom import Custom
from cl_jax.experiment.folder import SETTINGS, RunFolder
from cl_jax.experiment.making import make_request
from cl_jax.experiment.predictor import load_experiment
from cl_jax.experiment.prepare import Study, prepare
from cl_jax.experiment.results import RESULTS
from cl_jax.experiment.sources import read_inputs
from cl_jax.experiment.study import run_study
from cl_jax.pretrained.encoder import Encoder
from cl_jax.pretrained.sources import as_pictures
from cl_jax.report.tables import Number, Table
from cl_jax.runtime.process import tune_process
from cl_jax.serving.predictor import Prediction, Predictor
from cl_jax.storage.files import is_present, read_json
from cl_jax.storage.folder import open_folder

BATCH_SIZE = 256


def learn(options: argparse.Namespace) -> None:
    """Add the sources as tasks. What the run kept stands in for earlier sources, so their names may be used again."""
    run = options.run
    predictions.check_reading_flags(options, options.sources)
    text = options.text and GENERAL["text"].parse("text", options.text)
    of_classifier = {"backbone": options.backbone, "text": text} | options.settings
    staging.finish_commit(run)
    if not (stored := RunFolder(run).stored) or not stored.config.data.sources or not is_present(run / RESULTS):
        raise InputError(f"{run} holds no finished run of one method on your data: begin with --data SRC --out {run}")
    if stored.config.tasks != len(stored.config.data.sources) or stored.config.task_order:
        raise InputError(f"the tasks of {run} are not its sources in their order, so it takes no other")
    refuse_flags(options, "an experiment, whose method cannot change", "head", "class_weight")
    for key, value in of_classifier.items():
        if value is not None and value != stored.common.get(key, [None])[0]:
            raise InputError(f"{run} holds an experiment, whose settings cannot change: leave out {key}")

    def learned_sources() -> list[str]:
        return list(stored.config.data.sources)[: read_json(run / RESULTS)["config"]["tasks"]]

    if options.dry_run:
        print(_prepared(options, learned_sources(), run).describe())
        return
    tune_process()
    with open_folder(run).changing():
        try:
            _learn(options, learned_sources())
        except InputError:
            staging.discard(run)
            raise
    print(f"Results: {run / RESULTS}")


def _prepared(options: argparse.Namespace, earlier: list[str], out: Path) -> Study:
    """Read the new sources as further tasks of the run in `out`, and refuse one that it has learned."""
    sources = [*earlier, *options.sources]
    named = {
        flag: name for flag in ("method", "model", "augment", "encoding", "label") if (name := getattr(options, flag))
    }
    request = make_request({"data": sources, "out": out, **named}, options.run / SETTINGS)
    study = prepare(request, Custom(), [*[None] * len(earlier), *options.sources])
    for number in range(len(earlier), len(sources)):
        if (first := study.corpus.fingerprints.index(study.corpus.fingerprints[number])) < number:
            raise InputError(f"{sources[number]} holds the same examples as task {first}")
    return study


def _learn(options: argparse.Namespace, earlier: list[str]) -> None:
    run = options.run
    draft = staging.staged(run, len(earlier), [[name, _modified(Path(name))] for name in options.sources])
    study = _prepared(options, earlier, draft)

    def accuracies() -> dict[str, tuple[float, int]]:
        if study.config.objective != "classification":
            return {}
        predictor = load_experiment(run, Custom(), None, {}, options.method, options.model)
        return _class_accuracies(predictor, study.corpus, study.config.scenario != "class")

    before = accuracies()
    run_study(study)
    staging.commit(run)
    if after := accuracies():
        rows: list[list[str | Number]] = [
            [name, Number(100 * before.get(name, [np.nan])[0]), Number(100 * share), Number(count, digits=0)]
            for name, (share, count) in after.items()
        ]
        print(f"\nTest accuracy (%) of each class\n{Table(['class', 'before', 'after', 'examples'], rows).text()}\n")


def _modified(path: Path) -> int:
    """An edited source must not resume what its earlier content began."""
    return max((own.stat().st_mtime_ns for own in [path, *path.rglob("*")] if own.exists()), default=0)


def _class_accuracies(predictor: Predictor, corpus: Corpus, task_given: bool) -> dict[str, tuple[float, int]]:
    """Return the accuracy and the number of test examples of each class that the predictor knows."""
    predict, right, tested = jax.jit(Predictor._on_values), Counter[str](), Counter[str]()
    for number, source in enumerate(corpus.sources[: len(predictor._names) if task_given else None]):
        task = number if task_given else None
        names = np.array(predictor.class_names(task))
        for start in range(0, len(source.y_test), BATCH_SIZE):
            x, y = (rows[start : start + BATCH_SIZE] for rows in (source.x_test, source.y_test))
            shares = predict(predictor, np.resize(x, (BATCH_SIZE, *x.shape[1:])), task).probabilities
            truth = np.array(source.classes)[y]
            right.update(truth[names[np.asarray(shares)[: len(y)].argmax(axis=1)] == truth].tolist())
            tested.update(truth[np.isin(truth, names)].tolist())
    return {
        name: (right[name] / tested[name], tested[name])
        for source in corpus.sources
        for name in source.classes
        if tested[name]
    }


BATCH_SIZE_PREDICT_RUN = 64


def predict(options: argparse.Namespace) -> None:
    predictions.check_top(options.top)
    predictions.check_reading_flags(options, options.inputs)
    notes: list[str] = []
    predictions.print_rows(experiment_rows(options, notes), notes)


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
    while batch := list(itertools.islice(examples, BATCH_SIZE_PREDICT_RUN)):
        padded = np.resize(
            np.stack([x for _, x in batch], dtype=predictor._data.mean.dtype),
            (BATCH_SIZE_PREDICT_RUN, *batch[0][1].shape),
        )
        (probabilities, tasks), novelties = jax.device_get(predict(predictor, padded, task))
        novelties = [None] * BATCH_SIZE_PREDICT_RUN if novelties is None else novelties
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
