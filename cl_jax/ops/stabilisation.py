"""Quadratic penalties that hold important weights in place: EWC, SI and MAS."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import optax

from cl_jax.ops.squared_gradients import squared_gradients
from cl_jax.ops.trees import Params, Scalar


def ewc_penalty(params: Params, anchor: Params, fisher: Params, strength: Scalar) -> jax.Array:
    """Return the penalty of Elastic Weight Consolidation, `strength / 2 * sum F (theta - anchor)^2` (eq. 3.5).

    Args:
        params: the parameters theta, as any pytree.
        anchor: the parameters that the penalty pulls towards, like `params`.
        fisher: the Fisher diagonal F, like `params`.
        strength: lambda, the weight of the penalty.

    Returns:
        A scalar.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> float(ops.ewc_penalty(jnp.array(3.0), anchor=jnp.array(1.0), fisher=jnp.array(0.5), strength=10.0))
        10.0
    """
    chex.assert_trees_all_equal_shapes(params, anchor, fisher)
    return strength / 2 * optax.tree.sum(jax.tree.map(lambda p, a, f: f * (p - a) ** 2, params, anchor, fisher))


def ewc_merge(fisher: Params, anchor: Params, new_fisher: Params, params: Params) -> tuple[Params, Params]:
    """Merge two quadratic penalties into one that equals their sum, up to a constant.

    Its Fisher is `F + F'`, and its anchor is `(F a + F' a') / (F + F')`. Memory therefore need not grow with the tasks.

    Args:
        fisher: the earlier tasks' Fisher diagonal F, as any pytree.
        anchor: their anchor a, like `fisher`.
        new_fisher: the new task's Fisher diagonal F', like `fisher`.
        params: the parameters a' at the end of the new task, like `fisher`.

    Returns:
        The merged Fisher and anchor.

    Examples:
        >>> from cl_jax import ops
        >>> [float(value) for value in ops.ewc_merge(fisher=3.0, anchor=1.0, new_fisher=1.0, params=5.0)]
        [4.0, 2.0]
    """
    total = jax.tree.map(jnp.add, fisher, new_fisher)

    def weighted_anchor(old: jax.Array, both: jax.Array, a: jax.Array, p: jax.Array) -> jax.Array:
        return p + old / jnp.where(both > 0, both, 1) * (a - p)

    return total, jax.tree.map(weighted_anchor, fisher, total, anchor, params)


def si_accumulate(path_integral: Params, task_grads: Params, update: Params) -> Params:
    """Add one step to the path integral of Synaptic Intelligence: `omega - gradient * update` (eq. 3.38).

    Args:
        path_integral: omega, as any pytree.
        task_grads: the gradients of the task's loss without the penalty, in that structure.
        update: what the parameters changed by.

    Returns:
        The new omega.

    Examples:
        >>> from cl_jax import ops
        >>> ops.si_accumulate({"w": 1.0}, task_grads={"w": 2.0}, update={"w": -0.25})
        {'w': 1.5}
    """
    return jax.tree.map(lambda w, g, u: w - g * u, path_integral, task_grads, update)


def si_importance(path_integral: Params, displacement: Params, damping: Scalar) -> Params:
    """Return one task's contribution to the importance Omega (eq. 3.39).

    It is `max(omega, 0) / (displacement^2 + damping)`. Negative integrals are clipped, because they would reward moving
    away from the anchor.

    Args:
        path_integral: omega, as any pytree.
        displacement: what the parameters changed by in the task.
        damping: xi, which bounds the importance of a weight that has hardly moved.

    Returns:
        A pytree like `path_integral`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> ops.si_importance(jnp.array([10.0, -1.0]), displacement=jnp.array([2.0, 2.0]), damping=1.0).tolist()
        [2.0, 0.0]
    """
    return jax.tree.map(lambda w, d: jnp.maximum(w, 0) / (d**2 + damping), path_integral, displacement)


def si_penalty(params: Params, anchor: Params, importance: Params, strength: Scalar) -> jax.Array:
    """Return the penalty of Synaptic Intelligence, `strength * sum Omega (theta - anchor)^2` (eq. 3.40).

    Args:
        params: the parameters theta, as any pytree.
        anchor: the parameters that the penalty pulls towards, like `params`.
        importance: Omega, like `params`.
        strength: c, the weight of the penalty.

    Returns:
        A scalar.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> float(ops.si_penalty(jnp.array(3.0), anchor=jnp.array(1.0), importance=jnp.array(0.5), strength=10.0))
        20.0
    """
    return ewc_penalty(params, anchor, importance, 2 * strength)


def mas_importance(
    apply_fn: Callable[[Params, Params], jax.Array], params: Params, inputs: Params, weights: jax.Array | None = None
) -> Params:
    """Return each weight's importance as the mean over examples of `|d |f(x)|^2 / d params|` (Aljundi et al., 2018).

    Args:
        apply_fn: the function f from `(params, batch)` to outputs `[examples, outputs]`.
        params: the parameters, as any pytree.
        inputs: one batch of inputs.
        weights: each example's weight in the mean.

    Returns:
        A tree like `params`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> kernel, inputs = jnp.array([[3.0]]), jnp.array([[2.0]])  # The derivative of (w x)^2 is 2 w x^2.
        >>> ops.mas_importance(lambda w, x: x @ w, kernel, inputs).tolist()
        [[24.0]]
    """
    outputs, total = squared_gradients(apply_fn, params, inputs, jnp.abs)
    weights = jnp.ones(len(outputs)) if weights is None else weights
    return total(2 * outputs, weights / weights.sum())


def implicit_step(params: Params, anchor: Params, stiffness: Params, rate: Scalar) -> Params:
    """Take an implicit gradient step on `stiffness / 2 * (theta - anchor)^2`, which is stable at any stiffness.

    It is `(theta + rate k anchor) / (1 + rate k)`, arranged so that a stiffness of 0 changes no bit.

    Args:
        params: the parameters theta, as any pytree.
        anchor: the parameters that the penalty pulls towards, like `params`.
        stiffness: the curvature k, like `params`.
        rate: the learning rate.

    Returns:
        The new parameters.

    Examples:
        >>> from cl_jax import ops
        >>> ops.implicit_step({"w": 5.0}, anchor={"w": 1.0}, stiffness={"w": 6.0}, rate=0.5)
        {'w': 2.0}
    """
    return jax.tree.map(lambda p, a, k: p - (1 - 1 / (1 + rate * k)) * (p - a), params, anchor, stiffness)
