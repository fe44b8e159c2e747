"""Checking what a caller gives to a trainer's functions, and bringing it into the form that a step takes."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from cl_jax.core.objectives import LANGUAGE, checked_targets, masked_tokens
from cl_jax.core.values import Batch, Problem
from cl_jax.errors import InputError
from cl_jax.training.state import is_known


def as_batch(given: Any, task: Any, problem: Problem) -> Batch:
    """Return a caller's batch as a checked `Batch`. It belongs to the current `task`, unless it brings its own."""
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
    if problem.per_position and problem.objective == LANGUAGE:
        given = (inputs, *jax.tree.map(as_sequences, list(given[1:])))
    targets = checked_targets(problem.objective, problem.target_width, given[1], count)
    if len(given) == 2:
        weights = jnp.ones(count)
    elif problem.objective == LANGUAGE and jnp.ndim(given[2]) == 2:
        # The third part is a mask of the scored tokens, and not a weight for each example.
        targets = masked_tokens(targets, given[2])
        weights = jnp.ones(count)
    else:
        weights = jnp.asarray(given[2], jnp.float32).reshape(count)
    return Batch(inputs, targets, jnp.asarray(task), weights)


def as_sequences(labels: Any) -> Any:
    """Return the labels or the mask of each example's positions in one row. Each example's weight stays as it is."""
    return labels.reshape(len(labels), -1) if jnp.ndim(labels) > 2 else labels


def repeatable(batches: Iterable[Any] | None) -> Iterable[Any]:
    """Return batches over which a method can make several passes. An iterator is therefore held in memory."""
    if batches is None:
        return ()
    return list(batches) if isinstance(batches, Iterator) else batches


def output_mask(classes: Any, outputs: int) -> jax.Array:
    """Return `[outputs]`, true at the indices in `classes`."""
    indices = jnp.asarray([*classes])
    are_in_range = not is_known(indices) or ((indices >= 0) & (indices < outputs)).all()
    if indices.dtype.kind not in "iu" or not are_in_range:
        raise InputError(f"classes must be whole numbers from 0 to {outputs - 1}, not {classes}")
    return jnp.zeros(outputs, bool).at[indices].set(True)


def with_automatic_axes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that it takes arrays on a mesh with explicit axes, such as those of `jax.make_mesh`.

    On such a mesh every sum must name its sharding. So the function sees the same devices with automatic axes, and its
    results are replicated.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        leaves, structure = jax.tree.flatten((arguments, options), lambda node: isinstance(node, Iterator))
        arrays = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
        explicit = {place: array for place, array in arrays.items() if jax.typeof(array).sharding.mesh.explicit_axes}
        if not explicit:
            return function(*arguments, **options)

        def call_with(replacements: dict[int, jax.Array]) -> Any:
            replaced = [replacements.get(place, leaf) for place, leaf in enumerate(leaves)]
            arguments, options = jax.tree.unflatten(structure, replaced)
            return function(*arguments, **options)

        first: Any = next(iter(explicit.values()))
        if all(is_known(array) for array in arrays.values()):
            return _call_on_automatic_mesh(call_with, explicit, first.sharding.mesh)
        with jax.sharding.use_abstract_mesh(jax.typeof(first).sharding.mesh):
            return jax.sharding.auto_axes(call_with, out_sharding=jax.P())(arrays)

    return call


def _call_on_automatic_mesh(function: Callable[[Any], Any], arrays: Any, mesh: jax.sharding.Mesh) -> Any:
    """Move arrays that are not traced to the mesh's twin with automatic axes, and move the function's result back."""
    automatic = jax.sharding.Mesh(mesh.devices, mesh.axis_names)
    moved = jax.tree.map(lambda array: jax.device_put(array, array.sharding.update(mesh=automatic)), arrays)
    has_current_mesh = not jax.sharding.get_abstract_mesh().empty
    with jax.set_mesh(automatic) if has_current_mesh else contextlib.nullcontext():
        result = function(moved)
    return jax.device_put(result, jax.NamedSharding(mesh, jax.P()))
