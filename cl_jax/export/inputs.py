"""An exported model's inputs: tables, texts, images or arrays.

The steps that JAX's fixed shapes cannot hold, such as looking up a text or resizing an image, are written here as ONNX
nodes on the whole batch. The rest is left to JAX functions of one example, which are traced.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import onnx

from cl_jax.data.names import TRUTHS
from cl_jax.data.preprocessing.fitting import PRECISION_LOST
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.preprocessing.table_features import CategoryColumn, NumberColumn, TableFeatures
from cl_jax.data.preprocessing.values import NO_CATEGORY
from cl_jax.data.readers.images import LUMA
from cl_jax.errors import InputError
from cl_jax.export.graph import Graph, described
from cl_jax.pretrained.blocks import PADDING
from cl_jax.pretrained.image_models import ImageProcessor
from cl_jax.pretrained.text_models import TextProcessor
from cl_jax.serving.predictor import Predictor, through_backbone

RESIZE_FILTERS: dict[str, dict[str, Any]] = {
    "bicubic": {"mode": "cubic", "cubic_coeff_a": -0.5},
    "bilinear": {"mode": "linear"},
}
LETTER_CASES = (str, str.strip, str.lower, str.upper, str.title, str.capitalize)


class GraphInputs(NamedTuple):
    """How an exported model gets from its raw inputs to what the predictor takes.

    Attributes:
        declared: the inputs of the file.
        batch: the name of the tensor that the graph has made of them.
        example: the shape and type of one row of that tensor.
        encode: a JAX function of the predictor and such rows, which returns them encoded.
        metadata: what the file says about its inputs.
    """

    declared: list[onnx.ValueInfoProto]
    batch: str
    example: jax.ShapeDtypeStruct
    encode: Callable[[Predictor, jax.Array], jax.Array]
    metadata: Mapping[str, str] = MappingProxyType({})


def add_inputs(graph: Graph, predictor: Predictor) -> GraphInputs:
    """Add the inputs that suit the predictor to the graph."""
    spec = predictor.spec
    backbone = predictor.backbone
    if table := predictor.table_features():
        return _table_inputs(graph, table)
    if backbone and backbone.reads_text:
        return _token_inputs(graph, backbone.preprocessing)
    if backbone:
        return _backbone_image_inputs(graph, backbone.preprocessing)
    if spec.pixel_range == 255 and spec.resizes and spec.shape[2:] in ((), (1,), (3,)):
        return _image_inputs(graph, spec)
    return _array_inputs(graph, spec)


def _array_inputs(graph: Graph, spec: InputSpec) -> GraphInputs:
    name = "tokens" if spec.kind == "tokens" else "features"
    dtype = np.int32 if spec.kind == "tokens" else np.float32
    example = jax.ShapeDtypeStruct(spec.shape, dtype)
    if spec.needs_64_bits:
        centred = graph.add("Sub", name, np.resize(spec.offset, spec.shape))
        declared = described(name, np.float64, ["N", *spec.shape])
        return GraphInputs([declared], graph.cast(centred, dtype), example, lambda _, x: x)
    declared = described(name, dtype, ["N", *spec.shape])
    return GraphInputs([declared], name, example, lambda _, x: spec.values(x))


# Tables


def _table_inputs(graph: Graph, table: TableFeatures) -> GraphInputs:
    """Take the columns of numbers as `features`, and those of categories as `categories`."""
    if not table.numbers and not table.categories:
        raise InputError("the model uses no column yet, since too few rows hold each value: learn more rows first")
    declared = []
    columns = []
    metadata = {}
    if table.numbers:
        # Such values as Unix times differ only in digits that float32 would drop, until they are centred.
        needs_64_bits = any(abs(column.centre) > PRECISION_LOST * column.scale > 0 for column in table.numbers)
        dtype = np.float64 if needs_64_bits else np.float32
        declared.append(described("features", dtype, ["N", len(table.numbers)]))
        centres = np.array([column.centre for column in table.numbers])
        centred = graph.add("Sub", graph.cast("features", np.float64), centres)
        columns.append(graph.cast(centred, np.float32))
        metadata["features"] = json.dumps([column.name for column in table.numbers])
    if table.categories:
        declared.append(described("categories", object, ["N", len(table.categories)]))
        columns += [_looked_up(graph, index, column) for index, column in enumerate(table.categories)]
        metadata["categories"] = json.dumps([column.name for column in table.categories])

    def encode(_: Predictor, rows: jax.Array) -> jax.Array:
        features = jnp.zeros((len(rows), table.width))
        if table.numbers:
            features += _number_features(rows[:, : len(table.numbers)], table.numbers, table.width)
        for index, column in enumerate(table.categories, start=len(table.numbers)):
            features += column.flag * (rows[:, index, None] == np.arange(table.width, dtype=np.float32))
        return features

    example = jax.ShapeDtypeStruct((len(table.numbers) + len(table.categories),), np.float32)
    return GraphInputs(declared, graph.add("Concat", *columns, axis=1), example, encode, metadata)


def _number_features(centred: jax.Array, columns: Sequence[NumberColumn], width: int) -> jax.Array:
    """Return `width` features, which hold each number's scaled value and its flag, and are 0 elsewhere."""
    is_missing = jnp.isnan(centred)
    scales = np.array([column.scale or np.inf for column in columns], np.float32)
    values = jnp.where(is_missing, 0, centred) / scales
    is_squashed = np.array([column.is_squashed for column in columns])
    if is_squashed.any():
        values = jnp.where(is_squashed, jnp.arcsinh(values), values)
    if_missing = np.array([column.flag_if_missing for column in columns], np.float32)
    if_present = np.array([column.flag_if_present for column in columns], np.float32)
    flags = jnp.where(is_missing, if_missing, if_present)

    # Each feature is taken from the values, the flags, or a last column of zeros.
    candidates = jnp.concatenate([values, flags, jnp.zeros((len(centred), 1))], axis=1)
    sources = np.full(width, 2 * len(columns))
    for index, column in enumerate(columns):
        sources[column.value_place] = index
        sources[column.flag_place] = len(columns) + index
    return candidates[:, sources]


