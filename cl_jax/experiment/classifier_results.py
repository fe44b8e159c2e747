"""A classifier's accuracy matrix. It learns task after task without the test examples, and is tested after each."""

import dataclasses
import hashlib
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from cl_jax.classifier.inputs.backbone import Encoded
from cl_jax.classifier.model import Model
from cl_jax.classifier.sources import Labelled
from cl_jax.config.schema import Config
from cl_jax.data.names import class_names
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.readers.tables import Table
from cl_jax.data.tasks.corpus import Corpus
from cl_jax.data.tasks.curriculum import Task
from cl_jax.data.tasks.holdout import groups_of
from cl_jax.data.tasks.source import Source, labelled_source
from cl_jax.files import Content


class Read(NamedTuple):
    """One source. Its examples are numbered from 0, and those of its own `test` split come after them."""

    train: Labelled
    test: Labelled | None
    digests: np.ndarray
    notes: list[str]

    def taken(self, numbers: np.ndarray) -> Labelled:
        count = len(self.train.labels)
        (name, x, labels), rows = (
            (self.test, numbers - count) if self.test and numbers[0] >= count else (self.train, numbers)
        )
        if isinstance(x, Encoded):
            return Labelled(name, Encoded(x.digests[rows], x.features[rows]), labels[rows])
        return Labelled(name, x.taken(rows) if isinstance(x, Table) else x[rows], labels[rows])


def numbered_corpus(sources: list[Read], config: Config) -> Corpus:
    """The examples' numbers stand in for the examples, so the tasks are drawn as in any experiment."""
    numbered: list[Source] = []
    for source in (_numbered(own, config) for own in sources):
        known = [name for earlier in numbered for name in earlier.classes]
        names = class_names(source.classes, known, config.data.merge_names)
        numbered.append(dataclasses.replace(source, classes=tuple(names.values())))
    return Corpus.of(numbered, [source.fingerprint() for source in numbered], InputSpec("features", (1,)))


def tested_in_turn(model: Model, sources: list[Read], corpus: Corpus, tasks: list[Task], class_weight: Any) -> Content:
    """Teach the model the tasks, and return the record from which a run's results are made."""
    accuracy = []
    for last, task in enumerate(tasks):
        model.learn(*sources[task.source].taken(corpus.pool[task.train.rows][:, 0]), [], is_event=True)
        pairs = []  # For each task so far, the true and the predicted class of each test example.
        for earlier in tasks[: last + 1]:
            name, x, labels = sources[earlier.source].taken(corpus.pool[earlier.test.rows][:, 0])
            predicted = model.classes.predicted[
                model.predict(name, x, [], model.biases(class_weight))[0].argmax(axis=1)
            ]
            pairs.append(np.stack([model.classes.with_labels(name, labels, [])[1], predicted], axis=1))
        accuracy.append([float(np.mean(own[:, 0] == own[:, 1])) for own in pairs])
    confusions = sorted(Counter(map(tuple, np.concatenate(pairs).tolist())).items())
    classes = {"names": [*map(str, model.classes.labels)], "confusions": [[*pair, n] for pair, n in confusions]}
    blank = [None] * len(tasks)
    record = {"accuracy": accuracy, "accuracy_before": blank, "untrained_accuracy": blank, "classes": classes}
    return record | {"parameters": model.head.sums.totals.size, "history": [], "diagnostics": {}}


def _numbered(read: Read, config: Config) -> Source:
    arrays = {"x_train": np.arange(count := len(read.digests))[:, None], "y_train": read.train.labels}
    if read.test:
        arrays |= {"x_test": count + np.arange(len(read.test.labels))[:, None], "y_test": read.test.labels}
    source = labelled_source(read.train.name, arrays, config, groups_of(read.digests), read.notes)
    return dataclasses.replace(source, content=hashlib.sha256(read.digests.tobytes()).hexdigest())
