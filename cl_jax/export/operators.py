"""JAX's primitives as ONNX operators, for fixed shapes."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import jax
import numpy as np
from jax import lax

from cl_jax.errors import InputError
from cl_jax.export import indexing
from cl_jax.export.graph import Graph, Operation, Value

# ONNX has an operator of the same name for each of these.
ARITHMETIC = ("add", "sub", "mul", "div", "max", "min", "neg", "abs", "sign", "floor", "ceil", "pow", "sqrt")
ANALYTIC = ("exp", "log", "erf", "sin", "cos", "tan", "asin", "acos", "atan")
HYPERBOLIC = ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")

ELEMENTWISE = {
    **{name: name.title() for name in ARITHMETIC + ANALYTIC + HYPERBOLIC},
    "add_any": "Add",
    "logistic": "Sigmoid",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
REDUCTIONS = {
    "reduce_sum": "ReduceSum",
    "reduce_prod": "ReduceProd",
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
}
BOOLEAN_REDUCTIONS = REDUCTIONS | {"reduce_or": "ReduceMax", "reduce_and": "ReduceMin"}

Translation = str | list[str] | None


def translate(graph: Graph, operation: Operation) -> Translation:
    """Add an operation to the graph. Return its result's name, a list of names, or None if no operator matches."""
    for translate_family in (_elementwise, _reduction, _reshaping, indexing.translate, _linear):
        result = translate_family(graph, operation)
        if result is not None:
            return result
    return None


def _as_number(graph: Graph, operation: Operation, value: Value) -> Value:
    """Cast an operand to integers if the operation is on booleans, which most operators do not take."""
    return graph.cast(value, np.int32) if operation.is_boolean else value


