"""This module keeps XLA from repeating a computation inside each of its consumers, which a barrier does not prevent."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def unfused(compute: Callable[[], Any], word: jax.Array) -> Any:
    """Return `compute()` from inside a conditional, across which XLA cannot fuse.

    The condition is always true, but XLA cannot tell that, because it depends on a traced 32-bit `word`.
    """
    always = (jax.lax.bitcast_convert_type(word, jnp.uint32) | 1) > 0
    return jax.lax.cond(always, compute, lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(compute)))
