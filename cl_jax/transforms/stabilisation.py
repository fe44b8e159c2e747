"""EWC and SI as Optax transformations."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import optax

from cl_jax import ops
from cl_jax.methods import EWC, SI
from cl_jax.ops.trees import Params
from cl_jax.transforms.penalty import (
    LINE_SEARCHES,
    UNCHANGED,
    UNWRAPPED_SEARCH,
    copied,
    map_nodes,
    nodes,
    path_name,
    penalised,
)

Holder = TypeVar("Holder")


class EWCState(NamedTuple):
    """This is the state of `ewc`, which `consolidate_ewc` updates after each task.

    Attributes:
        inner: the state of the wrapped optimiser.
        fisher: the Fisher diagonal, summed over the finished tasks.
        anchor: the minimum of their summed penalties.

    Examples:
        >>> import optax, jax.numpy as jnp
        >>> from cl_jax import transforms
        >>> state = transforms.ewc(optax.sgd(0.1)).init(jnp.array([1.0, 2.0]))
        >>> state.fisher.tolist(), state.anchor.tolist()
        ([0.0, 0.0], [1.0, 2.0])
    """

    inner: optax.OptState
    fisher: Params
    anchor: Params


class SIState(NamedTuple):
    """This is the state of `si`, which `consolidate_si` updates after each task.

    Attributes:
        inner: the state of the wrapped optimiser.
        path_integral: omega, summed over the current task's steps.
        importance: Omega, summed over the finished tasks.
        anchor: the parameters at the end of the last finished task.
        last_step: the last step's gradients, and the parameters that it should have led to. The next step sees what
            the rest of a chain made of it, and corrects omega.

    Examples:
        >>> import optax, jax.numpy as jnp
        >>> from cl_jax import transforms
        >>> state = transforms.si(optax.sgd(0.1)).init(jnp.array([1.0, 2.0]))
        >>> state.importance.tolist(), state.anchor.tolist()
        ([0.0, 0.0], [1.0, 2.0])
    """

    inner: optax.OptState
    path_integral: Params
    importance: Params
    anchor: Params
    last_step: tuple[Params, Params]


def ewc(
    optimizer: optax.GradientTransformation = UNCHANGED,
    strength: float = EWC.strength,
    *,
    sgd_rate: float | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Add the gradient of EWC's penalty, `strength / 2 * sum F (theta - anchor)^2`, to the task's (eq. 3.5).

    Args:
        optimizer: the optimiser that gets the summed gradients. By default they are passed on as they are.
        strength: lambda, the weight of the penalty.
        sgd_rate: the learning rate of SGD, to make the step stable at any strength.

    Returns:
        A transformation whose state is an `EWCState`.

    Examples:
        >>> import optax, jax.numpy as jnp
        >>> from cl_jax import transforms
        >>> optimizer, anchor = transforms.ewc(optax.sgd(0.5), strength=2.0), jnp.array([1.0])
        >>> state = transforms.consolidate_ewc(optimizer.init(anchor), anchor, fisher=jnp.ones(1))
        >>> updates, state = optimizer.update(jnp.zeros(1), state, jnp.array([4.0]))
        >>> updates.tolist()  # The penalty alone pulls the weight back.
        [-3.0]
    """

    def init(params: Params) -> EWCState:
        return EWCState(optimizer.init(params), optax.tree.zeros_like(params), copied(params))

    def update(grads: Params, state: Any, params: Params = None, **extra: Any) -> tuple[Params, EWCState]:
        stiffness = optax.tree.scale(strength, state.fisher)
        updates, inner = penalised(optimizer, grads, state, params, stiffness, sgd_rate, extra)
        return updates, state._replace(inner=inner)

    return optax.GradientTransformationExtraArgs(init, update)


def consolidate_ewc(state: Holder, params: Params, fisher: Params) -> Holder:
    """Protect a finished task, by merging its quadratic penalty with the earlier ones as `ops.ewc_merge` does.

    Args:
        state: an `EWCState`, any Optax state that holds one, or an `nnx.Optimizer`, which is changed in place.
        params: the parameters at the task's end.
        fisher: the task's Fisher diagonal, from `ops.fisher_diagonal`.

    Returns:
        The state for the next task.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import transforms
        >>> state = transforms.ewc().init(jnp.zeros(1))
        >>> state = transforms.consolidate_ewc(state, jnp.array([1.0]), fisher=jnp.array([3.0]))
        >>> state = transforms.consolidate_ewc(state, jnp.array([5.0]), fisher=jnp.array([1.0]))
        >>> state.fisher.tolist(), state.anchor.tolist()
        ([4.0], [2.0])
    """

    def consolidate(own: EWCState) -> EWCState:
        new_fisher, weights = (_like(own.anchor, tree) for tree in (fisher, params))
        return EWCState(own.inner, *ops.ewc_merge(own.fisher, own.anchor, new_fisher, weights))

    return _within(state, EWCState, consolidate)


