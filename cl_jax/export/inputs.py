"""An exported model's inputs, and the steps on whole batches that JAX's fixed shapes cannot hold."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.backbones.preprocessing import Preprocessing
from cl_jax.backbones.tokeniser import PADDING
from cl_jax.data.columns import Column
from cl_jax.data.contract import Contract
from cl_jax.data.images import LUMA
from cl_jax.export.graph import Graph, described
from cl_jax.runs.predictor import Predictor


class Inputs(NamedTuple):
    declared: list[Any]
    batches: dict[str, jax.ShapeDtypeStruct]  # with the shape of one example
    values: Callable[..., jax.Array]  # from the predictor and those batches to what the run holds


def inputs_of(predictor: Predictor, graph: Graph) -> Inputs:
    contract, backbone = predictor._contract, predictor._backbone
    if contract.columns:
        return _columns([Column(*fields) for fields in contract.columns], graph)
    if backbone and backbone.reads_text:
        return _tokens(backbone.preprocessing.length, graph)
    if backbone:
        pixels = _fitted(graph.cast("images", np.float32), backbone.preprocessing, graph)
        return _images(pixels, backbone.preprocessing.shape, Predictor._values_of_fitted)
    if contract.pixel_range == 255 and contract.resizes and contract.shape[2:] in ((), (1,), (3,)):
        return _plain_images(contract, graph)
    name, dtype = ("tokens", np.int32) if contract.kind == "tokens" else ("features", np.float32)
    if contract.needs_64_bits:
        offset = np.resize(contract.offset, contract.shape)
        centred = {graph.cast(graph.add("Sub", name, offset), dtype): jax.ShapeDtypeStruct(contract.shape, dtype)}
        return Inputs([described(name, np.float64, ["N", *contract.shape])], centred, lambda _, x: x)
    batches = {name: jax.ShapeDtypeStruct(contract.shape, dtype)}
    return Inputs([described(name, dtype, ["N", *contract.shape])], batches, lambda _, x: contract.values(x))


def _images(pixels: str, shape: tuple[int, ...], values: Callable[..., jax.Array], channels: Any = 3) -> Inputs:
    declared = described("images", np.uint8, ["N", "H", "W", channels])
    return Inputs([declared], {pixels: jax.ShapeDtypeStruct(shape, np.float32)}, values)


def _plain_images(contract: Contract, graph: Graph) -> Inputs:
    """Grey or RGB, whichever the run has."""
    size, colour = contract.shape[:2], contract.shape[2:] == (3,)
    pixels = graph.add("Expand", graph.cast("images", np.float32), [1, 1, 1, 3])
    pixels = pixels if colour else graph.add("Round", graph.add("MatMul", pixels, LUMA.astype(np.float32)))
    resized = _resized(pixels, size, "bilinear", graph)
    return _images(resized, (*size, 3 if colour else 1), lambda _, x: x.reshape(1, *contract.shape), "C")


def _fitted(pixels: str, preprocessing: Preprocessing, graph: Graph) -> str:
    """`Preprocessing.fitted`, for any size."""
    add, size = graph.add, list(preprocessing.size)
    if not preprocessing.short_side:
        return _resized(pixels, size, preprocessing.filter, graph)
    sides = add("Shape", pixels, start=1, end=3)
    sides = add("Div", add("Mul", sides, [preprocessing.short_side]), add("ReduceMin", sides))
    halves = add("Div", graph.cast(add("Sub", sides, size), np.float32), np.float32(2))
    corner = graph.cast(add("Round" if preprocessing.rounds else "Floor", halves), np.int64)
    return add("Slice", _resized(pixels, sides, preprocessing.filter, graph), corner, add("Add", corner, size), [1, 2])


def _resized(pixels: str, sides: Any, filter: str, graph: Graph) -> str:
    """As Pillow does: the width first, and back to bytes after each axis."""
    add, kind = graph.add, {"bicubic": {"mode": "cubic", "cubic_coeff_a": -0.5}, "bilinear": {"mode": "linear"}}[filter]
    pixels = graph.transpose(pixels, (0, 3, 1, 2))
    for wanted in (add("Concat", add("Shape", pixels, start=2, end=3), add("Gather", sides, [1]), axis=0), sides):
        shape = add("Concat", add("Shape", pixels, end=2), wanted, axis=0)
        pixels = add("Resize", pixels, "", "", shape, antialias=1, exclude_outside=1, **kind)  # type: ignore[arg-type]
        pixels = add("Clip", add("Floor", add("Add", pixels, np.float32(0.5))), np.float32(0), np.float32(255))
    return graph.transpose(pixels, (0, 2, 3, 1))


def _tokens(length: int, graph: Graph) -> Inputs:
    add = graph.add
    ids = add("Where", graph.cast("attention_mask", bool), "input_ids", np.int64(PADDING))
    padded = add("Slice", add("Pad", ids, [0, 0, 0, length], np.int64(PADDING)), [0], [length], [1])
    declared = [described(name, np.int64, ["N", "L"]) for name in ("input_ids", "attention_mask")]
    batches = {graph.cast(padded, np.int32): jax.ShapeDtypeStruct((length,), np.int32)}
    return Inputs(declared, batches, Predictor._values_of_fitted)


def _columns(columns: list[Column], graph: Graph) -> Inputs:
    """The columns of numbers are one input, and those of categories another."""
    numeric, categorical = ([column for column in columns if bool(column.slots) == kind] for kind in (False, True))
    declared, parts = [], []
    if numeric:
        declared.append(described("features", np.float32, ["N", len(numeric)]))
        parts.append("features")
    if categorical:
        declared.append(described("categories", object, ["N", len(categorical)]))
    for index, column in enumerate(categorical):
        cases = (str.capitalize, str.title, str.upper, str)
        places = {case(name): float(place) for case in cases for place, name in enumerate(column.categories)}
        table: dict[str, Any] = {"keys_strings": [*places], "values_floats": [*places.values()], "default_float": -1.0}
        parts.append(
            graph.add("LabelEncoder", graph.add("Gather", "categories", [index], axis=1), domain="ai.onnx.ml", **table)
        )  # type: ignore[arg-type]

    def values(_: Predictor, x: jax.Array) -> jax.Array:
        return jnp.concatenate([column.features(x[:, (numeric + categorical).index(column)]) for column in columns], 1)

    return Inputs(
        declared, {graph.add("Concat", *parts, axis=1): jax.ShapeDtypeStruct((len(columns),), np.float32)}, values
    )
