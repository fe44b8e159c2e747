"""A strategy's own parameters train under any optimiser, and never decay."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from numpy.testing import assert_allclose, assert_array_equal

import cl_jax
from cl_jax.training.optimizer import Optimizer

VALUES, GRADIENT = np.random.default_rng(0).normal(size=(2, 8)).astype(np.float32)
BY_NORM = {
    "adafactor": lambda decay: optax.adafactor(0.1, weight_decay_rate=decay),
    "lamb": lambda decay: optax.lamb(0.1, weight_decay=decay),
    "lars": lambda decay: optax.lars(1.0, weight_decay=decay),
    "clipped": lambda decay: optax.chain(optax.adaptive_grad_clip(0.1), optax.add_decayed_weights(decay), optax.sgd(1)),
    "accumulated": lambda decay: optax.MultiSteps(optax.adafactor(0.1, weight_decay_rate=decay), 2),
}


def moves(optimizer, gradient=GRADIENT):
    """How far a weight and a threshold with the same values and gradients go in four steps."""
    optimizer = Optimizer(custom=optimizer)
    start, grads = (cl_jax.Learner({"body": x}, own={"xda": [x]}) for x in map(jnp.asarray, (VALUES, gradient)))

    def step(_, carry):
        updates, state = optimizer.update(grads, carry[1], carry[0], jnp.zeros(()))
        return optax.apply_updates(carry[0], updates), state

    end, _ = jax.lax.fori_loop(0, 4, step, (start, optimizer.init(start)))
    return end.shared["body"] - VALUES, end.own["xda"][0] - VALUES


@pytest.mark.parametrize("name", BY_NORM)
def test_thresholds_step_as_weights_do_but_do_not_decay(name):
    weight, threshold = moves(BY_NORM[name](0.0))
    assert_allclose(threshold, weight, rtol=1e-4, atol=1e-6)
    weight, threshold = moves(BY_NORM[name](0.1), 0 * GRADIENT)
    assert weight.all() and not threshold.any()


@pytest.mark.parametrize("coupled", [False, True])
def test_under_adam_no_kind_of_decay_changes_a_thresholds_step(coupled):
    decayed = optax.chain(optax.add_decayed_weights(0.5), optax.adam(0.1)) if coupled else optax.adamw(0.1, 0.9, 0.999)
    assert_array_equal(moves(decayed)[1], moves(optax.adam(0.1))[1])


def test_xda_trains_its_thresholds_under_fromage():
    model = nn.Sequential([nn.Dense(8), cl_jax.activation])
    batch = (np.stack([VALUES, GRADIENT]), np.arange(2))
    trainer = cl_jax.trainer("xda", model, optax.fromage(0.05), outputs=2)
    state = begun = trainer.begin_task(trainer.init(jax.random.key(0), batch[0]), batch)
    step = jax.jit(trainer.step)
    for _ in range(5):
        state, _ = step(state, batch)
    before, after = (own.learner.own["xda"][0] for own in (begun, state))
    assert np.linalg.norm(after - before) > 0.02 * np.linalg.norm(before)
