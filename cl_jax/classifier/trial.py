"""Learning all of the user's sources into a classifier, and testing how it would do task after task.

The stored classifier learns every row. Each seed's figures come from another classifier, which learns that seed's tasks
in turn without the test examples, and is then thrown away.
"""

import copy
import dataclasses
import hashlib
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cl_jax.classifier import store
from cl_jax.classifier.config import ClassifierConfig, ClassWeight
from cl_jax.classifier.learning import learn_examples, learning_change
from cl_jax.classifier.model import ClassifierModel, new_model
from cl_jax.config.schema import Config
from cl_jax.config.setting import Settings
from cl_jax.data.names import class_names
from cl_jax.data.preprocessing.base import Encoded
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.readers.tables import Table
from cl_jax.data.sources import Labelled, is_gone, read_labelled
from cl_jax.data.tasks.corpus import Corpus, Source, groups_of, labelled_source
from cl_jax.data.tasks.curriculum import Task, make_curriculum
from cl_jax.data.tasks.description import describe_sources
from cl_jax.errors import InputError
from cl_jax.storage.files import Content
from cl_jax.storage.folder import open_folder


class SeedFigures(NamedTuple):
    """One seed's tasks, the record from which its results are made, and what it cost."""

    seed: int
    tasks: list[Task]
    record: Content
    cost: Content


class TrialFigures(NamedTuple):
    """What the tests found.

    Attributes:
        head: the name of the classifier's head.
        protocol: the settings that decided the tasks.
        corpus: the sources that were tested, with the examples' numbers in place of the examples.
        seeds: each seed's figures.
    """

    head: str
    protocol: Config
    corpus: Corpus
    seeds: list[SeedFigures]


def learn_and_test(
    folder: Path, settings: Settings, protocol: Config, origins: Sequence[Any], data_dir: str, is_dry_run: bool
) -> TrialFigures | None:
    """Let the folder's classifier learn the sources that are new to it, and test a fresh one on their tasks.

    Args:
        folder: where the classifier is, or is to be.
        settings: those of the classifier that the command gave.
        protocol: the sources' names, the seeds, and how the sources are cut into tasks and splits.
        origins: each source, or None for one that the classifier has learned.
        data_dir: where TFDS keeps its data.
        is_dry_run: whether to print how the sources are read, and change nothing.

    Returns:
        The figures, or None if no source is left to test, or in a dry run.
    """
    if not protocol.data.test_share:
        raise InputError("data.test_share=0 leaves nothing to test on: `learn` holds out no data, and cross-validates")
    figures = None

    def apply(stored: store.Stored | None) -> store.Change | None:
        nonlocal figures
        config = store.continued_config(folder, stored, settings)
        trial = _Trial(folder, config, protocol, stored.model if stored else None, is_dry_run)
        for name, origin in zip(protocol.data.sources, origins, strict=True):
            trial.take_source(name, origin, data_dir)
        figures = trial.test()
        if not (trial.model and trial.learned):
            return None
        return learning_change(store.Stored(trial.model, config), trial.learned)

    store.change(folder, apply)
    return figures


class _ReadSource(NamedTuple):
    """One source. Its examples are numbered from 0, and those of its own `test` split come after them."""

    train: Labelled
    test: Labelled | None
    digests: np.ndarray
    notes: list[str]

    def examples(self, numbers: np.ndarray) -> Labelled:
        """Return the examples with these numbers, which all lie in one split."""
        first_test_number = len(self.train.labels)
        if self.test and numbers[0] >= first_test_number:
            return _rows_of(self.test, numbers - first_test_number)
        return _rows_of(self.train, numbers)

    def numbered(self, protocol: Config) -> Source:
        """Return the source as an experiment would split it, with each example's number as its input."""
        count = len(self.digests)
        arrays = {"x_train": np.arange(count)[:, None], "y_train": self.train.labels}
        if self.test:
            arrays["x_test"] = count + np.arange(len(self.test.labels))[:, None]
            arrays["y_test"] = self.test.labels
        source = labelled_source(self.train.name, arrays, protocol, groups_of(self.digests), self.notes)
        return dataclasses.replace(source, content=hashlib.sha256(self.digests.tobytes()).hexdigest())


