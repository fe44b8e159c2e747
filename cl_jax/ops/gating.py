"""Activations that depend on the task: XdA, XdG and sparse XdA."""

from collections.abc import Sequence
from typing import Literal

import chex
import jax
import jax.numpy as jnp
import optax

from cl_jax.ops.trees import Params, Scalar

Metric = Literal["abs", "cos", "mse"]


def has_steps(ndim: int, per_step: bool) -> bool:
    """Return whether axis 1 of a batch with so many axes holds time steps that must be kept apart.

    Two axes are vectors and four are images. Three are sequences of vectors, and five are sequences of images.
    """
    return per_step and ndim not in (1, 2, 4)


def normalised_axes(ndim: int, per_step: bool) -> tuple[int, ...]:
    """Return the axes of one step of a sequence, or else those of one example."""
    first = 2 if has_steps(ndim, per_step) else 1
    return tuple(range(first, ndim))


def threshold_shape(example_shape: tuple[int, ...], per_step: bool) -> tuple[int, ...]:
    """Return the shape of a task's thresholds. All steps of a sequence share theirs, so it may have any length."""
    if has_steps(1 + len(example_shape), per_step):
        return (1, *example_shape[1:])
    return example_shape


def mean_over_steps(h: jax.Array, per_step: bool) -> jax.Array:
    """Return each example's activations in the shape of the thresholds."""
    return h.mean(axis=1, keepdims=True) if has_steps(h.ndim, per_step) else h


def along_units(values: jax.Array, z: jax.Array) -> jax.Array:
    """Reshape `[units]` or `[examples, units]` so that it broadcasts against `z`, `[examples, ..., units]`."""
    inner_axes = [1] * (z.ndim - 2)
    return values.reshape(-1, *inner_axes, z.shape[-1])


def layer_norm(z: jax.Array, eps: float = 1e-5, *, per_step: bool = True) -> jax.Array:
    """Return `(z - mean) / sqrt(variance + eps)`, without parameters (section 5.6).

    A vector or an image is normalised over all of its axes. Each step of a sequence is normalised alone, so that it
    cannot see a later one.

    Args:
        z: the pre-activations. They are vectors `[examples, units]`, images `[examples, height, width, channels]`, or
            sequences of either, with the steps on axis 1.
        eps: a constant added to the variance.
        per_step: if false, a sequence is normalised as a whole, like an image.

    Returns:
        An array like `z`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> [round(h, 3) for h in ops.layer_norm(jnp.array([[2.0, 6.0]]))[0].tolist()]
        [-1.0, 1.0]
    """
    axes = normalised_axes(z.ndim, per_step)
    centred = z - z.mean(axes, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + eps)


def xda(h: Params, phi: Params) -> Params:
    """Forward the activations that reach their threshold: `h * (h >= phi)` (eq. 5.1, 5.2).

    Args:
        h: normalised activations `[examples, ...]`, or a pytree of them.
        phi: thresholds that broadcast against them. They get no gradient.

    Returns:
        An array or pytree like `h`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> ops.xda(jnp.array([[-0.5, 0.5, 2.0]]), jnp.array([-1.0, 1.0, 1.0])).tolist()
        [[-0.5, 0.0, 2.0]]
    """
    return jax.tree.map(lambda value, threshold: jnp.where(value >= threshold, value, 0), h, phi)


def shifted_relu(h: jax.Array, phi: jax.Array) -> jax.Array:
    """Return `max(h - phi, 0)`, the thesis's first form of the gate (section 5.3).

    Args:
        h: normalised activations `[examples, ...]`.
        phi: thresholds that broadcast against them. They get no gradient.

    Returns:
        An array like `h`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> ops.shifted_relu(jnp.array([[-0.5, 0.5, 2.0]]), jnp.array([-1.0, 1.0, 1.0])).tolist()
        [[0.5, 0.0, 1.0]]
    """
    return jax.nn.relu(h - jax.lax.stop_gradient(phi))


def xda_penalty(
    phis: Sequence[Params], mus: Sequence[Params], scales: Sequence[Scalar], gamma: Scalar, *, pooled: bool = False
) -> jax.Array:
    """Return the penalty that pushes XdA's thresholds away from the mean activations (eq. 5.6).

    It is `sum over layers of gamma / (scale * sum |phi - mu| + gamma)`.

    Args:
        phis: each layer's thresholds.
        mus: each layer's mean activations, in the same shapes. They get no gradient.
        scales: each layer's weight.
        gamma: the distance at which a layer's term halves.
        pooled: whether to take one reciprocal of the layers' summed distances, as the author's code does.

    Returns:
        A scalar.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> float(ops.xda_penalty([jnp.array([1.0, -2.0])], [jnp.zeros(2)], scales=[1.0], gamma=1.0))
        0.25
    """

    def distance(phi: jax.Array, mu: jax.Array) -> jax.Array:
        chex.assert_equal_shape([phi, mu])
        gap = phi - jax.lax.stop_gradient(mu)
        return gap * jnp.sign(gap)  # `jnp.abs` has a slope of 1 at 0, where every task starts.

    layer_distances = []
    for phi, mu, scale in zip(phis, mus, scales, strict=True):
        layer_distances.append(scale * optax.tree.sum(jax.tree.map(distance, phi, mu)))
    distances = jnp.stack(layer_distances)
    if pooled:
        distances = distances.sum()
    return jnp.sum(gamma / (distances + gamma))


