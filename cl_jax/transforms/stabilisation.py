"""EWC and SI as Optax transformations."""

from collections.abc import Callable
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
    find_nodes,
    map_nodes,
    path_name,
    update_with_penalty,
)

Holder = TypeVar("Holder")


class EWCState(NamedTuple):
    """The state of `ewc`, which `consolidate_ewc` updates after each task.

    Attributes:
        inner: the state of the wrapped optimiser.
        fisher: the Fisher diagonal, summed over the finished tasks.
        anchor: the minimum of their summed penalties.
    """

    inner: optax.OptState
    fisher: Params
    anchor: Params


class SIState(NamedTuple):
    """The state of `si`, which `consolidate_si` updates after each task.

    Attributes:
        inner: the state of the wrapped optimiser.
        path_integral: omega, summed over the current task's steps.
        importance: Omega, summed over the finished tasks.
        anchor: the parameters at the end of the last finished task.
        last_step: the last step's gradients, and the parameters that it should have led to. The next step sees what
            the rest of a chain made of it, and corrects omega.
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
        >>> optimizer = transforms.ewc(optax.sgd(0.5), strength=2.0)
        >>> anchor = jnp.array([1.0])
        >>> state = transforms.consolidate_ewc(optimizer.init(anchor), anchor, fisher=jnp.ones(1))
        >>> updates, state = optimizer.update(jnp.zeros(1), state, jnp.array([4.0]))
        >>> updates.tolist()  # The penalty alone pulls the weight back.
        [-3.0]
    """

    def init(params: Params) -> EWCState:
        return EWCState(optimizer.init(params), optax.tree.zeros_like(params), copied(params))

    def update(grads: Params, state: Any, params: Params = None, **extra: Any) -> tuple[Params, EWCState]:
        stiffness = optax.tree.scale(strength, state.fisher)
        updates, inner = update_with_penalty(optimizer, grads, state, params, stiffness, sgd_rate, extra)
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

    def consolidate(old: EWCState) -> EWCState:
        new_fisher = _matched_to(old.anchor, fisher)
        weights = _matched_to(old.anchor, params)
        merged_fisher, anchor = ops.ewc_merge(old.fisher, old.anchor, new_fisher, weights)
        return EWCState(old.inner, merged_fisher, anchor)

    return _consolidate_within(state, EWCState, consolidate)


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
        >>> optimizer = transforms.si(optax.sgd(0.5))
        >>> params = jnp.zeros(1)
        >>> updates, state = optimizer.update(jnp.array([2.0]), optimizer.init(params), params)
        >>> updates.tolist(), state.path_integral.tolist()
        ([-1.0], [2.0])
    """

    def init(params: Params) -> SIState:
        return _si_at_task_start(optimizer.init(params), optax.tree.zeros_like(params), params)

    def update(grads: Params, state: Any, params: Params = None, **extra: Any) -> tuple[Params, SIState]:
        stiffness = optax.tree.scale(2 * strength, state.importance)
        updates, inner = update_with_penalty(optimizer, grads, state, params, stiffness, sgd_rate, extra)
        path_integral = ops.si_accumulate(_path_integral(state, params), grads, updates)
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
        >>> optimizer = transforms.si(optax.sgd(0.5))
        >>> params = jnp.zeros(1)
        >>> updates, state = optimizer.update(jnp.array([2.0]), optimizer.init(params), params)
        >>> state = transforms.consolidate_si(state, params + updates, damping=1.0)
        >>> state.importance.tolist(), state.anchor.tolist()
        ([1.0], [-1.0])
    """

    def consolidate(old: SIState) -> SIState:
        weights = _matched_to(old.anchor, params)
        displacement = optax.tree.sub(weights, old.anchor)
        gained = ops.si_importance(_path_integral(old, weights), displacement, damping)
        return _si_at_task_start(old.inner, optax.tree.add(old.importance, gained), weights)

    return _consolidate_within(state, SIState, consolidate)


def _si_at_task_start(inner: optax.OptState, importance: Params, params: Params) -> SIState:
    return SIState(
        inner=inner,
        path_integral=optax.tree.zeros_like(params),
        importance=importance,
        anchor=copied(params),
        last_step=(optax.tree.zeros_like(params), copied(params)),
    )


def _path_integral(state: SIState, params: Params) -> Params:
    """Return omega, corrected for what the rest of a chain made of the last step's update."""
    grads, expected = state.last_step
    return ops.si_accumulate(state.path_integral, grads, optax.tree.sub(params, expected))


def _consolidate_within(state: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Apply the `change` to each state of a `kind` inside an optimiser's state, and restart any line search."""
    is_nnx_optimizer = hasattr(state, "opt_state") and hasattr(state, "wrt")
    if is_nnx_optimizer:
        state.opt_state = _consolidate_within(state.opt_state, kind, change)
        return state
    penalties = find_nodes(state, kind)
    if not penalties:
        raise ValueError(f"this optimiser state holds no {kind.__name__}")
    searches = find_nodes(state, LINE_SEARCHES)
    if any(len(find_nodes(penalty, LINE_SEARCHES)) < len(searches) for penalty in penalties):
        raise ValueError(UNWRAPPED_SEARCH)

    def visit(node: Any) -> Any:
        return change(node._replace(inner=map_nodes(visit, node.inner, kind)))

    return _restart_search(map_nodes(visit, state, kind))


def _restart_search(state: Any) -> Any:
    """Drop the curvature and the step size of the finished task, which can stall a search on the next one."""

    def reset_step_size(search: Any) -> Any:
        return search._replace(learning_rate=optax.tree.ones_like(search.learning_rate))

    state = map_nodes(optax.tree.zeros_like, state, optax.ScaleByLBFGSState)
    return map_nodes(reset_step_size, state, LINE_SEARCHES)


def _matched_to(template: Params, tree: Params) -> Params:
    """Return the arrays of `tree` that `template` has too, in its structure. A mask leaves some of them out."""
    arrays = {path_name(path): array for path, array in jax.tree.leaves_with_path(tree)}

    def array_at(path: Any, _: Any) -> jax.Array:
        name = path_name(path)
        if name not in arrays:
            raise ValueError(f"give trees like the optimiser's parameters: this one has no array at '{name}'")
        return arrays[name]

    return jax.tree.map_with_path(array_at, template)