@dataclasses.dataclass
class _Trial:
    """One attempt to change the folder.

    Attributes:
        model: the classifier that is stored, or None until the first source is read.
        learned: what the history will say of each new source.
        to_test: the sources from which the tasks are cut.
        has_missing_sources: whether a source that the classifier has learned is gone.
        baseline: the model from which the tests begin in that case, in place of an empty one.
    """

    folder: Path
    config: ClassifierConfig
    protocol: Config
    model: ClassifierModel | None
    is_dry_run: bool
    learned: list[Content] = dataclasses.field(default_factory=list)
    to_test: list[_ReadSource] = dataclasses.field(default_factory=list)
    has_missing_sources: bool = False
    baseline: ClassifierModel | None = None

    def take_source(self, name: str, origin: Any, data_dir: str) -> None:
        """Read a source, and let the stored model learn all of it unless it has."""
        if self._is_learned_and_gone(name, origin):
            self._note_missing_source()
            return
        if origin is None:
            raise InputError(f"{name} is None, which may only stand for a task that the run has learned")

        notes: list[str] = []
        schema = self.model.inputs.schema if self.model else ()
        train, test = read_labelled(name, origin, schema, self.config.reading, notes, data_dir)
        if self.model is None:
            self.model = new_model(name, train.x, self.config, notes, picks_backbone=False)
        model = self.model

        if self.is_dry_run:
            model.inputs = model.inputs.grown(name, train.x, notes)
        else:
            train = _encoded(model, train, notes, "learn")
            test = _encoded(model, test, notes, "predict") if test else None
            if store.repeats_unrecorded(self.folder, model, train):
                self._note_missing_source()
                return
            is_new = self._learn(model, train, notes)
            if self.has_missing_sources and not is_new:
                return  # The baseline has learned this source's test examples, so it cannot be tested on them.
        digests = model.inputs.read(name, train.x, [], "forget").digests()
        self.to_test.append(_ReadSource(train, test, digests, notes))

    def test(self) -> TrialFigures | None:
        """Say how the sources were read, and test every seed's tasks."""
        if not (self.model and self.to_test):
            return None
        protocol = self.protocol
        if len(protocol.data.sources) > 1:
            protocol = protocol.changed({"tasks": len(self.to_test)})
        corpus = _numbered_corpus(self.to_test, protocol)
        tasks_by_seed = {seed: make_curriculum(corpus, protocol, seed).tasks for seed in protocol.seeds}

        first_seed = protocol.seeds[0]
        description = self._describe(self.model, describe_sources(corpus, tasks_by_seed[first_seed], first_seed))
        if self.is_dry_run:
            print(description)
            return None
        if self.learned:
            print(description, file=sys.stderr)

        seeds = []
        for seed, tasks in tasks_by_seed.items():
            started = time.perf_counter()
            model = copy.deepcopy(self.baseline) if self.baseline else self.model.untrained(self.config)
            record = _test_in_turn(model, self.to_test, corpus, tasks, self.config.class_weight)
            cost = {"training_seconds": time.perf_counter() - started, "state_bytes": model.head.sums.grams.nbytes}
            seeds.append(SeedFigures(seed, tasks, record, cost))
        return TrialFigures(self.model.head.name, protocol, corpus, seeds)

    def _learn(self, model: ClassifierModel, source: Labelled, notes: list[str]) -> bool:
        """Let the stored model learn the source, and return whether any of it was new."""
        baseline = self.baseline
        if self.has_missing_sources and baseline is None:
            baseline = copy.deepcopy(model)
        learned = learn_examples(model, source, notes, skipped={entry["digest"] for entry in self._earlier_sources()})
        if learned.skipped == len(source.labels):
            return False

        file_name = Path(source.name).name
        is_only_namesake = [Path(name).name for name in self.protocol.data.sources].count(file_name) == 1
        if is_only_namesake and self._knows_name(source.name):
            raise InputError(f"the content of {source.name} has changed since {self.folder} learned it: use `learn`")
        self.baseline = baseline
        self.learned.append(learned.facts(file_name))
        return True

    def _earlier_sources(self) -> list[Content]:
        return [source for entry in open_folder(self.folder).history for source in entry.get("sources", [])]

    def _knows_name(self, name: str) -> bool:
        return any(source["name"] == Path(name).name for source in self._earlier_sources())

    def _is_learned_and_gone(self, name: str, origin: Any) -> bool:
        if self.model is None:
            return False
        if origin is None:
            return True
        return is_gone(origin) and (self._knows_name(name) or self.model.unrecorded > 0)

    def _note_missing_source(self) -> None:
        """Test only the sources after this one, beginning from what the stored model has learned by then."""
        self.has_missing_sources = True
        self.to_test = []
        self.baseline = None

    def _describe(self, model: ClassifierModel, tasks: str) -> str:
        lines = ["Input:", *(f"  {line}" for line in model.inputs.describe()), tasks]
        lines.append("The stored classifier also learns the examples that are held out for these results.")
        if self.has_missing_sources:
            lines.append("Earlier sources are gone, so only the new ones are tested.")
        return "\n".join(lines)


