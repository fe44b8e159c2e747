"""What the transformations share: stepping under a quadratic penalty, and finding their way in an Optax state."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cl_jax import ops
from cl_jax.ops.trees import Params

UNCHANGED = optax.identity()
LINE_SEARCHES = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)
UNWRAPPED_SEARCH = (
    "a line search would not see the penalty from elsewhere in a chain. Wrap the optimiser that takes value_fn, "
    "as in transforms.ewc(optax.lbfgs()) or transforms.si(optax.lbfgs())"
)


def penalised(
    optimizer: optax.GradientTransformation,
    grads: Params,
    state: Any,
    params: Params,
    stiffness: Params,
    sgd_rate: float | None,
    extra: dict[str, Any],
) -> tuple[Params, optax.OptState]:
    """`state` has the optimiser's as `inner`, and the penalty's `anchor`."""
    if params is None:
        raise ValueError("the penalty needs the parameters: call update(grads, state, params)")
    if "value_fn" in extra and optimizer is UNCHANGED:
        raise ValueError(UNWRAPPED_SEARCH)
    if sgd_rate is not None and nodes(state.inner, LINE_SEARCHES):
        raise ValueError("a line search finds its own step size: leave out sgd_rate")

    def with_pull(grads: Params) -> Params:
        return jax.tree.map(lambda g, k, w, anchor: g + k * (w - anchor), grads, stiffness, params, state.anchor)

    def penalty(weights: Params) -> jax.Array:
        return ops.ewc_penalty(weights, state.anchor, stiffness, 1.0)

    total = with_pull(grads)
    if "value_fn" in extra:  # A line search must see the penalty that the gradient includes.
        loss = extra["value_fn"]
        with_penalty = wraps(loss)(lambda weights, **options: loss(weights, **options) + penalty(weights))
        grad = with_pull(extra.get("grad", grads))
        extra = extra | {"value_fn": with_penalty, "value": extra["value"] + penalty(params), "grad": grad}
    if sgd_rate is not None:  # The weights are divided too, so that a decay term shrinks with the gradient.
        total, params = (jax.tree.map(lambda x, k: x / (1 + sgd_rate * k), tree, stiffness) for tree in (total, params))
    updates, inner = optax.with_extra_args_support(optimizer).update(total, state.inner, params, **extra)
    # The search's last value and gradient include the penalty, which the next step would add a second time.
    # An infinite value tells `optax.value_and_grad_from_state` to evaluate the task's loss instead.
    return updates, map_nodes(lambda s: s._replace(value=optax.tree.full_like(s.value, jnp.inf)), inner, LINE_SEARCHES)


def copied(params: Params) -> Params:
    """Copy the parameters, because a step that donates them would also delete an anchor that shares their memory."""
    return jax.tree.map(jnp.array, params)


def nodes(state: Any, kind: Any) -> list[Any]:
    return [node for node in jax.tree.leaves(state, lambda node: isinstance(node, kind)) if isinstance(node, kind)]


def map_nodes(change: Callable[[Any], Any], state: Any, kind: Any) -> Any:
    return jax.tree.map(
        lambda node: change(node) if isinstance(node, kind) else node, state, is_leaf=lambda n: isinstance(n, kind)
    )


def path_name(path: Any) -> str:
    """NNX wraps an array in a variable, whose kind differs inside its optimiser, so that step is left out."""
    keys = tuple(key for key in path if key != jax.tree_util.GetAttrKey("value"))
    return jax.tree_util.keystr(keys, simple=True, separator="/")
