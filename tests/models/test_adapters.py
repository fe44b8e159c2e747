"""Users' own Linen and NNX modules."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

from cl_jax.core.model import sites_running
from cl_jax.models.flax_modules import adapt
from tests.helpers import (
    Trained,
    digit_arrays,
    flat,
    make_job,
    small_run,
)
from tests.own_modules import LinenNet, Scanned

DATA = [digit_arrays([0, 1, 2], 200), digit_arrays([3, 4], 150)]


class NnxNet(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.dense = nnx.Linear(64, 32, rngs=rngs)
        self.norm = nnx.BatchNorm(32, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.dropout(nnx.relu(self.norm(self.dense(x.reshape(len(x), -1)))))


@pytest.mark.parametrize("module", [LinenNet, NnxNet])
def test_padding_stays_out_of_batch_statistics_and_dropout_follows_the_key(module):
    model = adapt(module())
    x = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)
    params, stats = model.init(jax.random.key(0), x)
    apply = jax.jit(lambda x, weight, seed: model.apply(params, stats, x, weight, jax.random.key(seed), True))
    (features, padded) = apply(x, np.arange(8) < 5, 0)
    (_, alone) = apply(x[:5], np.ones(5), 0)
    assert_allclose(flat(padded), flat(alone), atol=1e-5)
    assert (flat(padded) != flat(stats)).all()
    assert_array_equal(features, apply(x, np.arange(8) < 5, 0)[0])
    assert (features != apply(x, np.arange(8) < 5, 1)[0]).any()


@pytest.mark.parametrize(("module", "method"), [(LinenNet, "packnet"), (NnxNet, "sgd_f")])
@pytest.mark.slow
def test_with_batch_norm_a_frozen_task_keeps_its_statistics_and_predictions_ignore_the_batch(module, method):
    job = make_job(method, DATA, module=module(), optimizer=optax.adamw(0.01, weight_decay=0.1))
    trained = Trained(job, interval=0)
    assert min(trained.accuracy[1]) > 0.8
    assert_array_equal(flat(trained.learners[0].stats), flat(trained.learners[1].stats))
    assert_array_equal(trained.outputs(0, after=0).logits, trained.outputs(0, after=1).logits)
    assert_allclose(trained.outputs(1, 1, rows=slice(1)).logits[0], trained.outputs(1, 1).logits[0], atol=1e-5)
    assert Trained(job, trained.checkpoints.saved[-7]).record == trained.record


def test_a_bound_linen_module_starts_from_its_variables():
    variables = LinenNet().init(jax.random.key(7), jnp.zeros((1, 64)), False)
    params, _ = adapt(LinenNet().bind(variables)).init(jax.random.key(0), jnp.zeros((1, 64)))
    assert_array_equal(flat(params), flat(variables["params"]))


@pytest.mark.parametrize("method", ["ewc", "si"])
@pytest.mark.parametrize("module", [LinenNet, NnxNet])
@pytest.mark.slow
def test_with_batch_norm_a_huge_strength_keeps_the_first_task(module, method):
    inverted = DATA[1] | {key: 16 - DATA[1][key] for key in ("x_train", "x_test")}
    job = make_job(method, [DATA[0], inverted], module=module(), **{f"{method}__strength": 1e9})
    trained = Trained(job)
    assert trained.accuracy[1][0] >= trained.accuracy[0][0] - 0.02 > 0.85
    assert_array_equal(flat(trained.learners[0].stats), flat(trained.learners[1].stats))


@pytest.mark.parametrize("module", [LinenNet, NnxNet])
def test_held_statistics_normalise_as_in_testing_and_leave_dropout_on(module):
    model = adapt(module())
    x = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)
    arguments = (*model.init(jax.random.key(0), x), x, np.ones(8), jax.random.key(0))
    with sites_running(jax.nn.relu, hold_statistics=True):
        held = np.asarray(model.apply(*arguments, True)[0])
    tested = np.asarray(model.apply(*arguments, False)[0])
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
    monkeypatch.setattr(type(adapt(module())), "runs_in_loops", True)
    assert min(small_run("ewc", DATA, model=module(), epochs=8)["accuracy"][1]) > 0.8
