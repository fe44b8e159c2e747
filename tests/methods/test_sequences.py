"""Gates and norms on sequences: no step sees a later one, and any length works."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import cl_jax
from cl_jax import layers, ops

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(6, 5, 3)).astype(np.float32)
LONGER = np.concatenate([X, 9 * RANDOM.normal(size=(6, 2, 3)).astype(np.float32)], axis=1)


class Forecaster(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(cl_jax.activation(nn.Dense(8)(x)))


class SecondStep(nn.Module):
    @nn.compact
    def __call__(self, x):
        return cl_jax.activation(nn.Dense(8)(x))[:, 1]


def after_tasks(trainer, batches):
    state = trainer.init(KEY, batches[0][0])
    for batch in batches:
        state, _ = jax.jit(trainer.step)(trainer.begin_task(state, batch), batch)
        state = trainer.end_task(state, [batch])
    return state


def standardised(z, axes):
    return (z - z.mean(axes, keepdims=True)) / np.sqrt(z.var(axes, keepdims=True) + 1e-5)


@pytest.mark.parametrize(
    ("shape", "axes"), [((2, 6), 1), ((2, 5, 6), 2), ((2, 3, 3, 6), (1, 2, 3)), ((2, 5, 3, 3, 6), (2, 3, 4))]
)
def test_a_norm_spans_one_vector_or_one_image(shape, axes):
    z = RANDOM.normal(size=shape).astype(np.float32)
    assert_allclose(ops.layer_norm(z), standardised(z, axes), atol=1e-5)
    gated = ops.sparse_xda(z, np.float32([1, 1, 1, 1, 0, 0]), np.ones(6), np.zeros(6))
    assert_allclose(gated[..., :4], standardised(z[..., :4], axes).clip(0), atol=1e-5)


@pytest.mark.parametrize(
    "method", ["xda", "ln", *(pytest.param(name, marks=pytest.mark.slow) for name in ("si_1xda", "ewc_xdg"))]
)
def test_a_forecast_does_not_depend_on_later_steps(method):
    trainer = cl_jax.trainer(method, Forecaster(), optax.sgd(0.01), objective="regression", tasks=2)
    state = after_tasks(trainer, [(X, X), (LONGER, LONGER)])
    tasks = np.arange(6) % 2
    assert_allclose(trainer.predict(state, LONGER, tasks)[:, :5], trainer.predict(state, X, tasks), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "task"), [("axda", None), ("cos_axda", None), ("mse_axda", None), ("sxda", 1)])
def test_a_method_that_finds_the_task_takes_any_length_and_keeps_steps_apart(method, task):
    scenario = "task" if task else "domain"
    trainer = cl_jax.trainer(
        method, SecondStep(), optax.sgd(0.01), outputs=3, objective="regression", scenario=scenario
    )
    state = after_tasks(trainer, [(X, X[:, 0]), (LONGER + 2, X[:, 0])])
    assert_allclose(trainer.predict(state, LONGER, task), trainer.predict(state, X[:, :2], task), atol=1e-5)
    if task:
        assert np.isfinite(trainer.predict(state, X[:, :3])).all()


def test_thresholds_start_at_the_mean_of_the_scored_tokens():
    model = nn.Sequential([nn.Embed(9, 4), cl_jax.activation, nn.Dense(9)])
    trainer = cl_jax.trainer("xda", model, optax.sgd(0.1), objective="language")
    tokens = np.array([[1, 2, 3], [4, 0, 0]])
    state = trainer.begin_task(trainer.init(KEY, tokens), (tokens, (tokens, tokens > 0)))
    embeddings = np.asarray(state.learner.shared["body"]["layers_0"]["embedding"])
    assert_allclose(state.learner.state["xda"].phi[0][0, 0], standardised(embeddings[1:5], 1).mean(0), atol=1e-5)


@pytest.mark.parametrize("layer", [layers.XdA(tasks=2), layers.SparseXdA(tasks=2, share=0.5)], ids=type)
def test_a_linen_layer_keeps_steps_apart(layer):
    z = np.tile(LONGER, 3)
    tasks = np.arange(6) % 2
    variables = layer.init(KEY, z[:, :2], 0)
    variables["xda"] = layer.apply(variables, z[:, :4], tasks, True, mutable=["xda", "xda_penalty"])[1]["xda"]
    assert_allclose(layer.apply(variables, z, tasks)[:, :3], layer.apply(variables, z[:, :3], tasks), atol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.NnxXdA(9, tasks=2),
        lambda: layers.NnxXdA((4, 9), tasks=2),
        lambda: layers.NnxSparseXdA(9, tasks=2, rngs=nnx.Rngs(0)),
    ],
)
def test_an_nnx_layer_keeps_steps_apart(make):
    layer = make()
    z = jnp.tile(LONGER, 3)
    tasks = np.arange(6) % 2
    layer(z[:, :4], tasks)
    layer.eval()
    assert_allclose(layer(z, tasks)[:, :3], layer(z[:, :3], tasks), atol=1e-5)


def test_an_image_keeps_a_threshold_for_each_position():
    images = RANDOM.normal(size=(6, 4, 4, 3)).astype(np.float32)
    h = standardised(images, (1, 2, 3))
    assert_array_equal(layers.NnxXdA((4, 4, 3), tasks=1)(images, 0) != 0, h >= h.mean(axis=0))


def test_a_buffer_refuses_another_length():
    trainer = cl_jax.trainer("er", Forecaster(), optax.sgd(0.01), objective="regression")
    state = trainer.begin_task(trainer.init(KEY, X), (X, X))
    with pytest.raises(cl_jax.InputError, match=r"er stores examples of shape \(5, 3\), not \(1, 3\)"):
        trainer.end_task(state, [(X[:, :1], X[:, :1])])


def test_xda_refuses_steps_that_are_folded_into_the_examples():
    model = nn.Sequential([nn.Dense(3), lambda z: cl_jax.activation(z.reshape(-1, 3)).reshape(z.shape)])
    trainer = cl_jax.trainer("xda", model, optax.sgd(0.01), objective="regression")
    with pytest.raises(cl_jax.InputError, match="examples on the first axis"):
        trainer.begin_task(trainer.init(KEY, X), (X, X))
