"""A classifier's state, and the exact changes to it. Every change checks its input before it touches anything."""

import copy
import dataclasses
import secrets
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from cl_jax.classifier.classes import Classes, Label
from cl_jax.classifier.heads.solver import Solver
from cl_jax.classifier.inputs.base import SHARDS, Examples, Inputs
from cl_jax.classifier.ledger import Ledger, combined, digest_of
from cl_jax.data.names import class_names, value_key
from cl_jax.data.tasks.holdout import groups_of
from cl_jax.errors import InputError

CHUNK = 2048
MOST_TESTED = 2000
DECLINED = 0.05  # By default, this share of known inputs counts as unknown.


class Learned(NamedTuple):
    """What one call of `Model.learn` did.

    `moved` counts the corrections by their old and new class. Cross-validation got `right` of `tested` examples right.
    `source` is the digest of all the examples and their labels.
    """

    added: int
    skipped: int
    moved: Counter[tuple[str, str]]
    new_classes: list[str]
    right: int
    tested: int
    source: int

    def summary(self) -> str:
        parts = [f"learned {self.added:,} example(s)"]
        parts += [f"moved {self.moved.total():,} to another class"] * bool(self.moved)
        return ", ".join(parts + [f"skipped {self.skipped:,} that were learned before"] * bool(self.skipped))

    def details(self) -> list[str]:
        shown = ", ".join(self.new_classes[:20]) + ", ..." * (len(self.new_classes) > 20)
        lines = [f"{len(self.new_classes):,} new class(es): {shown}"] * bool(self.new_classes)
        lines += [f"corrected: {n:,} moved from '{old}' to '{new}'" for (old, new), n in self.moved.most_common(20)]
        if self.tested:
            lines.append(f"accuracy by cross-validation: {self.right / self.tested:.1%} of {self.tested:,} example(s)")
        elif self.added or self.moved:
            lines.append("no accuracy yet: a class needs two examples before one of them can be tested")
        return lines

    def facts(self, name: str) -> dict[str, Any]:
        """Return what a folder's history keeps of it."""
        accuracy = f", {self.right / self.tested:.1%} of {self.tested:,} right" if self.tested else ""
        return {"name": name, "digest": self.source, "summary": self.summary() + accuracy}


