"""Learning examples: adding the new ones, moving the corrected ones, and cross-validating both.

Every function checks its input before it changes the model.
"""

import dataclasses
import secrets
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from cl_jax.classifier import store
from cl_jax.classifier.classes import Classes
from cl_jax.classifier.config import ClassifierConfig
from cl_jax.classifier.ledger import Ledger, distinct_rows, first_positions
from cl_jax.classifier.model import (
    CHUNK,
    MOST_TESTED,
    ClassifierModel,
    in_chunks,
    new_model,
    precomputed,
    with_picked_backbone,
)
from cl_jax.classifier.repeats import find_repeats
from cl_jax.data.names import value_key
from cl_jax.data.preprocessing import fitting
from cl_jax.data.preprocessing.base import Arrival, CheckedInputs, Preprocessor
from cl_jax.data.preprocessing.factory import IMAGE_BACKBONE
from cl_jax.data.sources import Labelled, read_labelled
from cl_jax.data.tasks.corpus import groups_of
from cl_jax.errors import InputError
from cl_jax.heads.sums import check_sizes
from cl_jax.storage.digests import combined, digest_of
from cl_jax.storage.files import Content

MOST_LISTED = 20  # So many new classes and corrections are named.
SMALLEST_PICTURE = 28  # Arrays of pictures with a shorter side get no backbone.

Corrections = Counter[tuple[str, str]]


@dataclasses.dataclass(frozen=True)
class Learned:
    """What learning one source did.

    Attributes:
        source: the digest of all its examples and their labels.
        added: the number of new examples.
        skipped: the number of examples that had been learned before.
        conflicts: the number of examples that the source has under another label more often.
        moved: the numbers of corrected examples, by their old and their new class.
        new_classes: the names of the classes that the model did not have.
        right: the number of tested examples that cross-validation got right.
        tested: the number of examples that it tested.
    """

    source: int
    added: int = 0
    skipped: int = 0
    conflicts: int = 0
    moved: Corrections = dataclasses.field(default_factory=Counter)
    new_classes: list[str] = dataclasses.field(default_factory=list)
    right: int = 0
    tested: int = 0

    @property
    def has_changed_model(self) -> bool:
        return bool(self.added or self.moved)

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
            lines.append(f"{len(self.new_classes):,} new class(es): {first_of(self.new_classes)}")
        for (old, new), count in self.moved.most_common(MOST_LISTED):
            lines.append(f"corrected: {count:,} moved from '{old}' to '{new}'")
        if self.conflicts:
            lines.append(f"{self.conflicts:,} conflict(s): an example with several labels gets its commonest")
        if self.tested:
            lines.append(f"accuracy by cross-validation: {self.right / self.tested:.1%} of {self.tested:,} example(s)")
        elif self.has_changed_model:
            lines.append("no accuracy yet: a class needs two examples before one of them can be tested")
        return lines

    def facts(self, name: str) -> Content:
        """Return what a folder's history keeps of the source with this name."""
        summary = self.summary()
        if self.tested:
            summary += f", {self.right / self.tested:.1%} of {self.tested:,} right"
        return {"name": name, "digest": self.source, "summary": summary}


def first_of(names: list[str]) -> str:
    """Join the names, and leave out those that would make the line too long."""
    if len(names) > MOST_LISTED:
        names = [*names[:MOST_LISTED], "..."]
    return ", ".join(names)


def learning_change(stored: store.Stored, sources: list[Content]) -> store.Change:
    """Return the change for a folder's history, from the `facts` of each source that was learned."""
    summary = "; ".join(f"{source['name']}: {source['summary']}" for source in sources)
    return store.Change(stored, "learn", summary, {"sources": sources})


