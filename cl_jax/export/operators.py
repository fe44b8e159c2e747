"""JAX's primitives as ONNX operators, for fixed shapes."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
from jax import lax

from cl_jax.export.graph import Graph

SAME = {
    name.lower(): name
    for name in [
        "Add",
        "Sub",
        "Mul",
        "Div",
        "Max",
        "Min",
        "Neg",
        "Abs",
        "Sign",
        "Exp",
        "Log",
        "Sqrt",
        "Erf",
        "Tanh",
        "Pow",
        "And",
        "Or",
        "Not",
    ]
}
SAME |= {
    "logistic": "Sigmoid",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
SAME |= {"floor": "Floor", "sin": "Sin", "cos": "Cos", "stop_gradient": "Identity", "copy": "Identity"}
REDUCTIONS = {"reduce_sum": "ReduceSum", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin"}
REDUCTIONS |= {"reduce_or": "ReduceMax", "reduce_and": "ReduceMin"}


def translated(graph: Graph, equation: Any, operands: list[Any]) -> Any:
    """None where there is no translation."""
    name, options, add = equation.primitive.name, equation.params, graph.add
    (x, *rest), shapes, result = operands, [var.aval.shape for var in equation.invars], equation.outvars[0].aval
    if name in SAME:
        return add(SAME[name], *operands)
    if name in REDUCTIONS:
        numbers = graph.cast(x, np.int32) if result.dtype == bool else x
        return graph.cast(
            add(REDUCTIONS[name], numbers, options["axes"], keepdims=0, noop_with_empty_axes=1), result.dtype
        )
    match name:
        case "ne":
            return add("Not", add("Equal", *operands))
        case "is_finite":
            return add("Less", add("Abs", x), np.array(np.inf, equation.invars[0].aval.dtype))
        case "rsqrt":
            return add("Reciprocal", add("Sqrt", x))
        case "square":
            return add("Mul", x, x)
        case "integer_pow":
            return add("Pow", x, np.array(options["y"], result.dtype))
        case "erfc":
            return add("Sub", np.float32(1), add("Erf", x))
        case "log1p":
            return add("Log", add("Add", x, np.float32(1)))
        case "expm1":
            return add("Sub", add("Exp", x), np.float32(1))
        case "convert_element_type":
            return graph.cast(x, result.dtype)
        case "select_n" if len(rest) == 2:
            sides = [graph.cast(side, np.int32) if result.dtype.itemsize < 4 else side for side in rest[::-1]]
            return graph.cast(add("Where", x, *sides), result.dtype)
        case "argmax" | "argmin":
            return graph.cast(add(f"Arg{name[3:].title()}", x, axis=options["axes"][0], keepdims=0), result.dtype)
        case "reshape" | "squeeze" if not (name == "reshape" and options["dimensions"]):
            return graph.reshape(x, result.shape)
        case "transpose":
            return graph.transpose(x, options["permutation"])
        case "broadcast_in_dim":
            lengths = dict(zip(options["broadcast_dimensions"], shapes[0], strict=True))
            return add("Expand", graph.reshape(x, [lengths.get(axis, 1) for axis in range(result.ndim)]), result.shape)
        case "concatenate":
            return add("Concat", *operands, axis=options["dimension"])
        case "stack":
            return add("Concat", *(add("Unsqueeze", own, [options["axis"]]) for own in operands), axis=options["axis"])
        case "split":
            edges = np.cumsum([0, *options["sizes"]]).tolist()
            return [add("Slice", x, [start], [end], [options["axis"]]) for start, end in pairwise(edges)]
        case "slice":
            steps = options["strides"] or (1,) * result.ndim
            return add("Slice", x, options["start_indices"], options["limit_indices"], [*range(result.ndim)], steps)
        case "pad" if not any(between for *_, between in options["padding_config"]):
            before, after, _ = zip(*options["padding_config"], strict=True)
            return add("Pad", x, before + after, rest[0])
        case "gather" | "dynamic_slice" | "rev" if not any(isinstance(index, str) for index in rest):
            places = equation.primitive.bind(
                np.arange(math.prod(shapes[0])).reshape(shapes[0]), *rest, **_clipping(options)
            )
            return add("Gather", graph.reshape(x, [-1]), places)
        case "gather":
            return _take(graph, x, rest[0], shapes, result.shape, options)
        case "scatter" if isinstance(rest[0], str):
            return _scattered(graph, operands, shapes, options["dimension_numbers"])
        case "dynamic_update_slice" | "scatter":
            return _overwritten(graph, equation, operands, 2 if name == "scatter" else 1)
        case "dot_general":
            return graph.reshape(_product(graph, operands, shapes, options), result.shape)
        case "conv_general_dilated" if set(options["lhs_dilation"]) == {1}:
            return _convolution(graph, operands, options)
        case "reduce_window_max" | "reduce_window_sum":
            return _pool(graph, x, name.endswith("max"), options)
    return None


def _clipping(options: dict[str, Any]) -> dict[str, Any]:
    return options | {"fill_value": 0} if "fill_value" in options else options


def _overwritten(graph: Graph, equation: Any, operands: list[Any], update: int) -> str | None:
    """The primitive itself tells where each value goes, when it is run on the values' places."""
    old, new = (equation.invars[index].aval for index in (0, update))
    marks = {0: np.arange(old.size).reshape(old.shape), update: old.size + np.arange(new.size).reshape(new.shape)}
    given = [marks.get(index, operand) for index, operand in enumerate(operands)]
    if any(isinstance(operand, str) for operand in given):
        return None
    both = graph.add("Concat", *(graph.reshape(operands[index], [-1]) for index in marks), axis=0)
    return graph.add("Gather", both, equation.primitive.bind(*given, **equation.params))