def si(
    optimizer: optax.GradientTransformation = UNCHANGED, strength: float = SI.strength, *, sgd_rate: float | None = None
) -> optax.GradientTransformationExtraArgs:
    """Add the gradient of SI's penalty, `strength * sum Omega (theta - anchor)^2`, to the task's (eq. 3.40).

    Each step also adds `-gradient * change` to the path integral omega (eq. 3.38).

    Args:
        optimizer: the optimiser that gets the summed gradients. By default they are passed on as they are.
        strength: c, the weight of the penalty.
        sgd_rate: the learning rate of SGD, to make the step stable at any strength.

    Returns:
        A transformation whose state is an `SIState`.

    Examples:
        >>> import optax, jax.numpy as jnp
        >>> from cl_jax import transforms
        >>> optimizer, params = transforms.si(optax.sgd(0.5)), jnp.zeros(1)
        >>> updates, state = optimizer.update(jnp.array([2.0]), optimizer.init(params), params)
        >>> updates.tolist(), state.path_integral.tolist()
        ([-1.0], [2.0])
    """

    def init(params: Params) -> SIState:
        return _at_rest(optimizer.init(params), optax.tree.zeros_like(params), params)

    def update(grads: Params, state: Any, params: Params = None, **extra: Any) -> tuple[Params, SIState]:
        stiffness = optax.tree.scale(2 * strength, state.importance)
        updates, inner = penalised(optimizer, grads, state, params, stiffness, sgd_rate, extra)
        path_integral = ops.si_accumulate(_corrected(state, params), grads, updates)
        last_step = (optax.tree.cast_like(grads, params), optax.apply_updates(params, updates))
        return updates, state._replace(inner=inner, path_integral=path_integral, last_step=last_step)

    return optax.GradientTransformationExtraArgs(init, update)


def consolidate_si(state: Holder, params: Params, damping: float = SI.damping) -> Holder:
    """Protect a finished task: `Omega += max(omega, 0) / ((params - anchor)^2 + damping)` (eq. 3.39).

    Args:
        state: an `SIState`, any Optax state that holds one, or an `nnx.Optimizer`, which is changed in place.
        params: the parameters at the task's end.
        damping: xi, which bounds the importance of a weight that has hardly moved.

    Returns:
        The state for the next task.

    Examples:
        >>> import optax, jax.numpy as jnp
        >>> from cl_jax import transforms
        >>> optimizer, params = transforms.si(optax.sgd(0.5)), jnp.zeros(1)
        >>> updates, state = optimizer.update(jnp.array([2.0]), optimizer.init(params), params)
        >>> state = transforms.consolidate_si(state, params + updates, damping=1.0)
        >>> state.importance.tolist(), state.anchor.tolist()
        ([1.0], [-1.0])
    """

    def consolidate(own: SIState) -> SIState:
        weights = _like(own.anchor, params)
        gained = ops.si_importance(_corrected(own, weights), optax.tree.sub(weights, own.anchor), damping)
        return _at_rest(own.inner, optax.tree.add(own.importance, gained), weights)

    return _within(state, SIState, consolidate)


def _at_rest(inner: optax.OptState, importance: Params, params: Params) -> SIState:
    zeros = partial(optax.tree.zeros_like, params)
    return SIState(inner, zeros(), importance, copied(params), (zeros(), copied(params)))


def _corrected(state: SIState, params: Params) -> Params:
    grads, expected = state.last_step
    return ops.si_accumulate(state.path_integral, grads, optax.tree.sub(params, expected))


def _within(state: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if hasattr(state, "opt_state") and hasattr(state, "wrt"):
        state.opt_state = _within(state.opt_state, kind, change)
        return state
    found = nodes(state, kind)
    if not found:
        raise ValueError(f"this optimiser state holds no {kind.__name__}")
    if any(len(nodes(own, LINE_SEARCHES)) < len(nodes(state, LINE_SEARCHES)) for own in found):
        raise ValueError(UNWRAPPED_SEARCH)

    def visit(node: Any) -> Any:
        return change(node._replace(inner=map_nodes(visit, node.inner, kind)))

    return _restart_search(map_nodes(visit, state, kind))


def _restart_search(state: Any) -> Any:
    """Drop the curvature and the step size of the finished task, which can stall a search on the next one."""
    state = map_nodes(optax.tree.zeros_like, state, optax.ScaleByLBFGSState)
    return map_nodes(lambda s: s._replace(learning_rate=optax.tree.ones_like(s.learning_rate)), state, LINE_SEARCHES)


def _like(template: Params, tree: Params) -> Params:
    """Return the arrays of `tree` that `template` has too, in its structure. A mask leaves some of them out."""

    arrays = {path_name(path): array for path, array in jax.tree.leaves_with_path(tree)}
    if missing := [path_name(path) for path, _ in jax.tree.leaves_with_path(template) if path_name(path) not in arrays]:
        raise ValueError(f"give trees like the optimiser's parameters: this one has no array at '{missing[0]}'")
    return jax.tree.map_with_path(lambda path, _: arrays[path_name(path)], template)
