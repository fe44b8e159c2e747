"""One equation of a traced function, in the types that ONNX Runtime computes with."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.export.graph import Graph

# ONNX Runtime has few kernels for the types on the left. The graph holds their values in the wider type on the right.
WIDER = {
    np.dtype(narrow): np.dtype(wide)
    for wide, narrows in (
        (np.float32, (jnp.bfloat16, np.float16)),
        (np.int32, (np.int8, np.uint8, np.int16, np.uint16)),
        (np.int64, (np.uint32,)),
    )
    for narrow in narrows
}
WRITABLE = {*WIDER, *WIDER.values(), np.dtype(bool)}


class Operation(NamedTuple):
    primitive: Any
    options: dict[str, Any]
    operands: list[Any]  # Each is the name of a tensor, or a constant array.
    types: list[jax.ShapeDtypeStruct]  # There is one for each operand.
    result: jax.ShapeDtypeStruct  # If there are several results, this is the first.

    @classmethod
    def of(cls, equation: Any, operands: list[Any]) -> "Operation":
        types = [_wide_type(var.aval) for var in equation.invars]
        wide = [widened(operand, own.dtype) for operand, own in zip(operands, types, strict=True)]
        return cls(equation.primitive, equation.params, wide, types, _wide_type(equation.outvars[0].aval))

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [own.shape for own in self.types]


def widened(value: Any, dtype: Any) -> Any:
    """Return a value in the type that the graph holds for `dtype`. A tensor has it already."""
    wide = WIDER.get(dtype, dtype)
    return value if isinstance(value, str) or getattr(value, "dtype", None) is wide else np.asarray(value, wide)


def rounded(graph: Graph, value: str, dtype: Any) -> str:
    """Round or wrap a result as JAX's narrower `dtype` does."""
    return graph.cast(graph.cast(value, dtype), WIDER[dtype]) if dtype in WIDER else value


def _wide_type(aval: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, WIDER.get(aval.dtype, aval.dtype))
