"""Turning a JAX function into ONNX nodes. What does not depend on the input is folded into constants.

Calls are inlined and loops are unrolled. A primitive that no ONNX operator matches is decomposed into simpler ones.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from cl_jax.errors import InputError
from cl_jax.export.graph import WIDER, WRITABLE, Graph, Operation, Value, widened
from cl_jax.export.operators import translate

# Each of these primitives calls the jaxpr that it holds under this option.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
IDENTITIES = ("copy", "device_put", "name", "optimization_barrier", "sharding_constraint", "stop_gradient")


def trace(graph: Graph, function: Callable[..., jax.Array], fixed: Any, inputs: dict[str, jax.ShapeDtypeStruct]) -> str:
    """Add `function(fixed, *inputs)` to the graph, and return the name of its result.

    `fixed` is a pytree of constants, such as weights. `inputs` has the shape and type of tensors, by their names.
    """
    traced = jax.make_jaxpr(function)(fixed, *inputs.values())
    needed, _ = dce_jaxpr(traced.jaxpr, [True], instantiate=True)
    arguments = jax.tree.leaves(fixed)
    for name, tensor in inputs.items():
        arguments.append(graph.cast(name, WIDER[tensor.dtype]) if tensor.dtype in WIDER else name)
    (result,) = _add_jaxpr(graph, core.ClosedJaxpr(needed, traced.consts), arguments)
    return graph.name_of(widened(result, traced.out_avals[0].dtype))


def _add_jaxpr(graph: Graph, program: Any, arguments: Sequence[Value]) -> list[Value]:
    """Add each equation of a jaxpr, which may be closed over constants, and return its results."""
    jaxpr = getattr(program, "jaxpr", program)
    values = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))
    values.update(zip(jaxpr.invars, arguments, strict=True))

    def read(variable: Any) -> Value:
        is_literal = hasattr(variable, "val")
        return np.asarray(variable.val, variable.aval.dtype) if is_literal else values[variable]

    for equation in jaxpr.eqns:
        operands = [read(variable) for variable in equation.invars]
        results = _add_equation(graph, equation, operands)
        values.update(zip(equation.outvars, results, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _add_equation(graph: Graph, equation: Any, operands: list[Value]) -> list[Value]:
    primitive = equation.primitive
    options = equation.params
    result_types = [variable.aval for variable in equation.outvars]
    if not any(result.size for result in result_types):  # The result is an empty array, or a debugging print has none.
        return [np.zeros(result.shape, result.dtype) for result in result_types]
    if not any(isinstance(operand, str) for operand in operands):
        folded = primitive.bind(*operands, **primitive.get_bind_params(options))
        return folded if primitive.multiple_results else [folded]

    match primitive.name:
        case name if name in IDENTITIES:
            return operands
        case name if name in CALLS:
            return _add_jaxpr(graph, options[CALLS[name]], operands)
        case "cond" if not isinstance(operands[0], str):
            return _add_jaxpr(graph, options["branches"][int(operands[0])], operands[1:])
        case "scan":
            return _unroll_scan(graph, equation, operands)
        case "while":
            return _unroll_while(graph, options, operands)
    return _add_operation(graph, equation, operands)


def _add_operation(graph: Graph, equation: Any, operands: list[Value]) -> list[Value]:
    """Add a primitive as the operators that match it, or else as its decomposition."""
    name = equation.primitive.name
    for variable in (*equation.invars, *equation.outvars):
        if variable.aval.dtype not in WRITABLE:
            raise _refusal(f"JAX's {name} on values of type {variable.aval.dtype}")

    translation = translate(graph, Operation.of(equation, operands))
    if translation is not None:
        results = [translation] if isinstance(translation, str) else translation
        dtypes = [variable.aval.dtype for variable in equation.outvars]
        return [_rounded(graph, result, dtype) for result, dtype in zip(results, dtypes, strict=True)]
    if name not in DECOMPOSITIONS:
        raise _refusal(f"JAX's {name}")
    decomposition = partial(DECOMPOSITIONS[name], **equation.params)
    types = [jax.ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype) for variable in equation.invars]
    return _add_jaxpr(graph, jax.make_jaxpr(decomposition)(*types), operands)


def _rounded(graph: Graph, value: str, dtype: Any) -> str:
    """Round or wrap a result as JAX's narrower `dtype` does."""
    return graph.cast(graph.cast(value, dtype), WIDER[dtype]) if dtype in WIDER else value


