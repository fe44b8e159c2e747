"""Finding a model's dense and convolutional layers, and the weights into and out of its units, by tracing it.

The trace is of one example, for which the built-in convolutions are plain products of patches. A parameter is known by
its place among the leaves of all parameters.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from cl_jax.core.model import Model, sites_running
from cl_jax.ops.plasticity import Units
from cl_jax.ops.trees import Params

SITE = "activation site"
REORDERING_PRIMITIVES = ("transpose", "rev")
CUTTING_PRIMITIVES = ("slice", "dynamic_slice", "split", "gather", "pad")


class Node(NamedTuple):
    """Something that values come from or go to."""

    kind: str  # It is "input", "kernel", "vector", "product", "site", "output" or "reordered".
    number: int = 0  # A site has its number, and a kernel, vector or product has its parameter's place.


class Wiring(NamedTuple):
    """How a model's layers connect.

    Attributes:
        traced: the model's jaxpr.
        products: each plain layer's product, by its kernel's place, in the order in which they run.
        sources: for each product, site and the output, what reaches it with no other product or site between.
        biases: by a kernel's place, that of the vector which is added straight to its product.
    """

    traced: core.ClosedJaxpr
    products: dict[int, core.JaxprEqn]
    sources: dict[Node, set[Node]]
    biases: dict[int, int]


def trace_wiring(function: Callable[[Params, Any], jax.Array], params: Params, example: Any) -> Wiring:
    """Follow each value of `function(params, example)` back to the nearest products and sites."""
    traced = jax.make_jaxpr(function)(params, example)
    walk = _Walk(traced.jaxpr, jax.tree.leaves(params))
    for equation in traced.jaxpr.eqns:
        walk.follow(equation)
    sources = walk.sources | {Node("output"): walk.origins_of(traced.jaxpr.outvars)}

    # A kernel that is tied, or that is used in any other way too, is no plain layer.
    all_origins = set[Node]().union(*sources.values())
    plain = {}
    for place, product in walk.products.items():
        if walk.uses[place] == 1 and Node("kernel", place) not in all_origins:
            plain[place] = product
    return Wiring(traced, plain, sources, walk.biases)


class _Walk:
    """A walk through a jaxpr's equations, which knows for each variable the nodes that its value comes from."""

    def __init__(self, jaxpr: core.Jaxpr, leaves: list[jax.Array]) -> None:
        self.products: dict[int, core.JaxprEqn] = {}
        self.sources: dict[Node, set[Node]] = {}
        self.biases: dict[int, int] = {}
        self.uses = Counter[int]()
        self._leaves = leaves
        self._origins = {id(variable): {Node("input")} for variable in jaxpr.invars}
        for place, leaf in enumerate(leaves):
            self._origins[id(jaxpr.invars[place])] = {Node("kernel" if leaf.ndim > 1 else "vector", place)}

    def origins_of(self, variables: Iterable[Any]) -> set[Node]:
        origins: set[Node] = set()
        for variable in variables:
            origins |= self._origins.get(id(variable), set())
        return origins

    def follow(self, equation: core.JaxprEqn) -> None:
        """Note where the results of an equation come from."""
        origins = self.origins_of(equation.invars)
        place = self._kernel_place(equation)
        if equation.params.get("name") == SITE:
            sites_so_far = sum(node.kind == "site" for node in self.sources)
            origins = self._add_node(Node("site", sites_so_far), origins)
        elif place is not None:
            self.products[place] = equation
            self.uses[place] += 1
            origins = self._add_node(Node("product", place), self.origins_of(equation.invars[:1]))
        elif self._adds_bias(equation):
            product, vector = sorted(origins)
            self.biases.setdefault(product.number, vector.number)
        elif origins and _reorders(equation):
            origins.add(Node("reordered"))
        for variable in equation.outvars:
            self._origins[id(variable)] = origins

    def _add_node(self, node: Node, sources: set[Node]) -> set[Node]:
        """Note what reaches a node, and return the origins of what leaves it."""
        self.sources.setdefault(node, set()).update(sources)
        return {node}

    def _kernel_place(self, equation: Any) -> int | None:
        """Return the place of the kernel by which an equation multiplies, if it takes one whole and nothing else."""
        if not _is_product(equation):
            return None
        origins = list(self.origins_of(equation.invars[1:2]))
        if len(origins) != 1 or origins[0].kind != "kernel":
            return None
        place = origins[0].number
        operand = equation.invars[1].aval
        kernel = self._leaves[place]
        return place if operand.size == kernel.size and operand.shape[-1] == kernel.shape[-1] else None

    def _adds_bias(self, equation: core.JaxprEqn) -> bool:
        """Return whether an equation adds nothing but a vector to nothing but a product."""
        if equation.primitive.name != "add":
            return False
        kinds = [[node.kind for node in self.origins_of([variable])] for variable in equation.invars]
        return sorted(kinds) == [["product"], ["vector"]]


