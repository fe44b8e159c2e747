"""A classifier's state, its predictions, and the exact steps from which every change to it is made."""

import copy
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from cl_jax.classifier.classes import Classes
from cl_jax.classifier.config import ClassifierConfig, ClassWeight
from cl_jax.classifier.ledger import Ledger
from cl_jax.config.schema import check_effects
from cl_jax.config.setting import InputKind
from cl_jax.data.names import class_names
from cl_jax.data.preprocessing.base import SHARDS, CheckedInputs, Preprocessor
from cl_jax.data.preprocessing.factory import default_backbone, first_preprocessor
from cl_jax.data.preprocessing.growing_table import TablePreprocessor
from cl_jax.errors import InputError
from cl_jax.heads import FeatureKind, Head, new_head

CHUNK = 1024  # So many rows become features at a time.
BLOCK = 256  # So many rows are scored at a time, which keeps their random features in the processor's cache.
MOST_TESTED = 2000  # So many examples are cross-validated in one change, and so many of the results are kept.
DECLINED = 0.05  # By default, this share of known inputs counts as unknown.


@dataclasses.dataclass
class ClassifierModel:
    """All that a classifier has learned.

    Attributes:
        inputs: how examples become features.
        head: the sums over those features, and their solution.
        classes: the labels, in the order of the sums.
        ledger: which examples are in the sums.
        novelties: the novelty of the latest cross-validated examples, which gives the threshold for unknown inputs.
        hits: whether each of the latest cross-validated examples got its own class.
        merges_names: whether labels that differ only in their spelling are one class.
    """

    inputs: Preprocessor
    head: Head
    classes: Classes = dataclasses.field(default_factory=Classes)
    ledger: Ledger = dataclasses.field(default_factory=Ledger)
    novelties: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    hits: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, bool))
    merges_names: bool = True

    @property
    def class_sizes(self) -> np.ndarray:
        """The number of examples in each of the `predicted` classes."""
        return self.head.sums.counts[self.classes.predicted]

    @property
    def examples(self) -> int:
        """The number of examples in all of the `predicted` classes."""
        return round(self.class_sizes.sum())

    @property
    def unrecorded(self) -> int:
        """The number of examples that are in the sums, but have no entry in the ledger."""
        return round(self.head.sums.counts.sum()) - len(self.ledger.digests)

    def predict(
        self, name: str, x: Any, notes: list[str], biases: np.ndarray, with_novelty: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the probabilities of the `predicted` classes, and if asked each example's novelty."""
        predicted = self.classes.predicted
        if not len(predicted):
            raise InputError("this model has no class: it has not learned any, or has forgotten them all")
        examples = self.inputs.read(name, x, notes, "predict")
        parameters = self.head.solved()
        probabilities = np.empty((examples.size, len(predicted)))
        novelty = np.empty(examples.size if with_novelty else 0)
        for rows in in_chunks(np.arange(examples.size)):
            features = examples.features(rows)
            blocks = np.split(features, range(BLOCK, len(rows), BLOCK))
            logits = np.concatenate([self.head.logits(parameters, block) for block in blocks])
            probabilities[rows] = softmax(logits[:, predicted] + biases, axis=1)
            if with_novelty:
                novelty[rows] = self.head.novelty(parameters, features, predicted)
        return probabilities, novelty

    def warm(self) -> None:
        """Do now whatever the first prediction would have to do."""
        self.inputs.warm()
        if self.examples:
            self.head.novelty(self.head.solved(), np.ones((1, len(self.inputs.names))), self.classes.predicted)

    def biases(self, class_weight: ClassWeight) -> np.ndarray:
        """Return what the weights add to the logits of the `predicted` classes."""
        if class_weight == "balanced":
            return -np.log(self.class_sizes)
        given = class_weight or {}
        names = self.classes.names
        spellings = class_names([str(label) for label in given], names)
        weights = {spellings[str(label)]: weight for label, weight in given.items()}
        return np.log(np.maximum([weights.get(name, 1.0) for name in names], 1e-300))

    def threshold(self, declined: float) -> float:
        """Return the novelty beyond which that share of the cross-validated examples lay."""
        if not 0 < declined < 1:
            raise InputError(
                f"the share of known inputs to decline must lie between 0 and 1, as in 0.05, not {declined}"
            )
        count = len(self.novelties)
        if not count:
            raise InputError("this model has no threshold for unknown inputs until it has two examples of a class")
        rank = min(int(np.ceil((1 - declined) * (count + 1))), count)
        return float(np.sort(self.novelties)[rank - 1])

    def as_learned(self, name: str, x: Any, current: CheckedInputs | None = None) -> dict[int, CheckedInputs]:
        """Read a source in each way in which entries were read. `current` spares reading it in the newest way."""
        readings = {}
        for reading in pd.unique(self.ledger.readings).tolist():
            if current and reading == self.inputs.reading:
                readings[reading] = current
            else:
                readings[reading] = self.inputs.as_learned(name, x, reading)
        return readings

    def emptied(self) -> "ClassifierModel":
        """Return a model with no example, which keeps all that this one has drawn or tuned from its data.

        From then on neither model decides a table's scales again, so that the two can be merged.
        """
        self.inputs = self.inputs.settled()
        inputs = self.inputs.emptied()
        head = copy.deepcopy(self.head)
        head.clear()
        head.set_inputs(inputs.names)
        return ClassifierModel(inputs, head, merges_names=self.merges_names)

    def untrained(self, config: ClassifierConfig) -> "ClassifierModel":
        """Return a model for the same kind of inputs that has drawn and tuned nothing from their values."""
        inputs = self.inputs
        if isinstance(inputs, TablePreprocessor):
            inputs = TablePreprocessor(inputs.kinds, inputs.decimal, inputs.schema)
        head = _head_for(self.head.name, inputs, config)
        return ClassifierModel(inputs, head, merges_names=self.merges_names)

    def merge(self, other: "ClassifierModel") -> None:
        """Add all that the other model has learned. What both have learned counts once, under the other's label."""
        inputs = self.inputs.merged(other.inputs)
        if self.head.recipe() != other.head.recipe():
            raise InputError(f"the two models have different heads. {SHARDS}")
        shared_entries = np.flatnonzero(np.isin(self.ledger.ids, other.ledger.ids))
        other = copy.deepcopy(other)
        with self.changing(on_copy=True) as draft:
            if len(shared_entries):
                shared = _from_cache(inputs, self.ledger.digests[shared_entries])
                draft.remove({inputs.reading: shared}, np.arange(shared.size), shared_entries)
            classes, other_places = draft.classes.joined(other.classes, self.merges_names)
            draft.extend_classes(classes)
            other.regroup(classes, other_places)
            draft.set_inputs(inputs)
            other.set_inputs(inputs)
            draft.head.absorb(other.head)
            draft.ledger = draft.ledger.joined(other.ledger)
            half = MOST_TESTED // 2
            if draft.head.novelty_recipe() == other.head.novelty_recipe():
                draft.novelties = np.concatenate([draft.novelties[-half:], other.novelties[-half:]])
            draft.hits = np.concatenate([draft.hits[-half:], other.hits[-half:]])
            draft.tidy(has_forgotten=False)

    @contextmanager
    def changing(self, on_copy: bool) -> Iterator["ClassifierModel"]:
        """Yield the model to change. A long change works on a copy, so that Ctrl-C or an error leaves no half of it."""
        draft = dataclasses.replace(self, head=copy.deepcopy(self.head)) if on_copy else self
        yield draft
        vars(self).update(vars(draft))

    def set_inputs(self, inputs: Preprocessor) -> None:
        self.head.set_inputs(inputs.names)
        self.inputs = inputs

    def regroup(self, classes: Classes, places: np.ndarray) -> None:
        """Move each class to its place among the new `classes`, or remove it with -1."""
        if not np.array_equal(places, np.arange(len(classes.labels))):
            self.head.regroup(places, len(classes.labels))
            ledger = self.ledger._replace(classes=places[self.ledger.classes].astype(np.int32))
            self.ledger = ledger.without(np.flatnonzero(ledger.classes < 0))
        self.classes = classes

    def extend_classes(self, classes: Classes) -> None:
        """Take `classes` that begin with the model's own."""
        self.regroup(classes, np.arange(len(self.classes.labels)))

    def add(self, examples: CheckedInputs, rows: np.ndarray, new_classes: np.ndarray, old_classes: np.ndarray) -> None:
        """Add the `rows` to the sums of their new classes, and take each out of its old class unless that is -1."""
        for chunk in in_chunks(np.arange(len(rows))):
            self._move(examples.features(rows[chunk]), new_classes[chunk], old_classes[chunk])

    def remove(self, readings: dict[int, CheckedInputs], rows: np.ndarray, entries: np.ndarray) -> None:
        """Subtract the `rows`, which have these `entries` in the ledger, exactly as they were added."""
        if self.inputs.kind == "backbone":
            readings = {reading: precomputed(examples, rows) for reading, examples in readings.items()}
        removed = self.ledger.taken(entries)
        with self.changing(on_copy=len(rows) >= CHUNK) as draft:
            for reading, examples in readings.items():
                for chunk in in_chunks(np.flatnonzero(removed.readings == reading)):
                    features = draft.inputs.as_added(examples.features(rows[chunk]), removed.ids[chunk])
                    draft._move(features, np.full(len(chunk), -1), removed.classes[chunk])
            draft.ledger = draft.ledger.without(entries)
            draft.tidy(has_forgotten=True)

    def tidy(self, has_forgotten: bool) -> np.ndarray:
        """Remove the classes and the features that have no example left. Return each class's new place, or -1."""
        classes, places = self.classes.taken(self.head.sums.counts > 0.5)
        self.regroup(classes, places)
        if not classes.labels:
            self.head.clear()
        self.set_inputs(self.inputs.pruned(self.ledger, has_forgotten))
        return places

    def _move(self, features: np.ndarray, new_classes: np.ndarray, old_classes: np.ndarray) -> None:
        """Move rows from one class's sums to another's. The class -1 is none."""
        places = np.arange(len(self.classes.labels))
        joins = new_classes[:, None] == places
        leaves = old_classes[:, None] == places
        members = joins.astype(float) - leaves
        self.head.add(features, members)
        self.inputs = self.inputs.counted(features, members.sum(axis=1))


def new_model(
    name: str, x: Any, config: ClassifierConfig, notes: list[str], picks_backbone: bool = True
) -> ClassifierModel:
    """Return the empty model that suits the config and the first examples."""
    if picks_backbone and not config.backbone.id:
        config = with_picked_backbone(config, default_backbone(x, config.reading), notes)
    inputs = first_preprocessor(name, x, config.reading)
    given = list(config.given_settings())
    check_effects(["text", *given] if config.text else given, _input_kind(inputs))
    head = _head_for(config.head, inputs, config)
    return ClassifierModel(inputs, head, merges_names=config.data.merge_names)


def with_picked_backbone(config: ClassifierConfig, backbone: str, notes: list[str]) -> ClassifierConfig:
    """Return the config with a backbone that the user did not name, if there is one, and note that."""
    if not backbone:
        return config
    notes.append(f"no backbone was named, so this model uses {backbone}")
    return config.changed({"backbone": backbone})


def precomputed(examples: CheckedInputs, rows: np.ndarray) -> CheckedInputs:
    """Compute the features of the `rows` now, so that a damaged image is found before any sum changes."""
    features = examples.features(rows)
    order = np.argsort(rows)

    def look_up(wanted_rows: np.ndarray) -> np.ndarray:
        return features[order[np.searchsorted(rows, wanted_rows, sorter=order)]]

    return examples._replace(features=look_up)


def in_chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(rows), CHUNK):
        yield rows[start : start + CHUNK]


def _from_cache(inputs: Preprocessor, digests: np.ndarray) -> CheckedInputs:
    """Return the examples that two shards have both learned, from the feature cache."""
    features = inputs.from_cache(digests)
    if features is None:
        raise InputError(
            f"both models have learned the same {len(digests):,} example(s), which would count twice: "
            "forget them in one of the two, or give each example to one shard"
        )
    return CheckedInputs(len(digests), lambda: digests, lambda rows: features[rows])


def _head_for(name: str, inputs: Any, config: ClassifierConfig) -> Head:
    """Return the named head, or the default one for these inputs."""
    kind: FeatureKind = inputs.kind
    if inputs.kind == "backbone":
        kind = "texts" if inputs.backbone.reads_text else "images"
    return new_head(name, kind, len(inputs.names), config.head_settings, config.temperature)


def _input_kind(inputs: Any) -> InputKind:
    if inputs.kind == "backbone":
        return "texts" if inputs.backbone.reads_text else "images that a backbone reads"
    return "a table" if inputs.kind == "table" else "arrays or images"
