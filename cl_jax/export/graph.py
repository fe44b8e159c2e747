"""An ONNX graph under construction."""

import itertools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import numpy as np
from onnx import helper, numpy_helper


class Inputs(NamedTuple):
    declared: list[Any]
    batches: dict[str, jax.ShapeDtypeStruct]  # These have the shape of one example.
    values: Callable[..., jax.Array]  # It goes from the predictor and those batches to what the model takes.
    facts: Mapping[str, str] = MappingProxyType({})  # These go into the file's metadata.


class Graph:
    """A value is the name of a tensor, or an array, which is stored when a node first takes it."""

    def __init__(self, outer: "Graph | None" = None) -> None:
        self.nodes: list[Any] = []
        self.initializers: list[Any] = outer.initializers if outer else []
        self._stored: dict[int, tuple[str, Any]] = outer._stored if outer else {}
        self._numbers: Any = outer._numbers if outer else itertools.count()

    def name(self) -> str:
        return f"v{next(self._numbers)}"

    def add(self, operator: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        output = name or self.name()
        self.nodes.append(helper.make_node(operator, [*map(self.named, inputs)], [output], **attributes))
        return output

    def add_several(self, operator: str, count: int, *inputs: Any, **attributes: Any) -> list[str]:
        outputs = [self.name() for _ in range(count)]
        self.nodes.append(helper.make_node(operator, [*map(self.named, inputs)], outputs, **attributes))
        return outputs

    def named(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        if id(value) not in self._stored:  # The value is kept alive, so that no other takes its id.
            self._stored[id(value)] = (name := self.name(), value)
            array = np.array(value, np.int64) if isinstance(value, list | tuple) else np.asarray(value)
            self.initializers.append(numpy_helper.from_array(array, name))
        return self._stored[id(value)][0]

    def cast(self, value: Any, dtype: Any) -> str:
        return self.add("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def where(self, condition: Any, chosen: Any, other: Any, dtype: Any) -> str:
        if np.dtype(dtype).kind != "b":
            return self.add("Where", condition, chosen, other)
        # ONNX Runtime's `Where` takes no booleans as values.
        numbers = (self.cast(value, np.int32) for value in (chosen, other))
        return self.cast(self.add("Where", condition, *numbers), bool)

    def reshape(self, value: Any, shape: Any) -> str:
        return self.add("Reshape", value, tuple(shape))

    def transpose(self, value: Any, order: Any) -> Any:
        if list(order) == sorted(order):
            return value
        return self.add("Transpose", value, perm=list(order)) if isinstance(value, str) else np.transpose(value, order)


def described(name: str, dtype: Any, shape: Any) -> Any:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