def _refusal(what: str) -> InputError:
    return InputError(f"the model uses {what}, which export cannot write as ONNX. Use cl_jax.load")


def _unroll_while(graph: Graph, options: dict[str, Any], operands: list[Value]) -> list[Value]:
    body_start = options["cond_nconsts"]
    carry_start = body_start + options["body_nconsts"]
    condition_constants = operands[:body_start]
    body_constants = operands[body_start:carry_start]
    carry = operands[carry_start:]
    while True:
        (goes_on,) = _add_jaxpr(graph, options["cond_jaxpr"], condition_constants + carry)
        if isinstance(goes_on, str):
            raise _refusal("JAX's while with a number of turns that depends on the input")
        if not goes_on:
            return carry
        carry = _add_jaxpr(graph, options["body_jaxpr"], body_constants + carry)


def _unroll_scan(graph: Graph, equation: Any, operands: list[Value]) -> list[Value]:
    body = equation.params["jaxpr"]
    direction = -1 if equation.params["reverse"] else 1
    num_carried = _count_unstacked(equation.outvars, body.out_avals)
    sequences_start = _count_unstacked(equation.invars, body.in_avals)
    carry_start = sequences_start - num_carried
    constants = operands[:carry_start]
    carry = operands[carry_start:sequences_start]
    sequences = operands[sequences_start:]

    output_types = body.out_avals[num_carried:]
    stacks: list[list[str]] = [[] for _ in output_types]
    for step in range(equation.params["length"])[::direction]:
        rows = [_row(graph, sequence, step) for sequence in sequences]
        results = _add_jaxpr(graph, body, [*constants, *carry, *rows])
        carry = results[:num_carried]
        for stack, output, output_type in zip(stacks, results[num_carried:], output_types, strict=True):
            stack.append(graph.add("Unsqueeze", widened(output, output_type.dtype), [0]))
    return carry + [graph.add("Concat", *stack[::direction], axis=0) for stack in stacks]


def _count_unstacked(scan_variables: Sequence[Any], body_types: Sequence[Any]) -> int:
    """Count a scan's inputs or outputs that have no axis for the steps: its constants and its carry."""
    pairs = zip(scan_variables, body_types, strict=True)
    return sum(variable.aval.ndim == body_type.ndim for variable, body_type in pairs)


def _row(graph: Graph, sequence: Value, step: int) -> Value:
    return graph.add("Gather", sequence, np.int64(step)) if isinstance(sequence, str) else sequence[step]


# Decompositions. Each takes a primitive's operands and options, and computes the same with simpler primitives.


def _select(index: jax.Array, *cases: jax.Array) -> jax.Array:
    chosen = cases[0]
    for number, case in enumerate(cases[1:], start=1):
        chosen = jnp.where(index >= number, case, chosen)
    return chosen


def _cond(index: jax.Array, *operands: jax.Array, branches: Any, **_: Any) -> list[jax.Array]:
    """Compute every branch, and keep the chosen one's results."""
    results = [core.jaxpr_as_fun(branch)(*operands) for branch in branches]
    return [_select(index, *cases) for cases in zip(*results, strict=True)]


def _atan2(y: jax.Array, x: jax.Array) -> jax.Array:
    angle = jnp.arctan(jnp.where(y == 0, 0, y / x))
    half_turn = jnp.where(y < 0, -np.pi, np.pi)
    return jnp.where(x < 0, angle + half_turn, angle)


