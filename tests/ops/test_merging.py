"""Merging models that users bring."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from cl_jax import ops

TREES = [{"w": jnp.array([1.0, 2.0])}, {"w": jnp.array([5.0, 10.0])}]
ONES = [{"w": jnp.ones(2)}, {"w": jnp.ones(2)}]
MERGES = {
    "mean": lambda trees, alphas=None: ops.imm_mean(trees, alphas),
    "mode": lambda trees, alphas=None: ops.imm_mode(trees, trees, alphas),
    "variance": lambda trees, alphas=None: ops.imm_variance(trees, trees, alphas),
}


def test_ratios_are_scaled_to_sum_to_one():
    assert_allclose(ops.imm_mean(TREES, [1, 1])["w"], [3, 6])
    assert_allclose(jax.jit(ops.imm_mean)(TREES, jnp.array([3, 1]))["w"], [2, 4])
    assert_allclose(ops.imm_mode(TREES, ONES, [3, 1])["w"], [2, 4])
    assert_allclose(ops.imm_variance(TREES, ONES, [2, 2])["w"], [5, 17])


@pytest.mark.parametrize("merge", MERGES.values(), ids=MERGES)
def test_models_or_ratios_that_do_not_fit_are_refused(merge):
    with pytest.raises(ValueError, match=r"at \['w'\] they have \(2,\) and \(1,\)"):
        merge([TREES[0], {"w": jnp.ones(1)}])
    with pytest.raises(ValueError, match=r"at \['w'\] they have \(2,\) and none"):
        merge([TREES[0], {"v": jnp.ones(2)}])
    with pytest.raises(ValueError, match="positive sum"):
        merge(TREES, [0, 0])
    with pytest.raises(ValueError, match="no model"):
        merge([])


@pytest.mark.parametrize("name", ["mean", "mode"])
def test_nnx_states_merge_with_their_keys_and_types(name):
    def model(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(2, 2, param_dtype=jnp.bfloat16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    first = model(0)
    second = model(1)
    expected = (np.float32(first.layers[0].kernel[...]) + np.float32(second.layers[0].kernel[...])) / 2
    states = [nnx.state(first), nnx.state(second)]
    fishers = [jax.tree.map(lambda leaf: jnp.ones(leaf.shape), state) for state in states]
    ratios = jnp.ones(2)
    nnx.update(first, ops.imm_mean(states, ratios) if name == "mean" else ops.imm_mode(states, fishers, ratios))
    assert first.layers[0].kernel.dtype == jnp.bfloat16
    assert_allclose(np.float32(first.layers[0].kernel[...]), expected, atol=0.01)
    assert np.array_equal(first.layers[1](jnp.ones(50)), second.layers[1](jnp.ones(50)))
