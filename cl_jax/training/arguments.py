"""Checking what a caller gives to a trainer's functions, and bringing it into the form that a step takes."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from cl_jax.core.objectives import LANGUAGE, checked_targets, masked_tokens
from cl_jax.core.values import Batch, Problem
from cl_jax.errors import InputError
from cl_jax.training.state import is_known


def as_batch(given: Any, task: Any, problem: Problem) -> Batch:
    """A `Batch` brings its own task. Any other batch belongs to the current `task`."""
    if isinstance(given, Batch):
        checked = _checked((given.inputs, given.labels, given.weight), given.task, problem)
        return checked.replace(axis_name=given.axis_name, token_count=given.token_count)
    if problem.objective.inputs:
        return _checked((problem.objective.inputs(given), given), task, problem)
    return _checked(given, task, problem)


def _checked(given: Any, task: Any, problem: Problem) -> Batch:
    if not isinstance(given, tuple | list) or len(given) not in (2, 3):
        raise InputError(f"a batch is (inputs, targets), not {type(given).__name__}; or give Objective its inputs=")
    inputs = jax.tree.map(jnp.asarray, given[0])
    count = len(jax.tree.leaves(inputs)[0])
    targets = checked_targets(problem.objective, problem.outputs, given[1], count)
    if problem.objective == LANGUAGE and given[2:] and jnp.ndim(given[2]) == 2:
        targets, given = masked_tokens(targets, given[2]), given[:2]
    weights = jnp.asarray(given[2], jnp.float32).reshape(count) if given[2:] else jnp.ones(count)
    return Batch(inputs, targets, jnp.asarray(task), weights)


def repeatable(batches: Iterable[Any] | None) -> Iterable[Any]:
    """An iterator is held in memory, because a method may make several passes."""
    return list(batches) if isinstance(batches, Iterator) else () if batches is None else batches


def output_mask(classes: Any, outputs: int) -> jax.Array:
    """Return `[outputs]`, true at the indices in `classes`."""
    indices = jnp.asarray([*classes])
    inside = not is_known(indices) or ((indices >= 0) & (indices < outputs)).all()
    if indices.dtype.kind not in "iu" or not inside:
        raise InputError(f"classes must be whole numbers from 0 to {outputs - 1}, not {classes}")
    return jnp.zeros(outputs, bool).at[indices].set(True)
