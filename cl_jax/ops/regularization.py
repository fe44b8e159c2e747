"""Staying near an earlier network: penalties on weights (EWC, SI and MAS), and on outputs (LwF, LFL and DER++)."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import optax

from cl_jax.ops.fisher import squared_gradients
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
    terms = jax.tree.map(lambda theta, a, f: f * (theta - a) ** 2, params, anchor, fisher)
    return strength / 2 * optax.tree.sum(terms)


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
    total_fisher = jax.tree.map(jnp.add, fisher, new_fisher)

    def weighted_anchor(old_fisher: jax.Array, total: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
        old_share = old_fisher / jnp.where(total > 0, total, 1)
        return new + old_share * (old - new)

    return total_fisher, jax.tree.map(weighted_anchor, fisher, total_fisher, anchor, params)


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
    return jax.tree.map(lambda omega, grad, change: omega - grad * change, path_integral, task_grads, update)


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

    def importance(omega: jax.Array, delta: jax.Array) -> jax.Array:
        return jnp.maximum(omega, 0) / (delta**2 + damping)

    return jax.tree.map(importance, path_integral, displacement)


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
        >>> kernel = jnp.array([[3.0]])  # The derivative of (w x)^2 is 2 w x^2.
        >>> ops.mas_importance(lambda w, x: x @ w, kernel, inputs=jnp.array([[2.0]])).tolist()
        [[24.0]]
    """
    outputs, sum_magnitudes = squared_gradients(apply_fn, params, inputs, jnp.abs)
    weights = jnp.ones(len(outputs)) if weights is None else weights
    return sum_magnitudes(2 * outputs, weights / weights.sum())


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

    def step(theta: jax.Array, target: jax.Array, k: jax.Array) -> jax.Array:
        return theta - (1 - 1 / (1 + rate * k)) * (theta - target)

    return jax.tree.map(step, params, anchor, stiffness)


def distillation_loss(
    logits: jax.Array, old_logits: jax.Array, classes: jax.Array, temperature: Scalar, *, among: jax.Array | None = None
) -> jax.Array:
    """Return the cross-entropy between the softened old and new predictions (eq. 3.10 to 3.12).

    It is `-sum softmax(old_logits / T) * log softmax(logits / T)`, over the last axis.

    Args:
        logits: the new network's logits, `[..., outputs]`.
        old_logits: the old network's logits, in the same shape. They get no gradient.
        classes: a mask of the outputs that take part. If it is all false, the loss is 0.
        temperature: T, which softens both predictions.
        among: a mask of further outputs for the new softmax. Their target is 0.

    Returns:
        Each example's loss, `[...]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> logits = jnp.zeros(2)  # Two uniform predictions have a cross-entropy of log 2.
        >>> round(float(ops.distillation_loss(logits, logits, jnp.array([True, True]), temperature=2.0)), 3)
        0.693
    """
    chex.assert_equal_shape([logits, old_logits])

    def soften(values: jax.Array, mask: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(jnp.where(mask, values / temperature, -1e30))

    targets = jnp.exp(soften(jax.lax.stop_gradient(old_logits), classes))
    predictions = soften(logits, classes if among is None else classes | among)
    return -jnp.sum(jnp.where(classes, targets * predictions, 0), axis=-1)


def feature_distance(features: jax.Array, old_features: jax.Array) -> jax.Array:
    """Return `|features - old_features|^2 / 2`, the loss of Less-Forgetting Learning (eq. 3.8).

    Args:
        features: the new network's features, `[examples, features]`.
        old_features: the old network's features, in the same shape. They get no gradient.

    Returns:
        Each example's distance, `[examples]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> ops.feature_distance(jnp.array([[3.0, 4.0]]), jnp.zeros((1, 2))).tolist()
        [12.5]
    """
    chex.assert_equal_shape([features, old_features])
    return jnp.sum((features - jax.lax.stop_gradient(old_features)) ** 2, axis=-1) / 2


def logit_distance(logits: jax.Array, old_logits: jax.Array, classes: jax.Array) -> jax.Array:
    """Return the mean of `(logits - old_logits)^2` over the chosen outputs (Buzzega et al., 2020).

    Args:
        logits: the network's logits, `[examples, outputs]`.
        old_logits: the stored logits, in the same shape.
        classes: a mask of the outputs that count, in that shape or `[outputs]`.

    Returns:
        Each example's distance, `[examples]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> logits = jnp.array([[1.0, 3.0, 9.0]])
        >>> classes = jnp.array([True, True, False])
        >>> ops.logit_distance(logits, jnp.zeros((1, 3)), classes).tolist()
        [5.0]
    """
    errors = jnp.where(classes, logits - old_logits, 0) ** 2
    return errors.sum(axis=-1) / jnp.maximum(classes.sum(axis=-1), 1)