def _elementwise(graph: Graph, operation: Operation) -> Translation:
    name = operation.name
    operands = operation.operands
    dtype = operation.result.dtype
    match name:
        case _ if name in ELEMENTWISE:
            numbers = [_as_number(graph, operation, operand) for operand in operands]
            result = graph.add(ELEMENTWISE[name], *numbers)
            return graph.cast(result, dtype) if operation.is_boolean else result
        case "and" | "or" | "xor" | "not":
            prefix = "" if operation.is_boolean else "Bitwise"
            return graph.add(prefix + name.title(), *operands)
        case "rem":
            return graph.add("Mod", *operands, fmod=1)
        case "round" if operation.options["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
            return graph.add("Round", operands[0])
        case "rsqrt":
            return graph.add("Reciprocal", graph.add("Sqrt", operands[0]))
        case "integer_pow":
            return graph.add("Pow", operands[0], np.array(operation.options["y"], dtype))
        case "convert_element_type":
            return graph.cast(operands[0], dtype)
        case "select_n" if operation.is_boolean and len(operands) == 3:
            condition, if_false, if_true = operands
            return graph.where(condition, if_true, if_false, dtype)
    return None


def _reduction(graph: Graph, operation: Operation) -> Translation:
    x = operation.operands[0]
    options = operation.options
    dtype = operation.result.dtype
    reductions = BOOLEAN_REDUCTIONS if operation.is_boolean else REDUCTIONS
    match operation.name:
        case name if name in reductions:
            numbers = _as_number(graph, operation, x)
            reduced = graph.add(reductions[name], numbers, options["axes"], keepdims=0, noop_with_empty_axes=1)
            return graph.cast(reduced, dtype)
        case "argmax" | "argmin":
            operator = "ArgMax" if operation.name == "argmax" else "ArgMin"
            indices = graph.add(operator, _as_number(graph, operation, x), axis=options["axes"][0], keepdims=0)
            return graph.cast(indices, dtype)
        case "top_k":
            numbers = _as_number(graph, operation, x)
            values, indices = graph.add_several("TopK", 2, numbers, [options["k"]], axis=options["axis"])
            return [graph.cast(values, dtype), graph.cast(indices, np.int32)]
        case "cumsum":
            return graph.add("CumSum", x, np.int64(options["axis"]), reverse=int(options["reverse"]))
        case "reduce_window_max" | "reduce_window_sum" if dtype == np.float32:
            return _pool(graph, operation)
    return None


def _pool(graph: Graph, operation: Operation) -> str | None:
    """Pool over the axes between the examples and the channels, with less padding than a window."""
    options = operation.options
    window = options["window_dimensions"]
    strides = options["window_strides"]
    padding = options["padding"]
    is_dilated = {*options["base_dilation"], *options["window_dilation"]} != {1}
    if not 3 <= len(window) <= 5 or is_dilated:
        return None
    pools_outer_axes = {window[0], window[-1], strides[0], strides[-1]} != {1}
    padding_fits = all(min(edges) >= 0 and max(edges) < length for edges, length in zip(padding, window, strict=True))
    if pools_outer_axes or not padding_fits:
        return None

    channels_first = [0, len(window) - 1, *range(1, len(window) - 1)]
    x = graph.transpose(operation.operands[0], channels_first)
    before, after = zip(*padding[1:-1], strict=True)
    attributes = {"kernel_shape": window[1:-1], "strides": strides[1:-1], "pads": before + after}
    if operation.name == "reduce_window_max":
        pooled = graph.add("MaxPool", x, **attributes)
    else:
        means = graph.add("AveragePool", x, count_include_pad=1, **attributes)
        pooled = graph.add("Mul", means, np.float32(math.prod(window)))
    return graph.transpose(pooled, np.argsort(channels_first).tolist())


def _reshaping(graph: Graph, operation: Operation) -> Translation:
    x = operation.operands[0]
    options = operation.options
    shape = operation.result.shape
    match operation.name:
        case "reshape":
            return graph.reshape(graph.transpose(x, options["dimensions"] or ()), shape)
        case "squeeze":
            return graph.reshape(x, shape)
        case "transpose":
            return graph.transpose(x, options["permutation"])
        case "broadcast_in_dim":
            lengths = dict(zip(options["broadcast_dimensions"], operation.shapes[0], strict=True))
            aligned = graph.reshape(x, [lengths.get(axis, 1) for axis in range(len(shape))])
            return graph.add("Expand", aligned, shape)
        case "concatenate":
            return graph.add("Concat", *operation.operands, axis=options["dimension"])
        case "stack":
            parts = [graph.add("Unsqueeze", operand, [options["axis"]]) for operand in operation.operands]
            return graph.add("Concat", *parts, axis=options["axis"])
        case "tile":
            return graph.add("Tile", x, options["reps"])
        case "split":
            edges = np.cumsum([0, *options["sizes"]]).tolist()
            return [graph.add("Slice", x, [start], [end], [options["axis"]]) for start, end in pairwise(edges)]
        case "slice":
            axes = list(range(len(shape)))
            steps = options["strides"] or (1,) * len(shape)
            return graph.add("Slice", x, options["start_indices"], options["limit_indices"], axes, steps)
        case "pad" if _only_adds_edges(options["padding_config"]):
            before, after, _ = zip(*options["padding_config"], strict=True)
            return graph.add("Pad", x, before + after, operation.operands[1])
    return None


def _only_adds_edges(padding: Sequence[tuple[int, int, int]]) -> bool:
    """Return whether a padding neither crops nor puts anything between the values, which `Pad` cannot do."""
    return all(before >= 0 and after >= 0 and interior == 0 for before, after, interior in padding)


def _linear(graph: Graph, operation: Operation) -> Translation:
    match operation.name:
        case "dot_general":
            return _matmul(graph, operation)
        case "conv_general_dilated":
            return _convolution(graph, operation)
        case "triangular_solve":
            return _triangular_solve(graph, operation)
    return None


def _matmul(graph: Graph, operation: Operation) -> str:
    """Write a general contraction as `[batch, rows, summed] @ [batch, summed, columns]`."""
    left, right = operation.operands
    left_type, right_type = operation.types
    (left_summed, right_summed), (left_batch, right_batch) = operation.options["dimension_numbers"]
    rows = [axis for axis in range(left_type.ndim) if axis not in (*left_summed, *left_batch)]
    columns = [axis for axis in range(right_type.ndim) if axis not in (*right_summed, *right_batch)]

    result = operation.result
    dtype = np.dtype(np.int32) if result.dtype == bool else result.dtype
    left = _as_matrices(graph, left, left_type, (left_batch, rows, left_summed), dtype)
    right = _as_matrices(graph, right, right_type, (right_batch, right_summed, columns), dtype)
    product = graph.reshape(graph.add("MatMul", left, right), result.shape)
    return product if result.dtype == dtype else graph.cast(product, result.dtype)


def _as_matrices(
    graph: Graph, x: Value, x_type: jax.ShapeDtypeStruct, groups: Sequence[Sequence[int]], dtype: Any
) -> Value:
    """Merge each of three groups of axes into one axis. The first group is the batch, which is left out if empty."""
    if not groups[0]:
        groups = groups[1:]
    ordered = graph.transpose(x, [axis for group in groups for axis in group])
    shape = [math.prod(x_type.shape[axis] for axis in group) for group in groups]
    matrices = graph.reshape(ordered, shape) if isinstance(x, str) else np.reshape(ordered, shape)
    return matrices if x_type.dtype == dtype else graph.cast(matrices, dtype)


def _triangular_solve(graph: Graph, operation: Operation) -> str | None:
    """Multiply by the inverse of a constant matrix, because ONNX has no solver."""
    matrix, sides = operation.operands
    if isinstance(matrix, str):
        return None
    identity = np.broadcast_to(np.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
    inverse = np.asarray(lax.linalg.triangular_solve(matrix, identity, **operation.options))
    factors = (inverse, sides) if operation.options["left_side"] else (sides, inverse)
    return graph.add("MatMul", *factors)


def _convolution(graph: Graph, operation: Operation) -> str | None:
    options = operation.options
    if options["batch_group_count"] > 1 or not options["padding"] or operation.types[0].dtype != np.float32:
        raise InputError("export writes only convolutions of floats, without batch groups. Use cl_jax.load")
    before, after = zip(*options["padding"], strict=True)
    if min(before + after) < 0 or max(options["lhs_dilation"]) > 1:
        return None  # A decomposition pads and dilates the input first.

    x, kernel = operation.operands
    input_order, kernel_order, output_order = options["dimension_numbers"]
    convolved = graph.add(
        "Conv",
        graph.transpose(x, input_order),
        graph.transpose(kernel, kernel_order),
        group=options["feature_group_count"],
        strides=options["window_strides"],
        pads=before + after,
        dilations=options["rhs_dilation"],
    )
    return graph.transpose(convolved, np.argsort(output_order).tolist())
