"""EWC and SI as Optax transformations, for your own training loop.

Each wraps an optimiser. Give `update` the gradients of the task loss alone, and the parameters; the wrapper adds the
penalty. Call the matching `consolidate` function when a task ends.

With SGD a stiff penalty diverges once rate times stiffness exceeds 2. Pass `sgd_rate`, the wrapped SGD's learning rate,
to divide each weight's whole gradient by `1 + rate * stiffness`. For plain SGD that is an implicit step, which is
stable at any strength; momentum and accumulation still lead to the optimum of loss plus penalty.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, TypeVar

import jax
import optax

from cl_jax import ops
from cl_jax.ops.trees import Params

__all__ = ["EWCState", "SIState", "consolidate_ewc", "consolidate_si", "ewc", "si"]

Holder = TypeVar("Holder")


class EWCState(NamedTuple):
    inner: optax.OptState
    fisher: Params
    anchor: Params


class SIState(NamedTuple):
    inner: optax.OptState
    path_integral: Params
    importance: Params
    anchor: Params


def ewc(
    optimizer: optax.GradientTransformation, strength: float, *, sgd_rate: float | None = None
) -> optax.GradientTransformationExtraArgs:
    """Adds `strength / 2 * sum F (theta - anchor)^2`."""

    def init(params: Params) -> EWCState:
        return EWCState(optimizer.init(params), optax.tree.zeros_like(params), _copy(params))

    def update(grads: Params, state: Any, params: Params = None, **extra: Any) -> tuple[Params, EWCState]:
        updates, inner = _penalised(
            optimizer, grads, state, params, optax.tree.scale(strength, state.fisher), sgd_rate, extra
        )
        return updates, state._replace(inner=inner)

    return optax.GradientTransformationExtraArgs(init, update)


def consolidate_ewc(state: Holder, params: Params, fisher: Params) -> Holder:
    """Protects a finished task, given its `ops.fisher_diagonal`.

    `state` is an `EWCState`, any Optax state that holds one, or an `nnx.Optimizer`, which is changed in place.
    """

    def consolidate(own: EWCState) -> EWCState:
        new_fisher, weights = (_like(own.anchor, tree) for tree in (fisher, params))
        return EWCState(own.inner, *ops.ewc_merge(own.fisher, own.anchor, new_fisher, weights))

    return _within(state, EWCState, consolidate)


def si(
    optimizer: optax.GradientTransformation, strength: float, *, sgd_rate: float | None = None
) -> optax.GradientTransformationExtraArgs:
    """Adds `strength * sum Omega (theta - anchor)^2`, and measures each weight's importance on the way."""

    def init(params: Params) -> SIState:
        return SIState(
            optimizer.init(params), optax.tree.zeros_like(params), optax.tree.zeros_like(params), _copy(params)
        )

    def update(grads: Params, state: Any, params: Params = None, **extra: Any) -> tuple[Params, SIState]:
        updates, inner = _penalised(
            optimizer, grads, state, params, optax.tree.scale(2 * strength, state.importance), sgd_rate, extra
        )
        return updates, state._replace(
            inner=inner, path_integral=ops.si_accumulate(state.path_integral, grads, updates)
        )

    return optax.GradientTransformationExtraArgs(init, update)


def consolidate_si(state: Holder, params: Params, damping: float = 1e-3) -> Holder:
    """Protects a finished task. `state` is an `SIState`, or holds one as for `consolidate_ewc`."""

    def consolidate(own: SIState) -> SIState:
        weights = _like(own.anchor, params)
        gained = ops.si_importance(own.path_integral, optax.tree.sub(weights, own.anchor), damping)
        return SIState(
            own.inner, optax.tree.zeros_like(weights), optax.tree.add(own.importance, gained), _copy(weights)
        )

    return _within(state, SIState, consolidate)


def _within(state: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if hasattr(state, "opt_state") and hasattr(state, "wrt"):
        state.opt_state = _within(state.opt_state, kind, change)
        return state
    found = []

    def visit(node: Any) -> Any:
        if not isinstance(node, EWCState | SIState):
            return node
        node = node._replace(inner=jax.tree.map(visit, node.inner, is_leaf=_is_ours))
        if not isinstance(node, kind):
            return node
        found.append(node)
        return change(node)

    changed = jax.tree.map(visit, state, is_leaf=_is_ours)
    if not found:
        raise ValueError(f"this optimiser state holds no {kind.__name__}")
    return changed


def _is_ours(node: Any) -> bool:
    return isinstance(node, EWCState | SIState)


def _like(template: Params, tree: Params) -> Params:
    """NNX wraps the same arrays in other kinds of variable inside its optimiser."""
    return jax.tree.unflatten(jax.tree.structure(template), jax.tree.leaves(tree))


def _penalised(
    optimizer: optax.GradientTransformation,
    grads: Params,
    state: EWCState | SIState,
    params: Params,
    stiffness: Params,
    sgd_rate: float | None,
    extra: dict[str, Any],
) -> tuple[Params, optax.OptState]:
    if params is None:
        raise ValueError("the penalty needs the parameters: call update(grads, state, params)")
    total = jax.tree.map(lambda g, k, w, anchor: g + k * (w - anchor), grads, stiffness, params, state.anchor)
    if sgd_rate is not None:  # the weights too, so that a decay term shrinks with the rest of the gradient
        total, params = (jax.tree.map(lambda x, k: x / (1 + sgd_rate * k), tree, stiffness) for tree in (total, params))
    if "value_fn" in extra:  # a line search must see the penalty that the gradient includes

        def penalty(weights: Params) -> jax.Array:
            return ops.ewc_penalty(weights, state.anchor, stiffness, 1.0)

        loss = extra["value_fn"]
        with_penalty = wraps(loss)(lambda weights, **options: loss(weights, **options) + penalty(weights))
        extra = extra | {"value_fn": with_penalty, "value": extra["value"] + penalty(params), "grad": total}
    return optax.with_extra_args_support(optimizer).update(total, state.inner, params, **extra)


def _copy(params: Params) -> Params:
    """A step that donates the parameters would take a shared anchor with them."""
    return jax.tree.map(jax.numpy.array, params)
