"""Quadratic penalties that hold important weights in place: EWC, SI and MAS."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import optax

from cl_jax.ops.squared_gradients import squared_gradients
from cl_jax.ops.trees import Params, Scalar


def ewc_penalty(params: Params, anchor: Params, fisher: Params, strength: Scalar) -> jax.Array:
    """`strength / 2 * sum F (theta - anchor)^2` (eq. 3.5).

    Args:
        params: theta, any pytree.
        anchor: in that structure.
        fisher: F, in that structure.
        strength: lambda.

    Returns:
        A scalar.
    """
    chex.assert_trees_all_equal_shapes(params, anchor, fisher)
    return strength / 2 * optax.tree.sum(jax.tree.map(lambda p, a, f: f * (p - a) ** 2, params, anchor, fisher))


def ewc_merge(fisher: Params, anchor: Params, new_fisher: Params, params: Params) -> tuple[Params, Params]:
    """The one quadratic that equals the sum of two, up to a constant: `F + F'`, at `(F a + F' a') / (F + F')`.

    Args:
        fisher: F, any pytree.
        anchor: a, in that structure.
        new_fisher: F', in that structure.
        params: a', in that structure.

    Returns:
        The Fisher and the anchor.
    """
    total = jax.tree.map(jnp.add, fisher, new_fisher)

    def weighted_anchor(old: jax.Array, both: jax.Array, a: jax.Array, p: jax.Array) -> jax.Array:
        return p + old / jnp.where(both > 0, both, 1) * (a - p)

    return total, jax.tree.map(weighted_anchor, fisher, total, anchor, params)


def si_accumulate(path_integral: Params, task_grads: Params, update: Params) -> Params:
    """`omega - gradient * update`: one step's share of the path integral (eq. 3.38).

    Args:
        path_integral: omega, any pytree.
        task_grads: in that structure. They must leave out the penalty.
        update: what the parameters changed by.

    Returns:
        The new omega.
    """
    return jax.tree.map(lambda w, g, u: w - g * u, path_integral, task_grads, update)


def si_importance(path_integral: Params, displacement: Params, damping: Scalar) -> Params:
    """`max(omega, 0) / (displacement^2 + damping)`: one task's share of Omega (eq. 3.39).

    Negative integrals are clipped: they would reward moving away from the anchor.

    Args:
        path_integral: omega, any pytree.
        displacement: what the parameters changed by in the task.
        damping: xi.

    Returns:
        A pytree like `path_integral`.
    """
    return jax.tree.map(lambda w, d: jnp.maximum(w, 0) / (d**2 + damping), path_integral, displacement)


def si_penalty(params: Params, anchor: Params, importance: Params, strength: Scalar) -> jax.Array:
    """`strength * sum Omega (theta - anchor)^2` (eq. 3.40).

    Args:
        params: theta, any pytree.
        anchor: in that structure.
        importance: Omega, in that structure.
        strength: c.

    Returns:
        A scalar.
    """
    return ewc_penalty(params, anchor, importance, 2 * strength)


def mas_importance(
    apply_fn: Callable[[Params, Params], jax.Array], params: Params, inputs: Params, weights: jax.Array | None = None
) -> Params:
    """The mean over examples of `|d |f(x)|^2 / d params|` (Aljundi et al., 2018).

    Args:
        apply_fn: f, from `(params, batch)` to outputs `[examples, outputs]`.
        params: any pytree.
        inputs: one batch.
        weights: one per example, for a weighted mean.

    Returns:
        A tree like `params`.
    """
    outputs, total = squared_gradients(apply_fn, params, inputs, jnp.abs)
    weights = jnp.ones(len(outputs)) if weights is None else weights
    return total(2 * outputs, weights / weights.sum())


def implicit_step(params: Params, anchor: Params, stiffness: Params, rate: Scalar) -> Params:
    """An implicit gradient step on `stiffness / 2 * (theta - anchor)^2`, stable at any stiffness.

    It is `(theta + rate k anchor) / (1 + rate k)`, arranged so that a stiffness of 0 changes no bit.

    Args:
        params: theta, any pytree.
        anchor: in that structure.
        stiffness: k, in that structure.
        rate: the learning rate.

    Returns:
        The new parameters.
    """
    return jax.tree.map(lambda p, a, k: p - (1 - 1 / (1 + rate * k)) * (p - a), params, anchor, stiffness)
