"""The `learn` command on an experiment: each source is one more task, with all else as it was."""

import argparse
from collections import Counter
from pathlib import Path

import jax
import numpy as np

from cl_jax.cli.arguments import refuse_flags
from cl_jax.cli.process import tune_process
from cl_jax.config.setting import Settings
from cl_jax.data.tasks.corpus import Corpus
from cl_jax.errors import InputError
from cl_jax.experiment import staging
from cl_jax.experiment.custom import Custom
from cl_jax.experiment.evaluation.publishing import RESULTS
from cl_jax.experiment.folder import SETTINGS, RunFolder
from cl_jax.experiment.prepare import Study, prepare
from cl_jax.experiment.request.making import make_request
from cl_jax.experiment.study import run_study
from cl_jax.files import is_present, read_json
from cl_jax.report.tables import Number, Table
from cl_jax.serving.loading import load_experiment
from cl_jax.serving.predictor import Predictor
from cl_jax.storage.folder import open_folder

BATCH_SIZE = 256


def learn_task(options: argparse.Namespace, of_classifier: Settings) -> None:
    """Add the sources as tasks. What the run kept stands in for earlier sources, so their names may be used again."""
    run = options.run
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