def _cumulative(combine: Callable[..., jax.Array], x: jax.Array, axis: int, reverse: bool) -> jax.Array:
    return lax.associative_scan(combine, x, reverse, axis)


def _pad_and_dilate(x: jax.Array, value: Any, padding: Sequence[tuple[int, int]], dilation: Sequence[int]) -> jax.Array:
    config = [(before, after, step - 1) for (before, after), step in zip(padding, dilation, strict=True)]
    return lax.pad(x, np.array(value, x.dtype), config)


def _neutral_element(combine: Callable[..., jax.Array], dtype: Any) -> float:
    """Return the value that changes no sum, no maximum or no minimum."""
    if combine is lax.add:
        return 0
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        return limits.min if combine is lax.max else limits.max
    return -np.inf if combine is lax.max else np.inf


def _reduce_window(combine: Callable[..., jax.Array], x: jax.Array, **options: Any) -> jax.Array:
    """Pool with one strided slice for each place in the window."""
    x = _pad_and_dilate(x, _neutral_element(combine, x.dtype), options["padding"], options["base_dilation"])
    window = np.array(options["window_dimensions"])
    dilation = np.array(options["window_dilation"])
    spans = x.shape - (window - 1) * dilation
    slices = []
    for place in itertools.product(*map(range, window)):
        corner = dilation * place
        slices.append(lax.slice(x, corner.tolist(), (corner + spans).tolist(), options["window_strides"]))
    return reduce(combine, slices)


def _plain_convolution(x: jax.Array, kernel: jax.Array, **options: Any) -> jax.Array:
    """Dilate and pad the input first, which turns a transposed convolution into a plain one."""
    spatial_axes = options["dimension_numbers"].lhs_spec[2:]
    padding = [(0, 0)] * x.ndim
    dilation = [1] * x.ndim
    for axis, edges, step in zip(spatial_axes, options["padding"], options["lhs_dilation"], strict=True):
        padding[axis] = edges
        dilation[axis] = step
    options["padding"] = ((0, 0),) * len(spatial_axes)
    options["lhs_dilation"] = (1,) * len(spatial_axes)
    return lax.conv_general_dilated_p.bind(_pad_and_dilate(x, 0, padding, dilation), kernel, **options)


def _unstack(x: jax.Array, axis: int) -> list[jax.Array]:
    return [lax.index_in_dim(x, index, axis, keepdims=False) for index in range(x.shape[axis])]


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "atan2": _atan2,
    "cbrt": lambda x, **_: jnp.sign(x) * jnp.abs(x) ** (1 / 3),
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "cond": _cond,
    "conv_general_dilated": _plain_convolution,
    "cumlogsumexp": partial(_cumulative, jnp.logaddexp),
    "cummax": partial(_cumulative, lax.max),
    "cummin": partial(_cumulative, lax.min),
    "cumprod": partial(_cumulative, lax.mul),
    "erfc": lambda x, **_: 1 - lax.erf(x),
    "exp2": lambda x, **_: 2**x,
    # The next two round once, since exp(x) or 1 + x in 16 bits would lose a small x.
    "expm1": lambda x, **_: (jnp.exp(x.astype(jnp.float32)) - 1).astype(x.dtype),
    "log1p": lambda x, **_: jnp.log(1 + x.astype(jnp.float32)).astype(x.dtype),
    "is_finite": lambda x: jnp.abs(x) < np.inf,
    "ne": lambda x, y: ~(x == y),
    "reduce_window_max": partial(_reduce_window, lax.max),
    "reduce_window_min": partial(_reduce_window, lax.min),
    "reduce_window_sum": partial(_reduce_window, lax.add),
    "round": lambda x, **_: jnp.sign(x) * jnp.floor(jnp.abs(x) + 0.5),  # Halves round away from zero.
    "select_n": _select,
    "square": lambda x, **_: x * x,
    "unstack": _unstack,
}
