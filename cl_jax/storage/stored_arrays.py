"""Turning a pytree into the named arrays of a checkpoint, and back."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.errors import InputError

Arrays = dict[str, np.ndarray]
BODY = "run/learner/shared/body/"


def named_arrays(tree: Any) -> Arrays:
    """Empty leaves are left out, because Orbax rejects them."""
    return {name: np.asarray(jax.random.key_data(x) if is_key(x) else x) for name, x in _named_leaves(tree) if x.size}


def restored(template: Any, stored: Arrays) -> Any:
    """Return a tree like the template with the stored values. The model's body may leave no stored array over.

    A later task may have more classes, and so wider heads. Where the template holds values and not only shapes, a
    smaller stored array therefore goes into its leading corner.
    """

    def differs(name: str) -> InputError:
        return InputError(f"the checkpoint was made with another model, optimiser or method: {name} differs")

    def fill(name: str, leaf: Any) -> Any:
        if not leaf.size:
            return np.zeros(leaf.shape, leaf.dtype)
        old = stored.get(name)
        if old is not None and is_key(leaf):
            return jax.random.wrap_key_data(jnp.asarray(old), dtype=leaf.dtype)
        if old is None or old.ndim != leaf.ndim or any(np.greater(old.shape, leaf.shape)):
            raise differs(name)
        if old.shape == leaf.shape:
            return old
        if isinstance(leaf, jax.ShapeDtypeStruct):
            raise differs(name)
        grown = np.array(leaf)
        grown[tuple(map(slice, old.shape))] = old
        return grown

    leaves = list(_named_leaves(template))
    names = {name for name, _ in leaves}
    has_body = any(name.startswith(BODY) for name in names)
    if has_body and (left_over := [name for name in stored if name.startswith(BODY) and name not in names]):
        raise differs(left_over[0])
    return jax.tree.unflatten(jax.tree.structure(template), [fill(*leaf) for leaf in leaves])


def is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _named_leaves(tree: Any) -> Iterator[tuple[str, Any]]:
    """The names are those of the fields and keys, so renaming a field of a state needs a migration."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        yield jax.tree_util.keystr(path, simple=True, separator="/"), leaf
