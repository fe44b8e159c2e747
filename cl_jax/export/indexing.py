"""Gathers, scatters and slices in ONNX. An index out of bounds is clipped, filled or dropped as in JAX."""

import math
from typing import Any

import numpy as np
from jax import lax

from cl_jax.export.graph import Graph
from cl_jax.export.operation import Operation

SCATTERS = {"scatter": "none", "scatter-add": "add", "scatter-mul": "mul", "scatter-max": "max", "scatter-min": "min"}


def rearranged(graph: Graph, operation: Operation, moved: int = 1) -> str:
    """Translate a primitive that only moves the values of its first operands, to places that are constant.

    Run on the values' positions instead of the values, it tells where each result comes from.
    """
    options, operands, positions, count = dict(operation.options), operation.operands, [], 0
    for shape in operation.shapes[:moved]:
        positions.append(count + _positions(shape))
        count += math.prod(shape)
    values = [graph.reshape(operand, [-1]) for operand in operands[:moved]]
    if options.get("fill_value") is not None:
        values.append(np.full(1, options["fill_value"], operation.result.dtype))  # type: ignore[arg-type]
        options["fill_value"] = count
    sources = operation.primitive.bind(*positions, *operands[moved:], **options)
    return graph.add("Gather", graph.add("Concat", *values, axis=0), sources)


def gather(graph: Graph, operation: Operation) -> str:
    (x, indices), (shape, index_shape), result = operation.operands, operation.shapes, operation.result
    numbers, sizes = operation.options["dimension_numbers"], operation.options["slice_sizes"]
    starts, inside = _clipped(graph, indices, shape, sizes, numbers.start_index_map)
    leading, batch = tuple(range(index_shape[-1])), len(index_shape) - 1
    whole_rows = tuple(sizes) == (*[1] * len(leading), *shape[len(leading) :]) and not numbers.operand_batching_dims
    if whole_rows and tuple(numbers.start_index_map) == leading and all(axis >= batch for axis in numbers.offset_dims):
        taken = graph.reshape(graph.add("GatherND", x, starts), result.shape)  # An embedding takes this path.
    else:
        sources = _window_positions(graph, starts, shape, index_shape, numbers, sizes)
        taken = graph.add("Gather", graph.reshape(x, [-1]), sources)
    if operation.options["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return taken
    inside = graph.reshape(inside, _per_window(result.shape, numbers.offset_dims))
    return graph.where(inside, taken, np.array(operation.options["fill_value"], result.dtype), result.dtype)


def scatter(graph: Graph, operation: Operation) -> str:
    (x, indices, updates), (shape, index_shape, update_shape) = operation.operands, operation.shapes
    numbers = lax.GatherDimensionNumbers(*operation.options["dimension_numbers"])
    single = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    lengths = (update_shape[axis] for axis in numbers.offset_dims)
    sizes = [1 if axis in single else next(lengths) for axis in range(len(shape))]
    starts, inside = _clipped(graph, indices, shape, sizes, numbers.start_index_map)
    targets, size = _window_positions(graph, starts, shape, index_shape, numbers, sizes), math.prod(shape)
    if operation.options["mode"] != lax.GatherScatterMode.CLIP:  # A dropped update goes to a spare last place.
        inside = graph.reshape(inside, _per_window(update_shape, numbers.offset_dims))
        targets = graph.add("Where", inside, targets, np.int64(size))
    dtype = np.dtype(np.int32) if operation.result.dtype == bool else operation.result.dtype
    flat, updates = (graph.reshape(graph.cast(value, dtype), [-1]) for value in (x, updates))
    flat, targets = graph.add("Concat", flat, np.zeros(1, dtype), axis=0), graph.reshape(targets, [-1])
    flat = graph.add("ScatterElements", flat, targets, updates, reduction=SCATTERS[operation.primitive.name])
    return graph.cast(graph.reshape(graph.add("Slice", flat, [0], [size]), shape), operation.result.dtype)


def dynamic_slice(graph: Graph, operation: Operation) -> str:
    (x, *indices), sizes = operation.operands, operation.result.shape
    starts = _corner(graph, indices, operation.shapes[0], sizes)
    return graph.add("Slice", x, starts, graph.add("Add", starts, sizes))


def dynamic_update_slice(graph: Graph, operation: Operation) -> str:
    (x, update, *indices), (shape, sizes, *_) = operation.operands, operation.shapes
    axes = tuple(range(len(shape)))
    numbers = lax.GatherDimensionNumbers(offset_dims=axes, collapsed_slice_dims=(), start_index_map=axes)
    targets = _window_positions(graph, _corner(graph, indices, shape, sizes), shape, (len(shape),), numbers, sizes)
    flat = (graph.reshape(value, [-1]) for value in (x, targets, update))
    return graph.reshape(graph.add("ScatterElements", *flat), shape)


def _corner(graph: Graph, indices: list[Any], shape: Any, sizes: Any) -> str:
    joined = graph.add("Concat", *(graph.reshape(graph.cast(index, np.int64), [1]) for index in indices), axis=0)
    return _clipped(graph, joined, shape, sizes, range(len(shape)))[0]


def _clipped(graph: Graph, indices: Any, shape: Any, sizes: Any, axes: Any) -> tuple[str, str]:
    """Return the starts of the nearest windows that fit, and whether each window did fit."""
    indices = graph.cast(indices, np.int64)
    starts = graph.add("Min", graph.add("Max", indices, [0]), [shape[axis] - sizes[axis] for axis in axes])
    fits = graph.cast(graph.add("Equal", starts, indices), np.int32)
    return starts, graph.cast(graph.add("ReduceMin", fits, [-1], keepdims=0), bool)


def _window_positions(graph: Graph, starts: str, shape: Any, index_shape: Any, numbers: Any, sizes: Any) -> str:
    """Return the flat positions in all windows. Each start shifts its window from where a start of 0 would put it."""
    unshifted = np.asarray(lax.gather(_positions(shape), np.zeros(index_shape, np.int32), numbers, sizes), np.int64)
    strides = [math.prod(shape[axis + 1 :]) for axis in numbers.start_index_map]
    shifts = graph.add("ReduceSum", graph.add("Mul", starts, strides), [-1], keepdims=0)
    return graph.add("Add", unshifted, graph.reshape(shifts, _per_window(unshifted.shape, numbers.offset_dims)))


def _per_window(shape: Any, window_axes: Any) -> list[int]:
    return [1 if axis in window_axes else length for axis, length in enumerate(shape)]


def _positions(shape: Any) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
