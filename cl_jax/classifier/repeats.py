"""Telling a table that repeats earlier rows from new data that happens to hold equal ones.

Equal rows may be different events, and in a table of few columns most are. So rows count as repeated only where chance
would not explain it: too many unusual rows come again, or an earlier source comes again in its order or its counts.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc

from cl_jax.classifier.ledger import Ledger, first_positions
from cl_jax.data.preprocessing.base import CheckedInputs
from cl_jax.storage.digests import combined

CHANCE = 1e-3  # What is less likely than this is no coincidence.
LEAST_ROWS = 3
EDITED = 0.05  # A table that is exported again has about this share of its rows changed, at most.


class Repeats(NamedTuple):
    """How the rows of a source stand to those that were learned.

    Attributes:
        entries: the ledger's entry that each row repeats, or -1 for a new row.
        is_revised: whether the row repeats an entry, but brings another label or further columns.
    """

    entries: np.ndarray
    is_revised: np.ndarray


def find_repeats(
    ledger: Ledger,
    readings: dict[int, CheckedInputs],
    current_reading: int,
    source_digests: list[int],
    classes: np.ndarray,
) -> Repeats:
    """Return which rows of a source repeat or revise an entry of the ledger.

    Args:
        ledger: what has been learned.
        readings: the source, read in each way in which entries were read.
        current_reading: the way in which the model reads new rows.
        source_digests: the digest of the whole source, in each of those ways.
        classes: the class of each row.
    """
    entries = np.full(len(classes), -1)
    is_corrected = np.zeros(len(classes), bool)
    if not readings:
        return Repeats(entries, is_corrected)

    is_from_source = np.isin(ledger.sources, np.array(source_digests, np.uint64))
    if is_from_source.any():
        # The very same source corrects nothing, even if its classes have been renamed since.
        for reading, examples in readings.items():
            candidates = np.flatnonzero(is_from_source & (ledger.readings == reading))
            entries = ledger.assign(entries, candidates, examples.digests())
    else:
        entry_keys, row_keys = _comparable_keys(ledger, readings, current_reading)
        entries = _entries_beyond_chance(ledger._replace(digests=entry_keys), row_keys, classes)
        is_corrected = ledger.classes_of(entries) != classes

    partial_readings = np.array([reading for reading, examples in readings.items() if examples.is_partial], np.uint64)
    has_new_columns = np.isin(ledger.readings[entries], partial_readings)
    return Repeats(entries, (entries >= 0) & (is_corrected | has_new_columns))


def _comparable_keys(
    ledger: Ledger, readings: dict[int, CheckedInputs], current_reading: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a key for each entry and each row. An entry has the key of a row that equals it, however it was read."""
    keys = {reading: combined(examples.digests(), examples.others()) for reading, examples in readings.items()}
    row_keys = keys.get(current_reading, list(keys.values())[-1])
    entry_keys = combined(ledger.digests, ledger.others)
    for reading, examples in readings.items():
        entries = np.flatnonzero(ledger.readings == reading)
        rows = first_positions(entry_keys[entries], keys[reading])
        has_no_ids = ledger.others[entries] == 0
        rows[has_no_ids] = first_positions(ledger.digests[entries[has_no_ids]], examples.digests())
        entry_keys[entries[rows >= 0]] = row_keys[rows[rows >= 0]]
    return entry_keys, row_keys


def _entries_beyond_chance(ledger: Ledger, digests: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the entry that each row repeats or corrects, or -1 for a row that is new."""
    entries = np.full(len(digests), -1)
    _, source_numbers, source_sizes = np.unique(ledger.sources, return_inverse=True, return_counts=True)
    shared_rows = np.bincount(source_numbers, np.isin(ledger.digests, digests), len(source_sizes))
    shares_half = 2 * shared_rows >= np.minimum(source_sizes, len(digests))
    similar_sources = np.flatnonzero((shared_rows >= LEAST_ROWS) & shares_half)
    needed_evidence = np.log(max(len(similar_sources), 1) / CHANCE)
    labelled_rows = combined(digests, classes)
    for source in similar_sources:
        members = np.flatnonzero(source_numbers == source)
        old_rows = combined(ledger.digests[members], ledger.classes[members])
        new_rows = labelled_rows[entries < 0]
        if len(new_rows) >= LEAST_ROWS and _evidence_of_copy(old_rows, new_rows) > needed_evidence:
            entries = _match(ledger, entries, members, digests, classes)

    unmatched = np.setdiff1d(np.arange(len(ledger.digests)), entries)
    if _share_unusual_rows(ledger.digests[unmatched], digests[entries < 0]):
        entries = _match(ledger, entries, unmatched, digests, classes)
    return entries


def _match(
    ledger: Ledger, entries: np.ndarray, candidates: np.ndarray, digests: np.ndarray, classes: np.ndarray
) -> np.ndarray:
    """Give the rows without an entry one of the `candidates`: first one of the same class, and then any."""
    entries = ledger.assign(entries, candidates, digests, ledger.classes, classes)
    return ledger.assign(entries, candidates, digests)


def _evidence_of_copy(old: np.ndarray, new: np.ndarray) -> float:
    """Return the log-odds that one table is a copy of the other, with rows added at either end or in any order."""
    return max(_evidence_of_order(old, new), _evidence_of_order(old[::-1], new[::-1]), _evidence_of_counts(old, new))


def _evidence_of_order(old: np.ndarray, new: np.ndarray) -> float:
    """Weigh the places where the tables begin alike. Runs of equal rows count once, since sorting makes them."""
    shorter, longer = sorted((old, new), key=len)
    _, kinds, counts = np.unique(longer, return_inverse=True, return_counts=True)
    chances = counts[kinds[: len(shorter)]] / len(longer)
    agrees = shorter == longer[: len(shorter)]
    agrees &= np.append(True, agrees[:-1])
    begins_run = np.append(True, shorter[1:] != shorter[:-1])
    odds = np.where(agrees, (1 - EDITED) / chances, EDITED)
    return float(np.log(odds)[begins_run].sum())


def _evidence_of_counts(old: np.ndarray, new: np.ndarray) -> float:
    """Weigh how often each distinct row comes. In new data, a count of n would be off by about its square root."""
    _, kinds, totals = np.unique(np.concatenate([old, new]), return_inverse=True, return_counts=True)
    old_counts = np.bincount(kinds[: len(old)], minlength=len(totals))
    differences = np.abs(totals - 2 * old_counts)
    if_all_equal = 0.5 * np.log(np.pi * np.sort(totals)[:-1]).sum()
    return float(if_all_equal - differences.sum() * np.log(4 * len(totals)))


def _share_unusual_rows(old: np.ndarray, new: np.ndarray) -> bool:
    """Return whether far more rows are in both tables than the equal rows within one of them lead one to expect."""
    smaller, larger = sorted((old, new), key=len)
    distinct = np.unique(smaller)
    shared = int(np.isin(distinct, larger).sum())
    if shared < LEAST_ROWS:
        return False
    _, counts = np.unique(larger, return_counts=True)
    # The share of rows with a twin estimates the chance of a match (Good, 1953). Its root leaves a wide margin.
    twin_share = counts[counts > 1].sum() / len(larger)
    chance = twin_share**0.5 + 1 / (len(larger) + 2)
    binomial_tail = bdtrc(shared - 1, len(distinct), min(chance, 1.0))
    return bool(binomial_tail < CHANCE / 10)
