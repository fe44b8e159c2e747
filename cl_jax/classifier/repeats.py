"""Telling a table that repeats earlier rows from new data that happens to hold equal ones.

Equal rows may be different events, and in a table of few columns most are. So rows count as repeated only where chance
would not explain it: too many unusual rows come again, or an earlier source comes again in its order or its counts.
"""

import numpy as np
from scipy.special import bdtrc

from cl_jax.classifier.ledger import Ledger
from cl_jax.storage.digests import combined

CHANCE = 1e-3  # What is less likely than this is no coincidence.
LEAST_ROWS = 3
EDITED = 0.05  # A table that is exported again has about this share of its rows changed, at most.


def repeated_entries(earlier: Ledger, digests: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the entry that each row repeats or corrects, or -1 for a row that is new."""
    entries = np.full(len(digests), -1)
    _, sources, sizes = np.unique(earlier.sources, return_inverse=True, return_counts=True)
    shared = np.bincount(sources, np.isin(earlier.digests, digests), len(sizes))
    candidates = np.flatnonzero((shared >= LEAST_ROWS) & (2 * shared >= np.minimum(sizes, len(digests))))
    needed = np.log(max(len(candidates), 1) / CHANCE)
    examples = combined(digests, classes)
    for source in candidates:
        members = np.flatnonzero(sources == source)
        rows = np.flatnonzero(entries < 0)
        old = combined(earlier.digests[members], earlier.classes[members])
        if len(rows) >= LEAST_ROWS and _evidence(old, examples[rows]) > needed:
            _match(earlier, members, digests, classes, entries)

    others = np.setdiff1d(np.arange(len(sources)), entries)
    if _share_unusual_rows(earlier.digests[others], digests[entries < 0]):
        _match(earlier, others, digests, classes, entries)
    return entries


def _match(earlier: Ledger, members: np.ndarray, digests: np.ndarray, classes: np.ndarray, entries: np.ndarray) -> None:
    """Fill in `entries` from these `members` of the ledger: first those with the same class, and then any."""
    for needs_class in (True, False):
        free = np.setdiff1d(members, entries)
        rows = np.flatnonzero(entries < 0)
        ledger = earlier.taken(free)
        found = ledger.find(digests[rows], ledger.classes if needs_class else None, classes[rows])
        entries[rows[found >= 0]] = free[found[found >= 0]]


def _evidence(old: np.ndarray, new: np.ndarray) -> float:
    """Return the log-odds that one table is a copy of the other, with rows added at either end or in any order."""
    return max(_same_order(old, new), _same_order(old[::-1], new[::-1]), _same_counts(old, new))


def _same_order(old: np.ndarray, new: np.ndarray) -> float:
    """Weigh the places where the tables begin alike. Runs of equal rows count once, since sorting makes them."""
    shorter, longer = sorted((old, new), key=len)
    _, kinds, counts = np.unique(longer, return_inverse=True, return_counts=True)
    chances = counts[kinds[: len(shorter)]] / len(longer)
    agrees = shorter == longer[: len(shorter)]
    agrees &= np.append(True, agrees[:-1])
    begins_run = np.append(True, shorter[1:] != shorter[:-1])
    return float(np.log(np.where(agrees, (1 - EDITED) / chances, EDITED))[begins_run].sum())


def _same_counts(old: np.ndarray, new: np.ndarray) -> float:
    """Weigh how often each distinct row comes. In new data, a count of n would be off by about its square root."""
    _, kinds, totals = np.unique(np.concatenate([old, new]), return_inverse=True, return_counts=True)
    differences = np.abs(totals - 2 * np.bincount(kinds[: len(old)], minlength=len(totals)))
    by_chance = 0.5 * np.log(np.pi * np.sort(totals)[:-1]).sum()
    return float(by_chance - differences.sum() * np.log(4 * len(totals)))


def _share_unusual_rows(old: np.ndarray, new: np.ndarray) -> bool:
    """Return whether far more rows are in both tables than the equal rows within one of them lead one to expect."""
    smaller, larger = sorted((old, new), key=len)
    distinct = np.unique(smaller)
    shared = int(np.isin(distinct, larger).sum())
    if shared < LEAST_ROWS:
        return False
    counts = np.unique(larger, return_counts=True)[1]
    # The share of rows with a twin estimates the chance of a match (Good, 1953). Its root leaves a wide margin.
    chance = (counts[counts > 1].sum() / len(larger)) ** 0.5 + 1 / (len(larger) + 2)
    return bool(bdtrc(shared - 1, len(distinct), min(chance, 1.0)) < CHANCE / 10)
