"""Correcting what a classifier has learned: forgetting examples, and renaming or dropping classes.

Every function checks its input before it changes the model.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cl_jax.classifier.classes import Classes, Label
from cl_jax.classifier.learning import read_examples
from cl_jax.classifier.ledger import distinct_rows, first_positions
from cl_jax.classifier.model import ClassifierModel
from cl_jax.classifier.store import uncache_removed
from cl_jax.data.preprocessing.base import CheckedInputs
from cl_jax.data.sources import Labelled
from cl_jax.errors import InputError
from cl_jax.storage.digests import combined
from cl_jax.storage.migrations.classifier import UNRECORDED_EXAMPLE

# It reads the stored versions of a model, the newest first. It is called only if the model itself lacks an example.
OlderModels = Callable[[], Iterable[ClassifierModel]]


class Forgotten(NamedTuple):
    """A source that was forgotten, and the ids that its examples had in the ledger."""

    source: Labelled
    ids: np.ndarray


class _LabelCodes(NamedTuple):
    """The labels of a source and of a model's classes, as indices into one list of names.

    A dropped class and a predicted one of the same name get the same code.
    """

    names: list[str]
    of_rows: np.ndarray
    of_classes: np.ndarray


def edit_classes(model: ClassifierModel, renames: Mapping[Label, Label], drops: Sequence[Label]) -> list[str]:
    """Drop some classes and rename others, and return a phrase for each thing that was done."""
    classes = model.classes
    dropped = [classes.labels[classes.place(label)] for label in drops]
    renamed = [classes.labels[classes.place(label)] for label in renames]
    if both := set(renamed) & set(dropped):
        raise InputError(f"'{min(map(str, both))}' cannot be both renamed and dropped")
    classes.renamed(renames)  # This refuses a bad name before any class is dropped.

    if dropped:
        _drop_classes(model, dropped)
    count_before = len(model.classes.predicted)
    model.regroup(*model.classes.renamed(renames))

    phrases = [f"renamed '{old}' to '{new}'" for old, new in renames.items()]
    phrases += [f"dropped '{label}'" for label in dropped]
    if merged := count_before - len(model.classes.predicted):
        phrases.append(f"{merged} class(es) merged into another")
    return phrases


def _drop_classes(model: ClassifierModel, labels: Sequence[Label]) -> None:
    """Remove the classes' sums, or only hide the classes if all share a matrix, since cleaning that needs the rows."""
    classes, places = model.classes.without(labels)
    if all(classes.dropped):
        raise InputError("that would drop every class: begin a new model instead")
    digests_before = model.ledger.digests
    model.regroup(classes, places)
    if model.head.sums.kind != "shared":
        model.regroup(*classes.taken(np.logical_not(classes.dropped)))
        model.tidy(has_forgotten=True)
    uncache_removed(digests_before, model)


def forget_sources(
    model: ClassifierModel, sources: Sequence[Labelled], notes: list[str], older_models: OlderModels
) -> list[Forgotten]:
    """Remove labelled examples from the model and from the feature cache.

    An example that only an older version holds, such as one of a dropped class, counts as forgotten too. The caller
    then erases it there, with `erase_forgotten`.
    """
    forgotten = []
    accounted_ids = model.ledger.ids
    for source in sources:
        try:
            ids = _forget_source(model, source, notes, older_models, accounted_ids)
        finally:
            # Even a refused example leaves the cache, since a change that failed may have left it there.
            _uncache(model, source)
        forgotten.append(Forgotten(source, ids))
        accounted_ids = np.concatenate([accounted_ids, ids])
    return forgotten


def erase_forgotten(older: ClassifierModel, forgotten: Sequence[Forgotten]) -> None:
    """Remove from an older version whichever of the forgotten examples it holds."""
    for source, ids in forgotten:
        entries = np.flatnonzero(np.isin(older.ledger.ids, ids))
        readings = older.as_learned(source.name, source.x) if len(entries) else {}
        rows = np.empty(len(entries), int)
        for reading, examples in readings.items():
            was_read_so = older.ledger.readings[entries] == reading
            rows[was_read_so] = first_positions(older.ledger.digests[entries[was_read_so]], examples.digests())
        if (rows < 0).any():
            raise InputError(
                f"{source.name} lacks columns that an older version learned these rows with: give all of them"
            )
        older.remove(readings, rows, entries)