@dataclasses.dataclass
class Model:
    inputs: Inputs
    head: Solver
    classes: Classes = dataclasses.field(default_factory=Classes)
    ledger: Ledger = dataclasses.field(default_factory=Ledger)
    # The threshold for unknown inputs is taken from these scores of the latest held-out examples.
    novelties: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    merges_names: bool = True

    @property
    def examples(self) -> int:
        return round(self.head.sums.counts[self.classes.predicted].sum())

    @property
    def unrecorded(self) -> int:
        """The number of examples that an experiment learned before the model kept digests."""
        return round(self.head.sums.counts.sum()) - len(self.ledger.digests)

    def learn(
        self, name: str, x: Any, labels: Any, notes: list[str], is_event: bool = False, skipped: Collection[int] = ()
    ) -> Learned:
        """Add the examples that are new, unless the digest of the whole source is among the `skipped`.

        With `is_event`, a table's rows are new even if the same table came before.
        """
        inputs = self.inputs.grown(name, x, notes)
        examples = _with_labels(name, inputs.read(name, x, notes, "learn"), labels)
        classes, places = self.classes.with_labels(name, labels, notes, self.merges_names)
        digests, names = examples.digests(), [*map(str, classes.labels)]
        of_labels = np.array([digest_of(value_key(own).encode()) for own in names], np.uint64)[places]
        source = int(combined(combined(digests, examples.others()), of_labels).sum())
        source = secrets.randbits(64) if is_event else source
        rows, entries = self.ledger.unlearned(digests, places, None if inputs.are_unique else source)
        if not len(rows) or source in skipped:
            return Learned(0, len(digests), Counter(), [], 0, 0, source)
        new, old = places[rows], self.ledger.classes_of(entries)
        moved = Counter((names[was], names[now]) for was, now in zip(old[old >= 0], new[old >= 0], strict=True))
        new_classes = [names[place] for place in np.unique(new) if place >= len(self.classes.labels)]

        examples = _computed(examples, rows) if inputs.kind == "backbone" else examples
        with self._changing(len(rows)) as model:
            model._set_inputs(inputs)
            model._regroup(classes, np.arange(len(model.classes.labels)))
            model._add(examples, rows, new, old)
            added = Ledger(digests[rows], new, np.full(len(rows), source, np.uint64))
            model.ledger = model.ledger.without(entries[entries >= 0]).joined(added)
            figures = model._cross_validate(examples, rows, model._tidy(prune=False)[new], digests[rows])
        return Learned(len(rows) - moved.total(), len(digests) - len(rows), moved, new_classes, *figures, source)

    def forget(self, name: str, x: Any, labels: Any, notes: list[str]) -> Ledger:
        """Remove examples that were learned, and return their entries."""
        examples = _with_labels(name, self.inputs.read(name, x, notes, "forget"), labels)
        known, digests = [*dict.fromkeys(map(str, self.classes.labels))], examples.digests()
        spelled, codes = Classes((*known,), (False,) * len(known)).with_labels(name, labels, [], self.merges_names)
        names = np.array([known.index(str(label)) for label in self.classes.labels], int)
        rows = np.arange(len(digests))
        if self.inputs.are_unique:
            rows = np.sort(np.unique(combined(digests, codes), return_index=True)[1])
        entries = self.ledger.find(digests[rows], names[self.ledger.classes], codes[rows])
        if len(unknown := rows[entries < 0]):
            row = unknown[0]
            others = {str(self.classes.labels[at]) for at in self.ledger.classes[self.ledger.digests == digests[row]]}
            label = str(spelled.labels[codes[row]])
            cause = f"was learned as '{min(others)}', not as '{label}'" if others - {label} else "was never learned"
            cause = "comes more often than it was learned" if label in others else cause
            if self.unrecorded and not others:
                cause = "has no digest. This folder was stored by an earlier release, and the rows that it learned "
                cause += "then cannot be forgotten: learn the remaining rows into a new folder"
            others_too = f", and {len(unknown) - 1:,} more do not match" * (len(unknown) > 1)
            raise InputError(f"{name}: example {row + 1} {cause}{others_too}. Nothing was forgotten")
        removed = self.ledger.taken(entries)
        self._remove(examples, rows, entries)
        return removed

    def forget_entries(self, name: str, x: Any, removed: Ledger) -> None:
        """Remove from an older version whichever it has of the entries that the latest has forgotten."""
        mine, theirs = (None, None) if self.inputs.are_unique else (self.ledger.sources, removed.sources)
        entries = self.ledger.find(removed.digests, mine, theirs)
        if len(entries := entries[entries >= 0]):
            examples = self.inputs.read(name, x, [], "forget")
            self._remove(examples, Ledger(examples.digests()).find(self.ledger.digests[entries]), entries)

    def rename(self, changes: Mapping[Label, Label]) -> None:
        self._regroup(*self.classes.renamed(changes))

    def drop(self, labels: Sequence[Label]) -> None:
        """A matrix that all classes share cannot be cleaned without the rows, so there the class is only hidden."""
        classes, places = self.classes.without(labels)
        if all(classes.dropped):
            raise InputError("that would drop every class: begin a new model instead")
        self._regroup(classes, places)
        if self.head.sums.kind != "shared":
            self._regroup(*classes.taken(np.logical_not(classes.dropped)))

    def merge(self, other: "Model") -> None:
        """Add all that the other model has learned. What both have learned counts once, under the other's label."""
        inputs, other = self.inputs.merged(other.inputs), copy.deepcopy(other)
        if self.head.recipe() != other.head.recipe():
            raise InputError(f"the two models have different heads. {SHARDS}")
        mine, theirs = (None, None) if inputs.are_unique else (self.ledger.sources, other.ledger.sources)
        entries = self.ledger.find(other.ledger.digests, mine, theirs)
        features = inputs.from_cache(self.ledger.digests[both]) if len(both := entries[entries >= 0]) else np.zeros(0)
        if features is None:
            raise InputError(
                f"both models have learned the same {len(both):,} example(s), which would count twice: "
                "forget them in one of the two, or give each example to one shard"
            )
        with self._changing(CHUNK) as model:
            if len(both):
                cached = Examples(len(both), lambda: self.ledger.digests[both], features.__getitem__)
                model._remove(cached, np.arange(len(both)), both)
            classes, places = model.classes.joined(other.classes, self.merges_names)
            model._regroup(classes, np.arange(len(model.classes.labels)))
            other._regroup(classes, places)
            for own in (model, other):
                own._set_inputs(inputs)
            model.head.absorb(other.head)
            model.ledger = model.ledger.joined(other.ledger)
            model.novelties = np.concatenate([own.novelties[-MOST_TESTED // 2 :] for own in (model, other)])
            model._tidy(prune=True)

    def emptied(self) -> "Model":
        """Return a model with no example, which keeps all that this one has drawn or tuned from its data."""
        head = copy.deepcopy(self.head)
        head.clear()
        head.set_inputs((inputs := self.inputs.emptied()).names)
        return Model(inputs, head, merges_names=self.merges_names)

    def predict(
        self, name: str, x: Any, notes: list[str], biases: np.ndarray, with_novelty: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the probabilities of the `predicted` classes, and if asked each example's novelty."""
        if not len(live := self.classes.predicted):
            raise InputError("this model has no class: it has not learned any, or has forgotten them all")
        examples, parameters = self.inputs.read(name, x, notes, "predict"), self.head.solved()
        shares, novelty = np.empty((examples.size, len(live))), np.empty(examples.size * with_novelty)
        for rows in _chunks(np.arange(examples.size)):
            features = examples.features(rows)
            shares[rows] = softmax(self.head.logits(parameters, features)[:, live] + biases, axis=1)
            if with_novelty:
                novelty[rows] = self.head.novelty(parameters, features, live)
        return shares, novelty

    def biases(self, class_weight: str | Mapping[Label, float] | None) -> np.ndarray:
        """Return what the weights add to the logits of the `predicted` classes."""
        if class_weight == "balanced":
            return -np.log(self.head.sums.counts[self.classes.predicted])
        given, names = dict(class_weight or {}), self.classes.names  # type: ignore[arg-type]
        spelled = class_names([*map(str, given)], names)
        weights = {spelled[str(label)]: weight for label, weight in given.items()}
        return np.log(np.maximum([weights.get(name, 1.0) for name in names], 1e-300))

    def threshold(self, declined: float) -> float:
        """Return the novelty beyond which that share of the held-out examples lay."""
        if not 0 < declined < 1:
            raise InputError(
                f"the share of known inputs to decline must lie between 0 and 1, as in 0.05, not {declined}"
            )
        if not (count := len(self.novelties)):
            raise InputError("this model has no threshold for unknown inputs until it has two examples of a class")
        return float(np.sort(self.novelties)[min(int(np.ceil((1 - declined) * (count + 1))), count) - 1])

    @contextmanager
    def _changing(self, rows: int) -> Iterator["Model"]:
        """A change of many `rows` works on a copy, so that Ctrl-C or an error leaves the model as it was."""
        model = dataclasses.replace(self, head=copy.deepcopy(self.head)) if rows >= CHUNK else self
        yield model
        vars(self).update(vars(model))

    def _set_inputs(self, inputs: Inputs) -> None:
        self.head.set_inputs(inputs.names)
        self.inputs = inputs

    def _regroup(self, classes: Classes, places: np.ndarray) -> None:
        """Move each class to its place among the new `classes`, or remove it with -1."""
        if len(places) != len(classes.labels) or np.any(places != np.arange(len(places))):
            self.head.regroup(places, len(classes.labels))
            ledger = self.ledger._replace(classes=places[self.ledger.classes].astype(np.int32))
            self.ledger = ledger.without(np.flatnonzero(ledger.classes < 0))
        self.classes = classes

    def _add(self, examples: Examples, rows: np.ndarray, joined: np.ndarray, left: np.ndarray) -> None:
        """Each row joins one class and leaves another. Either may be -1, for none."""
        classes = np.arange(len(self.classes.labels))
        for part in _chunks(np.arange(len(rows))):
            x = examples.features(rows[part])
            members = 1.0 * (joined[part, None] == classes) - (left[part, None] == classes)
            self.head.add(x, members)
            self.inputs = self.inputs.counted(x, members.sum(axis=1))

    def _remove(self, examples: Examples, rows: np.ndarray, entries: np.ndarray) -> None:
        examples = _computed(examples, rows) if self.inputs.kind == "backbone" else examples
        with self._changing(len(rows)) as model:
            model._add(examples, rows, np.full(len(rows), -1), model.ledger.classes[entries])
            model.ledger = model.ledger.without(entries)
            model._tidy(prune=True)

    def _tidy(self, prune: bool) -> np.ndarray:
        """Remove the classes, and with `prune` the features, that have no example left. Return the classes' places."""
        classes, places = self.classes.taken(self.head.sums.counts > 0.5)
        self._regroup(classes, places)
        if not classes.labels:
            self.head.clear()
        if prune:
            self._set_inputs(self.inputs.pruned())
        return places

    def _cross_validate(
        self, examples: Examples, rows: np.ndarray, places: np.ndarray, digests: np.ndarray
    ) -> tuple[int, int]:
        """Test a sample of the new examples, each held out with its copies. Return how many are right, of how many."""
        # This order is the same for any order of the rows.
        order = np.argsort(combined(digests, places), kind="stable")
        rows, places, groups = rows[order], places[order], groups_of(digests[order])
        groups = np.random.RandomState(0).permutation(len(rows)) if groups is None else groups
        chosen = groups < MOST_TESTED
        members = np.zeros((groups[chosen].max() + 1, len(self.classes.labels)))
        np.add.at(members, (groups[chosen], places[chosen]), 1)
        firsts = rows[chosen][np.unique(groups[chosen], return_index=True)[1]]
        logits, novelty = self.head.held_out(examples.features(firsts), members)
        members = np.where(np.isfinite(logits), members, 0)  # A class's only example cannot be tested.
        best = np.where(self.classes.dropped, -np.inf, logits).argmax(axis=1)
        self.novelties = np.append(self.novelties, novelty[members.any(axis=1)])[-MOST_TESTED:]
        return round(members[np.arange(len(members)), best].sum()), round(members.sum())


def _with_labels(name: str, examples: Examples, labels: Any) -> Examples:
    if examples.size != len(labels) or not examples.size:
        raise InputError(f"{name} has {examples.size:,} examples and {len(labels):,} labels")
    return examples


def _computed(examples: Examples, rows: np.ndarray) -> Examples:
    """A backbone is slow and an image may be damaged, so all the sorted `rows` go through it before any sum changes."""
    features, order = examples.features(rows), np.argsort(rows)
    return examples._replace(features=lambda some: features[order[np.searchsorted(rows, some, sorter=order)]])


def _chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + CHUNK] for start in range(0, len(rows), CHUNK))
