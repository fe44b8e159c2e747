"""Keeping XLA from repeating a computation inside each of its consumers, which it does also past a barrier."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def unfused(compute: Callable[[], Any], word: jax.Array) -> Any:
    """XLA cannot fuse across a conditional, nor tell that this one on any traced 32-bit `word` is always true."""
    always = (jax.lax.bitcast_convert_type(word, jnp.uint32) | 1) > 0
    return jax.lax.cond(always, compute, lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(compute)))