def layer_inputs(wiring: Wiring, params: Params, example: Any) -> dict[int, jax.Array]:
    """Return the rows that each kernel multiplies, `[positions, inputs]`. A convolution's are its patches."""
    jaxpr = wiring.traced.jaxpr.replace(outvars=[product.invars[0] for product in wiring.products.values()])
    run = core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, wiring.traced.consts))
    values = run(*jax.tree.leaves((params, example)))
    return {place: _as_rows(product, x) for (place, product), x in zip(wiring.products.items(), values, strict=True)}


def _as_rows(product: Any, x: jax.Array) -> jax.Array:
    kernel = product.invars[1].aval
    num_inputs = kernel.size // kernel.shape[-1]
    if product.primitive.name == "conv_general_dilated":  # The same convolution with an identity gives its patches.
        identity = jnp.eye(num_inputs, dtype=x.dtype).reshape(*kernel.shape[:-1], -1)
        x = product.primitive.bind(x, identity, **product.params)
    return x.reshape(-1, num_inputs).astype(jnp.float32)


class _LayerKernel(NamedTuple):
    place: int
    num_inputs: int


def hidden_units(model: Model, body: Params, stats: Params, example: Any, head: int | None) -> dict[int, Units]:
    """Return, by site, the units that one layer alone feeds and that only layers read.

    So a residual sum is left out. `head` is the place of the kernel that reads the features, after the body's leaves
    and that kernel's bias.
    """

    def features(body: Params, example: Any) -> jax.Array:
        with sites_running(lambda z: checkpoint_name(z, SITE)):
            return model.apply(body, stats, example, jnp.ones(1), jax.random.key(0), False)[0]

    wiring = trace_wiring(features, body, example)
    shapes = [leaf.shape for leaf in jax.tree.leaves(body)]
    kernels = {Node("product", place): _LayerKernel(place, shapes[place][-2]) for place in wiring.products}
    biases = {kernel: bias for kernel, bias in wiring.biases.items() if shapes[bias] == shapes[kernel][-1:]}
    if head is not None:
        kernels[Node("output")] = _LayerKernel(head, wiring.traced.out_avals[0].size)
        biases[head] = head - 1

    units_by_site = {}
    for node in wiring.sources:
        units = _units_of_site(node, wiring.sources, kernels, biases, shapes) if node.kind == "site" else None
        if units is not None:
            units_by_site[node.number] = units
    return units_by_site


def _units_of_site(
    site: Node,
    sources: dict[Node, set[Node]],
    kernels: dict[Node, _LayerKernel],
    biases: dict[int, int],
    shapes: list[tuple[int, ...]],
) -> Units | None:
    """Return the weights into and out of a site's units, or None if those cannot be reset by themselves."""

    def feeders(node: Node) -> set[Node]:
        return {origin for origin in sources[node] if origin.kind != "vector"}

    def readers(source: Node) -> list[Node]:
        return [node for node, origins in sources.items() if source in origins]

    if len(feeders(site)) != 1:
        return None
    (layer,) = feeders(site)
    if layer not in kernels or readers(layer) != [site] or not readers(site):
        return None

    count = shapes[layer.number][-1]
    outgoing = []
    outgoing_with_bias = []
    for reader in readers(site):
        if reader not in kernels or feeders(reader) != {site} or kernels[reader].num_inputs % count:
            return None
        place = kernels[reader].place
        outgoing.append(place)
        # Behind a norm, a layer does not get the activations as they are, so they tell nothing about its bias.
        if sources[reader] == {site} and place in biases:
            outgoing_with_bias.append((place, biases[place]))

    vectors = sorted(vector.number for vector in sources[site] - {layer} if shapes[vector.number] == (count,))
    return Units(count, (layer.number, *vectors), tuple(outgoing), tuple(outgoing_with_bias))


def _is_product(equation: Any) -> bool:
    """Return whether an equation multiplies inputs on their last axis by a kernel `[..., inputs, outputs]`."""
    layout = equation.params.get("dimension_numbers")
    if equation.primitive.name == "dot_general":
        rows, kernel = (variable.aval for variable in equation.invars)
        contracted_axes, batch_axes = layout
        return kernel.ndim == 2 and contracted_axes == ((rows.ndim - 1,), (0,)) and batch_axes == ((), ())
    if equation.primitive.name == "conv_general_dilated" and equation.params["feature_group_count"] == 1:
        last = len(layout.rhs_spec) - 1
        has_flax_kernel = tuple(layout.rhs_spec[:2]) == (last, last - 1)
        has_channels_last = layout.lhs_spec[1] == last and layout.out_spec[1] == last
        return has_flax_kernel and has_channels_last
    return False


def _reorders(equation: Any) -> bool:
    """Return whether the units may no longer follow each other along the last axis."""
    if equation.primitive.name in CUTTING_PRIMITIVES:
        return equation.invars[0].aval.shape[-1:] != equation.outvars[0].aval.shape[-1:]
    return equation.primitive.name in REORDERING_PRIMITIVES