def _scattered(graph: Graph, operands: list[Any], shapes: list[Any], numbers: Any) -> str:
    """At computed indices, which must be in bounds: each shifts its window from where an index of 0 would put it."""
    (x, indices, updates), (shape, of_indices, of_updates) = operands, shapes
    windows, single = numbers.update_window_dims, numbers.inserted_window_dims + numbers.operand_batching_dims
    lengths = (of_updates[axis] for axis in windows)
    sizes = [1 if axis in single else next(lengths) for axis in range(len(shape))]
    places = np.arange(math.prod(shape)).reshape(shape)
    unshifted = lax.gather(places, np.zeros(of_indices, np.int32), lax.GatherDimensionNumbers(*numbers), sizes)
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in numbers.scatter_dims_to_operand_dims], np.int32)
    shifts = graph.add("ReduceSum", graph.add("Mul", graph.cast(indices, np.int32), strides), [-1], keepdims=0)
    shifts = graph.reshape(shifts, [1 if axis in windows else length for axis, length in enumerate(of_updates)])
    flat = (graph.reshape(own, [-1]) for own in (x, graph.add("Add", unshifted, shifts), updates))
    return graph.reshape(graph.add("ScatterElements", *flat), shape)


def _take(graph: Graph, x: Any, indices: str, shapes: list[Any], shape: tuple[int, ...], options: Any) -> str | None:
    """Whole slices at indices into the leading axes, as of an embedding."""
    numbers, count = options["dimension_numbers"], shapes[1][-1]
    leading, whole = tuple(range(count)), (*[1] * count, *shapes[0][count:])
    if tuple(numbers.start_index_map) != leading or tuple(options["slice_sizes"]) != whole:
        return None
    return graph.reshape(graph.add("GatherND", x, graph.cast(indices, np.int64)), shape)


def _product(graph: Graph, operands: list[Any], shapes: list[Any], options: Any) -> str:
    matrices = []
    for side, (x, shape, summed, batch) in enumerate(zip(operands, shapes, *options["dimension_numbers"], strict=True)):
        free = [axis for axis in range(len(shape)) if axis not in (*summed, *batch)]
        groups = (batch, summed, free) if side else (batch, free, summed)
        ordered = graph.transpose(x, [axis for group in groups for axis in group])
        sides = [math.prod(shape[axis] for axis in group) for group in groups][not batch :]
        matrices.append(graph.reshape(ordered, sides) if isinstance(x, str) else np.reshape(ordered, sides))
    return graph.add("MatMul", *matrices)


def _convolution(graph: Graph, operands: list[Any], options: Any) -> str:
    *orders, order = options["dimension_numbers"]
    before, after = zip(*options["padding"], strict=True)
    shape = {"strides": options["window_strides"], "pads": before + after, "dilations": options["rhs_dilation"]}
    z = graph.add("Conv", *map(graph.transpose, operands, orders), group=options["feature_group_count"], **shape)
    return graph.transpose(z, np.argsort(order).tolist())


def _pool(graph: Graph, x: str, largest: bool, options: Any) -> str | None:
    """Over the axes between the examples and the channels."""
    window, strides, padding = (options[key] for key in ("window_dimensions", "window_strides", "padding"))
    if len(window) < 3 or {window[0], window[-1], *options["base_dilation"], *options["window_dilation"]} != {1}:
        return None
    order, (before, after) = [0, len(window) - 1, *range(1, len(window) - 1)], zip(*padding[1:-1], strict=True)
    shape = {"kernel_shape": window[1:-1], "strides": strides[1:-1], "pads": before + after}
    if largest:
        pooled = graph.add("MaxPool", graph.transpose(x, order), **shape)
    else:
        means = graph.add("AveragePool", graph.transpose(x, order), count_include_pad=1, **shape)
        pooled = graph.add("Mul", means, np.float32(math.prod(window)))
    return graph.transpose(pooled, np.argsort(order).tolist())