def learn_source(
    model: ClassifierModel | None,
    config: ClassifierConfig,
    name: str,
    origin: Any,
    notes: list[str],
    folder: Path | None,
) -> tuple[store.Stored, Learned, list[str]]:
    """Read a file, a folder of images or a data frame, and learn it. A test split of its own is only scored.

    Args:
        model: the model to change, or None to begin one.
        config: its settings.
        name: what messages call the source.
        origin: the source.
        notes: receives what the user should know about the input.
        folder: where the model is stored, if it is.

    Returns:
        The model with its config, what it learned, and the same as lines for the user.
    """
    schema = model.inputs.schema if model else ()
    source, test_split = read_labelled(name, origin, schema, config.reading, notes)
    if model is None:
        if not config.backbone.id and _are_picture_arrays(source, config):
            config = with_picked_backbone(config, IMAGE_BACKBONE, notes)
        model = new_model(name, source.x, config, notes)
    if folder:
        store.refuse_unrecorded_repeat(folder, model, source)
    is_first_source = not model.examples
    learned = learn_examples(model, source, notes)

    lines = model_lines(model) if is_first_source else []
    lines.append(f"{name}: {learned.summary()}.")
    lines += [f"  {line}" for line in learned.details()]
    if test_split:
        accuracy = _accuracy(model, config, test_split, notes)
        count = len(test_split.labels)
        lines.append(f"  accuracy on its test split, which is not learned: {accuracy:.1%} of {count:,} examples")
    return store.Stored(model, config), learned, lines


def model_lines(model: ClassifierModel) -> list[str]:
    """Say which head the model has, and how it reads its inputs."""
    return [f"Head: {model.head.name}. Inputs:", *(f"  {line}" for line in model.inputs.describe())]


def learn_examples(
    model: ClassifierModel, source: Labelled, notes: list[str], is_event: bool = False, skipped: Collection[int] = ()
) -> Learned:
    """Add the examples that are new or corrected.

    Args:
        model: the model to change.
        source: the examples and their labels.
        notes: receives what the user should know about the input.
        is_event: whether a table's rows are new even if the same table came before.
        skipped: digests of whole sources from which nothing is to be learned.
    """
    if model.inputs.are_unique:
        return _learn_items(model, source, notes, skipped)
    return _learn_rows(model, source, notes, is_event, skipped)


def read_examples(inputs: Preprocessor, source: Labelled, notes: list[str], purpose: str) -> CheckedInputs:
    """Read a source's examples, and check that each has a label."""
    examples = inputs.read(source.name, source.x, notes, purpose)
    _check_label_count(source, examples)
    return examples


def _learn_items(model: ClassifierModel, source: Labelled, notes: list[str], skipped: Collection[int]) -> Learned:
    """Learn texts or images. Equal ones are one example, and one that comes with a new label moves to it."""
    examples = read_examples(model.inputs, source, notes, "learn")
    classes, places = model.classes.with_labels(source.name, source.labels, notes, model.merges_names)
    digests = examples.digests()
    source_digest = _source_digest(examples, classes, places)
    rows, conflicts = distinct_rows(digests, places)
    entries = model.ledger.find(digests[rows])
    is_new_or_moved = model.ledger.classes_of(entries) != places[rows]
    rows = rows[is_new_or_moved]
    entries = entries[is_new_or_moved]
    if not len(rows) or source_digest in skipped:
        return Learned(source_digest, skipped=len(digests))

    old_places = model.ledger.classes_of(entries)
    learned = _count_changes(model, classes, old_places, places[rows], source_digest)
    if model.inputs.kind == "backbone":
        examples = precomputed(examples, rows)
    with model.changing(on_copy=len(rows) >= CHUNK) as draft:
        draft.set_inputs(draft.inputs)  # A new head does not know its features yet.
        draft.extend_classes(classes)
        draft.add(examples, rows, places[rows], old_places)
        added = _new_entries(draft, examples, rows, places[rows], source_digest, ids=digests[rows])
        draft.ledger = draft.ledger.without(entries[entries >= 0]).joined(added)
        tidied_places = draft.tidy(has_forgotten=False)[places[rows]]
        right, tested = _cross_validate(draft, examples, rows, tidied_places)
    repeated = len(digests) - len(rows) - conflicts
    return dataclasses.replace(learned, skipped=repeated, conflicts=conflicts, right=right, tested=tested)


