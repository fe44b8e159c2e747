"""A predictor as an ONNX model. No example depends on another, so the graph of one is scanned over the batch."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from onnx import checker, helper, shape_inference

from cl_jax import __version__
from cl_jax.errors import InputError
from cl_jax.export.graph import Graph, described
from cl_jax.export.inputs import GraphInputs, add_inputs
from cl_jax.export.tracing import trace
from cl_jax.serving.predictor import Predictor

FORMAT = 1
MAX_BYTES = 2e9  # Protobuf holds no more.
OPSETS = {"": 18, "ai.onnx.ml": 2}


def onnx_model(predictor: Predictor, task: int | None, with_novelty: bool) -> onnx.ModelProto:
    """Return a checked model that goes from a batch of raw inputs to their probabilities or values, and novelty."""
    predictor = predictor.in_float32()  # ONNX Runtime has few operators in bfloat16.
    graph = Graph()
    inputs = add_inputs(graph, predictor)
    classes = predictor.class_names(task)
    body = _example_graph(predictor, task, inputs, graph, with_novelty)
    rows = graph.add("Scan", inputs.batch, body=body, num_scan_inputs=1)
    output = "values" if predictor.config.objective == "regression" else "probabilities"
    graph.add("Slice", rows, [0], [len(classes)], [1], name=output)
    outputs = [described(output, np.float32, ["N", len(classes)])]
    if with_novelty:
        graph.add("Gather", rows, np.int64(len(classes)), axis=1, name="novelty")
        outputs.append(described("novelty", np.float32, ["N"]))
    if sum(len(tensor.raw_data) for tensor in graph.initializers) > MAX_BYTES:
        raise InputError("the model is larger than the 2 GB that one ONNX file holds")

    model = helper.make_model(
        helper.make_graph(graph.nodes, "cl_jax", inputs.declared, outputs, graph.initializers),
        opset_imports=[helper.make_opsetid(domain, version) for domain, version in OPSETS.items()],
        ir_version=8,
        producer_name="cl_jax",
        producer_version=__version__,
    )
    helper.set_model_props(model, {"format": str(FORMAT), "classes": json.dumps(classes), **inputs.metadata})
    try:
        checker.check_model(model, full_check=True)
    except (checker.ValidationError, shape_inference.InferenceError) as error:
        raise InputError(f"export cannot write this model as valid ONNX ({error}). Use cl_jax.load") from error
    return model


def _example_graph(
    predictor: Predictor, task: int | None, inputs: GraphInputs, outer: Graph, with_novelty: bool
) -> onnx.GraphProto:
    """Return the graph that gives one example's outputs, and then its novelty. The `outer` graph stores its weights."""

    def predict(predictor: Predictor, example: jax.Array) -> jax.Array:
        encoded = inputs.encode(predictor, example[None])
        outputs = predictor.predict_encoded(encoded, task).probabilities[0]
        return jnp.append(outputs, predictor.novelty_encoded(encoded, task)) if with_novelty else outputs

    num_outputs = len(predictor.class_names(task)) + with_novelty
    graph = Graph(outer)
    name = graph.new_name()
    result = graph.add("Identity", trace(graph, predict, predictor, {name: inputs.example}))
    declared = [described(name, inputs.example.dtype, inputs.example.shape)]
    return helper.make_graph(graph.nodes, "example", declared, [described(result, np.float32, [num_outputs])])


def describe_model(model: onnx.ModelProto) -> list[str]:
    """Return a line for each input and output, such as `Input: features [N, 4], float`."""
    inputs = [f"Input: {_describe_tensor(tensor)}" for tensor in model.graph.input]
    outputs = [f"Output: {_describe_tensor(tensor)}" for tensor in model.graph.output]
    return inputs + outputs


def _describe_tensor(tensor: onnx.ValueInfoProto) -> str:
    tensor_type = tensor.type.tensor_type
    shape = ", ".join(str(axis.dim_param or axis.dim_value) for axis in tensor_type.shape.dim)
    dtype = onnx.TensorProto.DataType.Name(tensor_type.elem_type).lower()
    return f"{tensor.name} [{shape}], {dtype}"
