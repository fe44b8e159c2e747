"""Each formula against values worked out by hand or with NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from cl_jax import ops
from tests.helpers import flat, python

seeds = st.integers(0, 2**31 - 1)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def test_importing_ops_loads_nothing_else():
    loaded = python("-c", "import sys, cl_jax.ops; print(*sys.modules)").stdout.split()
    assert "cl_jax.ops.fisher" in loaded
    assert [name for name in loaded if name.startswith("cl_jax.") and not name.startswith("cl_jax.ops")] == []
    assert not {"flax", "orbax", "matplotlib", "sklearn", "PIL"} & set(loaded)


def test_ewc_and_si_penalties():
    params = {"w": jnp.array([1, 0.5])}
    anchor = {"w": jnp.zeros(2)}
    importance = {"w": jnp.array([1.0, 4.0])}
    assert ops.ewc_penalty(params, anchor, importance, 2) == 2
    assert ops.si_penalty(params, anchor, importance, 2) == 4


@given(seeds)
def test_merged_quadratic_has_the_gradient_of_the_sum(seed):
    first, second, anchor, latest, theta = normal(seed, 5, 6)
    first, second = np.maximum(first, 0), np.maximum(second, 0)  # with zeros in one or both
    fisher, merged = ops.ewc_merge(first, anchor, second, latest)
    expected = first * (theta - anchor) + second * (theta - latest)
    assert_allclose(jax.grad(ops.ewc_penalty)(theta, merged, fisher, 1.0), expected, atol=1e-5)


def test_si_integral_and_importance():
    assert_allclose(ops.si_accumulate(jnp.ones(2), jnp.array([2.0, 3.0]), jnp.array([-0.5, 1.0])), [2, -2])
    assert_allclose(ops.si_importance(jnp.array([2.0, -2.0]), jnp.array([-3.0, 1.0]), 1.0), [0.2, 0])


@given(seeds, st.sampled_from([0.0, 1e-3, 1.0, 1e9]))
def test_implicit_step_solves_its_equation(seed, stiffness):
    theta, anchor = normal(seed, 2, 5)
    stepped = ops.implicit_step(theta, anchor, jnp.full(5, stiffness), 0.05)
    assert_allclose(stepped, (theta + 0.05 * stiffness * anchor) / (1 + 0.05 * stiffness), atol=1e-6)


def test_layer_norm_spans_all_axes_of_an_example():
    z = normal(0, 3, 4, 4, 2) * [1, 9]
    expected = (z - z.mean((1, 2, 3), keepdims=True)) / z.std((1, 2, 3), keepdims=True)
    assert_allclose(ops.layer_norm(jnp.asarray(z)), expected, atol=1e-5)


def test_gates_pass_no_gradient_to_the_thresholds():
    h = jnp.array([[-0.5, -0.5, 1.0, 1.0]])
    phi = jnp.array([-1.0, 0.0, 1.0, 2.0])
    assert_array_equal(ops.xda(h, phi), [[-0.5, 0, 1, 0]])
    assert_array_equal(ops.shifted_relu(h, phi), [[0.5, 0, 0, 0]])
    assert_array_equal(jax.grad(lambda h: ops.xda(h, phi).sum())(h), [[1, 0, 1, 0]])
    for gate in (ops.xda, ops.shifted_relu):
        assert not jax.grad(lambda phi, gate=gate: gate(h, phi).sum())(phi).any()


def test_xda_penalty_and_its_gradients():
    phis = [jnp.array([1.0, -2.0, 0.0]), jnp.array([[4.0]])]
    mus = [jnp.zeros(3), jnp.zeros((1, 1))]
    assert ops.xda_penalty(phis, mus, [1, 0.5], 10) == pytest.approx(10 / 13 + 10 / 12)
    assert ops.xda_penalty(phis, mus, [1, 0.5], 10, pooled=True) == pytest.approx(10 / 15)
    to_phi, to_mu = jax.grad(ops.xda_penalty, (0, 1))(phis, mus, [1, 0.5], 10)
    assert_allclose(flat(to_phi), [-10 / 169, 10 / 169, 0, -5 / 144], rtol=1e-6)
    assert not flat(to_mu).any()


def test_context_scores():
    h = normal(0, 4, 6)
    mus = normal(1, 3, 6)
    gaps = h[:, None] - mus
    norms = np.outer(np.linalg.norm(h, axis=1), np.linalg.norm(mus, axis=1))
    for metric, expected in {"abs": -abs(gaps).mean(-1), "mse": -(gaps**2).mean(-1), "cos": h @ mus.T / norms}.items():
        assert_allclose(ops.context_scores(h.reshape(4, 2, 3), mus.reshape(3, 2, 3), metric), expected, atol=1e-5)


def test_xdg_gate_silences_the_exact_share():
    gates = [ops.xdg_gate(jax.random.key(seed), 50, share) for seed, share in enumerate([0.8, 0.8, 0.999])]
    assert [gate.sum() for gate in gates] == [10, 10, 1]
    assert (gates[0] != gates[1]).any()


def test_imm_merges():
    means = [{"w": jnp.array([0.0, 0.0, 2.0])}, {"w": jnp.array([4.0, 4.0, 4.0])}]
    fishers = [[3.0, 0, 0], [1.0, 1, 0]]
    fishers = [{"w": jnp.array(fisher)} for fisher in fishers]
    assert_allclose(ops.imm_mean(means)["w"], [2, 2, 3])
    assert_allclose(ops.imm_mean(means, [0.75, 0.25])["w"], [1, 1, 2.5])
    assert_allclose(ops.imm_mode(means, fishers)["w"], [1, 4, 3])
    assert_allclose(ops.imm_mode(means, fishers, [0.25, 0.75])["w"], [2, 4, 3.5])
    assert_allclose(ops.imm_variance(means, fishers)["w"], [2 + 4, 0.5 + 4, 1])
    with pytest.raises(ValueError, match="1 mixing ratios for 2"):
        ops.imm_mean(means, [1.0])


def test_drop_transfer_drops_whole_units_to_the_old_weights():
    new = {"w": jnp.full((4000, 2), 3.0), "b": jnp.ones(2)}
    old = {"w": jnp.ones((4000, 2)), "b": jnp.zeros(2)}
    dropped = ops.drop_transfer(jax.random.key(0), new, old, 0.2)
    assert {tuple(row) for row in dropped["w"].tolist()} == {(1, 1), (3.5, 3.5)}
    assert dropped["w"].mean() == pytest.approx(3, abs=0.05)
    assert_array_equal(dropped["b"], 1)


def test_hat_formulas():
    assert [ops.hat_slope(progress, 4) for progress in (0, 0.5, 1)] == [0.25, 2.125, 4]
    embedding = np.array([-1.0, 0.5, 6.0])
    expected = 400 / 10 * (np.cosh([-10, 5, 50]) + 1) / (np.cosh(embedding) + 1)
    assert_allclose(ops.hat_compensation(embedding, 10.0, 400.0), expected, rtol=1e-5)
    assert ops.hat_sparsity([jnp.array([1, 0.5]), jnp.ones(1)], [jnp.array([1.0, 0]), jnp.zeros(1)]) == 0.75
    plasticity = ops.hat_plasticity(jnp.array([1.0, 0.0]), jnp.array([1.0, 0.25]), fan_in=4)
    assert_array_equal(plasticity, [[0, 0.75], [1, 1], [0, 0.75], [1, 1]])


def test_pruning_takes_the_smallest_candidates():
    weights = jnp.array([[0.1, -0.2, 3], [-4, 0.3, 0]])
    candidates = jnp.array([[0, 1, 1], [1, 1, 0]], bool)
    assert_array_equal(ops.prune_smallest(weights, candidates, 0.5), [[0, 1, 0], [0, 1, 0]])


def test_mutation_rate_and_reach():
    path = jnp.zeros((5, 3), int)
    mutants = jax.vmap(lambda key: ops.mutate_path(key, path, 16))(jax.random.split(jax.random.key(0), 4000))
    assert set(np.unique(mutants)) == {14, 15, 0, 1, 2}
    assert np.mean(mutants != 0) == pytest.approx(1 / 15 * 4 / 5, rel=0.06)


def test_distillation_covers_only_the_old_classes():
    logits = normal(0, 2, 4)
    old = normal(1, 2, 4)
    p, q = (np.exp(z[:, :2] / 2) / np.exp(z[:, :2] / 2).sum(1, keepdims=True) for z in (old, logits))
    classes = jnp.arange(4) < 2
    assert_allclose(ops.distillation_loss(logits, old, classes, 2), -(p * np.log(q)).sum(1), rtol=1e-5)
    assert not jax.grad(lambda z: ops.distillation_loss(z, old, classes, 2).sum())(logits)[:, 2:].any()
    assert not ops.distillation_loss(logits, old, jnp.zeros(4, bool), 2).any()


def test_distances():
    assert ops.feature_distance(jnp.array([[3.0, 4.0]]), jnp.zeros((1, 2))) == 12.5
    assert ops.logit_distance(jnp.array([[1.0, 3.0, 9.0]]), jnp.zeros((1, 3)), jnp.array([[True, True, False]])) == 5


def test_agem_projects_only_opposing_gradients():
    reference = [jnp.array([2.0, 0.0])]
    assert_allclose(ops.agem_project([jnp.array([-1.0, 3.0])], reference)[0], [0, 3])
    assert_allclose(ops.agem_project([jnp.array([1.0, 3.0])], reference)[0], [1, 3])
    assert_allclose(ops.agem_project([jnp.array([-1.0, 3.0])], [jnp.zeros(2)])[0], [-1, 3])


def test_reservoir_keeps_every_example_equally_often_and_no_padding():
    def fill(key):
        kept = jnp.full(4, -1)
        real = jnp.arange(12) < 10
        for batch, batch_key in enumerate(jax.random.split(key, 2)):
            slots = ops.reservoir_slots(batch_key, 10 * batch, real, 4)
            kept = kept.at[slots].set(jnp.where(real, 10 * batch + jnp.arange(12), 99), mode="drop")
        return kept

    kept = jax.jit(jax.vmap(fill))(jax.random.split(jax.random.key(0), 5000))
    assert_allclose(np.bincount(np.ravel(kept)) / 5000, np.full(20, 4 / 20), atol=0.02)


def test_metrics_ignore_the_upper_triangle():
    accuracy = np.array([[0.9, np.nan], [0.7, 0.8]])
    joint = np.array([[0.9, np.nan], [1.0, 0.8]])
    assert_allclose(ops.forgetting_ratio(accuracy, joint, [0.5, 0.2]), [0, (0.4 + 1) / 2 - 1], atol=1e-6)
    assert ops.forgetting(accuracy) == pytest.approx(0.2)
    assert ops.backward_transfer(accuracy) == pytest.approx(-0.2)
    assert ops.average_accuracy(accuracy) == pytest.approx(0.75)
    assert ops.forward_transfer([0.1, 0.6, 0.4], [0.9, 0.5, 0.1]) == pytest.approx(0.2)
    assert ops.random_accuracy([3, 1], [1, 4]) == pytest.approx(0.75 * 0.2 + 0.25 * 0.8)
    assert np.isfinite(jax.grad(lambda a: ops.forgetting_ratio(a, joint, jnp.array([0.5, 0.2])).sum())(accuracy)).all()


def test_forgetting_counts_from_the_best_earlier_accuracy():
    accuracy = [[0.6, 1, 1], [0.9, 0.8, 1], [0.5, 0.8, 0.1]]
    assert ops.forgetting(accuracy) == pytest.approx(0.2)
    assert ops.backward_transfer(accuracy) == pytest.approx(-0.05)


def test_forgetting_ratio_is_undefined_where_joint_training_is_not_above_chance():
    ratio = ops.forgetting_ratio(np.full((2, 2), 0.7), [[0.9, 0], [0.9, 0.5]], [0.5, 0.5])
    assert np.isnan(ratio).tolist() == [False, True]


UNDER_TRANSFORMS = {
    "fisher": lambda p: ops.fisher_diagonal(lambda p, x: x @ p["a"][0] + p["b"], p, normal(0, 5, 3), batch_size=2),
    "penalties": lambda p: ops.si_penalty(p, jax.tree.map(jnp.sin, p), jax.tree.map(jnp.square, p), 3.0),
    "xda": lambda p: (ops.xda(p, jax.tree.map(jnp.sin, p)), ops.xda_penalty([p["b"]], [p["a"][0][0]], [1.0], 2.0)),
    "imm": lambda p: ops.imm_mode([p, ops.imm_mean([p, jax.tree.map(jnp.sin, p)])], [jax.tree.map(jnp.exp, p)] * 2),
    "ratio": lambda p: ops.forgetting_ratio(p["a"][0], jnp.ones((3, 3)), jnp.full(3, 0.5)),
}


@pytest.mark.parametrize("name", UNDER_TRANSFORMS)
def test_works_under_every_transformation(name):
    def scalar(params):
        return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(UNDER_TRANSFORMS[name](params)))

    params, direction = ({"a": (normal(seed, 3, 3),), "b": normal(seed + 1, 3)} for seed in (1, 3))
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), params, direction)
    compiled = jax.jit(scalar)
    alone = [float(scalar(lane)) for lane in (params, direction)]
    assert np.isfinite(alone).all() and alone[0] != pytest.approx(alone[1], rel=0.01)
    assert_allclose(jax.jit(jax.vmap(scalar))(stacked), alone, rtol=1e-5)
    assert_allclose(jax.pmap(scalar)(jax.tree.map(lambda leaf: leaf[1:], stacked)), alone[1:], rtol=1e-5)
    above, below = (compiled(jax.tree.map(lambda p, d, h=h: p + h * d, params, direction)) for h in (3e-3, -3e-3))
    assert flat(jax.jit(jax.grad(scalar))(params)) @ flat(direction) == pytest.approx(
        float(above - below) / 6e-3, rel=0.02
    )
