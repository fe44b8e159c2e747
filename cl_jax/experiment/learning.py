"""Adding sources to a finished experiment as further tasks, whole or not at all."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cl_jax.config.setting import Settings
from cl_jax.config.settings_file import SETTINGS_FILE
from cl_jax.errors import InputError
from cl_jax.experiment.folder import RunFolder, finish_commit
from cl_jax.experiment.predictor import load_experiment
from cl_jax.experiment.prepare import Experiment, prepare
from cl_jax.experiment.request import make_request
from cl_jax.experiment.results import RESULTS
from cl_jax.experiment.running import run_experiment
from cl_jax.experiment.user_code import UserCode
from cl_jax.storage.files import is_present, read_json

BATCH_SIZE = 256


class ClassAccuracy(NamedTuple):
    """One class's test accuracy around a change. A class that the change brings has NaN `before`."""

    name: str
    before: float
    after: float
    examples: int


def open_for_learning(path: Path, repeated: Settings) -> RunFolder:
    """Open a folder that can take more sources. The `repeated` settings must be the run's own."""
    finish_commit(path)
    folder = RunFolder(path)
    stored = folder.stored
    if not stored or not stored.config.data.sources or not is_present(path / RESULTS):
        raise InputError(f"{path} holds no finished run of one method on your data: begin with --data SRC --out {path}")
    if stored.config.tasks != len(stored.config.data.sources) or stored.config.task_order:
        raise InputError(f"the tasks of {path} are not its sources in their order, so it takes no other")
    for key, value in repeated.items():
        if value is not None and stored.common.get(key, [None])[0] != value:
            raise InputError(f"{path} holds an experiment, whose settings cannot change: leave out {key}")
    return folder


def describe_new_sources(folder: RunFolder, sources: Sequence[str], flags: Settings) -> str:
    """Return how the sources would be read, and change nothing."""
    return _prepare(folder, sources, flags, folder.path).describe()


def learn_sources(folder: RunFolder, sources: Sequence[str], flags: Settings) -> list[ClassAccuracy]:
    """Learn each source as a task, and return what that did to each class, if the targets are classes.

    The `flags` name the user's code again, and say how a table is read.
    """
    # An edited source must not resume what its earlier content began.
    purpose = [(name, _last_modified(Path(name))) for name in sources]
    with folder.folder.changing():
        draft = folder.open_draft(len(_learned_sources(folder)), purpose)
        try:
            experiment = _prepare(folder, sources, flags, draft)
            right_before, tested_before = _count_by_class(folder.path, experiment)
            run_experiment(experiment)
        except InputError:
            folder.discard_drafts()
            raise
        folder.commit_draft(draft)
        right, tested = _count_by_class(folder.path, experiment)

    accuracies = []
    names = dict.fromkeys(name for source in experiment.corpus.sources for name in source.classes if tested[name])
    for name in names:
        before = right_before[name] / tested_before[name] if tested_before[name] else np.nan
        accuracies.append(ClassAccuracy(name, before, right[name] / tested[name], tested[name]))
    return accuracies


def _learned_sources(folder: RunFolder) -> list[str]:
    """Return the sources that the results cover. Another command may have begun more, and never finished them."""
    assert folder.stored
    num_tasks = read_json(folder.path / RESULTS)["config"]["tasks"]
    return list(folder.stored.config.data.sources[:num_tasks])


def _prepare(folder: RunFolder, sources: Sequence[str], flags: Settings, out: Path) -> Experiment:
    """Read the sources as further tasks of the run in `out`, and refuse one that it has learned.

    What the run kept stands in for its earlier sources, so their names may be used again.
    """
    earlier = _learned_sources(folder)
    request = make_request(flags | {"data": [*earlier, *sources], "out": out}, folder.path / SETTINGS_FILE)
    origins = [None for _ in earlier] + list(sources)
    experiment = prepare(request, UserCode(), origins)
    fingerprints = experiment.corpus.fingerprints
    for task, name in enumerate(sources, start=len(earlier)):
        first_task = fingerprints.index(fingerprints[task])
        if first_task < task:
            raise InputError(f"{name} holds the same examples as task {first_task}")
    return experiment


def _last_modified(path: Path) -> int:
    return max((file.stat().st_mtime_ns for file in [path, *path.rglob("*")] if file.exists()), default=0)


def _count_by_class(path: Path, experiment: Experiment) -> tuple[Counter[str], Counter[str]]:
    """Return how many test examples of each class the stored model gets right, and how many it was tested on."""
    right = Counter[str]()
    tested = Counter[str]()
    config = experiment.config
    if config.objective != "classification":
        return right, tested

    predictor = load_experiment(path, UserCode(), None, {}, experiment.request.methods[0], config.model.code)
    sources = experiment.corpus.sources
    is_task_given = config.scenario != "class"
    if is_task_given:
        sources = sources[: predictor.num_tasks]
    for number, source in enumerate(sources):
        task = number if is_task_given else None
        known = predictor.class_names(task)
        for start in range(0, len(source.y_test), BATCH_SIZE):
            rows = slice(start, start + BATCH_SIZE)
            outcomes = predictor.predict_batch(source.x_test[rows], BATCH_SIZE, task)
            for outcome, label in zip(outcomes, source.y_test[rows], strict=True):
                name = source.classes[label]
                if name in known:
                    tested[name] += 1
                if name == known[outcome.outputs.argmax()]:
                    right[name] += 1
    return right, tested
