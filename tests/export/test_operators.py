"""A JAX function gives the same values in ONNX Runtime, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from numpy.testing import assert_allclose

from cl_jax import InputError

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

X = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)
FAR = np.array([-9, -1, 2, 7])  # some are out of bounds on either axis


def far(x):
    """The same indices, but computed from the input."""
    return FAR + (x[0, 0] > 100)


def image(x):
    return x.reshape(1, 4, 3, 2)


def layer(module, shaped=lambda x: x):
    return lambda x: module.init_with_output(jax.random.key(0), shaped(x))[0]


def in_onnx(function):
    from cl_jax.export.graph import Graph, described
    from cl_jax.export.model import OPSETS
    from cl_jax.export.tracing import trace

    graph = Graph()
    result = jax.eval_shape(function, X)
    name = trace(graph, lambda _, x: function(x), None, {"x": jax.ShapeDtypeStruct(X.shape, X.dtype)})
    graph.add("Identity", name, name="y")
    ends = [described("x", X.dtype, X.shape)], [described("y", result.dtype, result.shape)]
    opsets = [onnx.helper.make_opsetid(*opset) for opset in OPSETS.items()]
    body = onnx.helper.make_graph(graph.nodes, "test", *ends, graph.initializers)
    model = onnx.helper.make_model(body, opset_imports=opsets, ir_version=8)
    onnx.checker.check_model(model, full_check=True)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X})[0]


def assert_agrees(function, tolerance=1e-5):
    def flat(x):
        return jnp.concatenate([jnp.ravel(leaf).astype(jnp.float32) for leaf in jax.tree.leaves(function(x))])

    assert_allclose(in_onnx(flat), jax.jit(flat)(X), rtol=tolerance, atol=tolerance)


FUNCTIONS = {
    "remat": lambda x: jax.checkpoint(lambda x: checkpoint_name(jnp.sin(x), "saved"))(x),
    "activations": lambda x: [f(x) for f in (nn.elu, nn.selu, nn.softplus, nn.silu, nn.hard_swish, nn.log_softmax)],
    "exact gelu": lambda x: nn.gelu(x, approximate=False),
    "angles": lambda x: [jnp.tan(x / 4), jnp.arctan2(x, x[::-1]), jnp.arcsinh(x), jnp.cosh(x), jnp.arccos(x / 4)],
    "roots and powers": lambda x: [jnp.cbrt(x), jnp.exp2(x), x**-2, lax.rsqrt(x**2), jnp.square(x)],
    "rounding": lambda x: [jnp.ceil(x), jnp.round(x), lax.round(jnp.round(2 * x) / 2), x % 0.7, lax.clamp(0.0, x, 1.0)],
    "integers": lambda x: [far(x) // 2, far(x) % 4, far(x) & 5, ~far(x), far(x) ** 2, far(x) @ x, jnp.outer(FAR, x)],
    "narrow integers": lambda x: [far(x).astype(jnp.int8) * 50, far(x).astype(jnp.uint8), ~far(x).astype(jnp.uint32)],
    "truths": lambda x: [(x > 0) ^ (x > 1), (x > 0) < (x < 1), (x > 0).argmax(1), (x > 0).all(0), (x > 0) @ (x.T > 1)],
    "reductions": lambda x: [x.prod(0), x.var(1), jnp.isfinite(1 / nn.relu(x)), lax.top_k(x, 2)],
    "cumulative": lambda x: [lax.cumsum(x, 1, reverse=True), x.cumprod(0), lax.cummax(x, 1), lax.cumlogsumexp(x)],
    "shapes": lambda x: [jnp.tile(x, (2, 3)), jnp.unstack(x), lax.reshape(x, (24,), (1, 0)), jnp.split(x, [0, 3])],
    "padding": lambda x: [lax.pad(x, 7.0, [(1, -1, 2), (-2, 0, 0)]), jnp.pad(x, 2, "reflect"), jnp.pad(x > 0, 1)],
    "along an axis": lambda x: [jnp.take_along_axis(x, x.argmax(1)[:, None], 1), x[far(x), far(x)], x.T[far(x)].T],
    "mapped gathers": lambda x: jax.vmap(lambda i: x[i], out_axes=1)(far(x)),
    "slices": lambda x: [lax.dynamic_slice(x, (i, 1), (2, 3)) for i in far(x)],
    "updated slices": lambda x: [lax.dynamic_update_slice(x, -x[:2, :3], (i, 1)) for i in (*far(x), 1)],
    "branches": lambda x: [lax.switch(i, [jnp.sin, jnp.cos, jnp.abs], x) for i in far(x)],
    "reverse scan": lambda x: lax.scan(lambda total, row: (total / 2 + row, total), x[0], x, reverse=True),
    "resizing": lambda x: jax.image.resize(x, (7, 9), "nearest"),
    "transposed convolution": layer(nn.ConvTranspose(3, (2, 3), (2, 2)), image),
    "cropping convolution": layer(nn.Conv(2, (2, 2), padding=((-1, 0), (1, 1)), feature_group_count=2), image),
    "pooling": lambda x: [
        nn.max_pool(image(x), (2, 2), padding="SAME"),
        nn.avg_pool(image(x), (2, 2), padding=((2, 2), (0, 1))),
        nn.pooling.min_pool(image(x), (2, 2), (2, 1)),
        lax.reduce_window(image(x), -np.inf, lax.max, (1, 2, 2, 1), (1, 1, 1, 2), "VALID"),
    ],
    "recurrence": layer(nn.Bidirectional(nn.RNN(nn.GRUCell(3)), nn.RNN(nn.LSTMCell(3))), lambda x: x[None]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_agrees(name):
    assert_agrees(FUNCTIONS[name])


@pytest.mark.parametrize("indices", [far, lambda x: FAR], ids=["computed", "constant"])
@pytest.mark.parametrize("mode", ["clip", "fill", "wrap"])
def test_an_index_out_of_bounds_is_taken_as_in_jax(mode, indices):
    assert_agrees(lambda x: [jnp.take(y, indices(x), axis, mode=mode) for y in (x, x > 0) for axis in (0, 1, None)])


@pytest.mark.parametrize("indices", [far, lambda x: FAR], ids=["computed", "constant"])
@pytest.mark.parametrize("mode", ["clip", "drop"])
def test_an_update_out_of_bounds_is_placed_as_in_jax(mode, indices):
    kinds = ("add", "multiply", "max", "min")
    assert_agrees(lambda x: [getattr(x.at[:, indices(x)], kind)(x[:, :4], mode=mode) for kind in kinds])
    assert_agrees(lambda x: [x.at[indices(x)].set(x[0], mode=mode), (x > 0).at[indices(x)].max(x < -1, mode=mode)])


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 0.03), (jnp.float16, 0.004)])
def test_layers_in_half_precision(dtype, tolerance):
    types = {"dtype": dtype, "param_dtype": dtype}
    stack = [nn.Conv(4, (2, 2), **types), nn.gelu, lambda x: nn.avg_pool(x, (2, 2)), nn.LayerNorm(**types)]
    stack += [nn.MultiHeadAttention(2, **types), nn.Dense(3, **types), nn.softplus]
    assert_agrees(layer(nn.Sequential(stack), image), tolerance)
    assert_allclose(in_onnx(lambda x: x.astype(dtype).astype(jnp.float32)), X.astype(dtype).astype(np.float32))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jnp.abs(jnp.fft.fft(x)), "complex64"),
        (lambda x: lax.while_loop(lambda x: x.sum() < 9, lambda x: x + 1, x), "depends on the input"),
        (lambda x: x.at[far(x)].apply(jnp.sin), "scatter"),
        (lambda x: jax.pure_callback(np.sin, x, x), "pure_callback"),
    ],
)
def test_what_cannot_be_written_is_refused(function, message):
    with pytest.raises(InputError, match=message):
        in_onnx(function)
