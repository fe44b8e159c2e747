"""This module turns a JAX function into ONNX nodes. What does not depend on the input is folded into constants."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from cl_jax.errors import InputError
from cl_jax.export.decompositions import DECOMPOSITIONS
from cl_jax.export.graph import Graph
from cl_jax.export.operation import WIDER, WRITABLE, Operation, rounded, widened
from cl_jax.export.operators import translated

CALLS = dict.fromkeys(("jit", "remat2"), "jaxpr")
CALLS |= dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr")
IDENTITIES = ("copy", "device_put", "name", "optimization_barrier", "sharding_constraint", "stop_gradient")


def trace(graph: Graph, function: Callable[..., jax.Array], fixed: Any, inputs: dict[str, jax.ShapeDtypeStruct]) -> str:
    """Add `function(fixed, *inputs)` to the graph, and return the name of its result."""
    traced = jax.make_jaxpr(function)(fixed, *inputs.values())
    needed, _ = dce_jaxpr(traced.jaxpr, [True], instantiate=True)
    names = [graph.cast(name, WIDER[own.dtype]) if own.dtype in WIDER else name for name, own in inputs.items()]
    (result,) = _run(graph, core.ClosedJaxpr(needed, traced.consts), [*jax.tree.leaves(fixed), *names])
    return graph.name_of(widened(result, traced.out_avals[0].dtype))


def _run(graph: Graph, closed: Any, arguments: Sequence[Any]) -> list[Any]:
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(closed, "consts", ()), *arguments], strict=True))

    def read(var: Any) -> Any:
        return np.asarray(var.val, var.aval.dtype) if hasattr(var, "val") else values[var]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, _results(graph, equation, [*map(read, equation.invars)]), strict=True))
    return [*map(read, jaxpr.outvars)]


def _results(graph: Graph, equation: Any, operands: list[Any]) -> list[Any]:
    primitive, options, avals = equation.primitive, equation.params, [var.aval for var in equation.outvars]
    if not any(aval.size for aval in avals):  # This is an empty array, or a debugging print.
        return [np.zeros(aval.shape, aval.dtype) for aval in avals]
    if not any(isinstance(operand, str) for operand in operands):
        result = primitive.bind(*operands, **primitive.get_bind_params(options))
        return result if primitive.multiple_results else [result]
    if primitive.name in IDENTITIES:
        return operands
    if primitive.name in CALLS:
        return _run(graph, options[CALLS[primitive.name]], operands)
    if primitive.name == "cond" and not isinstance(operands[0], str):
        return _run(graph, options["branches"][int(operands[0])], operands[1:])
    if primitive.name == "scan":
        return _unrolled_scan(graph, equation, operands)
    if primitive.name == "while":
        return _unrolled_while(graph, options, operands)
    if foreign := [var.aval.dtype for var in (*equation.invars, *equation.outvars) if var.aval.dtype not in WRITABLE]:
        raise _refusal(f"JAX's {primitive.name} on values of type {foreign[0]}")
    if (result := translated(graph, Operation.of(equation, operands))) is not None:
        results = result if primitive.multiple_results else [result]
        return [rounded(graph, own, aval.dtype) for own, aval in zip(results, avals, strict=True)]
    if primitive.name in DECOMPOSITIONS:
        types = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in equation.invars]
        return _run(graph, jax.make_jaxpr(partial(DECOMPOSITIONS[primitive.name], **options))(*types), operands)
    raise _refusal(f"JAX's {primitive.name}")


def _refusal(what: str) -> InputError:
    return InputError(f"the model uses {what}, which export cannot write as ONNX. Use cl_jax.load")


def _unrolled_while(graph: Graph, options: dict[str, Any], operands: list[Any]) -> list[Any]:
    tests, body = options["cond_nconsts"], options["body_nconsts"]
    carry = operands[tests + body :]
    while not isinstance(going := _run(graph, options["cond_jaxpr"], operands[:tests] + carry)[0], str):
        if not going:
            return carry
        carry = _run(graph, options["body_jaxpr"], operands[tests : tests + body] + carry)
    raise _refusal("JAX's while with a number of turns that depends on the input")


def _unrolled_scan(graph: Graph, equation: Any, operands: list[Any]) -> list[Any]:
    body, order = equation.params["jaxpr"], -1 if equation.params["reverse"] else 1

    def unstacked(outer: Any, inner: Any) -> int:
        return sum(var.aval.ndim == own.ndim for var, own in zip(outer, inner, strict=True))

    carried, end = unstacked(equation.outvars, body.out_avals), unstacked(equation.invars, body.in_avals)
    carry, turns = operands[end - carried : end], []
    for turn in range(equation.params["length"])[::order]:
        rows = [graph.add("Gather", x, np.int64(turn)) if isinstance(x, str) else x[turn] for x in operands[end:]]
        results = _run(graph, body, [*operands[: end - carried], *carry, *rows])
        carry, outputs = results[:carried], zip(results[carried:], body.out_avals[carried:], strict=True)
        turns.append([graph.add("Unsqueeze", widened(output, aval.dtype), [0]) for output, aval in outputs])
    return [*carry, *(graph.add("Concat", *stack[::order], axis=0) for stack in zip(*turns, strict=True))]
