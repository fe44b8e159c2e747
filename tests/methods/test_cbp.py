"""Continual backpropagation keeps a reset unit's mean contribution, and restarts Adam's bias correction."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from numpy.testing import assert_allclose

import cl_jax
from cl_jax import transforms
from cl_jax.methods import CBP

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(8, 4, 4, 1)).astype(np.float32)
Y = np.arange(8) % 2


def constant(key, shape, dtype):
    return jnp.linspace(0.5, 2, shape[0])


class Saturated(nn.Module):
    """Each unit of its first layer has one value for all inputs."""

    reader: str

    @nn.compact
    def __call__(self, x):
        h = cl_jax.activation(nn.Conv(4, (2, 2), bias_init=constant)(0 * x))
        if self.reader == "convolution":
            return nn.Conv(3, (2, 2), padding="VALID")(h)
        return nn.Dense(3)(h.reshape(len(x), -1)) if self.reader == "dense" else h


@pytest.mark.parametrize("reader", ["dense", "convolution", "head"])
def test_resetting_a_saturated_unit_moves_no_output(reader):
    trainer = cl_jax.trainer(CBP(rate=0.3, maturity=2), Saturated(reader), optax.sgd(0.0), outputs=2, tasks=2)
    start = state = trainer.begin_task(trainer.init(KEY, X), (X, Y))
    for _ in range(3):
        state, _ = jax.jit(trainer.step)(state, (X, Y))
    before, after = (one.learner.shared["body"]["Conv_0"]["bias"] for one in (start, state))
    assert np.sum(before != after) == 1
    assert_allclose(trainer.predict(state, X, 0), trainer.predict(start, X, 0), atol=1e-5)


def test_the_optax_form_adds_the_running_mean_of_a_unit_to_each_reader():
    layer = {"kernel": jnp.array([[0.1, -0.2], [5.0, 5.0]]), "bias": jnp.ones(2)}
    params = {"hidden": layer, "actor": layer, "critic": layer}
    optimizer = transforms.cbp(optax.sgd(0.0), KEY, {"hidden": ["actor", "critic"]}, rate=0.5, decay=0.5, maturity=1)
    state = optimizer.init(params)
    for first_unit in (-1.0, -4.0):
        activations = {"hidden": jnp.array([[first_unit - 1, 9.0], [first_unit + 1, 9.0]])}
        updates, state = optimizer.update(params, state, params, activations=activations)
    mean = np.average([-1, -4], weights=[0.5, 1])
    for name in ("actor", "critic"):
        assert_allclose(updates[name]["bias"], [0.1 * mean, -0.2 * mean], atol=1e-6)


@pytest.mark.parametrize(("b1", "b2", "decay"), [(0.9, 0.999, 0.0), (0.5, 0.9, 0.3)])
def test_the_optax_form_is_adam_with_a_count_for_each_weight(b1, b2, decay):
    params = {name: {"kernel": RANDOM.normal(size=(3, 3)), "bias": np.ones(3)} for name in ("first", "second")}
    params = jax.tree.map(jnp.float32, params)
    adam = optax.chain(optax.clip(1.0), optax.adamw(0.01, b1, b2, weight_decay=decay))
    optimizer = transforms.cbp(adam, KEY, {"first": "second"}, rate=0.1, maturity=2)
    state = optimizer.init(params)
    update = jax.jit(optimizer.update)
    first, second, steps = np.zeros((3, 2, 3, 3))
    resets = 0
    for _ in range(25):
        grads = jax.tree.map(lambda w: RANDOM.normal(size=w.shape).astype(np.float32), params)
        updates, state = update(grads, state, params, activations={"first": RANDOM.random((4, 3))})
        weights, slopes, found = (
            np.stack([tree[name]["kernel"] for name in tree]) for tree in (params, grads, updates)
        )
        params = optax.apply_updates(params, updates)
        slopes = slopes.clip(-1, 1)
        first = b1 * first + (1 - b1) * slopes
        second = b2 * second + (1 - b2) * slopes**2
        steps += 1
        expected = -0.01 * (first / (1 - b1**steps) / (np.sqrt(second / (1 - b2**steps)) + 1e-8) + decay * weights)
        units = np.abs(params["second"]["kernel"]).max(axis=1) < 1e-6
        is_reset = np.stack([np.tile(units, (3, 1)), np.tile(units, (3, 1)).T])
        assert_allclose(found[~is_reset], expected[~is_reset], atol=5e-6)
        first[is_reset] = second[is_reset] = steps[is_reset] = 0
        resets += units.sum()
    assert resets >= 4


def test_a_new_weights_first_step_has_the_size_of_the_learning_rate():
    trainer = cl_jax.trainer(CBP(rate=0.17, maturity=60), cl_jax.models.mlp([6]), optax.adam(0.001), outputs=2)
    state = trainer.begin_task(trainer.init(KEY, X), (X, Y))
    for _ in range(61):
        state, _ = jax.jit(trainer.step)(state, (X, Y))
    (unit,) = np.flatnonzero(~np.any(state.learner.heads["kernel"][0], axis=1))
    state, _ = jax.jit(trainer.step)(state, (X, Y))
    assert_allclose(abs(state.learner.heads["kernel"][0, unit]), 0.001, rtol=1e-3)
