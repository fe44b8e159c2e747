"""A loss and its Fisher information do not depend on how targets are arranged, or on how tokens are batched."""

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from numpy.testing import assert_allclose

import cl_jax
from cl_jax import ops
from cl_jax.methods import EWC, MAS
from tests.helpers import flat

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(4, 3)).astype(np.float32)


class Shaped(nn.Module):
    shape: tuple

    @nn.compact
    def __call__(self, x):
        return nn.Dense(int(np.prod(self.shape)), use_bias=False)(x).reshape(len(x), *self.shape)


def begun(method, model, batch, **options):
    trainer = cl_jax.trainer(method, model, optax.sgd(0.0), **options)
    return trainer, trainer.begin_task(trainer.init(KEY, batch[0]), batch)


@pytest.mark.parametrize(
    ("objective", "output_shape", "target_shape"),
    [
        ("regression", (8, 8, 1), (8, 8, 1)),
        ("regression", (), ()),
        ("multilabel", (5, 2), (5, 2)),
        pytest.param("regression", (64,), (64,), marks=pytest.mark.slow),
        pytest.param("regression", (5, 1), (5,), marks=pytest.mark.slow),
        pytest.param("multilabel", (1,), (), marks=pytest.mark.slow),
    ],
)
def test_the_loss_and_the_fisher_are_sums_over_an_examples_values(objective, output_shape, target_shape):
    targets = RANDOM.normal(size=(4, *target_shape)).astype(np.float32)
    targets = targets > 0 if objective == "multilabel" else targets
    trainer, state = begun(EWC(labels="exact"), Shaped(output_shape), (X, targets), objective=objective)
    state, metrics = jax.jit(trainer.step)(state, (X, targets))
    z = np.asarray(trainer.predict(state, X)).reshape(4, -1)
    y = targets.reshape(4, -1)
    if objective == "regression":
        expected = {"loss": ((z - y) ** 2).sum() / 8, "error": ((z - y) ** 2).mean()}
        curvature = np.ones_like(z)
    else:
        expected = {"loss": (np.logaddexp(0, z) - y * z).sum() / 4, "accuracy": np.mean((z > 0) == y)}
        curvature = 1 / (2 + 2 * np.cosh(z))
    assert jax.tree.map(float, metrics) == pytest.approx(expected, rel=1e-5)
    fisher = trainer.end_task(state, [(X, targets)]).learner.state["ewc"].fisher
    assert_allclose(flat(fisher), (X.T**2 @ curvature / 4).ravel(), rtol=1e-4)


def test_a_head_takes_targets_of_any_shape_with_its_number_of_values():
    targets = np.ones((4, 2, 3, 1))
    trainer, state = begun("sgd", cl_jax.models.mlp([4]), (X, targets), outputs=6, objective="regression")
    step = jax.jit(trainer.step)
    assert step(state, (X, targets))[1]["loss"] == step(state, (X, targets.reshape(4, 6)))[1]["loss"]


@pytest.mark.parametrize("shape", [(4, 3, 2), (4, 1), (4,)])
def test_targets_that_do_not_match_the_outputs_are_refused(shape):
    trainer, state = begun("sgd", Shaped((2, 3)), (X, np.ones(shape)), objective="regression")
    with pytest.raises(cl_jax.InputError, match=r"outputs of shape \(4, 2, 3\), but the targets have shape"):
        jax.jit(trainer.step)(state, (X, np.ones(shape)))


def test_your_own_loss_for_each_step_counts_negative_targets():
    objective = cl_jax.Objective(lambda outputs, targets: abs(outputs[..., 0] - targets))
    batch = 0 * X, np.tile([-3.0, 1.0], (4, 1))
    trainer, state = begun("sgd", Shaped((2, 1)), batch, objective=objective)
    assert jax.jit(trainer.step)(state, batch)[1]["loss"] == 2


def test_the_exact_fisher_has_a_softmax_at_each_position():
    kernel = RANDOM.normal(size=(3, 8)).astype(np.float32)
    fisher = ops.fisher_diagonal(lambda w, x: (x @ w).reshape(-1, 2, 4), kernel, X)
    p = np.asarray(jax.nn.softmax((X @ kernel).reshape(4, 2, 4))).reshape(4, 8)
    assert_allclose(fisher, X.T**2 @ (p * (1 - p)) / 4, rtol=1e-4)


TOKENS = RANDOM.integers(7, size=(4, 6))
SCORED = np.arange(6) < np.array([[1], [2], [6], [5]])
BIGRAMS = nn.Sequential([nn.Embed(7, 4), nn.Dense(7)])


def texts(rows, length=6):
    return TOKENS[rows, :length], (TOKENS[rows, ::-1][:, :length], SCORED[rows, :length])


def test_every_scored_token_weighs_the_same_in_a_batch():
    batch = texts(slice(4))
    trainer, state = begun("sgd", BIGRAMS, batch, objective="language")
    losses = optax.softmax_cross_entropy_with_integer_labels(trainer.predict(state, TOKENS), batch[1][0])
    assert_allclose(jax.jit(trainer.step)(state, batch)[1]["loss"], losses[SCORED].mean(), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", [EWC(labels="empirical"), MAS()], ids=type)
def test_importances_do_not_depend_on_how_texts_are_batched_or_padded(method):
    trainer, state = begun(method, BIGRAMS, texts(slice(4)), objective="language")
    only_padding = (*texts(slice(2), 2), np.zeros(2))
    together = trainer.end_task(state, [texts(slice(4))])
    by_length = trainer.end_task(state, [only_padding, texts(slice(2), 2), texts(slice(2, 4))])
    assert_allclose(flat(by_length.learner.state), flat(together.learner.state), rtol=1e-4, atol=1e-7)