def _encoded(model: ClassifierModel, source: Labelled, notes: list[str], purpose: str) -> Labelled:
    """Pass texts or images through the backbone once, for all the classifiers that will take them."""
    inputs: Any = model.inputs
    if inputs.kind != "backbone":
        return source
    return source._replace(x=inputs.encoded(source.name, source.x, notes, purpose))


def _rows_of(source: Labelled, rows: np.ndarray) -> Labelled:
    if isinstance(source.x, Encoded):
        x: Any = Encoded(source.x.digests[rows], source.x.features[rows])
    elif isinstance(source.x, Table):
        x = source.x.taken(rows)
    else:
        x = source.x[rows]
    return Labelled(source.name, x, source.labels[rows])


def _numbered_corpus(sources: list[_ReadSource], protocol: Config) -> Corpus:
    """Return a corpus of the examples' numbers, from which the tasks are drawn as in any experiment."""
    numbered: list[Source] = []
    known_classes: list[str] = []
    for read in sources:
        source = read.numbered(protocol)
        classes = class_names(source.classes, known_classes, protocol.data.merge_names).values()
        numbered.append(dataclasses.replace(source, classes=tuple(classes)))
        known_classes += classes
    return Corpus.of(numbered, [source.fingerprint() for source in numbered], InputSpec("features", (1,)))


def _test_in_turn(
    model: ClassifierModel, sources: list[_ReadSource], corpus: Corpus, tasks: list[Task], class_weight: ClassWeight
) -> Content:
    """Teach the model one task after another, and return the record of its tests on all tasks so far."""

    def examples(task: Task, rows: np.ndarray) -> Labelled:
        return sources[task.source].examples(corpus.pool[rows][:, 0])

    accuracy = []
    for number, task in enumerate(tasks):
        learn_examples(model, examples(task, task.train.rows), [], is_event=True)
        answers = [_answers(model, examples(seen, seen.test.rows), class_weight) for seen in tasks[: number + 1]]
        accuracy.append([float(np.mean(pairs[:, 0] == pairs[:, 1])) for pairs in answers])

    confusions = Counter(map(tuple, np.concatenate(answers).tolist()))
    return {
        "accuracy": accuracy,
        "accuracy_before": [None] * len(tasks),
        "untrained_accuracy": [None] * len(tasks),
        "classes": {
            "names": [str(label) for label in model.classes.labels],
            "confusions": [[*pair, count] for pair, count in sorted(confusions.items())],
        },
        "parameters": model.head.sums.totals.size,
        "history": [],
        "diagnostics": {},
    }


def _answers(model: ClassifierModel, source: Labelled, class_weight: ClassWeight) -> np.ndarray:
    """Return the true and the predicted class of each example, `[examples, 2]`."""
    probabilities, _ = model.predict(source.name, source.x, [], model.biases(class_weight))
    _, true = model.classes.with_labels(source.name, source.labels, [])
    return np.stack([true, model.classes.predicted[probabilities.argmax(axis=1)]], axis=1)
