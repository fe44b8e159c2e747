import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from cl_jax import ops
from cl_jax.ops.fisher import _dense_products
from tests.helpers import flat


def softmax_regression(params, x):
    return x @ params["w"] + params["b"]


class Mixed(nn.Module):
    """Each kind of parameter: convolution, a dense layer on many rows, one used twice, and plain dense layers."""

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(2)(nn.relu(nn.Conv(3, (2, 2))(x)))
        x = nn.LayerNorm()(nn.Dense(5)(x.reshape(len(x), -1)))
        twice = nn.Dense(5)
        return nn.Dense(3)(twice(jnp.tanh(twice(x))))


@pytest.fixture(scope="module")
def mixed():
    x = np.random.default_rng(0).normal(size=(50, 3, 3, 1)).astype(np.float32)
    params = jax.jit(Mixed().init)(jax.random.key(0), x)
    scores = jax.jit(jax.jacrev(lambda p: jax.nn.log_softmax(Mixed().apply(p, x))))(params)
    squares = np.concatenate([np.reshape(leaf, (50, 3, -1)) ** 2 for leaf in jax.tree.leaves(scores)], axis=-1)
    return params, x, squares, np.asarray(jax.nn.softmax(Mixed().apply(params, x)))


def test_softmax_regression_by_hand():
    params = {"w": jnp.zeros((2, 2)), "b": jnp.zeros(2)}
    fisher = ops.fisher_diagonal(softmax_regression, params, np.array([[1.0, 0.0], [0.0, 2.0]]))
    np.testing.assert_allclose(fisher["w"], [[0.125, 0.125], [0.5, 0.5]])
    np.testing.assert_allclose(fisher["b"], [0.25, 0.25])


@pytest.mark.parametrize("batch_size", [1, 7, 50])
def test_exact_labels_match_the_full_jacobian_at_any_batch_size(mixed, batch_size):
    params, x, squares, probabilities = mixed
    fisher = jax.jit(lambda p: ops.fisher_diagonal(Mixed().apply, p, x, batch_size=batch_size))(params)
    np.testing.assert_allclose(flat(fisher), np.einsum("nc,ncp->p", probabilities, squares) / 50, rtol=2e-4, atol=1e-8)


def test_empirical_labels_and_weights(mixed):
    params, x, squares, _ = mixed
    targets = np.arange(50) % 3
    weights = (np.arange(50) < 20).astype(np.float32)
    fisher = jax.jit(
        lambda p: ops.fisher_diagonal(Mixed().apply, p, x, labels="empirical", targets=targets, weights=weights)
    )
    np.testing.assert_allclose(flat(fisher(params)), squares[np.arange(20), targets[:20]].mean(0), rtol=2e-4, atol=1e-8)


def test_sampled_labels_estimate_the_exact_fisher():
    params = {"w": jnp.array([[1.0, -1.0, 0.0]]), "b": jnp.zeros(3)}
    probabilities = np.exp([1, -1, 0]) / np.exp([1, -1, 0]).sum()
    options = {"labels": "sampled", "key": jax.random.key(0), "batch_size": 5000}
    fisher = ops.fisher_diagonal(softmax_regression, params, np.ones((20_000, 1)), **options)
    np.testing.assert_allclose(fisher["b"], probabilities * (1 - probabilities), rtol=0.05)


def test_only_kernels_used_once_on_one_row_skip_per_example_gradients(mixed):
    params, x, *_ = mixed
    leaves = jax.tree.leaves(params)
    found = _dense_products(jax.make_jaxpr(Mixed().apply)(params, x[:1]).jaxpr, len(leaves))
    assert sorted(leaves[index].shape for index in found) == [(5, 3), (18, 5)]


@pytest.mark.parametrize("labels", ["sampled", "empirical", "true"])
def test_labels_without_what_they_need_are_refused(labels):
    with pytest.raises(ValueError, match="labels must be"):
        ops.fisher_diagonal(softmax_regression, {}, np.ones((2, 2)), labels=labels)


@pytest.mark.parametrize("labels", ["exact", "sampled"])
def test_no_dense_kernel_is_held_once_per_example(labels):
    params = [jnp.ones((512, 512)), jnp.ones((512, 3))]
    x = jnp.ones((64, 512))

    def fisher(params, x):
        return ops.fisher_diagonal(
            lambda p, x: jnp.tanh(jnp.tanh(x + p[1][:, 0]) @ p[0]) @ p[1],
            params,
            x,
            labels=labels,
            key=jax.random.key(0),
        )

    assert jax.jit(fisher).lower(params, x).compile().memory_analysis().temp_size_in_bytes < 8 * params[0].nbytes


@pytest.mark.parametrize("labels", ["exact", "sampled"])
@pytest.mark.parametrize(("likelihood", "curvature"), [("gaussian", 1), ("bernoulli", 0.25)])
def test_one_real_output_by_hand(likelihood, curvature, labels):
    params = {"w": jnp.zeros(2), "b": jnp.zeros(())}
    x = np.tile([[1.0, 0.0], [0.0, 2.0]], (5000, 1))
    options = {"likelihood": likelihood, "labels": labels, "key": jax.random.key(0), "batch_size": len(x)}
    fisher = ops.fisher_diagonal(softmax_regression, params, x, **options)
    np.testing.assert_allclose(
        flat(fisher), curvature * np.array([1, 0.5, 2]), rtol=1e-5 if labels == "exact" else 0.05
    )


def test_one_output_without_a_likelihood_is_refused():
    with pytest.raises(ValueError, match="likelihood='gaussian'"):
        ops.fisher_diagonal(softmax_regression, {"w": jnp.ones((2, 1)), "b": jnp.ones(1)}, np.ones((3, 2)))
