"""Each fast form against the obvious one, and the networks' sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import cl_jax
from cl_jax.experiment.record import _count_parameters
from cl_jax.methods.names import parts_of
from cl_jax.models.primitives import (
    convolve,
    convolve_as_product,
    convolve_by_winograd,
    dropout,
    dropout_and_pool,
    suits_winograd,
)
from cl_jax.models.stack import Columns, Layer, Paths
from tests.helpers import CLOSED_FORMS, METHODS, digit_arrays, flat, learned_by, small_run
from tests.internals import first_state, make_job, shapes_of

KEY = jax.random.key(0)


def normal(*shape):
    return jnp.asarray(np.random.default_rng(len(shape)).normal(size=shape), jnp.float32)


def with_gradients(function, *arguments):
    def run(*arguments):
        value, pullback = jax.vjp(function, *arguments)
        return value, pullback(normal(*value.shape))

    return flat(jax.jit(run)(*arguments))


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_convolution_matches_a_sum_over_offsets(backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)

    def obvious(x, kernel):
        return sum(x[:, i : i + 5, j : j + 4] @ kernel[i, j] for i in range(3) for j in range(3))

    arguments = normal(2, 7, 6, 3), normal(3, 3, 3, 4)
    assert_allclose(with_gradients(convolve, *arguments), with_gradients(obvious, *arguments), atol=1e-4)


@pytest.mark.parametrize(("height", "width", "margin"), [(14, 14, 0), (7, 9, 0), (8, 5, 1), (1, 13, 1)])
def test_winograds_convolution_matches_the_direct_one(height, width, margin):
    def padded_and_direct(x, kernel):
        return convolve_as_product(jnp.pad(x, ((0, 0), (margin, margin), (margin, margin), (0, 0))), kernel)

    x = normal(4, height, width, 16)
    kernel = normal(3, 3, 16, 17)[::-1]
    assert suits_winograd(x, kernel, margin) and not suits_winograd(x[:1], kernel, margin)
    direct = with_gradients(padded_and_direct, x, kernel)
    fast = with_gradients(lambda x, kernel: convolve_by_winograd(x, kernel, margin), x, kernel)
    assert_allclose(fast, direct, atol=1e-5 * np.abs(direct).max())


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_pooling_matches_reduce_window_also_on_ties(rate):
    def obvious(x):
        kept = dropout(KEY, jax.nn.relu(x), rate)
        return jax.lax.reduce_window(kept, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")

    x = normal(3, 7, 6, 4).round()
    assert_allclose(
        with_gradients(lambda x: dropout_and_pool(KEY, jax.nn.relu(x), rate), x), with_gradients(obvious, x)
    )


def test_dropout_is_like_independent_coin_flips():
    masks = np.array([dropout(jax.random.fold_in(KEY, i), jnp.ones((400, 256)), 0.2) for i in range(2)])
    assert set(np.unique(masks)) == {0, 1.25}
    assert masks.mean() == pytest.approx(1, abs=0.005)
    assert masks.mean(axis=1).std() == pytest.approx(0.5 / 400**0.5, rel=0.15)
    for other in (masks[1], np.roll(masks[0], 1, axis=0), np.roll(masks[0], 1, axis=1)):
        assert abs(np.corrcoef(masks[0].ravel(), other.ravel())[0, 1]) < 0.015


def test_a_column_reads_the_earlier_ones_through_its_adapter():
    model = Columns((Layer(3), Layer(4)), tasks=3)
    x = np.asarray(normal(2, 5))
    old, new = (jax.tree.map(np.array, model.init(jax.random.key(seed), x)[0]["column"]) for seed in (1, 2))
    earlier = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf + 1, leaf + 2]), old)  # only the first counts
    features, _ = model.apply({"column": new, "earlier": earlier, "count": 1}, None, x, None, KEY, False)
    own = (x @ new["layer0"]["kernel"]).clip(0)
    side = (x @ old["layer0"]["kernel"]).clip(0)
    top = new["layer1"]
    adapted = (top["scale"][0] * side @ top["projection"][0]).clip(0)
    assert_allclose(features, (own @ top["kernel"] + adapted @ top["lateral"]).clip(0), atol=1e-5)


def test_a_path_sums_its_distinct_modules():
    model = Paths((Layer(3),), modules=4, active=3)
    x = normal(2, 5)
    params = model.init(KEY, x)[0]
    features, _ = model.apply(params | {"path": jnp.array([[3, 1, 3]])}, None, x, None, KEY, False)
    assert_allclose(features, sum((x @ params["layer0"]["kernel"][module]).clip(0) for module in (1, 3)), atol=1e-5)


def images(classes, side=32):
    labels = np.arange(4 * classes) % classes
    return {"x_train": np.random.default_rng(0).integers(256, size=(len(labels), side, side, 3)), "y_train": labels}


@pytest.mark.parametrize("method", [name for name in METHODS if len(parts_of(name)) < 2 and name not in CLOSED_FORMS])
def test_sized_for_the_ten_task_comparison(method):
    job = make_job(method, [images(2), images(20)] * 5, model__widths=[64, 128, 256, 2048, 2048])
    state = shapes_of(job)
    if method == "sxda":  # it counts the contexts that it has opened
        state.learner.state["sxda"] = state.learner.state["sxda"]._replace(opened=10)
    assert 6.7e6 <= _count_parameters(job, state.learner) <= 7.6e6
    if method == "xda":
        assert sum(leaf.size for leaf in state.learner.own["xda"]) == 82_752


def digit_pictures(classes):
    arrays = digit_arrays(classes, 200)
    return arrays | {key: arrays[key].repeat(3, axis=1).repeat(3, axis=2) for key in ("x_train", "x_test")}


@pytest.mark.parametrize(("method", "precision"), [("ewc_xda", "bfloat16"), ("hat", "float32")])
@pytest.mark.slow
def test_alexnet_learns_and_keeps_two_tasks(method, precision):
    settings = {"model__widths": [8, 16, 32, 64], "model__dropout": 0.1, "model__precision": precision, "epochs": 20}
    run = small_run(method, [digit_pictures([0, 1]), digit_pictures([3, 4])], out="run", **settings)
    assert min(run["accuracy"][1]) > 0.8
    assert all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(learned_by(cl_jax.load("run")).shared))


def test_pytorchs_first_weights_lie_within_one_over_the_root_of_the_inputs():
    images = {key: np.kron(own, np.ones((3, 3), "uint8")) if "x" in key else own for key, own in digit_arrays().items()}
    job = make_job("sgd", [images], model__kind="alexnet", model__widths=[16, 32, 8, 48], model__init="pytorch")
    learner = first_state(job).learner
    weights = [*(layer["kernel"] for layer in learner.shared["body"].values()), learner.heads["kernel"][0]]
    assert_allclose([abs(kernel).max() * kernel[..., 0].size ** 0.5 for kernel in weights], 0.98, atol=0.02)
