"""An ONNX graph under construction, and the JAX operations that are added to it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from onnx import helper, numpy_helper

# A value is the name of a tensor in the graph, or a constant: an array, a scalar or a list of whole numbers.
Value = Any

# ONNX Runtime has few kernels for the types on the left. The graph holds their values in the wider type on the right.
WIDER: dict[Any, Any] = {
    np.dtype(jnp.bfloat16): np.dtype(np.float32),
    np.dtype(np.float16): np.dtype(np.float32),
    np.dtype(np.int8): np.dtype(np.int32),
    np.dtype(np.uint8): np.dtype(np.int32),
    np.dtype(np.int16): np.dtype(np.int32),
    np.dtype(np.uint16): np.dtype(np.int32),
    np.dtype(np.uint32): np.dtype(np.int64),
}
WRITABLE = {*WIDER, *WIDER.values(), np.dtype(bool)}


class Graph:
    """A list of nodes. A constant is stored when a node first takes it.

    A graph that is nested in an `outer` one shares its constants and its supply of names.
    """

    def __init__(self, outer: "Graph | None" = None) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = outer.initializers if outer else []
        self._constants: dict[int, tuple[str, Value]] = outer._constants if outer else {}
        self._counter: Iterator[int] = outer._counter if outer else itertools.count()

    def new_name(self) -> str:
        return f"v{next(self._counter)}"

    def add(self, operator: str, *inputs: Value, name: str = "", **attributes: Any) -> str:
        """Add a node with one output, and return the output's name."""
        output = name or self.new_name()
        self._add_node(operator, inputs, [output], attributes)
        return output

    def add_several(self, operator: str, count: int, *inputs: Value, **attributes: Any) -> list[str]:
        """Add a node with `count` outputs, and return their names."""
        outputs = [self.new_name() for _ in range(count)]
        self._add_node(operator, inputs, outputs, attributes)
        return outputs

    def name_of(self, value: Value) -> str:
        """Return the name of a value, and store it first if it is a new constant."""
        if isinstance(value, str):
            return value
        if id(value) not in self._constants:
            name = self.new_name()
            self._constants[id(value)] = (name, value)  # The value is kept alive, so that no other takes its id.
            array = np.array(value, np.int64) if isinstance(value, list | tuple) else np.asarray(value)
            self.initializers.append(numpy_helper.from_array(array, name))
        name, _ = self._constants[id(value)]
        return name

    def cast(self, value: Value, dtype: Any) -> str:
        return self.add("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def where(self, condition: Value, chosen: Value, other: Value, dtype: Any) -> str:
        """Choose between two values of type `dtype`."""
        if np.dtype(dtype).kind != "b":
            return self.add("Where", condition, chosen, other)
        # ONNX Runtime's `Where` takes no booleans as values.
        numbers = self.add("Where", condition, self.cast(chosen, np.int32), self.cast(other, np.int32))
        return self.cast(numbers, bool)

    def reshape(self, value: Value, shape: Sequence[int]) -> str:
        return self.add("Reshape", value, tuple(shape))

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        """Reorder the axes. A constant is transposed at once, so that the file need not do it."""
        if list(order) == sorted(order):
            return value
        if isinstance(value, str):
            return self.add("Transpose", value, perm=list(order))
        return np.transpose(value, order)

    def _add_node(self, operator: str, inputs: Sequence[Value], outputs: list[str], attributes: dict[str, Any]) -> None:
        names = [self.name_of(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, outputs, **attributes))


def described(name: str, dtype: Any, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    """Declare an input or an output of a graph. An axis that is named, such as "N", may have any length."""
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


class Operation(NamedTuple):
    """One equation of a traced function, in the types that the graph holds.

    Attributes:
        primitive: JAX's primitive.
        options: its parameters.
        operands: its inputs.
        types: the shape and type of each operand.
        result: those of its result, or of the first if it has several.
    """

    primitive: Any
    options: dict[str, Any]
    operands: list[Value]
    types: list[jax.ShapeDtypeStruct]
    result: jax.ShapeDtypeStruct

    @classmethod
    def of(cls, equation: Any, operands: list[Value]) -> "Operation":
        types = [_wide_type(variable.aval) for variable in equation.invars]
        operands = [widened(operand, wide.dtype) for operand, wide in zip(operands, types, strict=True)]
        return cls(equation.primitive, equation.params, operands, types, _wide_type(equation.outvars[0].aval))

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [operand_type.shape for operand_type in self.types]

    @property
    def is_boolean(self) -> bool:
        """Whether the first operand holds booleans."""
        return self.types[0].dtype == bool


def widened(value: Value, dtype: Any) -> Value:
    """Return a value in the type that the graph holds for `dtype`. A tensor has that type already."""
    wide = WIDER.get(dtype, dtype)
    if isinstance(value, str) or getattr(value, "dtype", None) is wide:
        return value
    return np.asarray(value, wide)


def _wide_type(aval: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, WIDER.get(aval.dtype, aval.dtype))
