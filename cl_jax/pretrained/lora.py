"""Low-rank adapters (Hu et al., 2022). A layer's weight changes by the product of two thin matrices, `down` and `up`.

`up` starts at 0, so a model starts as it was published. The two kinds of network store their adapters differently:

- A language model's are a dictionary from a layer's name to its `"down"`, `[blocks, inputs, rank]`, and its `"up"`,
  `[blocks, rank, outputs]`. The output layer counts as one block. The change is `SCALE * down @ up`.
- An encoder's lie among its weights, as `LAYER.down`, `[rank, inputs, ...]`, and `LAYER.up`, `[rank, outputs]`. So
  `down` is a dense layer or a convolution like the one that it adapts. The change is not scaled.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from cl_jax.ops.trees import Params

SCALE = 2.0


def new_encoder_adapters(key: jax.Array, weights: Params, rank: int) -> Params:
    """Draw an adapter for each attention's query and value, and for each 3×3 convolution."""
    adapted = []
    for name in sorted(weights):
        if name.endswith(("query.weight", "value.weight")) or weights[name].shape[2:] == (3, 3):
            adapted.append(name)

    adapters = {}
    for name, layer_key in zip(adapted, jax.random.split(key, len(adapted)), strict=True):
        layer = name.removesuffix(".weight")
        outputs, *fan_in = weights[name].shape
        adapters[f"{layer}.down"] = jax.random.normal(layer_key, (rank, *fan_in)) / math.sqrt(math.prod(fan_in))
        adapters[f"{layer}.up"] = jnp.zeros((rank, outputs))
    return adapters


def new_adapter(key: jax.Array, blocks: int, inputs: int, rank: int, outputs: int) -> Params:
    """Draw the adapter of one of a language model's layers, for all its blocks."""
    down = jax.random.uniform(key, (blocks, inputs, rank), minval=-1) * inputs**-0.5
    return {"down": down, "up": jnp.zeros((blocks, rank, outputs))}


def low_rank_update(adapter: Params, x: jax.Array, y: jax.Array) -> jax.Array:
    """Add one block's adapter, if there is one, to the outputs `y` that its layer gave for the inputs `x`."""
    if adapter is None:
        return y
    y += (SCALE * (x @ adapter["down"])) @ adapter["up"]
    if "fisher" in adapter:
        return _observe(adapter["fisher"], x, y)
    return y


def blank_fisher(adapters: Params) -> Params:
    """Return zeros in the form that `fisher_margins` gives."""
    margins = {}
    for name, adapter in adapters.items():
        inputs = jnp.zeros_like(adapter["down"][..., 0])
        outputs = jnp.zeros_like(adapter["up"][..., 0, :])
        margins[name] = {"inputs": inputs, "outputs": outputs}
    return margins


def fisher_margins(log_likelihood: Callable[[Params], jax.Array], adapters: Params) -> Params:
    """Return the row and column sums of the Fisher diagonal of each adapted layer's whole weight.

    The diagonal is the sum over tokens of `x^2` times `g^2`, for a layer's inputs `x` and the gradient `g` of the
    log-likelihood in its outputs. It would be as large as the model, but its sums are small.
    """

    def observed(margins: Params) -> jax.Array:
        return log_likelihood({name: adapter | {"fisher": margins[name]} for name, adapter in adapters.items()})

    return jax.grad(observed)(blank_fisher(adapters))


@jax.custom_vjp
def _observe(margins: Params, x: jax.Array, y: jax.Array) -> jax.Array:
    """Return `y`. The backward pass, which sees both `x` and `g`, hands the sums out as the gradient of `margins`."""
    return y


def _observe_forward(margins: Params, x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    return y, x


def _observe_backward(x: jax.Array, g: jax.Array) -> tuple[Params, None, jax.Array]:
    margins = {"inputs": (g**2).sum(axis=1) @ x**2, "outputs": (x**2).sum(axis=1) @ g**2}
    return margins, None, g


_observe.defvjp(_observe_forward, _observe_backward)
