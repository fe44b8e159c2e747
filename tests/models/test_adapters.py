"""Users' own Linen and NNX modules."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import cl_jax
from tests.helpers import digit_arrays, flat, learned_by, resumed_run, small_run
from tests.own_modules import LinenNet, Scanned, one_step

DATA = [digit_arrays([0, 1, 2], 200), digit_arrays([3, 4], 150)]


class NnxNet(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.dense = nnx.Linear(64, 32, rngs=rngs)
        self.norm = nnx.BatchNorm(32, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.dropout(nnx.relu(self.norm(self.dense(x.reshape(len(x), -1)))))


def after_each_task(method, data, **options):
    """Return the model after each task, and the results."""
    models = []
    for count in range(1, len(data) + 1):
        run = small_run(method, data[:count], out="run", **options)
        models.append(cl_jax.load("run", model=options["model"]))
    return models, run


@pytest.mark.parametrize("module", [LinenNet, NnxNet])
def test_padding_stays_out_of_batch_statistics_and_dropout_follows_the_key(module):
    x = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)
    weight = (np.arange(8) < 5).astype("f4")
    features, before, padded, _ = one_step(module(), x, weight)
    alone = one_step(module(), x[:5])[2]
    assert_allclose(flat(padded.learner.stats), flat(alone.learner.stats), atol=1e-5)
    assert (flat(padded.learner.stats) != flat(before.learner.stats)).all()
    assert_array_equal(features, one_step(module(), x, weight)[0])
    assert (features != one_step(module(), x, weight, seed=1)[0]).any()


@pytest.mark.parametrize(("module", "method"), [(LinenNet, "packnet"), (NnxNet, "sgd_f")])
@pytest.mark.slow
def test_with_batch_norm_a_frozen_task_keeps_its_statistics_and_predictions_ignore_the_batch(module, method):
    options = {"model": module(), "optimizer": optax.adamw(0.01, weight_decay=0.1)}
    (first, second), run = after_each_task(method, DATA, **options)
    assert min(run["accuracy"][1]) > 0.8
    assert_array_equal(flat(learned_by(first).stats), flat(learned_by(second).stats))
    old_images, new_images = (task["x_test"] for task in DATA)
    assert_allclose(first(old_images, 0).probabilities, second(old_images, 0).probabilities, atol=1e-7)
    assert_allclose(second(new_images[:1], 1).probabilities[0], second(new_images, 1).probabilities[0], atol=1e-5)
    assert resumed_run(lambda cursor: cursor["task"] == 1 and cursor["epoch"] == 2, method, DATA, **options) == run


def test_a_bound_linen_module_starts_from_its_variables():
    variables = LinenNet().init(jax.random.key(7), jnp.zeros((1, 64)), False)
    trainer = cl_jax.trainer("sgd", LinenNet().bind(variables), optax.sgd(0.1), outputs=2)
    assert_array_equal(
        flat(trainer.init(jax.random.key(0), jnp.zeros((1, 64))).learner.shared["body"]), flat(variables["params"])
    )


@pytest.mark.parametrize("method", ["ewc", "si"])
@pytest.mark.parametrize("module", [LinenNet, NnxNet])
@pytest.mark.slow
def test_with_batch_norm_a_huge_strength_keeps_the_first_task(module, method):
    inverted = DATA[1] | {key: 16 - DATA[1][key] for key in ("x_train", "x_test")}
    models, run = after_each_task(method, [DATA[0], inverted], model=module(), **{f"{method}__strength": 1e9})
    assert run["accuracy"][1][0] >= run["accuracy"][0][0] - 0.02 > 0.85
    assert_array_equal(*(flat(learned_by(model).stats) for model in models))


@pytest.mark.parametrize("module", [LinenNet, NnxNet])
def test_held_statistics_normalise_as_in_testing_and_leave_dropout_on(module):
    x = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)
    held, before, _, trainer = one_step(module(), x, methods=["si"], task=1)
    tested = np.asarray(trainer.predict(before, x))
    assert_allclose(held[held > 0], tested[held > 0] / 0.9, rtol=1e-5)
    assert np.sum(held > 0) < np.sum(tested > 0)


class Sowing(nn.Module):
    @nn.compact
    def __call__(self, x):
        h = nn.relu(nn.Dense(16)(x.reshape(len(x), -1)))
        self.sow("activity", "hidden", h)
        return h


@pytest.mark.parametrize("module", [Sowing, Scanned])
@pytest.mark.slow
def test_modules_that_sow_or_scan_train_in_an_accelerators_loop(module, monkeypatch):
    monkeypatch.setattr(type(cl_jax.trainer("sgd", module(), optax.sgd(0.1), outputs=2).model), "runs_in_loops", True)
    assert min(small_run("ewc", DATA, model=module(), epochs=8)["accuracy"][1]) > 0.8
