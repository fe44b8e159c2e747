"""Gathers, scatters and dynamic slices in ONNX. An index out of bounds is clipped, filled or dropped as in JAX."""

import math
from collections.abc import Sequence

import numpy as np
from jax import lax

from cl_jax.export.graph import Graph, Operation, Value

SCATTER_REDUCTIONS = {
    "scatter": "none",
    "scatter-add": "add",
    "scatter-mul": "mul",
    "scatter-max": "max",
    "scatter-min": "min",
}

Shape = Sequence[int]


def translate(graph: Graph, operation: Operation) -> str | None:
    """Add an operation that moves values to the graph. Return its result's name, or None if it is no such operation."""
    is_constant = [not isinstance(operand, str) for operand in operation.operands]
    match operation.name:
        case "pad" | "dynamic_update_slice" if all(is_constant[2:]):
            return _rearrange(graph, operation, num_moved=2)
        case "gather" | "rev" if all(is_constant[1:]):
            return _rearrange(graph, operation, num_moved=1)
        case "gather":
            return _gather(graph, operation)
        case "scatter" if operation.options["update_jaxpr"] is not None:
            return None  # It applies a function of the user's.
        case name if name in SCATTER_REDUCTIONS:
            return _scatter(graph, operation)
        case "dynamic_slice":
            return _dynamic_slice(graph, operation)
        case "dynamic_update_slice":
            return _dynamic_update_slice(graph, operation)
    return None


def _rearrange(graph: Graph, operation: Operation, num_moved: int) -> str:
    """Translate a primitive that only moves the values of its first operands, to places that are constant.

    Run on the values' positions instead of the values, the primitive tells where each result comes from.
    """
    values: list[Value] = [graph.reshape(operand, [-1]) for operand in operation.operands[:num_moved]]
    positions = []
    num_values = 0
    for shape in operation.shapes[:num_moved]:
        positions.append(num_values + _positions(shape))
        num_values += math.prod(shape)

    options = dict(operation.options)
    if options.get("fill_value") is not None:
        values.append(np.full(1, options["fill_value"], operation.result.dtype))
        options["fill_value"] = num_values
    sources = operation.primitive.bind(*positions, *operation.operands[num_moved:], **options)
    return graph.add("Gather", graph.add("Concat", *values, axis=0), sources)


