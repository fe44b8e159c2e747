"""The measures of plasticity, resets and gradient projection, against independent calculations."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, stats

from cl_jax import ops
from cl_jax.ops.plasticity import Units, outgoing_magnitudes, reset_units, restarted, spread_of, uniform_noise

KEY = jax.random.key(0)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("run", [lambda function: function, jax.jit], ids=["numpy", "jit"])
def test_the_measures_match_their_definitions(run):
    features = normal(30, 4) @ normal(4, 9)
    rank = np.exp(stats.entropy(linalg.svdvals(features.astype(float))))
    assert run(ops.effective_rank)(features) == pytest.approx(rank, rel=1e-4) and 1 < rank < 4
    assert run(ops.effective_rank)(np.zeros((3, 2), np.float32)) == 0

    # The channels' mean magnitudes are 0, 0.02, 0.98 and 3, with a mean of 1. The second layer is wholly silent.
    channels = np.sign(normal(5, 3, 3, 4)) * np.float32([0, 0.02, 0.98, 3])
    assert run(ops.dormant_share)([channels, np.zeros((5, 2))]) == pytest.approx(4 / 6)
    assert run(ops.dormant_share)(channels, 0.01) == pytest.approx(1 / 4)

    assert run(ops.weight_size)([features, np.zeros(270, np.float32)]) == pytest.approx(np.abs(features).mean() / 2)
    labels = np.array([[[0, 1], [1, 1]], [[0, 0], [0, 0]]])
    assert run(ops.online_accuracy)(np.ones((2, 2, 2, 1)) * [1, 0], labels).tolist() == [0.25, 1]


def test_the_noise_is_uniform_and_unrelated_from_place_to_place_and_key_to_key():
    first, second = (np.asarray(uniform_noise(jax.random.fold_in(KEY, i), (50_000,))) for i in range(2))
    assert stats.kstest(first, stats.uniform(-(3**0.5), 2 * 3**0.5).cdf).pvalue > 0.01
    assert all(
        abs(np.corrcoef(first, other)[0, 1]) < 0.02 for other in (second, np.roll(first, 1), np.roll(first, 100))
    )


def test_a_reset_redraws_a_channel_and_silences_it_at_every_position():
    bias = np.zeros(3, np.float32)
    kernel = 0.5 * normal(5, 5, 40, 3)
    dense = normal(12, 2)
    layers = [Units(3, (0, 1), (2,))]
    trained = [bias + 7, kernel + 7, dense]
    assert_allclose(outgoing_magnitudes(trained, layers[0]), [abs(dense[unit::3]).mean() for unit in range(3)], 1e-6)
    new, masks = reset_units(KEY, trained, spread_of([bias, kernel, dense]), layers, [jnp.array([False, True, False])])
    assert new[0].tolist() == [7, 0, 7]
    assert_allclose([new[1][..., 1].mean(), new[1][..., 1].std()], [0, 0.5], atol=0.05)
    assert_array_equal(new[2], dense * (np.arange(12) % 3 != 1)[:, None])
    for after, before, mask in zip(new, trained, masks, strict=True):
        assert_array_equal(after != before, np.broadcast_to(mask, before.shape))


@pytest.mark.parametrize(
    ("optimizer", "field", "restarts_at"),
    [
        (optax.adam(0.1), "mu", 0),
        (optax.chain(optax.clip(1), optax.adamw(0.1)), "nu", 0),
        (optax.masked(optax.sgd(0.1, 0.9), {"a": True, "b": False}), "trace", 0),
        (optax.adagrad(0.1), "sum_of_squares", 0.1),
        (optax.contrib.schedule_free_sgd(0.1), "z", 5),
    ],
)
def test_an_optimiser_starts_afresh_for_the_marked_weights_alone(optimizer, field, restarts_at):
    params = {"a": jnp.full(2, 5.0), "b": jnp.full(2, 5.0)}
    _, state = optimizer.update(params, optimizer.init(params), params)
    masks = {"a": jnp.array([True, False]), "b": jnp.array(False)}
    before, after = (
        optax.tree.get(own, field) for own in (state, restarted(state, optimizer.init(params), params, masks))
    )
    assert before["a"][0] != restarts_at
    assert_allclose(after["a"], [restarts_at, before["a"][1]])
    jax.tree.map(assert_array_equal, after["b"], before["b"])


@pytest.mark.parametrize(("inputs", "fall"), [(12, 0.6), (150, 0.975)])
def test_the_basis_grows_as_the_papers_singular_value_decomposition_has_it(inputs, fall):
    expected = np.zeros((inputs, 0))
    basis = ops.gpm_basis(inputs)
    sizes = [0]
    for task in range(4):
        turn = linalg.qr(normal(inputs, inputs, seed=9 + task))[0]
        x = (normal(400, inputs, seed=task) * fall ** np.arange(inputs)) @ turn
        directions = linalg.svd(x.T - expected @ expected.T @ x.T)[0]
        while np.sum((x @ expected) ** 2) < 0.9 * np.sum(x**2):
            expected = np.column_stack([expected, directions[:, expected.shape[1] - sizes[-1]]])
        basis = jax.jit(ops.gpm_extend)(basis, x.T @ x, 0.9)
        update = normal(2, inputs // 2, 5)
        sizes.append(expected.shape[1])
        assert sizes[-2] < sizes[-1] == basis.size
        rows = update.reshape(inputs, 5)
        projected = jax.jit(ops.gpm_project)(basis, update)
        assert_allclose(projected.reshape(inputs, 5), rows - expected @ expected.T @ rows, atol=2e-3)
    assert sizes[1] < inputs / 2 < sizes[-1] < inputs
    assert jax.jit(ops.gpm_extend)(basis, x.T @ x, 0.9).size == basis.size
