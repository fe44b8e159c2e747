"""The `learn` command: more data for a run, with all else as it was."""

import argparse
from collections import Counter

import jax
import numpy as np

from cl_jax.cli.process import tune_process
from cl_jax.data.tasks.corpus import Corpus
from cl_jax.errors import InputError
from cl_jax.files import read_json
from cl_jax.report.tables import Number, Table
from cl_jax.runs.custom import Custom
from cl_jax.runs.folder import SETTINGS, RunFolder
from cl_jax.runs.loading import load_predictor
from cl_jax.runs.predictor import Predictor
from cl_jax.runs.prepare import prepare
from cl_jax.runs.publishing import RESULTS
from cl_jax.runs.study import run_study
from cl_jax.settings.request import make_request

BATCH_SIZE = 256


def learn(options: argparse.Namespace) -> None:
    """What the run kept stands in for the sources that it has learned, so their names may be used again."""
    run, stored = options.run, RunFolder(options.run).stored
    if not stored or not (earlier := list(stored.get("data"))) or not (run / RESULTS).exists():
        raise InputError(f"{run} holds no finished run of one method on your data: begin with --data SRC --out {run}")
    if stored.get("tasks") != len(earlier) or stored.get("task_order"):
        raise InputError(f"the tasks of {run} are not its sources in their order, so it takes no other")
    learned = read_json(run / RESULTS)["config"]["tasks"]
    pending = earlier[learned:]  # of a `learn` that was stopped
    sources = [*earlier, *(source for source in options.sources if source not in pending)]
    named = {flag: name for flag in ("method", "model", "augment", "encoding") if (name := getattr(options, flag))}
    request = make_request({"data": sources, "out": run, **named}, run / SETTINGS)
    tune_process()
    study = prepare(request, Custom(), [*[None] * learned, *sources[learned:]])
    for number in range(len(earlier), len(sources)):
        if (first := study.corpus.fingerprints.index(study.corpus.fingerprints[number])) < number:
            raise InputError(f"{sources[number]} holds the same examples as task {first}")

    def accuracies() -> dict[str, float]:
        if study.common["objective"] != "classification":
            return {}
        predictor = load_predictor(run, Custom(), None, {}, options.method, options.model)
        return _class_accuracies(predictor, study.corpus, study.common["scenario"] != "class")

    before = accuracies()
    run_study(study)
    if after := accuracies():
        figures = {name: (before.get(name, np.nan), share) for name, share in after.items()}
        rows: list[list[str | Number]] = [[name, *(Number(100 * x) for x in pair)] for name, pair in figures.items()]
        print(f"\nTest accuracy (%) of each class\n{Table(['class', 'before', 'after'], rows).text()}\n")
    print(f"Results: {run / RESULTS}")


def _class_accuracies(predictor: Predictor, corpus: Corpus, task_given: bool) -> dict[str, float]:
    """Of the classes that the predictor knows, on the test examples of every source that it can take."""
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
    return {name: right[name] / tested[name] for source in corpus.sources for name in source.classes if tested[name]}
