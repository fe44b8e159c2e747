"""`cl_jax.merge` makes one model of finished ones, and `regmean` does so in a sequence of tasks."""

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from numpy.testing import assert_allclose

import cl_jax
from cl_jax.methods import RegMean
from tests.loops import TASKS, X, Y, learn

RANDOM = np.random.default_rng(0)


def test_regmean_is_least_squares_on_all_models_inputs_and_outputs():
    inputs = [RANDOM.normal(size=(50, 4)) * RANDOM.uniform(0.2, 3, 4) for _ in range(3)]
    kernels = [RANDOM.normal(size=(4, 2)) for _ in range(3)]
    outputs = [x @ kernel for x, kernel in zip(inputs, kernels, strict=True)]
    expected, *_ = np.linalg.lstsq(np.vstack(inputs), np.vstack(outputs))
    merged = cl_jax.ops.regmean(kernels, [x.T @ x / 50 for x in inputs], off_diagonal=1)
    assert_allclose(merged, expected, atol=2e-3)


def test_the_method_merges_three_tasks_as_the_formula_does():
    tasks = [[(RANDOM.normal(size=(32, 4)).astype("f") * scale, RANDOM.integers(3, size=32))] for scale in (1, 2, 3)]
    trainer = cl_jax.trainer(RegMean(off_diagonal=1), nn.Dense(3, use_bias=False), optax.sgd(0.5))
    state = trainer.init(jax.random.key(0), tasks[0][0][0])
    outputs = []
    for batches in tasks:
        state = learn(trainer, [batches], state, epochs=3)
        outputs.append(batches[0][0] @ state.learner.shared["body"]["kernel"])
    inputs = np.vstack([x for ((x, _),) in tasks])
    expected, *_ = np.linalg.lstsq(inputs, np.vstack(outputs))
    assert_allclose(trainer.predict(state, inputs), inputs @ expected, atol=0.01)


class Net(nnx.Module):
    def __init__(self, width=64):
        rngs = nnx.Rngs(0)
        self.hidden = nnx.Linear(64, width, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.output = nnx.Linear(width, 10, rngs=rngs)

    def __call__(self, x):
        return self.output(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


def finished(batches):
    trainer = cl_jax.trainer("sgd", Net(), optax.sgd(0.1))
    return trainer.module(learn(trainer, [batches], epochs=5), X[:1]).body


def accuracy(model, shift):
    model = nnx.clone(model)
    model.eval()
    return np.mean(model(np.roll(X[1000:], shift, 1)).argmax(axis=1) == Y[1000:])


@pytest.mark.parametrize(
    "method", ["regmean", *(pytest.param(f"imm_{m}", marks=pytest.mark.slow) for m in ("mean", "mode"))]
)
def test_two_finished_models_become_one_with_the_statistics_of_both(method):
    batches = [TASKS[0], TASKS[3]]
    models = [finished(of_model) for of_model in batches]
    merged = cl_jax.merge(method, models, batches)
    assert type(merged) is Net and type(merged.norm) is nnx.BatchNorm
    assert min(accuracy(merged, 0), accuracy(merged, 27)) > max(accuracy(models[0], 27), accuracy(models[1], 0)) + 0.2
    hidden = merged.hidden(np.vstack([x for of_model in batches for x, _ in of_model]))
    assert_allclose(merged.norm.mean[...], hidden.mean(axis=0), atol=1e-3)
    assert_allclose(merged.norm.var[...], hidden.var(axis=0), rtol=0.1)


def test_without_batches_the_statistics_are_those_of_the_mixture():
    def model(mean, variance):
        statistics = {"mean": np.float32([mean]), "var": np.float32([variance])}
        variables = {"params": {"scale": np.ones(1), "bias": np.float32([mean])}, "batch_stats": statistics}
        return nn.BatchNorm(use_running_average=True).bind(variables)

    merged = cl_jax.merge("imm_mean", [model(0, 1), model(4, 5)], alphas=[3, 1]).variables
    assert merged["params"]["bias"] == 1
    assert merged["batch_stats"] == {"mean": 1, "var": 0.75 * (1 + 1**2) + 0.25 * (5 + 3**2)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("ewc", [Net(), Net()]), "not 'ewc'"),
        (("imm_mean", [Net()]), "two models or more"),
        (("regmean", [Net(), Net()]), "needs batches"),
        (("regmean", [Net(), Net()], TASKS[0]), "for each of the 2 models"),
        (("regmean", [Net(), Net()], TASKS[0][:2]), "list of batches for each"),
        (("imm_mean", [Net(), Net(8)]), "same shapes"),
        (("imm_mean", [nn.Dense(1), nn.Dense(1)]), "models with weights"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(cl_jax.InputError, match=message):
        cl_jax.merge(*arguments)