def _learn_rows(
    model: ClassifierModel, source: Labelled, notes: list[str], is_event: bool, skipped: Collection[int]
) -> Learned:
    """Learn a table or an array. A row that is corrected, or has gained columns, is removed and learned anew."""
    readings = {} if is_event else model.as_learned(source.name, source.x)
    for examples in readings.values():
        _check_label_count(source, examples)
    classes, places = model.classes.with_labels(source.name, source.labels, notes, model.merges_names)
    source_digests = [_source_digest(examples, classes, places) for examples in readings.values()]
    entries, is_revised = find_repeats(model.ledger, readings, model.inputs.reading, source_digests, places)
    rows = np.flatnonzero((entries < 0) | is_revised)
    is_skipped = any(digest in skipped for digest in source_digests)
    if readings and (is_skipped or not len(rows)):
        return Learned(source_digests[-1], skipped=len(places))

    learned = _count_changes(model, classes, model.ledger.classes_of(entries[rows]), places[rows], source=0)
    ledger_before = model.ledger
    with model.changing(on_copy=bool(is_revised.any()) or len(rows) >= CHUNK) as draft:
        if is_revised.any():
            draft.remove(readings, np.flatnonzero(is_revised), entries[is_revised])
            classes, places = draft.classes.with_labels(source.name, source.labels, [], model.merges_names)
        inputs, examples = _read_with_grown_inputs(draft, source, notes, rows, places, readings)
        source_digest = secrets.randbits(64) if is_event else _source_digest(examples, classes, places)
        if source_digest in skipped and not is_revised.any():
            return Learned(source_digest, skipped=len(places))
        if inputs.kind == "arrays":
            _check_sizes(draft, source.name, examples, rows)
        ids = ledger_before.new_ids(examples.digests(), source_digest)
        ids[entries >= 0] = ledger_before.ids[entries[entries >= 0]]

        draft.set_inputs(inputs.noted(examples, rows, ids[rows]))
        draft.extend_classes(classes)
        draft.add(examples, rows, places[rows], old_classes=np.full(len(rows), -1))
        added = _new_entries(draft, examples, rows, places[rows], source_digest, ids[rows])
        draft.ledger = _with_source_last(draft.ledger.joined(added), ids, source_digest)
        tidied_places = draft.tidy(has_forgotten=False)[places[rows]]
        right, tested = _cross_validate(draft, examples, rows, tidied_places)
    repeated = len(places) - len(rows)
    return dataclasses.replace(learned, source=source_digest, skipped=repeated, right=right, tested=tested)


def _read_with_grown_inputs(
    model: ClassifierModel,
    source: Labelled,
    notes: list[str],
    rows: np.ndarray,
    places: np.ndarray,
    readings: dict[int, CheckedInputs],
) -> tuple[Preprocessor, CheckedInputs]:
    """Return the inputs with the columns, categories and scales that the `rows` bring, and the source read by them."""
    inputs = model.inputs
    if len(rows):
        arrival = Arrival(rows, len(model.ledger.ids), _have_same_classes(model.ledger.classes, places[rows]))
        inputs = inputs.grown(source.name, source.x, notes, arrival)
    examples = read_examples(inputs, source, notes, "learn")
    if digested := readings.get(inputs.reading):
        examples = examples._replace(digests=digested.digests, others=digested.others)
    return inputs, examples


