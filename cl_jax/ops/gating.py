"""Activations that depend on the task: XdA and XdG."""

from collections.abc import Sequence
from typing import Literal

import chex
import jax
import jax.numpy as jnp
import optax

from cl_jax.ops.trees import Params, Scalar

Metric = Literal["abs", "cos", "mse"]


def layer_norm(z: jax.Array, eps: float = 1e-5) -> jax.Array:
    """`(z - mean) / sqrt(variance + eps)` over all of an example's axes, without parameters (section 5.6).

    Args:
        z: `[examples, ...]`.
        eps: added to the variance.

    Returns:
        An array like `z`.
    """
    axes = tuple(range(1, z.ndim))
    centred = z - z.mean(axes, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + eps)


def xda(h: Params, phi: Params) -> Params:
    """`h * (h >= phi)`: forwards the activations that reach their threshold (eq. 5.1, 5.2).

    Args:
        h: normalised activations `[examples, ...]`, or a pytree of them.
        phi: thresholds that broadcast against them. They get no gradient.

    Returns:
        An array or pytree like `h`.
    """
    return jax.tree.map(lambda value, threshold: jnp.where(value >= threshold, value, 0), h, phi)


def shifted_relu(h: jax.Array, phi: jax.Array) -> jax.Array:
    """`max(h - phi, 0)`, the thesis's first form of the gate (section 5.3).

    Args:
        h: normalised activations `[examples, ...]`.
        phi: thresholds that broadcast against them. They get no gradient.

    Returns:
        An array like `h`.
    """
    return jax.nn.relu(h - jax.lax.stop_gradient(phi))


def xda_penalty(
    phis: Sequence[Params], mus: Sequence[Params], scales: Sequence[Scalar], gamma: Scalar, *, pooled: bool = False
) -> jax.Array:
    """`sum over layers of gamma / (scale * sum |phi - mu| + gamma)`, which falls as phi leaves mu (eq. 5.6).

    Args:
        phis: each layer's thresholds.
        mus: each layer's mean activations, in the same shapes. They get no gradient.
        scales: each layer's weight.
        gamma: the distance at which a layer's term halves.
        pooled: takes one reciprocal of the layers' summed distances, as the author's code does.

    Returns:
        A scalar.
    """

    def distance(phi: jax.Array, mu: jax.Array) -> jax.Array:
        chex.assert_equal_shape([phi, mu])
        gap = phi - jax.lax.stop_gradient(mu)
        return gap * jnp.sign(gap)  # jnp.abs has slope 1 at 0, where every task starts

    distances = jnp.stack(
        [
            scale * optax.tree.sum(jax.tree.map(distance, phi, mu))
            for phi, mu, scale in zip(phis, mus, scales, strict=True)
        ]
    )
    return jnp.sum(gamma / ((distances.sum() if pooled else distances) + gamma))


def context_scores(h: jax.Array, mus: jax.Array, metric: Metric) -> jax.Array:
    """Nearness to each task's mean: `-mean |h - mu|` (eq. 5.11), the cosine (5.12), or `-mean (h - mu)^2`.

    Distances are means over units, so that layers can be compared.

    Args:
        h: `[examples, ...]`.
        mus: `[tasks, ...]`.
        metric: `"abs"`, `"cos"` or `"mse"`.

    Returns:
        `[examples, tasks]`; higher is nearer.
    """
    h, mus = h.reshape(h.shape[0], -1), mus.reshape(len(mus), -1)
    if metric == "abs":
        return -jax.lax.map(lambda mu: jnp.abs(h - mu).mean(-1), mus).T
    products = jnp.matmul(h, mus.T, precision="highest")  # the tasks' scores differ only in their later digits
    h_squares, mu_squares = jnp.sum(h**2, -1)[:, None], jnp.sum(mus**2, -1)
    if metric == "cos":
        return products * jax.lax.rsqrt(h_squares * mu_squares + 1e-12)
    if metric == "mse":
        return -(h_squares - 2 * products + mu_squares) / h.shape[1]
    raise ValueError(f"metric must be 'abs', 'cos' or 'mse', not {metric!r}")


def xdg_gate(key: jax.Array, units: int, share: Scalar) -> jax.Array:
    """A random gate that silences `round(share * units)` units, but never all (Masse et al., 2018).

    Args:
        key: draws the units.
        units: the layer's width.
        share: from 0 to 1.

    Returns:
        `[units]` of 0 and 1.
    """
    silenced = jnp.minimum(jnp.round(share * units), units - 1)
    return (jax.random.permutation(key, units) >= silenced).astype(jnp.float32)
