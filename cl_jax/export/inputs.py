"""An exported model's inputs, and the steps on whole batches that JAX's fixed shapes cannot hold."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.backbones.preprocessing import Preprocessing
from cl_jax.backbones.tokeniser import PADDING
from cl_jax.data.preprocessing.columns import Column
from cl_jax.data.preprocessing.fitting import PRECISION_LOST
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.preprocessing.values import NO_CATEGORY
from cl_jax.data.readers.images import LUMA
from cl_jax.export.graph import Graph, described
from cl_jax.runs.predictor import Predictor


class Inputs(NamedTuple):
    declared: list[Any]
    batches: dict[str, jax.ShapeDtypeStruct]  # with the shape of one example
    values: Callable[..., jax.Array]  # from the predictor and those batches to what the run holds


def inputs_of(predictor: Predictor, graph: Graph) -> Inputs:
    spec, backbone = predictor._spec, predictor._backbone
    if spec.columns:
        return _columns(spec, graph)
    if backbone and backbone.reads_text:
        return _tokens(backbone.preprocessing.length, graph)
    if backbone:
        pixels = _fitted(graph.cast("images", np.float32), backbone.preprocessing, graph)
        return _images(pixels, backbone.preprocessing.shape, Predictor._values_of_fitted)
    if spec.pixel_range == 255 and spec.resizes and spec.shape[2:] in ((), (1,), (3,)):
        return _plain_images(spec, graph)
    name, dtype = ("tokens", np.int32) if spec.kind == "tokens" else ("features", np.float32)
    if spec.needs_64_bits:
        offset = np.resize(spec.offset, spec.shape)
        centred = {graph.cast(graph.add("Sub", name, offset), dtype): jax.ShapeDtypeStruct(spec.shape, dtype)}
        return Inputs([described(name, np.float64, ["N", *spec.shape])], centred, lambda _, x: x)
    batches = {name: jax.ShapeDtypeStruct(spec.shape, dtype)}
    return Inputs([described(name, dtype, ["N", *spec.shape])], batches, lambda _, x: spec.values(x))


def _images(pixels: str, shape: tuple[int, ...], values: Callable[..., jax.Array], channels: Any = 3) -> Inputs:
    declared = described("images", np.uint8, ["N", "H", "W", channels])
    return Inputs([declared], {pixels: jax.ShapeDtypeStruct(shape, np.float32)}, values)


def _plain_images(spec: InputSpec, graph: Graph) -> Inputs:
    """Grey or RGB, whichever the run has."""
    size, colour = spec.shape[:2], spec.shape[2:] == (3,)
    pixels = graph.add("Expand", graph.cast("images", np.float32), [1, 1, 1, 3])
    pixels = pixels if colour else graph.add("Round", graph.add("MatMul", pixels, LUMA.astype(np.float32)))
    resized = _resized(pixels, size, "bilinear", graph)
    return _images(resized, (*size, 3 if colour else 1), lambda _, x: x.reshape(1, *spec.shape), "C")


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


def in_table_order(spec: InputSpec) -> list[Column]:
    columns = {column.name: column for column in spec.columns}
    return [columns[name] for field in spec.schema for name in field.inputs]


def _columns(spec: InputSpec, graph: Graph) -> Inputs:
    """The columns of numbers are one input, and those of categories another."""
    numeric, categorical = ([own for own in in_table_order(spec) if bool(own.slots) == kind] for kind in (False, True))
    declared, parts = [], []
    if numeric:
        # Such values as Unix times differ only in digits that float32 would drop, until they are centred.
        dtype = np.float64 if any(abs(own.centre) > PRECISION_LOST * own.scale for own in numeric) else np.float32
        declared.append(described("features", dtype, ["N", len(numeric)]))
        centred = graph.add("Sub", graph.cast("features", np.float64), np.array([own.centre for own in numeric]))
        parts.append(graph.cast(centred, np.float32))
    if categorical:
        declared.append(described("categories", object, ["N", len(categorical)]))
    for index, column in enumerate(categorical):
        texts = [*column.spellings, *column.categories]
        parts.append(category_places(graph, index, texts, column.places))

    def values(_: Predictor, x: jax.Array) -> jax.Array:
        own = {column.name: x[:, place] for place, column in enumerate(numeric + categorical)}
        return jnp.concatenate([c._replace(centre=0.0).features(own[c.name]) for c in spec.columns], 1)

    example = jax.ShapeDtypeStruct((len(spec.columns),), np.float32)
    return Inputs(declared, {graph.add("Concat", *parts, axis=1): example}, values)


def category_places(graph: Graph, index: int, texts: Sequence[str], places: Callable[[list[str]], Any]) -> str:
    """Look a column of the input `categories` up among the `texts`, in any letter case. The unknown gives -1.

    Only the C locale exists on every machine, and it lowers only ASCII, so other letters are listed in each case.
    """
    cases = (str, str.strip, str.lower, str.upper, str.title, str.capitalize)
    spelled = [case(text) for text in (*texts, "", *NO_CATEGORY) for case in cases]
    known = {text.encode().lower().decode(): float(place) for text, place in zip(spelled, places(spelled), strict=True)}
    cells = graph.add("Gather", "categories", np.int64(index), axis=1)
    lowered = graph.add("StringNormalizer", cells, case_change_action="LOWER", is_case_sensitive=1, locale="C")
    table: dict[str, Any] = {"keys_strings": [*known], "values_floats": [*known.values()], "default_float": -1.0}
    return graph.add("Unsqueeze", graph.add("LabelEncoder", lowered, domain="ai.onnx.ml", **table), [1])