def _looked_up(graph: Graph, index: int, column: CategoryColumn) -> str:
    """Return the feature of each text in one column of `categories`, in any letter case, or -1.

    Only the C locale exists on every machine, and it lowers only ASCII, so other letters are listed in each case.
    """
    texts = [*column.spellings, "", *NO_CATEGORY, *TRUTHS]
    spellings = [change_case(text) for text in texts for change_case in LETTER_CASES]
    places = {}
    for spelling, place in zip(spellings, column.places(spellings), strict=True):
        places[spelling.encode().lower().decode()] = float(place)

    cells = graph.add("Gather", "categories", np.int64(index), axis=1)
    lowered = graph.add("StringNormalizer", cells, case_change_action="LOWER", is_case_sensitive=1, locale="C")
    found = graph.add(
        "LabelEncoder",
        lowered,
        domain="ai.onnx.ml",
        keys_strings=list(places),
        values_floats=list(places.values()),
        default_float=-1.0,
    )
    return graph.add("Unsqueeze", found, [1])


# Texts


def _token_inputs(graph: Graph, tokenizer: TextProcessor) -> GraphInputs:
    """Take token ids of any length with their mask, and pad or cut them to the backbone's length."""
    padding = np.int64(PADDING)
    ids = graph.add("Where", graph.cast("attention_mask", bool), "input_ids", padding)
    padded = graph.add("Pad", ids, [0, 0, 0, tokenizer.length], padding)
    cut = graph.add("Slice", padded, [0], [tokenizer.length], [1])
    return GraphInputs(
        declared=[described(name, np.int64, ["N", "L"]) for name in ("input_ids", "attention_mask")],
        batch=graph.cast(cut, np.int32),
        example=jax.ShapeDtypeStruct((tokenizer.length,), np.int32),
        encode=_run_backbone,
        metadata={"tokenizer": tokenizer.definition, "prompt": tokenizer.prompt},
    )