def _gather(graph: Graph, operation: Operation) -> str:
    x, indices = operation.operands
    shape, index_shape = operation.shapes
    result = operation.result
    dimensions = operation.options["dimension_numbers"]
    window = operation.options["slice_sizes"]
    starts, is_inside = _clipped_starts(graph, indices, shape, window, dimensions.start_index_map)
    if _takes_whole_rows(shape, index_shape, dimensions, window):
        gathered = graph.reshape(graph.add("GatherND", x, starts), result.shape)
    else:
        sources = _window_positions(graph, starts, shape, index_shape, dimensions, window)
        gathered = graph.add("Gather", graph.reshape(x, [-1]), sources)
    if operation.options["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return gathered
    is_inside = graph.reshape(is_inside, _one_per_window(result.shape, dimensions.offset_dims))
    fill_value = np.array(operation.options["fill_value"], result.dtype)
    return graph.where(is_inside, gathered, fill_value, result.dtype)


def _takes_whole_rows(shape: Shape, index_shape: Shape, dimensions: lax.GatherDimensionNumbers, window: Shape) -> bool:
    """Return whether a gather indexes only the leading axes, as an embedding does, so that `GatherND` can do it."""
    num_indexed = index_shape[-1]
    num_batch_axes = len(index_shape) - 1
    row = (1,) * num_indexed + tuple(shape[num_indexed:])
    return (
        tuple(window) == row
        and not dimensions.operand_batching_dims
        and tuple(dimensions.start_index_map) == tuple(range(num_indexed))
        and all(axis >= num_batch_axes for axis in dimensions.offset_dims)
    )


def _scatter(graph: Graph, operation: Operation) -> str:
    """Scatter into the flattened operand, which gets a spare last place for the updates that are dropped."""
    x, indices, updates = operation.operands
    shape, index_shape, update_shape = operation.shapes
    size = math.prod(shape)
    dimensions = lax.GatherDimensionNumbers(*operation.options["dimension_numbers"])
    unit_axes = (*dimensions.collapsed_slice_dims, *dimensions.operand_batching_dims)
    lengths = (update_shape[axis] for axis in dimensions.offset_dims)
    window = [1 if axis in unit_axes else next(lengths) for axis in range(len(shape))]

    starts, is_inside = _clipped_starts(graph, indices, shape, window, dimensions.start_index_map)
    targets = _window_positions(graph, starts, shape, index_shape, dimensions, window)
    if operation.options["mode"] != lax.GatherScatterMode.CLIP:
        is_inside = graph.reshape(is_inside, _one_per_window(update_shape, dimensions.offset_dims))
        targets = graph.add("Where", is_inside, targets, np.int64(size))

    result_dtype = operation.result.dtype
    dtype = np.dtype(np.int32) if result_dtype.kind == "b" else result_dtype
    flat = graph.reshape(graph.cast(x, dtype), [-1])
    scattered = graph.add(
        "ScatterElements",
        graph.add("Concat", flat, np.zeros(1, dtype), axis=0),
        graph.reshape(targets, [-1]),
        graph.reshape(graph.cast(updates, dtype), [-1]),
        reduction=SCATTER_REDUCTIONS[operation.name],
    )
    without_spare = graph.add("Slice", scattered, [0], [size])
    return graph.cast(graph.reshape(without_spare, shape), result_dtype)


def _dynamic_slice(graph: Graph, operation: Operation) -> str:
    x, *indices = operation.operands
    window = operation.result.shape
    corner = _corner(graph, indices, operation.shapes[0], window)
    return graph.add("Slice", x, corner, graph.add("Add", corner, window))


def _dynamic_update_slice(graph: Graph, operation: Operation) -> str:
    x, update, *indices = operation.operands
    shape, window = operation.shapes[:2]
    axes = tuple(range(len(shape)))
    dimensions = lax.GatherDimensionNumbers(offset_dims=axes, collapsed_slice_dims=(), start_index_map=axes)
    corner = _corner(graph, indices, shape, window)
    targets = _window_positions(graph, corner, shape, (len(shape),), dimensions, window)
    flattened = [graph.reshape(value, [-1]) for value in (x, targets, update)]
    return graph.reshape(graph.add("ScatterElements", *flattened), shape)


def _corner(graph: Graph, indices: Sequence[Value], shape: Shape, window: Shape) -> str:
    """Join one index for each axis into the start of a window that fits."""
    vectors = [graph.reshape(graph.cast(index, np.int64), [1]) for index in indices]
    corner, _ = _clipped_starts(graph, graph.add("Concat", *vectors, axis=0), shape, window, range(len(shape)))
    return corner


def _clipped_starts(graph: Graph, indices: Value, shape: Shape, window: Shape, axes: Sequence[int]) -> tuple[str, str]:
    """Return the starts of the nearest windows that fit, and whether each window did fit."""
    indices = graph.cast(indices, np.int64)
    last_starts = [shape[axis] - window[axis] for axis in axes]
    starts = graph.add("Min", graph.add("Max", indices, [0]), last_starts)
    fits_axis = graph.cast(graph.add("Equal", starts, indices), np.int32)
    fits = graph.add("ReduceMin", fits_axis, [-1], keepdims=0)
    return starts, graph.cast(fits, bool)


def _window_positions(
    graph: Graph, starts: str, shape: Shape, index_shape: Shape, dimensions: lax.GatherDimensionNumbers, window: Shape
) -> str:
    """Return the flat positions in all windows. Each start shifts its window from where a start of 0 would put it."""
    zero_starts = np.zeros(index_shape, np.int32)
    unshifted = np.asarray(lax.gather(_positions(shape), zero_starts, dimensions, window), np.int64)
    strides = [math.prod(shape[axis + 1 :]) for axis in dimensions.start_index_map]
    shifts = graph.add("ReduceSum", graph.add("Mul", starts, strides), [-1], keepdims=0)
    shifts = graph.reshape(shifts, _one_per_window(unshifted.shape, dimensions.offset_dims))
    return graph.add("Add", unshifted, shifts)


def _one_per_window(shape: Shape, window_axes: Sequence[int]) -> list[int]:
    """Return the shape in which one value for each window broadcasts over that window."""
    return [1 if axis in window_axes else length for axis, length in enumerate(shape)]


def _positions(shape: Shape) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
