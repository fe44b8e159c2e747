"""Sums of squared per-example gradients, without storing those of dense layers.

One example's gradient of a dense kernel is the outer product of the layer's input and its output's gradient. The
squares therefore sum to `(inputs^2).T @ (output gradients^2)`: one matrix product for the whole batch. Dense layers
are found in the traced function, so this holds for any model; all other parameters get plain per-example gradients.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.extend import core

from cl_jax.ops.trees import Params

Leaves = dict[int, jax.Array]


def squared_gradients(
    apply_fn: Callable[[Params, Params], jax.Array],
    params: Params,
    inputs: Params,
    size: Callable[..., Any] = jnp.square,
) -> tuple[jax.Array, Callable[[jax.Array, jax.Array], Params]]:
    """Return the outputs, and a function from `(output cotangents, example weights)` to the weighted sum of squares.

    `size` may replace the square by another function with `size(a b) = size(a) size(b)`, such as `abs`.
    """
    leaves, structure = jax.tree.flatten(params)
    singles = jax.tree.map(lambda leaf: leaf[:, None], inputs)
    traced = jax.make_jaxpr(apply_fn)(params, jax.tree.map(lambda leaf: leaf[0], singles))
    products = _dense_products(traced.jaxpr, len(leaves))

    # Each example gets its own copy of what is differentiated. A dense kernel is stood in for by zeros added to its
    # product, whose gradient is that of the layer's output.
    count = len(jax.tree.leaves(inputs)[0])
    probes = {
        i: jnp.zeros_like(cast(Any, products[i].outvars[0].aval)) if i in products else leaf
        for i, leaf in enumerate(leaves)
    }
    copies = {i: jnp.broadcast_to(probe, (count, *jnp.shape(probe))) for i, probe in probes.items()}

    def run(probes: Leaves, example: Params) -> tuple[jax.Array, Leaves]:
        return _evaluate(traced, [*leaves, *jax.tree.leaves(example)], products, probes)

    # A pullback made inside the vmap would carry a copy of every dense kernel for each example.
    outputs, pullback, layer_inputs = jax.vjp(lambda copies: jax.vmap(run)(copies, singles), copies, has_aux=True)

    def square(cotangents: jax.Array, weights: jax.Array) -> Params:
        (grads,) = pullback(cotangents)

        def total(i: int) -> jax.Array:
            if i not in products:
                return jnp.tensordot(weights, size(grads[i]), axes=1)
            before, after = layer_inputs[i].reshape(len(weights), -1), grads[i].reshape(len(weights), -1)
            return size(before).T @ (weights[:, None] * size(after))

        return jax.tree.unflatten(structure, [total(i).astype(leaf.dtype) for i, leaf in enumerate(leaves)])

    return outputs, square


def _dense_products(jaxpr: core.Jaxpr, parameter_count: int) -> dict[int, core.JaxprEqn]:
    """Find each kernel whose only use is `row @ kernel`, and return those products by the kernel's index."""
    uses = Counter(id(var) for equation in jaxpr.eqns for var in equation.invars)
    positions = {id(var): i for i, var in enumerate(jaxpr.invars[:parameter_count])}
    products = {}
    for equation in jaxpr.eqns:
        if equation.primitive.name != "dot_general":
            continue
        row, kernel = equation.invars
        (_, contracted), (batched, _) = equation.params["dimension_numbers"]
        if id(kernel) in positions and uses[id(kernel)] == 1 and tuple(contracted) == (0,) and not batched:
            shape, row_shape = (cast(Any, var.aval).shape for var in (kernel, row))
            if len(shape) == 2 and math.prod(row_shape) == shape[0]:
                products[positions[id(kernel)]] = equation
    return products


def _evaluate(
    traced: core.ClosedJaxpr, arguments: list[jax.Array], products: dict[int, core.JaxprEqn], probes: Leaves
) -> tuple[jax.Array, Leaves]:
    """Run the traced function on the probes, and return its output and each dense layer's input."""
    jaxpr = traced.jaxpr
    arguments = [argument if i in products else probes.get(i, argument) for i, argument in enumerate(arguments)]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *arguments], strict=True))
    kernel_of = {id(equation): i for i, equation in products.items()}
    layer_inputs = {}

    def read(var: Any) -> Any:
        return var.val if isinstance(var, core.Literal) else values[var]

    for equation in jaxpr.eqns:
        operands = [read(var) for var in equation.invars]
        result = equation.primitive.bind(*operands, **equation.primitive.get_bind_params(equation.params))
        if (i := kernel_of.get(id(equation))) is not None:
            layer_inputs[i], result = operands[0], result + probes[i]
        values.update(zip(equation.outvars, result if equation.primitive.multiple_results else [result], strict=True))
    return read(jaxpr.outvars[0])[0], layer_inputs