def _have_same_classes(learned: np.ndarray, arriving: np.ndarray) -> bool:
    """Return whether most of the older rows have a class that the newer half of all rows has too."""
    boundary = min(len(learned), (len(learned) + len(arriving)) // 2)
    older, newer = np.split(np.concatenate([learned, arriving]), [boundary])
    return bool(np.isin(older, newer).sum() >= 0.8 * len(older))


def _check_label_count(source: Labelled, examples: CheckedInputs) -> None:
    if examples.size != len(source.labels) or not examples.size:
        raise InputError(f"{source.name} has {examples.size:,} examples and {len(source.labels):,} labels")


def _check_sizes(model: ClassifierModel, name: str, examples: CheckedInputs, rows: np.ndarray) -> None:
    """Refuse values so large that they would round the others out of the sums."""
    squares = model.head.squares()
    if squares is not None:
        chunks = ((chunk, examples.features(chunk)) for chunk in in_chunks(rows))
        check_sizes(name, chunks, squares, round(model.head.sums.counts.sum()))


def _source_digest(examples: CheckedInputs, classes: Classes, places: np.ndarray) -> int:
    """Return a digest of all the examples and their labels, which is the same in any order."""
    label_digests = np.array([digest_of(value_key(str(label)).encode()) for label in classes.labels], np.uint64)
    row_digests = combined(examples.digests(), examples.others())
    return int(combined(row_digests, label_digests[places]).sum())


def _count_changes(
    model: ClassifierModel, classes: Classes, old_places: np.ndarray, new_places: np.ndarray, source: int
) -> Learned:
    """Count the rows that will be added or moved, and name the classes that the model does not have yet."""
    names = [str(label) for label in classes.labels]
    is_moved = (old_places >= 0) & (old_places != new_places)
    moves = zip(old_places[is_moved], new_places[is_moved], strict=True)
    moved = Counter((names[old], names[new]) for old, new in moves)
    new_classes = [names[place] for place in np.unique(new_places) if place >= len(model.classes.labels)]
    return Learned(source, added=len(new_places) - moved.total(), moved=moved, new_classes=new_classes)


def _new_entries(
    model: ClassifierModel, examples: CheckedInputs, rows: np.ndarray, places: np.ndarray, source: int, ids: np.ndarray
) -> Ledger:
    return Ledger(
        digests=examples.digests()[rows],
        classes=places,
        sources=np.full(len(rows), source, np.uint64),
        others=np.broadcast_to(examples.others(), examples.size)[rows],
        readings=np.full(len(rows), model.inputs.reading, np.uint64),
        ids=ids,
    )


def _with_source_last(ledger: Ledger, ids: np.ndarray, source: int) -> Ledger:
    """Move all of a source's entries to the end and into its order, by which it is known if it comes again."""
    entries = first_positions(ids, ledger.ids)
    whole_source = ledger.taken(entries)._replace(sources=np.full(len(ids), source, np.uint64))
    return ledger.without(entries).joined(whole_source)


def _cross_validate(
    model: ClassifierModel, examples: CheckedInputs, rows: np.ndarray, places: np.ndarray
) -> tuple[int, int]:
    """Test a sample of the learned `rows`, each held out with its copies. Return how many are right, of how many."""
    sample, members = _sample_to_test(examples.digests()[rows], places, len(model.classes.labels))
    logits, novelty = model.head.held_out(examples.features(rows[sample]), members)
    members = np.where(np.isfinite(logits), members, 0)  # A class's only example cannot be tested.
    guesses = np.where(model.classes.dropped, -np.inf, logits).argmax(axis=1)
    right = members[np.arange(len(members)), guesses].astype(int)
    tested = members.sum(axis=1).astype(int)

    # Each distinct example gives a hit for each of its copies that is right, and a miss for each other one.
    hits = np.repeat(np.tile([True, False], len(members)), np.column_stack([right, tested - right]).ravel())
    model.hits = np.append(model.hits, hits)[-MOST_TESTED:]
    model.novelties = np.append(model.novelties, novelty[tested > 0])[-MOST_TESTED:]
    return int(right.sum()), int(tested.sum())


def _sample_to_test(digests: np.ndarray, places: np.ndarray, num_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Choose distinct examples, whatever their order. Return their positions, and their copies in each class."""
    order = np.argsort(combined(digests, places), kind="stable")
    groups = groups_of(digests[order])
    if groups is None:
        groups = np.random.RandomState(0).permutation(len(order))
    is_chosen = groups < MOST_TESTED
    positions = order[is_chosen]
    groups = groups[is_chosen]
    members = np.zeros((groups.max() + 1, num_classes))
    np.add.at(members, (groups, places[positions]), 1)
    _, firsts = np.unique(groups, return_index=True)
    return positions[firsts], members


def _accuracy(model: ClassifierModel, config: ClassifierConfig, source: Labelled, notes: list[str]) -> float:
    probabilities, _ = model.predict(source.name, source.x, notes, model.biases(config.class_weight))
    _, places = model.classes.with_labels(source.name, source.labels, [])
    return float(np.mean(model.classes.predicted[probabilities.argmax(axis=1)] == places))


def _are_picture_arrays(source: Labelled, config: ClassifierConfig) -> bool:
    """Return whether the examples are arrays of pixels, and large enough for a backbone."""
    if getattr(source.x, "ndim", 0) < 3:
        return False
    spec = fitting.infer_spec(source.name, source.x, config.reading, None, decoded=False)
    return bool(spec.pixel_range) and min(spec.shape[:2]) >= SMALLEST_PICTURE and spec.shape[2] in (1, 3)
