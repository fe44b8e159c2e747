"""JAX's primitives as ONNX operators, for fixed shapes."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
from jax import lax

from cl_jax.errors import InputError
from cl_jax.export import indexing
from cl_jax.export.graph import Graph
from cl_jax.export.operation import Operation

ARITHMETIC = ("add", "sub", "mul", "div", "max", "min", "neg", "abs", "sign", "floor", "ceil", "pow", "sqrt")
ANALYTIC = ("exp", "log", "erf", "sin", "cos", "tan", "asin", "acos", "atan")
HYPERBOLIC = ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")
ELEMENTWISE = {name: name.title() for name in ARITHMETIC + ANALYTIC + HYPERBOLIC}
ELEMENTWISE |= {"add_any": "Add", "logistic": "Sigmoid"}
ELEMENTWISE |= {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
REDUCTIONS = {f"reduce_{name}": f"Reduce{name.title()}" for name in ("sum", "prod", "max", "min")}
LOGICAL_REDUCTIONS = {"reduce_or": "ReduceMax", "reduce_and": "ReduceMin"}


def translated(graph: Graph, operation: Operation) -> Any:
    """Return the result's name, or a list of names, or None where no operator matches."""
    name, options, operands, add = operation.primitive.name, operation.options, operation.operands, graph.add
    (x, *rest), shapes, result = operands, operation.shapes, operation.result
    is_bool = operation.types[0].dtype == bool
    constant = [not isinstance(operand, str) for operand in operands]

    def number(value: Any) -> Any:
        return graph.cast(value, np.int32) if is_bool else value

    if name in ELEMENTWISE:
        value = add(ELEMENTWISE[name], *map(number, operands))
        return graph.cast(value, result.dtype) if is_bool else value
    if reduction := (REDUCTIONS | LOGICAL_REDUCTIONS if is_bool else REDUCTIONS).get(name):
        return graph.cast(add(reduction, number(x), options["axes"], keepdims=0, noop_with_empty_axes=1), result.dtype)
    if name in indexing.SCATTERS and (name != "scatter" or options["update_jaxpr"] is None):
        return indexing.scatter(graph, operation)
    match name:
        case "and" | "or" | "xor" | "not":
            return add(name.title() if is_bool else f"Bitwise{name.title()}", *operands)
        case "rem":
            return add("Mod", *operands, fmod=1)
        case "round" if options["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
            return add("Round", x)
        case "rsqrt":
            return add("Reciprocal", add("Sqrt", x))
        case "integer_pow":
            return add("Pow", x, np.array(options["y"], result.dtype))
        case "convert_element_type":
            return graph.cast(x, result.dtype)
        case "select_n" if is_bool and len(rest) == 2:
            return graph.where(x, rest[1], rest[0], result.dtype)
        case "argmax" | "argmin":
            found = add(f"Arg{name[3:].title()}", number(x), axis=options["axes"][0], keepdims=0)
            return graph.cast(found, result.dtype)
        case "top_k":
            values, places = graph.add_several("TopK", 2, number(x), [options["k"]], axis=options["axis"])
            return [graph.cast(values, result.dtype), graph.cast(places, np.int32)]
        case "cumsum":
            return add("CumSum", x, np.int64(options["axis"]), reverse=int(options["reverse"]))
        case "reshape" | "squeeze":
            order = options["dimensions"] if name == "reshape" else None
            return graph.reshape(graph.transpose(x, order or ()), result.shape)
        case "transpose":
            return graph.transpose(x, options["permutation"])
        case "broadcast_in_dim":
            lengths = dict(zip(options["broadcast_dimensions"], shapes[0], strict=True))
            return add("Expand", graph.reshape(x, [lengths.get(axis, 1) for axis in range(result.ndim)]), result.shape)
        case "concatenate":
            return add("Concat", *operands, axis=options["dimension"])
        case "stack":
            return add("Concat", *(add("Unsqueeze", own, [options["axis"]]) for own in operands), axis=options["axis"])
        case "tile":
            return add("Tile", x, options["reps"])
        case "split":
            edges = np.cumsum([0, *options["sizes"]]).tolist()
            return [add("Slice", x, [start], [end], [options["axis"]]) for start, end in pairwise(edges)]
        case "slice":
            steps = options["strides"] or (1,) * result.ndim
            return add("Slice", x, options["start_indices"], options["limit_indices"], [*range(result.ndim)], steps)
        case "pad" if all(min(before, after) >= 0 == inner for before, after, inner in options["padding_config"]):
            before, after, _ = zip(*options["padding_config"], strict=True)
            return add("Pad", x, before + after, rest[0])
        case "pad" | "dynamic_update_slice" if all(constant[2:]):
            return indexing.rearranged(graph, operation, moved=2)
        case "gather" | "rev" if all(constant[1:]):
            return indexing.rearranged(graph, operation)
        case "gather":
            return indexing.gather(graph, operation)
        case "dynamic_slice":
            return indexing.dynamic_slice(graph, operation)
        case "dynamic_update_slice":
            return indexing.dynamic_update_slice(graph, operation)
        case "dot_general":
            return _product(graph, operation)
        case "conv_general_dilated":
            return _convolution(graph, operation)
        case "reduce_window_max" | "reduce_window_sum" if result.dtype == np.float32:
            return _pool(graph, x, name.endswith("max"), options)
    return None


def _product(graph: Graph, operation: Operation) -> str:
    result, matrices = operation.result, []
    dtype = np.dtype(np.int32) if result.dtype == bool else result.dtype
    sides = zip(operation.operands, operation.types, *operation.options["dimension_numbers"], strict=True)
    for side, (x, own, summed, batch) in enumerate(sides):
        free = [axis for axis in range(own.ndim) if axis not in (*summed, *batch)]
        groups = (batch, summed, free) if side else (batch, free, summed)
        ordered = graph.transpose(x, [axis for group in groups for axis in group])
        shape = [math.prod(own.shape[axis] for axis in group) for group in groups][not batch :]
        matrix = graph.reshape(ordered, shape) if isinstance(x, str) else np.reshape(ordered, shape)
        matrices.append(matrix if own.dtype == dtype else graph.cast(matrix, dtype))
    product = graph.reshape(graph.add("MatMul", *matrices), result.shape)
    return product if result.dtype == dtype else graph.cast(product, result.dtype)


def _convolution(graph: Graph, operation: Operation) -> str | None:
    options, operands = operation.options, operation.operands
    if options["batch_group_count"] > 1 or not options["padding"] or operation.types[0].dtype != np.float32:
        raise InputError("export writes only convolutions of floats, without batch groups. Use cl_jax.load")
    *orders, order = options["dimension_numbers"]
    before, after = zip(*options["padding"], strict=True)
    if min(before + after) < 0 or max(options["lhs_dilation"]) > 1:
        return None
    shape = {"strides": options["window_strides"], "pads": before + after, "dilations": options["rhs_dilation"]}
    z = graph.add("Conv", *map(graph.transpose, operands, orders), group=options["feature_group_count"], **shape)
    return graph.transpose(z, np.argsort(order).tolist())


def _pool(graph: Graph, x: str, largest: bool, options: Any) -> str | None:
    """Pool over the axes between the examples and the channels, with less padding than a window."""
    window, strides, padding = (options[key] for key in ("window_dimensions", "window_strides", "padding"))
    steps = {window[0], window[-1], strides[0], strides[-1], *options["base_dilation"], *options["window_dilation"]}
    fits = all(0 <= edge < length for edges, length in zip(padding, window, strict=True) for edge in edges)
    if not 3 <= len(window) <= 5 or steps != {1} or not fits:
        return None
    order, (before, after) = [0, len(window) - 1, *range(1, len(window) - 1)], zip(*padding[1:-1], strict=True)
    shape = {"kernel_shape": window[1:-1], "strides": strides[1:-1], "pads": before + after}
    if largest:
        pooled = graph.add("MaxPool", graph.transpose(x, order), **shape)
    else:
        means = graph.add("AveragePool", graph.transpose(x, order), count_include_pad=1, **shape)
        pooled = graph.add("Mul", means, np.float32(math.prod(window)))
    return graph.transpose(pooled, np.argsort(order).tolist())
