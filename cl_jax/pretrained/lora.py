"""Low-rank adapters (Hu et al., 2022). A layer's weight changes by `SCALE * down @ up`.

Adapters are a dictionary from a layer's name to its `"down"`, `[blocks, inputs, rank]`, and its `"up"`,
`[blocks, rank, outputs]`. The output layer counts as one block.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from cl_jax.ops.trees import Params

SCALE = 2.0


def new_adapter(key: jax.Array, blocks: int, inputs: int, rank: int, outputs: int) -> Params:
    """Its `up` is 0, so the model starts as it was published."""
    down = jax.random.uniform(key, (blocks, inputs, rank), minval=-1) * inputs**-0.5
    return {"down": down, "up": jnp.zeros((blocks, rank, outputs))}


def low_rank_update(adapter: Params, x: jax.Array, y: jax.Array) -> jax.Array:
    """Return a layer's outputs `y` for the inputs `x`, with one block's adapter if there is one."""
    if adapter is None:
        return y
    y += (SCALE * (x @ adapter["down"])) @ adapter["up"]
    return _observed(adapter["fisher"], x, y) if "fisher" in adapter else y


def blank_fisher(adapters: Params) -> Params:
    return {
        name: {"inputs": jnp.zeros_like(own["down"][..., 0]), "outputs": jnp.zeros_like(own["up"][..., 0, :])}
        for name, own in adapters.items()
    }


def fisher_margins(log_likelihood: Callable[[Params], jax.Array], adapters: Params) -> Params:
    """Return the row and column sums of the Fisher diagonal of each adapted layer's whole weight.

    The diagonal is the sum over tokens of `x^2` times `g^2`, for a layer's inputs `x` and the gradient `g` of the
    log-likelihood in its outputs. It would be as large as the model, but its sums are small.
    """

    def observed(fisher: Params) -> jax.Array:
        return log_likelihood({name: own | {"fisher": fisher[name]} for name, own in adapters.items()})

    return jax.grad(observed)(blank_fisher(adapters))


@jax.custom_vjp
def _observed(margins: Params, x: jax.Array, y: jax.Array) -> jax.Array:
    """It returns `y`. The backward pass, which sees both `x` and `g`, hands the sums out as the margins' gradient."""
    return y


def _margins(x: jax.Array, g: jax.Array) -> Any:
    return {"inputs": (g**2).sum(axis=1) @ x**2, "outputs": (x**2).sum(axis=1) @ g**2}, None, g


_observed.defvjp(lambda margins, x, y: (y, x), _margins)
