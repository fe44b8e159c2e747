"""An exported model's inputs, and the steps on whole batches that JAX's fixed shapes cannot hold."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from cl_jax.classifier.inputs.table import TableInputs
from cl_jax.classifier.predictor import ClassifierPredictor
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.readers.images import LUMA
from cl_jax.export.graph import Graph, Inputs, described
from cl_jax.export.tables import classifier_table, experiment_table
from cl_jax.pretrained.images import Preprocessing
from cl_jax.pretrained.texts import PADDING, Tokeniser
from cl_jax.serving.predictor import BasePredictor


def inputs_of(predictor: BasePredictor, graph: Graph) -> Inputs:
    spec, backbone = predictor._spec, predictor._backbone
    if isinstance(predictor, ClassifierPredictor) and isinstance(table := predictor._facts.model.inputs, TableInputs):
        return classifier_table(table, graph)
    if spec.columns:
        return experiment_table(spec, graph)
    if backbone and backbone.reads_text:
        return _tokens(backbone.preprocessing, graph)
    if backbone:
        pixels = _fitted(graph.cast("images", np.float32), backbone.preprocessing, graph)
        return _images(pixels, backbone.preprocessing.shape, BasePredictor._values_of_fitted)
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
    """Take grey or RGB images, and convert them to whichever the run has."""
    size, colour = spec.shape[:2], spec.shape[2:] == (3,)
    pixels = graph.add("Expand", graph.cast("images", np.float32), [1, 1, 1, 3])
    pixels = pixels if colour else graph.add("Round", graph.add("MatMul", pixels, LUMA.astype(np.float32)))
    resized = _resized(pixels, size, "bilinear", graph)
    return _images(resized, (*size, 3 if colour else 1), lambda _, x: x.reshape(1, *spec.shape), "C")


def _fitted(pixels: str, preprocessing: Preprocessing, graph: Graph) -> str:
    """Do as `Preprocessing.fitted` does, for images of any size."""
    add, size = graph.add, list(preprocessing.size)
    if not preprocessing.short_side:
        return _resized(pixels, size, preprocessing.filter, graph)
    sides = add("Shape", pixels, start=1, end=3)
    sides = add("Div", add("Mul", sides, [preprocessing.short_side]), add("ReduceMin", sides))
    halves = add("Div", graph.cast(add("Sub", sides, size), np.float32), np.float32(2))
    corner = graph.cast(add("Round" if preprocessing.rounds else "Floor", halves), np.int64)
    return add("Slice", _resized(pixels, sides, preprocessing.filter, graph), corner, add("Add", corner, size), [1, 2])


def _resized(pixels: str, sides: Any, filter: str, graph: Graph) -> str:
    """Resize as Pillow does, with the width first, and rounding to bytes after each axis."""
    add, kind = graph.add, {"bicubic": {"mode": "cubic", "cubic_coeff_a": -0.5}, "bilinear": {"mode": "linear"}}[filter]
    pixels = graph.transpose(pixels, (0, 3, 1, 2))
    for wanted in (add("Concat", add("Shape", pixels, start=2, end=3), add("Gather", sides, [1]), axis=0), sides):
        shape = add("Concat", add("Shape", pixels, end=2), wanted, axis=0)
        pixels = add("Resize", pixels, "", "", shape, antialias=1, exclude_outside=1, **kind)  # type: ignore[arg-type]
        pixels = add("Clip", add("Floor", add("Add", pixels, np.float32(0.5))), np.float32(0), np.float32(255))
    return graph.transpose(pixels, (0, 2, 3, 1))


def _tokens(tokeniser: Tokeniser, graph: Graph) -> Inputs:
    add, length = graph.add, tokeniser.length
    ids = add("Where", graph.cast("attention_mask", bool), "input_ids", np.int64(PADDING))
    padded = add("Slice", add("Pad", ids, [0, 0, 0, length], np.int64(PADDING)), [0], [length], [1])
    declared = [described(name, np.int64, ["N", "L"]) for name in ("input_ids", "attention_mask")]
    batches = {graph.cast(padded, np.int32): jax.ShapeDtypeStruct((length,), np.int32)}
    facts = {"tokenizer": tokeniser.definition, "prompt": tokeniser.prompt}
    return Inputs(declared, batches, BasePredictor._values_of_fitted, facts)