def context_scores(h: jax.Array, mus: jax.Array, metric: Metric) -> jax.Array:
    """Score how near each example's activations are to each task's mean.

    The score is `-mean |h - mu|` (eq. 5.11), the cosine (eq. 5.12), or `-mean (h - mu)^2`. Distances are means over
    units, so that layers can be compared.

    Args:
        h: normalised activations, `[examples, ...]`.
        mus: each task's mean activations, `[tasks, ...]`.
        metric: `"abs"`, `"cos"` or `"mse"`.

    Returns:
        The scores, `[examples, tasks]`. A higher one is nearer.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> ops.context_scores(jnp.array([[1.0, 1.0]]), jnp.array([[1.0, 2.0], [4.0, 4.0]]), "abs").tolist()
        [[-0.5, -3.0]]
    """
    h = h.reshape(h.shape[0], -1)
    mus = mus.reshape(len(mus), -1)
    if metric == "abs":
        return -jax.lax.map(lambda mu: jnp.abs(h - mu).mean(-1), mus).T
    products = jnp.matmul(h, mus.T, precision="highest")  # The tasks' scores differ only in their later digits.
    h_squares = jnp.sum(h**2, -1)[:, None]
    mu_squares = jnp.sum(mus**2, -1)
    if metric == "cos":
        return products * jax.lax.rsqrt(h_squares * mu_squares + 1e-12)
    if metric == "mse":
        return -(h_squares - 2 * products + mu_squares) / h.shape[1]
    raise ValueError(f"metric must be 'abs', 'cos' or 'mse', not {metric!r}")


def xdg_gate(key: jax.Array, units: int, share: Scalar) -> jax.Array:
    """Draw a gate that silences `round(share * units)` random units, but never all (Masse et al., 2018).

    Args:
        key: the random key that chooses the units.
        units: the layer's width.
        share: the share to silence, from 0 to 1.

    Returns:
        The gate, `[units]`, with 0 at the silenced units and 1 elsewhere.

    Examples:
        >>> import jax
        >>> from cl_jax import ops
        >>> int(ops.xdg_gate(jax.random.key(0), units=10, share=0.8).sum())
        2
    """
    silenced = jnp.minimum(jnp.round(share * units), units - 1)
    return (jax.random.permutation(key, units) >= silenced).astype(jnp.float32)


def sparse_xda(
    z: jax.Array, is_open: jax.Array, gain: jax.Array, bias: jax.Array, eps: float = 1e-5, *, per_step: bool = True
) -> jax.Array:
    """Normalise the open units alone, and silence the others.

    An open unit gives `max(gain * h + bias, 0)`, where h is the layer norm over the open units.

    Args:
        z: the pre-activations, `[examples, ..., units]`.
        is_open: 1 at the open units and 0 elsewhere, `[units]` or `[examples, units]`.
        gain: each unit's gain, like `is_open`.
        bias: each unit's bias, like `is_open`.
        eps: a constant added to the variance.
        per_step: whether each step of a sequence is normalised alone, as in `layer_norm`.

    Returns:
        An array like `z`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> z = jnp.array([[2.0, 6.0, 100.0]])
        >>> is_open = jnp.array([1.0, 1.0, 0.0])
        >>> [round(h, 3) for h in ops.sparse_xda(z, is_open, gain=jnp.ones(3), bias=jnp.zeros(3))[0].tolist()]
        [0.0, 1.0, 0.0]
    """
    is_open = along_units(is_open, z)
    gain = along_units(gain, z)
    bias = along_units(bias, z)
    axes = normalised_axes(z.ndim, per_step)
    open_share = is_open.mean(axes, keepdims=True)
    mean = (is_open * z).mean(axes, keepdims=True) / open_share
    centred = is_open * (z - mean)
    variance = jnp.square(centred).mean(axes, keepdims=True) / open_share
    h = centred * jax.lax.rsqrt(variance + eps)
    return is_open * jax.nn.relu(gain * h + bias)


def least_used(key: jax.Array, uses: jax.Array, count: int, appeal: Scalar = 0.0) -> jax.Array:
    """Choose the units with the lowest `uses - appeal`, and break ties at random.

    Args:
        key: the random key that breaks ties.
        uses: how many contexts have opened each unit, `[units]`.
        count: how many units to choose.
        appeal: a bonus that is subtracted from each unit's uses, `[units]`.

    Returns:
        The indices of the units in rising order, `[count]`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from cl_jax import ops
        >>> ops.least_used(jax.random.key(0), uses=jnp.array([2, 0, 3, 1]), count=2).tolist()
        [1, 3]
    """
    shuffled = jax.random.permutation(key, len(uses))
    ranking = jnp.argsort((uses - appeal)[shuffled], stable=True)
    return jnp.sort(shuffled[ranking[:count]])


def opened_count(width: int, share: float) -> int:
    """Return how many units a context opens. It is at least 4, because layer norm leaves little of fewer."""
    return min(width, max(4, round(share * width)))
