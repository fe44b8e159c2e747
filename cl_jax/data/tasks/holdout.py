"""Holding examples out, so that equal ones never lie on both sides of a split."""

from typing import Any

import numpy as np
import pandas as pd

from cl_jax.storage.disk import Rows, chunks

MIN_GROUPS = 50


def equal_groups(x: Rows | dict[str, Any]) -> np.ndarray | None:
    """Return `groups_of` arrays, texts, files, or a table's values."""
    if isinstance(x, dict):
        keys = pd.util.hash_pandas_object(pd.DataFrame(x, copy=False), index=False).to_numpy()
    elif x.dtype == object:
        keys = np.array([hash(own if isinstance(own, str) else own.read_bytes()) for own in x])
    else:
        keys = np.array([hash(row.tobytes()) for part in chunks(x) for row in part])
    return groups_of(keys)


def groups_of(keys: np.ndarray) -> np.ndarray | None:
    """Number the examples so that equal keys share a number, or return None if there is nothing to keep together.

    A few distinct rows that each come many times are not copies but all that can occur, as in a table of two
    yes-or-no columns. Holding them out whole would leave them unlearned.
    """
    groups, distinct = pd.factorize(keys)
    return None if len(distinct) == len(keys) or len(distinct) < min(MIN_GROUPS, len(keys) / 5) else groups


def held_out(labels: np.ndarray, share: float, order: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """Mark the first `share` of each class in `order`: one example or more, but never a whole class."""
    if not share:
        return np.zeros(len(labels), bool)
    labels = labels if labels.ndim == 1 else np.zeros(len(labels), int)
    if groups is not None:
        _, firsts, groups = np.unique(groups, return_index=True, return_inverse=True)
        held = held_out(labels[firsts], share, groups[order[np.isin(order, firsts)]])
        held[groups[~np.isin(labels, labels[~held[groups]])]] = False  # Equal inputs may have different labels.
        return held[groups]
    counts, by_class = np.bincount(labels), order[np.argsort(labels[order], kind="stable")]
    rank = np.empty(len(labels), int)
    rank[by_class] = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    return rank < np.minimum(np.maximum(np.round(share * counts), 1), counts - 1)[labels]
