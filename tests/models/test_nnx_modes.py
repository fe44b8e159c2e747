"""An NNX module trains in the modes that its user chose."""

import warnings

import jax
import numpy as np
import pytest
from flax import nnx

from tests.helpers import flat
from tests.own_modules import one_step

X = np.random.default_rng(0).normal(3, size=(16, 4)).astype(np.float32)


def applied(module, train=True):
    """The features, and whether the statistics changed."""
    features, before, after, trainer = one_step(module, X)
    if not train:
        features = np.asarray(trainer.predict(before, X))
    statistics = [jax.tree.leaves(state.learner.stats) for state in (before, after)]
    return features, bool(statistics[0]) and not np.array_equal(*map(flat, statistics))


@pytest.mark.parametrize("deterministic", [None, False, True])
@pytest.mark.parametrize("frozen", [None, False, True])
def test_a_layer_that_is_set_to_evaluation_stays_so(frozen, deterministic):
    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm(4, use_running_average=frozen, rngs=rngs)
    module = nnx.Sequential(norm, nnx.Dropout(0.5, deterministic=deterministic, rngs=rngs))
    features, changed = applied(module)
    assert changed == (not frozen) and (features.mean() > 2) == bool(frozen)
    assert features.all() == bool(deterministic) and applied(module, train=False)[0].all()


def test_eval_freezes_one_part_and_train_releases_it():
    module = nnx.Sequential(*(nnx.BatchNorm(4, rngs=nnx.Rngs(0)) for _ in range(2)))
    module.layers[0].eval()
    assert applied(module)[1]
    module.eval()
    assert not applied(module)[1]
    module.train()
    assert applied(module)[1]


class Sowing(nnx.Module):
    def __call__(self, x):
        self.sow(nnx.Intermediate, "inputs", x)
        return x


def test_a_module_sows_without_a_warning():
    with warnings.catch_warnings(action="error"):
        assert np.array_equal(applied(nnx.Sequential(Sowing()))[0], X)