def _forget_source(
    model: ClassifierModel, source: Labelled, notes: list[str], older_models: OlderModels, accounted_ids: np.ndarray
) -> np.ndarray:
    """Remove a source's examples from the model, or none of them if one was never learned. Return their ids."""
    examples = read_examples(model.inputs, source, notes, "forget")
    readings = model.as_learned(source.name, source.x, examples)
    codes = _label_codes(model, source)
    rows = np.arange(examples.size)
    if model.inputs.are_unique:
        rows, _ = distinct_rows(examples.digests(), codes.of_rows)
    entries = _find_entries(model, readings, codes, rows, is_candidate=np.ones(len(model.ledger.ids), bool))
    is_held = entries >= 0

    older_ids, unknown_rows = _find_in_older_models(older_models, source, rows[~is_held], accounted_ids)
    if len(unknown_rows):
        row = unknown_rows[0]
        cause = _why_unknown(model, readings, row, codes.names[codes.of_rows[row]])
        if len(unknown_rows) > 1:
            cause += f", and {len(unknown_rows) - 1:,} more do not match"
        raise InputError(f"{source.name}: example {row + 1} {cause}. Nothing was forgotten")

    ids = np.concatenate([model.ledger.ids[entries[is_held]], older_ids])
    if is_held.any():
        model.remove(readings, rows[is_held], entries[is_held])
    return ids


def _find_in_older_models(
    older_models: OlderModels, source: Labelled, rows: np.ndarray, accounted_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Look for the `rows` among the entries that only older versions have. Return their ids, and the rows not found."""
    ids = np.zeros(0, np.uint64)
    if not len(rows):
        return ids, rows
    for older in older_models():
        is_candidate = ~np.isin(older.ledger.ids, np.concatenate([accounted_ids, ids]))
        if not is_candidate.any():
            continue
        try:
            readings = older.as_learned(source.name, source.x)
        except InputError:
            continue  # This version took other inputs, so it cannot have learned these.
        entries = _find_entries(older, readings, _label_codes(older, source), rows, is_candidate)
        ids = np.concatenate([ids, older.ledger.ids[entries[entries >= 0]]])
        rows = rows[entries < 0]
        if not len(rows):
            break
    return ids, rows


def _label_codes(model: ClassifierModel, source: Labelled) -> _LabelCodes:
    class_names = [str(label) for label in model.classes.labels]
    code_of = {name: code for code, name in enumerate(dict.fromkeys(class_names))}
    distinct = Classes(tuple(code_of), (False,) * len(code_of))
    extended, row_codes = distinct.with_labels(source.name, source.labels, [], model.merges_names)
    class_codes = np.array([code_of[name] for name in class_names], int)
    return _LabelCodes([str(label) for label in extended.labels], row_codes, class_codes)


def _find_entries(
    model: ClassifierModel,
    readings: dict[int, CheckedInputs],
    codes: _LabelCodes,
    rows: np.ndarray,
    is_candidate: np.ndarray,
) -> np.ndarray:
    """Return the entry with the values and the label of each of the `rows`, or -1.

    Among equal entries, the one with the same ids and dates is meant.
    """
    ledger = model.ledger
    entries = np.full(len(rows), -1)
    for compares_ids in (True, False):
        entry_tags = combined(codes.of_classes[ledger.classes], ledger.others if compares_ids else 0)
        for reading, examples in reversed(readings.items()):
            row_tags = combined(codes.of_rows, examples.others() if compares_ids else 0)
            candidates = np.flatnonzero(is_candidate & (ledger.readings == reading))
            entries = ledger.assign(entries, candidates, examples.digests()[rows], entry_tags, row_tags[rows])
    return entries


def _why_unknown(model: ClassifierModel, readings: dict[int, CheckedInputs], row: int, label: str) -> str:
    """Say why a row with this label matches no entry."""
    digests = np.array([examples.digests()[row] for examples in readings.values()], np.uint64)
    places = model.ledger.classes[np.isin(model.ledger.digests, digests)]
    learned_labels = {str(model.classes.labels[place]) for place in places}
    if label in learned_labels:
        return "comes more often than it was learned"
    if learned_labels:
        return f"was learned as '{min(learned_labels)}', not as '{label}'"
    return UNRECORDED_EXAMPLE if model.unrecorded else "was never learned"


def _uncache(model: ClassifierModel, source: Labelled) -> None:
    if model.inputs.kind == "backbone":
        digests = model.inputs.read(source.name, source.x, [], "forget").digests()
        model.inputs.uncache(source.name, source.x, digests)
