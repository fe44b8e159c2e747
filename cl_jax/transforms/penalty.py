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


def update_with_penalty(
    optimizer: optax.GradientTransformation,
    grads: Params,
    state: Any,
    params: Params,
    stiffness: Params,
    sgd_rate: float | None,
    extra: dict[str, Any],
) -> tuple[Params, optax.OptState]:
    """Run the optimiser on the gradients of the loss plus `stiffness / 2 * sum (params - anchor)^2`.

    The `state` has the optimiser's own as `inner`, and the `anchor`. The result is the updates and the new `inner`.
    """
    if params is None:
        raise ValueError("the penalty needs the parameters: call update(grads, state, params)")
    if "value_fn" in extra and optimizer is UNCHANGED:
        raise ValueError(UNWRAPPED_SEARCH)
    if sgd_rate is not None and find_nodes(state.inner, LINE_SEARCHES):
        raise ValueError("a line search finds its own step size: leave out sgd_rate")

    def add_pull(grads: Params) -> Params:
        return jax.tree.map(lambda g, k, w, anchor: g + k * (w - anchor), grads, stiffness, params, state.anchor)

    def penalty(weights: Params) -> jax.Array:
        return ops.ewc_penalty(weights, state.anchor, stiffness, 1.0)

    def damp(tree: Params) -> Params:
        return jax.tree.map(lambda x, k: x / (1 + sgd_rate * k), tree, stiffness)

    total_grads = add_pull(grads)
    if "value_fn" in extra:  # A line search must see the penalty that the gradient includes.
        loss = extra["value_fn"]

        @wraps(loss)
        def penalised_loss(weights: Params, **options: Any) -> jax.Array:
            return loss(weights, **options) + penalty(weights)

        grad = add_pull(extra.get("grad", grads))
        extra = extra | {"value_fn": penalised_loss, "value": extra["value"] + penalty(params), "grad": grad}
    if sgd_rate is not None:
        total_grads = damp(total_grads)
        params = damp(params)  # A weight decay then shrinks along with the gradient.
    updates, inner = optax.with_extra_args_support(optimizer).update(total_grads, state.inner, params, **extra)
    return updates, map_nodes(_forget_value, inner, LINE_SEARCHES)


def _forget_value(search: Any) -> Any:
    """Drop a line search's last value, which includes the penalty that the next step would add a second time.

    An infinite value tells `optax.value_and_grad_from_state` to evaluate the task's loss instead.
    """
    return search._replace(value=optax.tree.full_like(search.value, jnp.inf))


def copied(params: Params) -> Params:
    """Copy the parameters, because a step that donates them would also delete an anchor that shares their memory."""
    return jax.tree.map(jnp.array, params)


def find_nodes(state: Any, kind: Any) -> list[Any]:
    """Return the outermost nodes of a `kind` in an optimiser's state."""
    leaves = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in leaves if isinstance(node, kind)]


def map_nodes(change: Callable[[Any], Any], state: Any, kind: Any) -> Any:
    """Return an optimiser's state with the `change` applied to its outermost nodes of a `kind`."""

    def visit(node: Any) -> Any:
        return change(node) if isinstance(node, kind) else node

    return jax.tree.map(visit, state, is_leaf=lambda node: isinstance(node, kind))


def path_name(path: Any) -> str:
    """Return a leaf's path as text, such as `Dense_0/kernel`.

    The step into an NNX variable is left out, because the variable's kind differs inside its optimiser.
    """
    keys = tuple(key for key in path if key != jax.tree_util.GetAttrKey("value"))
    return jax.tree_util.keystr(keys, simple=True, separator="/")
