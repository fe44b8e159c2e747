"""This module builds the whole file. No example depends on another, so the graph of one is scanned over the batch."""

import dataclasses
import json
from typing import Any

import jax
import numpy as np
from onnx import checker, helper, shape_inference

from cl_jax import __version__
from cl_jax.core.objectives import OBJECTIVES
from cl_jax.errors import InputError
from cl_jax.export.graph import Graph, described
from cl_jax.export.inputs import inputs_of
from cl_jax.export.tracing import trace
from cl_jax.serving.predictor import BasePredictor

FORMAT = 1
MAX_BYTES = 2e9  # Protobuf holds no more.
OPSETS = {"": 18, "ai.onnx.ml": 2}


def onnx_model(predictor: BasePredictor, task: int | None) -> Any:
    if predictor._backbone:  # ONNX Runtime has few operators in bfloat16.
        predictor = dataclasses.replace(  # type: ignore[type-var]
            predictor, _backbone=dataclasses.replace(predictor._backbone, precision="float32")
        )
    inputs = inputs_of(predictor, outer := Graph())
    inner, names = Graph(outer), predictor.class_names(task)
    examples = {inner.name(): own for own in inputs.batches.values()}

    def predict(predictor: BasePredictor, *example: jax.Array) -> jax.Array:
        return predictor._on_values(inputs.values(predictor, *(x[None] for x in example)), task).probabilities[0]

    result = inner.add("Identity", trace(inner, predict, predictor, examples))
    taken = [described(name, own.dtype, own.shape) for name, own in examples.items()]
    body = helper.make_graph(inner.nodes, "example", taken, [described(result, np.float32, [len(names)])])
    output = "values" if predictor._objective == OBJECTIVES["regression"] else "probabilities"
    outer.add("Scan", *inputs.batches, name=output, body=body, num_scan_inputs=len(examples))
    if sum(len(tensor.raw_data) for tensor in outer.initializers) > MAX_BYTES:
        raise InputError("the model is larger than the 2 GB that one ONNX file holds")
    given = [described(output, np.float32, ["N", len(names)])]
    graph = helper.make_graph(outer.nodes, "cl_jax", inputs.declared, given, outer.initializers)
    opsets = [helper.make_opsetid(*opset) for opset in OPSETS.items()]
    model = helper.make_model(
        graph, opset_imports=opsets, ir_version=8, producer_name="cl_jax", producer_version=__version__
    )
    helper.set_model_props(model, {"format": str(FORMAT), "classes": json.dumps(names)} | dict(inputs.facts))
    try:
        checker.check_model(model, full_check=True)
    except (checker.ValidationError, shape_inference.InferenceError) as error:
        raise InputError(f"export cannot write this model as valid ONNX ({error}). Use cl_jax.load") from error
    return model