def _run_backbone(predictor: Predictor, fitted: jax.Array) -> jax.Array:
    assert predictor.backbone
    return through_backbone(predictor.backbone, fitted)


# Images


def _image_inputs(graph: Graph, spec: InputSpec) -> GraphInputs:
    """Take grey or RGB images of any size, and convert them to what the model has learned from."""
    size = spec.shape[:2]
    channels = 3 if spec.shape[2:] == (3,) else 1
    pixels = graph.add("Expand", graph.cast("images", np.float32), [1, 1, 1, 3])
    if channels == 1:
        pixels = graph.add("Round", graph.add("MatMul", pixels, LUMA.astype(np.float32)))
    return GraphInputs(
        declared=[described("images", np.uint8, ["N", "H", "W", "C"])],
        batch=_resized(graph, pixels, size, "bilinear"),
        example=jax.ShapeDtypeStruct((*size, channels), np.float32),
        encode=lambda _, images: images.reshape(len(images), *spec.shape),
    )


def _backbone_image_inputs(graph: Graph, preprocessing: ImageProcessor) -> GraphInputs:
    """Take RGB images of any size, and fit them to the backbone as `ImageProcessor.fitted` does."""
    pixels = graph.cast("images", np.float32)
    if preprocessing.short_side:
        fitted = _resized_and_cropped(graph, pixels, preprocessing)
    else:
        fitted = _resized(graph, pixels, preprocessing.size, preprocessing.filter)
    return GraphInputs(
        declared=[described("images", np.uint8, ["N", "H", "W", 3])],
        batch=fitted,
        example=jax.ShapeDtypeStruct(preprocessing.shape, np.float32),
        encode=_run_backbone,
    )


def _resized_and_cropped(graph: Graph, pixels: str, preprocessing: ImageProcessor) -> str:
    """Scale the images' shorter side to the backbone's, and cut out their centre."""
    size = list(preprocessing.size)
    sides = graph.add("Shape", pixels, start=1, end=3)
    stretched = graph.add("Mul", sides, [preprocessing.short_side])
    new_sides = graph.add("Div", stretched, graph.add("ReduceMin", sides))
    resized = _resized(graph, pixels, new_sides, preprocessing.filter)

    excess = graph.cast(graph.add("Sub", new_sides, size), np.float32)
    margins = graph.add("Div", excess, np.float32(2))
    corner = graph.cast(graph.add("Round" if preprocessing.rounds else "Floor", margins), np.int64)
    return graph.add("Slice", resized, corner, graph.add("Add", corner, size), [1, 2])


def _resized(graph: Graph, pixels: str, sides: str | Sequence[int], filter_name: str) -> str:
    """Resize as Pillow does: the width first, and with rounding to bytes after each axis."""
    pixels = graph.transpose(pixels, (0, 3, 1, 2))
    old_height = graph.add("Shape", pixels, start=2, end=3)
    new_width = graph.add("Gather", sides, [1])
    only_width_changed = graph.add("Concat", old_height, new_width, axis=0)
    for target in (only_width_changed, sides):
        shape = graph.add("Concat", graph.add("Shape", pixels, end=2), target, axis=0)
        pixels = graph.add(
            "Resize", pixels, "", "", shape, antialias=1, exclude_outside=1, **RESIZE_FILTERS[filter_name]
        )
        rounded = graph.add("Floor", graph.add("Add", pixels, np.float32(0.5)))
        pixels = graph.add("Clip", rounded, np.float32(0), np.float32(255))
    return graph.transpose(pixels, (0, 2, 3, 1))
