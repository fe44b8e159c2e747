"""Finding a model's dense and convolutional layers, and the weights into and out of its units, by tracing it.

The trace is of one example, for which the built-in convolutions are plain products of patches.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from cl_jax.core.model import Model, sites_running
from cl_jax.ops.resets import Units
from cl_jax.ops.trees import Params

SITE = "activation site"
REORDERING, CUTTING = ("transpose", "rev"), ("slice", "dynamic_slice", "split", "gather", "pad")


class Node(NamedTuple):
    """Something that values come from or go to."""

    kind: str  # It is "input", "kernel", "vector", "product", "site", "output" or "reordered".
    number: int = 0  # A site has its number, and a kernel, vector or product its parameter's place among the leaves.


class Wiring(NamedTuple):
    traced: core.ClosedJaxpr
    products: dict[int, core.JaxprEqn]  # They are in the order in which they run, by their kernel's place.
    sources: dict[Node, set[Node]]  # It has what reaches each product, site and output with no other between.
    biases: dict[int, int]  # By a kernel's place, it has that of the vector which is added straight to its product.


def trace_wiring(function: Callable[[Params, Any], jax.Array], params: Params, example: Any) -> Wiring:
    """Follow each value of `function(params, example)` back to the nearest products and sites."""
    traced, leaves = jax.make_jaxpr(function)(params, example), jax.tree.leaves(params)
    kinds = [Node("kernel" if leaf.ndim > 1 else "vector", place) for place, leaf in enumerate(leaves)]
    origins = {id(var): {Node("input")} for var in traced.jaxpr.invars}
    origins |= {id(var): {kind} for var, kind in zip(traced.jaxpr.invars, kinds, strict=False)}
    products, sources, uses = {}, dict[Node, set[Node]](), Counter[int]()
    biases: dict[int, int] = {}
    for equation in traced.jaxpr.eqns:
        operands = [origins.get(id(var), set()) for var in equation.invars]
        found, node = set[Node]().union(*operands), None
        if equation.params.get("name") == SITE:
            node = Node("site", sum(own.kind == "site" for own in sources))
        elif _is_product(equation) and [own.kind for own in operands[1]] == ["kernel"]:
            ((_, place),), found, kernel = operands[1], operands[0], equation.invars[1].aval
            if (kernel.size, kernel.shape[-1]) == (leaves[place].size, leaves[place].shape[-1]):  # type: ignore[attr-defined]
                node, products[place] = Node("product", place), equation
                uses[place] += 1
            else:
                found = found | operands[1]
        elif equation.primitive.name == "add" and sorted(origin.kind for origin in found) == ["product", "vector"]:
            product, vector = sorted(found)
            if all(len(operand) == 1 for operand in operands):
                biases.setdefault(product.number, vector.number)
        elif found and _reorders(equation):
            found.add(Node("reordered"))
        if node:
            sources.setdefault(node, set()).update(found)
        origins |= {id(var): {node} if node else found for var in equation.outvars}
    sources[Node("output")] = set[Node]().union(*(origins.get(id(var), ()) for var in traced.jaxpr.outvars))
    # A kernel that is tied, or that is used in any other way too, is no plain layer.
    elsewhere = {own.number for found in sources.values() for own in found if own.kind == "kernel"}
    plain = {place: own for place, own in products.items() if uses[place] == 1 and place not in elsewhere}
    return Wiring(traced, plain, sources, biases)


def layer_inputs(wiring: Wiring, params: Params, example: Any) -> dict[int, jax.Array]:
    """Return the rows that each kernel multiplies, `[positions, inputs]`. A convolution's are its patches."""
    jaxpr = wiring.traced.jaxpr.replace(outvars=[product.invars[0] for product in wiring.products.values()])
    values = core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, wiring.traced.consts))(*jax.tree.leaves((params, example)))

    def rows(product: Any, x: jax.Array) -> jax.Array:
        kernel = product.invars[1].aval
        inputs = kernel.size // kernel.shape[-1]
        if product.primitive.name == "conv_general_dilated":
            x = product.primitive.bind(
                x, jnp.eye(inputs, dtype=x.dtype).reshape(*kernel.shape[:-1], -1), **product.params
            )
        return x.reshape(-1, inputs).astype(jnp.float32)

    return {place: rows(product, x) for (place, product), x in zip(wiring.products.items(), values, strict=True)}


def hidden_units(model: Model, body: Params, stats: Params, example: Any, head: int | None) -> dict[int, Units]:
    """Return, by site, the units that one layer alone feeds and that only layers read.

    So a residual sum is left out. `head` is the place of the kernel that reads the features, after the body's leaves
    and that kernel's bias.
    """

    def features(body: Params, example: Any) -> jax.Array:
        with sites_running(lambda z: checkpoint_name(z, SITE)):
            return model.apply(body, stats, example, jnp.ones(1), jax.random.key(0), False)[0]

    traced, products, sources, biases = trace_wiring(features, body, example)
    leaves = jax.tree.leaves(body)
    biases = {kernel: bias for kernel, bias in biases.items() if leaves[bias].shape == leaves[kernel].shape[-1:]}
    if head is not None:
        biases[head] = head - 1
    # Each layer has its kernel's place, and its number of inputs.
    layers = {Node("product", place): (place, leaves[place].shape[-2]) for place in products}
    layers |= {} if head is None else {Node("output"): (head, traced.out_avals[0].size)}
    feeding = {node: {own for own in origins if own.kind != "vector"} for node, origins in sources.items()}

    def readers(source: Node) -> list[Node]:
        return [node for node, origins in feeding.items() if source in origins]

    found = {}
    for site in (node for node in sources if node.kind == "site" and len(feeding[node]) == 1):
        (layer,), outgoing = feeding[site], readers(site)
        if not outgoing or not {layer, *outgoing} <= layers.keys() or readers(layer) != [site]:
            continue
        count = leaves[layer.number].shape[-1]
        if all(feeding[node] == {site} and layers[node][1] % count == 0 for node in outgoing):
            vectors = sorted(place for _, place in sources[site] - {layer} if leaves[place].shape == (count,))
            kernels = tuple(layers[node][0] for node in outgoing)
            # Behind a norm, a layer does not get the activations as they are, so they tell nothing about its bias.
            direct = [layers[node][0] for node in outgoing if sources[node] == {site}]
            with_bias = tuple((kernel, biases[kernel]) for kernel in direct if kernel in biases)
            found[site.number] = Units(count, (layer.number, *vectors), kernels, with_bias)
    return found


def _is_product(equation: Any) -> bool:
    """Return whether it multiplies inputs on their last axis by a kernel `[..., inputs, outputs]`, as Flax does."""
    layout = equation.params.get("dimension_numbers")
    if equation.primitive.name == "dot_general":
        rows, kernel = (var.aval for var in equation.invars)
        return kernel.ndim == 2 and layout == (((rows.ndim - 1,), (0,)), ((), ()))
    if equation.primitive.name == "conv_general_dilated" and equation.params["feature_group_count"] == 1:
        last = len(layout.rhs_spec) - 1
        return (*layout.rhs_spec[:2], layout.lhs_spec[1], layout.out_spec[1]) == (last, last - 1, last, last)
    return False


def _reorders(equation: Any) -> bool:
    """Return whether the units may no longer follow each other along the last axis."""
    if equation.primitive.name in CUTTING:
        return equation.invars[0].aval.shape[-1:] != equation.outvars[0].aval.shape[-1:]
    return equation.primitive.name in REORDERING
