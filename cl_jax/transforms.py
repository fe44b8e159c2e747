"""EWC and SI as Optax transformations, for your own training loop.

Each wraps an optimiser, or stands alone anywhere in an `optax.chain` that still carries gradients. Give `update` the
gradients of the task loss alone, and the parameters; the penalty is added. Call the matching `consolidate` function
when a task ends.

With SGD a stiff penalty diverges once rate times stiffness exceeds 2. Pass `sgd_rate`, the wrapped SGD's learning rate,
to divide each weight's whole gradient by `1 + rate * stiffness`. For plain SGD that is an implicit step, which is
stable at any strength; momentum and accumulation still lead to the optimum of loss plus penalty.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple, TypeVar

import jax
import optax

from cl_jax import ops
from cl_jax.ops.trees import Params
from cl_jax.settings.methods import METHOD_SETTINGS

__all__ = ["EWCState", "SIState", "consolidate_ewc", "consolidate_si", "ewc", "si"]

Holder = TypeVar("Holder")


EWC_STRENGTH, SI_STRENGTH, DAMPING = (METHOD_SETTINGS[k].default for k in ("ewc.strength", "si.strength", "si.damping"))
UNCHANGED = optax.identity()


class EWCState(NamedTuple):
    """The state of `ewc`.

    Attributes:
        inner: the wrapped optimiser's.
        fisher: summed over the finished tasks.
        anchor: the minimum of their summed penalties.
    """

    inner: optax.OptState
    fisher: Params
    anchor: Params


class SIState(NamedTuple):
    """The state of `si`.

    Attributes:
        inner: the wrapped optimiser's.
        path_integral: omega, of the current task.
        importance: Omega, summed over the finished tasks.
        anchor: the parameters at the end of the last.
        last_step: its gradients, and the parameters that it should have led to. The next step sees what the rest of a
            chain made of it, and corrects omega.
    """

    inner: optax.OptState
    path_integral: Params
    importance: Params
    anchor: Params
    last_step: tuple[Params, Params] | None = None


def ewc(
    optimizer: optax.GradientTransformation = UNCHANGED,
    strength: float = EWC_STRENGTH,
    *,
    sgd_rate: float | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adds the gradient of `strength / 2 * sum F (theta - anchor)^2` (eq. 3.5).

    Args:
        optimizer: gets the sum; by default it is passed on.
        strength: lambda.
        sgd_rate: the learning rate of SGD, to make the step stable at any strength.

    Returns:
        A transformation whose state is an `EWCState`.
    """

    def init(params: Params) -> EWCState:
        return EWCState(optimizer.init(params), optax.tree.zeros_like(params), _copy(params))

    def update(grads: Params, state: Any, params: Params = None, **extra: Any) -> tuple[Params, EWCState]:
        updates, inner = _penalised(
            optimizer, grads, state, params, optax.tree.scale(strength, state.fisher), sgd_rate, extra
        )
        return updates, state._replace(inner=inner)

    return optax.GradientTransformationExtraArgs(init, update)


def consolidate_ewc(state: Holder, params: Params, fisher: Params) -> Holder:
    """Protects a finished task: its quadratic is merged with the earlier ones by `ops.ewc_merge`.

    Args:
        state: an `EWCState`, any Optax state that holds one, or an `nnx.Optimizer`, which is changed in place.
        params: at the task's end.
        fisher: a tree like them, from `ops.fisher_diagonal`.

    Returns:
        The state for the next task.
    """

    def consolidate(own: EWCState) -> EWCState:
        new_fisher, weights = (_like(own.anchor, tree) for tree in (fisher, params))
        return EWCState(own.inner, *ops.ewc_merge(own.fisher, own.anchor, new_fisher, weights))

    return _within(state, EWCState, consolidate)


def si(
    optimizer: optax.GradientTransformation = UNCHANGED, strength: float = SI_STRENGTH, *, sgd_rate: float | None = None
) -> optax.GradientTransformationExtraArgs:
    """Adds the gradient of `strength * sum Omega (theta - anchor)^2`, and sums `omega -= gradient * change` (eq. 3.38).

    Args:
        optimizer: gets the sum; by default it is passed on.
        strength: c.
        sgd_rate: the learning rate of SGD, to make the step stable at any strength.

    Returns:
        A transformation whose state is an `SIState`.
    """

    def init(params: Params) -> SIState:
        return _at_rest(optimizer.init(params), optax.tree.zeros_like(params), params)

    def update(grads: Params, state: Any, params: Params = None, **extra: Any) -> tuple[Params, SIState]:
        stiffness = optax.tree.scale(2 * strength, state.importance)
        updates, inner = _penalised(optimizer, grads, state, params, stiffness, sgd_rate, extra)
        path_integral = ops.si_accumulate(_corrected(state, params), grads, updates)
        last_step = (optax.tree.cast_like(grads, params), optax.apply_updates(params, updates))
        return updates, state._replace(inner=inner, path_integral=path_integral, last_step=last_step)

    return optax.GradientTransformationExtraArgs(init, update)


def consolidate_si(state: Holder, params: Params, damping: float = DAMPING) -> Holder:
    """Protects a finished task: `Omega += max(omega, 0) / ((params - anchor)^2 + damping)` (eq. 3.39).

    Args:
        state: an `SIState`, any Optax state that holds one, or an `nnx.Optimizer`, which is changed in place.
        params: at the task's end.
        damping: xi.

    Returns:
        The state for the next task.
    """

    def consolidate(own: SIState) -> SIState:
        weights = _like(own.anchor, params)
        gained = ops.si_importance(_corrected(own, weights), optax.tree.sub(weights, own.anchor), damping)
        return _at_rest(own.inner, optax.tree.add(own.importance, gained), weights)

    return _within(state, SIState, consolidate)


def _at_rest(inner: optax.OptState, importance: Params, params: Params) -> SIState:
    zeros = partial(optax.tree.zeros_like, params)
    return SIState(inner, zeros(), importance, _copy(params), (zeros(), _copy(params)))


def _corrected(state: SIState, params: Params) -> Params:
    if state.last_step is None:
        return state.path_integral
    grads, expected = state.last_step
    return ops.si_accumulate(state.path_integral, grads, optax.tree.sub(params, expected))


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
