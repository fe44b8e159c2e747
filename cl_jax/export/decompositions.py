"""Primitives that no ONNX operator matches, written in JAX with simpler ones. Each takes the primitive's arguments."""

import itertools
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun


def _select(index: jax.Array, *cases: jax.Array) -> jax.Array:
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = jnp.where(index >= number, case, chosen)
    return chosen


def _cond(index: jax.Array, *operands: jax.Array, branches: Any, **_: Any) -> list[jax.Array]:
    """Compute every branch, and keep the chosen one's results."""
    results = [jaxpr_as_fun(branch)(*operands) for branch in branches]
    return [_select(index, *cases) for cases in zip(*results, strict=True)]


def _atan2(y: jax.Array, x: jax.Array) -> jax.Array:
    angle = jnp.arctan(jnp.where(y == 0, 0, y / x))
    return jnp.where(x < 0, angle + jnp.where(y < 0, -np.pi, np.pi), angle)


def _cumulative(combine: Callable[..., jax.Array], x: jax.Array, axis: int, reverse: bool) -> jax.Array:
    return lax.associative_scan(combine, x, reverse, axis)


def _padded(x: jax.Array, value: Any, padding: Any, dilation: Any) -> jax.Array:
    sides = [(*edges, step - 1) for edges, step in zip(padding, dilation, strict=True)]
    return lax.pad(x, np.array(value, x.dtype), sides)


def _window(combine: Callable[..., jax.Array], x: jax.Array, **options: Any) -> jax.Array:
    """Pool with one strided slice for each place in the window."""
    limits: Any = jnp.iinfo(x.dtype) if jnp.issubdtype(x.dtype, jnp.integer) else None
    lowest, highest = (limits.min, limits.max) if limits else (-np.inf, np.inf)
    neutral = {lax.add: 0, lax.max: lowest, lax.min: highest}[combine]
    x = _padded(x, neutral, options["padding"], options["base_dilation"])
    window, steps = np.array(options["window_dimensions"]), np.array(options["window_dilation"])
    spans = x.shape - (window - 1) * steps
    corners = (steps * place for place in itertools.product(*map(range, window)))
    return reduce(combine, (lax.slice(x, c.tolist(), (c + spans).tolist(), options["window_strides"]) for c in corners))


def _convolution(x: jax.Array, kernel: jax.Array, **options: Any) -> jax.Array:
    """Dilate and pad the input first, which turns a transposed convolution into a plain one."""
    axes, padding, dilation = options["dimension_numbers"].lhs_spec[2:], [(0, 0)] * x.ndim, [1] * x.ndim
    for axis, edges, step in zip(axes, options["padding"], options["lhs_dilation"], strict=True):
        padding[axis], dilation[axis] = edges, step
    plain = {"padding": ((0, 0),) * len(axes), "lhs_dilation": (1,) * len(axes)}
    return lax.conv_general_dilated_p.bind(_padded(x, 0, padding, dilation), kernel, **options | plain)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "atan2": _atan2,
    "cbrt": lambda x, **_: jnp.sign(x) * jnp.abs(x) ** (1 / 3),
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "cond": _cond,
    "conv_general_dilated": _convolution,
    "cumlogsumexp": partial(_cumulative, jnp.logaddexp),
    "cummax": partial(_cumulative, lax.max),
    "cummin": partial(_cumulative, lax.min),
    "cumprod": partial(_cumulative, lax.mul),
    "erfc": lambda x, **_: 1 - lax.erf(x),
    "exp2": lambda x, **_: 2**x,
    # The next two round once, since exp(x) or 1 + x in 16 bits would lose a small x.
    "expm1": lambda x, **_: (jnp.exp(x.astype(jnp.float32)) - 1).astype(x.dtype),
    "log1p": lambda x, **_: jnp.log(1 + x.astype(jnp.float32)).astype(x.dtype),
    "is_finite": lambda x: jnp.abs(x) < np.inf,
    "ne": lambda x, y: ~(x == y),
    "reduce_window_max": partial(_window, lax.max),
    "reduce_window_min": partial(_window, lax.min),
    "reduce_window_sum": partial(_window, lax.add),
    "round": lambda x, **_: jnp.sign(x) * jnp.floor(jnp.abs(x) + 0.5),  # Halves round away from zero.
    "select_n": _select,
    "square": lambda x, **_: x * x,
    "unstack": lambda x, axis: [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])],
}
