"""A classifier's state, and the exact changes to it. Every change checks its input before it touches anything."""

import copy
import dataclasses
import secrets
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

from cl_jax.classifier.classes import Classes, Label
from cl_jax.classifier.inputs.base import SHARDS, Arrival, Examples, Inputs
from cl_jax.classifier.ledger import Ledger
from cl_jax.classifier.repeats import repeated_entries
from cl_jax.data.names import class_names, value_key
from cl_jax.data.tasks.source import groups_of
from cl_jax.errors import InputError
from cl_jax.heads.solver import Solver
from cl_jax.heads.sums import check_sizes
from cl_jax.storage.digests import combined, digest_of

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
    conflicts: int = 0  # So many examples came in the same source with another label more often.

    def summary(self) -> str:
        parts = [f"learned {self.added:,} example(s)"]
        if self.moved:
            parts.append(f"moved {self.moved.total():,} to another class")
        if self.skipped:
            parts.append(f"skipped {self.skipped:,} that were learned before")
        if self.conflicts:
            parts.append(f"left out {self.conflicts:,} with conflicting labels")
        return ", ".join(parts)

    def details(self) -> list[str]:
        lines = []
        if self.new_classes:
            more = ", ..." if len(self.new_classes) > 20 else ""
            lines.append(f"{len(self.new_classes):,} new class(es): {', '.join(self.new_classes[:20])}{more}")
        lines += [f"corrected: {n:,} moved from '{old}' to '{new}'" for (old, new), n in self.moved.most_common(20)]
        if self.conflicts:
            lines.append(f"{self.conflicts:,} conflict(s): an example with several labels gets its commonest")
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
        """Add the examples that are new or corrected, unless the digest of the whole source is among the `skipped`.

        With `is_event`, a table's rows are new even if the same table came before.
        """
        if self.inputs.are_unique:
            return self._learn_items(name, x, labels, notes, skipped)
        return self._learn_rows(name, x, labels, notes, is_event, skipped)

    def forget(self, name: str, x: Any, labels: Any, notes: list[str]) -> Ledger:
        """Remove examples that were learned, and return their entries."""
        current = _with_labels(name, self.inputs.read(name, x, notes, "forget"), labels)
        readings = self._as_learned(name, x, current)
        known = [*dict.fromkeys(map(str, self.classes.labels))]
        spelled, codes = Classes((*known,), (False,) * len(known)).with_labels(name, labels, [], self.merges_names)
        names = np.array([known.index(str(label)) for label in self.classes.labels], int)
        rows = _commonest_labels(current.digests(), codes)[0] if self.inputs.are_unique else np.arange(current.size)

        # Among equal rows, the one with the same ids and dates is meant.
        entries = np.full(len(rows), -1)
        for needs_others in (True, False):
            for reading, examples in reversed(readings.items()):
                free = np.setdiff1d(np.flatnonzero(self.ledger.readings == reading), entries)
                ledger = self.ledger.taken(free)
                mine = combined(names[ledger.classes], ledger.others if needs_others else 0)
                theirs = combined(codes, examples.others() if needs_others else 0)
                unmatched = np.flatnonzero(entries < 0)
                found = ledger.find(examples.digests()[rows[unmatched]], mine, theirs[rows[unmatched]])
                entries[unmatched[found >= 0]] = free[found[found >= 0]]
        if len(unknown := rows[entries < 0]):
            cause = self._why_unknown(readings, unknown[0], str(spelled.labels[codes[unknown[0]]]))
            more = f", and {len(unknown) - 1:,} more do not match" if len(unknown) > 1 else ""
            raise InputError(f"{name}: example {unknown[0] + 1} {cause}{more}. Nothing was forgotten")
        removed = self.ledger.taken(entries)
        self._remove(readings, rows, entries)
        return removed

    def forget_entries(self, name: str, x: Any, removed: Ledger) -> None:
        """Remove from an older version whichever it has of the entries that the latest has forgotten."""
        entries = np.flatnonzero(np.isin(self.ledger.ids, removed.ids))
        readings = self._as_learned(name, x) if len(entries) else {}
        rows = np.empty(len(entries), int)
        for reading, examples in readings.items():
            chosen = self.ledger.readings[entries] == reading
            rows[chosen] = _first_places(self.ledger.digests[entries[chosen]], examples.digests())
        if (rows < 0).any():
            raise InputError(f"{name} lacks columns that an older version learned these rows with: give all of them")
        self._remove(readings, rows, entries)

    def count_learned(self, name: str, x: Any) -> int:
        """Return how many of these examples equal one that was learned."""
        readings = self._as_learned(name, x).values()
        return int(np.any([np.isin(examples.digests(), self.ledger.digests) for examples in readings], axis=0).sum())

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
            self._tidy(has_forgotten=True)

    def merge(self, other: "Model") -> None:
        """Add all that the other model has learned. What both have learned counts once, under the other's label."""
        inputs, other = self.inputs.merged(other.inputs), copy.deepcopy(other)
        if self.head.recipe() != other.head.recipe():
            raise InputError(f"the two models have different heads. {SHARDS}")
        both = np.flatnonzero(np.isin(self.ledger.ids, other.ledger.ids))
        features = inputs.from_cache(self.ledger.digests[both]) if len(both) else np.zeros(0)
        if features is None:
            raise InputError(
                f"both models have learned the same {len(both):,} example(s), which would count twice: "
                "forget them in one of the two, or give each example to one shard"
            )
        with self._changing(CHUNK) as model:
            if len(both):
                cached = Examples(len(both), lambda: self.ledger.digests[both], features.__getitem__)
                model._remove({inputs.reading: cached}, np.arange(len(both)), both)
            classes, places = model.classes.joined(other.classes, self.merges_names)
            model._regroup(classes, np.arange(len(model.classes.labels)))
            other._regroup(classes, places)
            model._set_inputs(inputs)
            other._set_inputs(inputs)
            model.head.absorb(other.head)
            model.ledger = model.ledger.joined(other.ledger)
            model.novelties = np.concatenate([part.novelties[-MOST_TESTED // 2 :] for part in (model, other)])
            model._tidy(has_forgotten=False)

    def emptied(self) -> "Model":
        """Return a model with no example, which keeps all that this one has drawn or tuned from its data.

        From then on neither model decides a table's scales again, so that the two can be merged.
        """
        self.inputs = self.inputs.settled()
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

    def _learn_items(self, name: str, x: Any, labels: Any, notes: list[str], skipped: Collection[int]) -> Learned:
        """Learn texts or images. Equal ones are one example, and one that comes with a new label moves to it."""
        examples = _with_labels(name, self.inputs.read(name, x, notes, "learn"), labels)
        classes, places = self.classes.with_labels(name, labels, notes, self.merges_names)
        digests = examples.digests()
        source = _source_digest(examples, classes, places)
        rows, conflicts = _commonest_labels(digests, places)
        entries = self.ledger.find(digests[rows])
        is_news = self.ledger.classes_of(entries) != places[rows]
        rows, entries = rows[is_news], entries[is_news]
        if not len(rows) or source in skipped:
            return Learned(0, len(digests), Counter(), [], 0, 0, source)

        new, old = places[rows], self.ledger.classes_of(entries)
        moved, new_classes = self._changes(classes, old, new)
        examples = _computed(examples, rows) if self.inputs.kind == "backbone" else examples
        with self._changing(len(rows)) as model:
            model._set_inputs(model.inputs)
            model._regroup(classes, np.arange(len(model.classes.labels)))
            model._add(examples, rows, new, old)
            added = model._entries(examples, rows, new, source, ids=digests[rows])
            model.ledger = model.ledger.without(entries[entries >= 0]).joined(added)
            figures = model._cross_validate(examples, rows, model._tidy(has_forgotten=False)[new], digests[rows])
        repeated = len(digests) - len(rows) - conflicts
        return Learned(len(rows) - moved.total(), repeated, moved, new_classes, *figures, source, conflicts)

    def _learn_rows(
        self, name: str, x: Any, labels: Any, notes: list[str], is_event: bool, skipped: Collection[int]
    ) -> Learned:
        """Learn a table or an array. A row that is corrected, or has gained columns, is removed and learned anew."""
        readings = {} if is_event else self._as_learned(name, x)
        for examples in readings.values():
            _with_labels(name, examples, labels)
        classes, places = self.classes.with_labels(name, labels, notes, self.merges_names)
        sources = {reading: _source_digest(examples, classes, places) for reading, examples in readings.items()}
        entries, is_redone = self._repeats(readings, sources, places)
        rows = np.flatnonzero((entries < 0) | is_redone)
        if sources and (not len(rows) or any(source in skipped for source in sources.values())):
            return Learned(0, len(places), Counter(), [], 0, 0, [*sources.values()][-1])
        moved, new_classes = self._changes(classes, self.ledger.classes_of(entries[rows]), places[rows])
        known_ids = self.ledger.ids[entries[entries >= 0]]

        with self._changing(CHUNK if is_redone.any() else len(rows)) as model:
            if is_redone.any():
                model._remove(readings, np.flatnonzero(is_redone), entries[is_redone])
                classes, places = model.classes.with_labels(name, labels, [], self.merges_names)
            arrival = Arrival(rows, len(model.ledger.ids), _are_alike(model.ledger.classes, places[rows]))
            inputs = model.inputs.grown(name, x, notes, arrival) if len(rows) else model.inputs
            examples = _with_labels(name, inputs.read(name, x, notes, "learn"), labels)
            if same := readings.get(inputs.reading):
                examples = examples._replace(digests=same.digests, others=same.others)
            source = secrets.randbits(64) if is_event else _source_digest(examples, classes, places)
            if source in skipped and not is_redone.any():
                return Learned(0, len(places), Counter(), [], 0, 0, source)
            if inputs.kind == "arrays":
                model._check_sizes(name, examples, rows)
            ids = self.ledger.new_ids(examples.digests(), source)
            ids[entries >= 0] = known_ids

            model._set_inputs(inputs.noted(examples, rows, ids[rows]))
            model._regroup(classes, np.arange(len(model.classes.labels)))
            model._add(examples, rows, places[rows], np.full(len(rows), -1))
            ledger = model.ledger.joined(model._entries(examples, rows, places[rows], source, ids[rows]))
            # The whole source goes last and in its order, which shows if it comes again.
            members = _first_places(ids, ledger.ids)
            whole = ledger.taken(members)._replace(sources=np.full(len(ids), source, np.uint64))
            model.ledger = ledger.without(members).joined(whole)
            new = model._tidy(has_forgotten=False)[places[rows]]
            figures = model._cross_validate(examples, rows, new, examples.digests()[rows])
        return Learned(len(rows) - moved.total(), len(places) - len(rows), moved, new_classes, *figures, source)

    def _as_learned(self, name: str, x: Any, current: Examples | None = None) -> dict[int, Examples]:
        """Read the examples in each way in which some were learned. `current` spares reading them as they are now."""
        readings = {}
        for reading in pd.unique(self.ledger.readings).tolist():
            if current and reading == self.inputs.reading:
                readings[reading] = current
            else:
                readings[reading] = self.inputs.as_learned(name, x, reading)
        return readings

    def _repeats(
        self, readings: dict[int, Examples], sources: dict[int, int], places: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the entry that each row repeats, or -1, and whether the row brings a new label or new columns."""
        ledger = self.ledger
        if not readings:
            return np.full(len(places), -1), np.zeros(len(places), bool)
        # Each entry gets the key of a row that equals it, however it was read.
        row_keys = {reading: combined(examples.digests(), examples.others()) for reading, examples in readings.items()}
        keys = row_keys.get(self.inputs.reading, [*row_keys.values()][-1])
        entry_keys = combined(ledger.digests, ledger.others)
        for reading, examples in readings.items():
            members = np.flatnonzero(ledger.readings == reading)
            rows = _first_places(entry_keys[members], row_keys[reading])
            without_others = ledger.others[members] == 0
            rows[without_others] = _first_places(ledger.digests[members[without_others]], examples.digests())
            entry_keys[members[rows >= 0]] = keys[rows[rows >= 0]]

        # The very same source corrects nothing, even if its classes have been renamed since.
        entries = np.full(len(places), -1)
        same_source = np.isin(ledger.sources, np.array([*sources.values()], np.uint64))
        for reading, examples in readings.items() if same_source.any() else ():
            members = np.flatnonzero(same_source & (ledger.readings == reading))
            rows = np.flatnonzero(entries < 0)
            found = ledger.taken(members).find(examples.digests()[rows])
            entries[rows[found >= 0]] = members[found[found >= 0]]
        is_corrected = np.zeros(len(places), bool)
        if not same_source.any():
            entries = repeated_entries(ledger._replace(digests=entry_keys), keys, places)
            is_corrected = ledger.classes_of(entries) != places
        partial = np.array([reading for reading, examples in readings.items() if examples.is_partial], np.uint64)
        return entries, (entries >= 0) & (is_corrected | np.isin(ledger.readings[entries], partial))

    def _changes(
        self, classes: Classes, old: np.ndarray, new: np.ndarray
    ) -> tuple[Counter[tuple[str, str]], list[str]]:
        """Return the corrections by their old and new class, and the names of the new classes."""
        names = [*map(str, classes.labels)]
        is_moved = (old >= 0) & (old != new)
        moved = Counter((names[was], names[now]) for was, now in zip(old[is_moved], new[is_moved], strict=True))
        return moved, [names[place] for place in np.unique(new) if place >= len(self.classes.labels)]

    def _entries(
        self, examples: Examples, rows: np.ndarray, places: np.ndarray, source: int, ids: np.ndarray
    ) -> Ledger:
        return Ledger(
            digests=examples.digests()[rows],
            classes=places,
            sources=np.full(len(rows), source, np.uint64),
            others=np.broadcast_to(examples.others(), examples.size)[rows],
            readings=np.full(len(rows), self.inputs.reading, np.uint64),
            ids=ids,
        )

    def _check_sizes(self, name: str, examples: Examples, rows: np.ndarray) -> None:
        if (squares := self.head.squares()) is not None:
            chunks = ((part, examples.features(part)) for part in _chunks(rows))
            check_sizes(name, chunks, squares, round(self.head.sums.counts.sum()))

    def _why_unknown(self, readings: dict[int, Examples], row: int, label: str) -> str:
        digests = np.array([examples.digests()[row] for examples in readings.values()], np.uint64)
        learned_as = {str(self.classes.labels[at]) for at in self.ledger.classes[np.isin(self.ledger.digests, digests)]}
        if label in learned_as:
            return "comes more often than it was learned"
        if learned_as:
            return f"was learned as '{min(learned_as)}', not as '{label}'"
        if self.unrecorded:
            return (
                "has no digest. This folder was stored by an earlier release, and the rows that it learned "
                "then cannot be forgotten: learn the remaining rows into a new folder"
            )
        return "was never learned"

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
        """Add the `rows`. Each joins one class, and leaves another or none, which is -1."""
        for part in _chunks(np.arange(len(rows))):
            self._add_features(examples.features(rows[part]), joined[part], left[part])

    def _add_features(self, x: np.ndarray, joined: np.ndarray, left: np.ndarray) -> None:
        classes = np.arange(len(self.classes.labels))
        members = 1.0 * (joined[:, None] == classes) - (left[:, None] == classes)
        self.head.add(x, members)
        self.inputs = self.inputs.counted(x, members.sum(axis=1))

    def _remove(self, readings: dict[int, Examples], rows: np.ndarray, entries: np.ndarray) -> None:
        """Subtract the `rows`, which have these `entries` in the ledger, exactly as they were added."""
        if self.inputs.kind == "backbone":
            readings = {reading: _computed(examples, rows) for reading, examples in readings.items()}
        removed = self.ledger.taken(entries)
        with self._changing(len(rows)) as model:
            for reading, examples in readings.items():
                for part in _chunks(np.flatnonzero(removed.readings == reading)):
                    x = model.inputs.as_added(examples.features(rows[part]), removed.ids[part])
                    model._add_features(x, np.full(len(part), -1), removed.classes[part])
            model.ledger = model.ledger.without(entries)
            model._tidy(has_forgotten=True)

    def _tidy(self, has_forgotten: bool) -> np.ndarray:
        """Remove the classes and the features that have no example left. Return the classes' places."""
        classes, places = self.classes.taken(self.head.sums.counts > 0.5)
        self._regroup(classes, places)
        if not classes.labels:
            self.head.clear()
        self._set_inputs(self.inputs.pruned(self.ledger, has_forgotten))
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


def _source_digest(examples: Examples, classes: Classes, places: np.ndarray) -> int:
    """Return a digest of all the examples and their labels, which is the same in any order."""
    labels = np.array([digest_of(value_key(str(label)).encode()) for label in classes.labels], np.uint64)
    return int(combined(combined(examples.digests(), examples.others()), labels[places]).sum())


def _commonest_labels(digests: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, int]:
    """Return a row for each distinct example, with its commonest label, and the number of rows with another label.

    Of labels that are equally common, the last counts.
    """
    _, pairs, counts = np.unique(combined(digests, places), return_inverse=True, return_counts=True)
    order = np.argsort(counts[pairs], kind="stable")[::-1]
    rows = np.sort(order[np.unique(digests[order], return_index=True)[1]])
    return rows, len(digests) - int(counts[pairs[rows]].sum())


def _are_alike(earlier: np.ndarray, new: np.ndarray) -> bool:
    """Return whether most of the older rows have a class that the newer half of all rows has too."""
    older, newer = np.split(np.concatenate([earlier, new]), [min(len(earlier), (len(earlier) + len(new)) // 2)])
    return bool(np.isin(older, newer).sum() >= 0.8 * len(older))


def _first_places(digests: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Return where each digest first stands `among` the others, or -1."""
    wanted = np.flatnonzero(pd.Series(among).isin(digests))
    firsts = wanted[~pd.Series(among[wanted]).duplicated()]
    return np.append(firsts, -1)[pd.Index(among[firsts]).get_indexer(digests)]


def _computed(examples: Examples, rows: np.ndarray) -> Examples:
    """A backbone is slow and an image may be damaged, so all the sorted `rows` go through it before any sum changes."""
    features, order = examples.features(rows), np.argsort(rows)
    return examples._replace(features=lambda some: features[order[np.searchsorted(rows, some, sorter=order)]])


def _chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + CHUNK] for start in range(0, len(rows), CHUNK))
