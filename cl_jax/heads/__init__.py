"""Closed-form heads: float64 sums over examples, and the classifiers that follow from them.

Each head has one file. Importing them does not import JAX, so a table's commands start quickly.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cl_jax.errors import InputError
from cl_jax.heads.base import FeatureKind, Head
from cl_jax.heads.fecam import FeCAMHead
from cl_jax.heads.ncm import NCMHead
from cl_jax.heads.ranpac import RanPACHead
from cl_jax.heads.ridge import RidgeHead
from cl_jax.heads.slda import SLDAHead

__all__ = ["HEADS", "HEAD_SETTINGS", "FeatureKind", "Head", "new_head", "restored_head"]

HEADS: dict[str, type[Head]] = {head.name: head for head in (RidgeHead, NCMHead, SLDAHead, FeCAMHead, RanPACHead)}
HEAD_SETTINGS = {f"{name}.{key}": setting for name, head in HEADS.items() for key, setting in head.settings.items()}

WIDE_FEATURES = 4096  # So many features need no random ones beside them, so `slda` is their default.
MAX_FEATURES = 30_000


def new_head(
    name: str | None, kind: FeatureKind, width: int, settings: Mapping[str, Any], temperature: float | None = None
) -> Head:
    """Return a head that has learned nothing.

    Args:
        name: one of `HEADS`, or None for the default for these features.
        kind: what the features were made from.
        width: the number of features.
        settings: the values of `HEAD_SETTINGS`.
        temperature: a fixed one, in place of the one that the head would choose.
    """
    if not name:
        name = "slda" if kind != "table" and width >= WIDE_FEATURES else "ridge"
    if name not in HEADS:
        raise InputError(f"unknown head '{name}'; choose one of {', '.join(HEADS)}")
    if width > MAX_FEATURES and name != "ncm":
        raise InputError(f"the examples have {width:,} features; the limit is {MAX_FEATURES:,}. Use a backbone, or ncm")
    values = {key: settings[f"{name}.{key}"] for key in HEADS[name].settings}
    return HEADS[name].create(kind, width, values, temperature)


def restored_head(name: str, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> Head:
    """Return the head that `Head.stored` and `Sums.to_arrays` described."""
    return HEADS[name].restored(facts, arrays)
