"""Turning a pytree into the named arrays of a checkpoint, and back."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.errors import InputError

Arrays = dict[str, np.ndarray]
BODY = "run/learner/shared/body/"


class Checkpoint(NamedTuple):
    """Named arrays and a JSON record. The record's `serves` marks the end of a task, whose model may predict."""

    arrays: Arrays
    record: dict[str, Any]


def named_arrays(tree: Any) -> Arrays:
    """Return a tree's arrays by their paths. Empty ones are left out, because Orbax rejects them."""
    arrays = {}
    for name, leaf in _named_leaves(tree):
        if leaf.size:
            arrays[name] = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
    return arrays


def restored(template: Any, stored: Arrays) -> Any:
    """Return a tree like the template with the stored values. The model's body may leave no stored array over.

    A later task may have more classes, and so wider heads. Where the template holds values and not only shapes, a
    smaller stored array therefore goes into its leading corner.
    """
    leaves = _named_leaves(template)
    body_names = {name for name, _ in leaves if name.startswith(BODY)}
    if body_names:
        for name in stored:
            if name.startswith(BODY) and name not in body_names:
                raise _mismatch(name)
    values = [_restored_leaf(name, leaf, stored.get(name)) for name, leaf in leaves]
    return jax.tree.unflatten(jax.tree.structure(template), values)


def is_key(leaf: Any) -> bool:
    """Return whether an array holds random keys, which are stored as their words."""
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _restored_leaf(name: str, template: Any, stored: np.ndarray | None) -> Any:
    if not template.size:
        return np.zeros(template.shape, template.dtype)
    if stored is None:
        raise _mismatch(name)
    if is_key(template):
        return jax.random.wrap_key_data(jnp.asarray(stored), dtype=template.dtype)
    if stored.shape == template.shape:
        return stored
    fits_inside = stored.ndim == template.ndim and all(np.less_equal(stored.shape, template.shape))
    if not fits_inside or isinstance(template, jax.ShapeDtypeStruct):
        raise _mismatch(name)
    corner = tuple(slice(length) for length in stored.shape)
    grown = np.array(template)
    grown[corner] = stored
    return grown


def _mismatch(name: str) -> InputError:
    return InputError(f"the checkpoint was made with another model, optimiser or method: {name} differs")


def _named_leaves(tree: Any) -> list[tuple[str, Any]]:
    """Name each leaf by the fields and keys that lead to it. Renaming a field of a state thus needs a migration."""
    leaves = jax.tree.leaves_with_path(tree)
    return [(jax.tree_util.keystr(path, simple=True, separator="/"), leaf) for path, leaf in leaves]
