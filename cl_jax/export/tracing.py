"""From a JAX function to ONNX nodes. What does not depend on the input is computed here, and so leaves no node."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from cl_jax.errors import InputError
from cl_jax.export.graph import Graph
from cl_jax.export.operators import translated

CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr", "checkpoint": "jaxpr"}


def trace(graph: Graph, function: Callable[..., jax.Array], fixed: Any, inputs: dict[str, jax.ShapeDtypeStruct]) -> str:
    """Adds `function(fixed, *inputs)` to the graph, and names its result."""
    traced = jax.make_jaxpr(function)(fixed, *inputs.values())
    needed, _ = dce_jaxpr(traced.jaxpr, [True], instantiate=True)
    return graph.named(_run(graph, core.ClosedJaxpr(needed, traced.consts), [*jax.tree.leaves(fixed), *inputs])[0])


def _run(graph: Graph, closed: Any, arguments: Sequence[Any]) -> list[Any]:
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(closed, "consts", ()), *arguments], strict=True))

    def read(var: Any) -> Any:
        return np.asarray(var.val, var.aval.dtype) if hasattr(var, "val") else values[var]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, _results(graph, equation, [*map(read, equation.invars)]), strict=True))
    return [*map(read, jaxpr.outvars)]


def _results(graph: Graph, equation: Any, operands: list[Any]) -> list[Any]:
    primitive, options = equation.primitive, equation.params
    if not any(isinstance(operand, str) for operand in operands):
        result = primitive.bind(*operands, **primitive.get_bind_params(options))
        return result if primitive.multiple_results else [result]
    if primitive.name in CALLS:
        return _run(graph, options[CALLS[primitive.name]], operands)
    if primitive.name == "cond" and not isinstance(operands[0], str):
        return _run(graph, options["branches"][int(operands[0])], operands[1:])
    if primitive.name == "scan" and not options["reverse"]:
        return _unrolled(graph, equation, operands)
    if primitive.name == "while":
        tests, body = options["cond_nconsts"], options["body_nconsts"]
        carry = operands[tests + body :]
        while not isinstance(going := _run(graph, options["cond_jaxpr"], operands[:tests] + carry)[0], str):
            if not going:
                return carry
            carry = _run(graph, options["body_jaxpr"], operands[tests : tests + body] + carry)
    elif (result := translated(graph, equation, operands)) is not None:
        return result if primitive.multiple_results else [result]
    raise InputError(f"the model uses JAX's {primitive.name}, which export cannot write as ONNX. Use cl_jax.load")


def _unrolled(graph: Graph, equation: Any, operands: list[Any]) -> list[Any]:
    body = equation.params["jaxpr"]

    def unstacked(outer: Any, inner: Any) -> int:
        return sum(var.aval.ndim == own.ndim for var, own in zip(outer, inner, strict=True))

    carried, end = unstacked(equation.outvars, body.out_avals), unstacked(equation.invars, body.in_avals)
    carry, turns = operands[end - carried : end], []
    for turn in range(equation.params["length"]):
        rows = [graph.add("Gather", x, np.int64(turn)) if isinstance(x, str) else x[turn] for x in operands[end:]]
        results = _run(graph, body, [*operands[: end - carried], *carry, *rows])
        carry = results[:carried]
        turns.append([graph.add("Unsqueeze", result, [0]) for result in results[carried:]])
    return [*carry, *(graph.add("Concat", *stack, axis=0) for stack in zip(*turns, strict=True))]
