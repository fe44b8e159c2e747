"""From a pytree to the named arrays of a checkpoint, and back."""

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


def overlay(fresh: Any, stored: Arrays, fixed: tuple[str, ...] = ()) -> Any:
    """A fresh tree with the stored values in place. Room for tasks added since then keeps its fresh values.

    Under the `fixed` names nothing may have grown, or be left over.
    """

    def differs(name: str) -> InputError:
        return InputError(f"the checkpoint was made with another model, optimiser or method: {name} differs")

    def fill(name: str, leaf: Any) -> Any:
        if not leaf.size:
            return leaf
        old = stored.get(name)
        if old is not None and is_key(leaf):
            return jax.random.wrap_key_data(jnp.asarray(old), impl=jax.random.key_impl(leaf))
        if old is None or old.ndim != leaf.ndim or any(np.greater(old.shape, leaf.shape)):
            raise differs(name)
        if old.shape == leaf.shape:
            return old
        if name.startswith(fixed) or isinstance(leaf, jax.ShapeDtypeStruct):
            raise differs(name)
        grown = np.array(leaf)
        grown[tuple(map(slice, old.shape))] = old
        return grown

    leaves = list(_named_leaves(fresh))
    names = {name for name, _ in leaves}
    if left_over := [name for name in stored if name.startswith(fixed) and name not in names]:
        raise differs(left_over[0])
    return jax.tree.unflatten(jax.tree.structure(fresh), [fill(*leaf) for leaf in leaves])


def is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _named_leaves(tree: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Our classes declare their names with `stored_as`; others have those of their fields or keys."""
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    for position, (keys, child) in enumerate(children):
        if not keys:
            yield "/".join(path), child
        else:
            name = tree._stored[position] if hasattr(tree, "_stored") else jax.tree_util.keystr(keys, simple=True)
            yield from _named_leaves(child, (*path, name))
