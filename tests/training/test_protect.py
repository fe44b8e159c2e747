"""`Trainer.protect` makes what pretrained weights know a finished task."""

from functools import cache

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from numpy.testing import assert_allclose

import cl_jax
from cl_jax.methods import ER, EWC, MAS, XdA
from tests.helpers import flat
from tests.loops import TASKS, X, Y, learn

OLD, NEW = TASKS[0], TASKS[3]


class Net(nn.Module):
    outputs: int = 10

    @nn.compact
    def __call__(self, x):
        features = cl_jax.activation(nn.Dense(64)(x), nn.gelu)
        return nn.Dense(10)(features) if self.outputs else features


@cache
def weights():
    trainer = cl_jax.trainer("sgd", Net(), optax.adam(0.01))
    return learn(trainer, [OLD], epochs=5).learner.shared["body"]


def pretrained(outputs=10):
    return Net(outputs).bind({"params": weights()})


def protected(method, model=None, **options):
    trainer = cl_jax.trainer(method, model or pretrained(), optax.adam(0.01), **options)
    return trainer, trainer.protect(trainer.init(jax.random.key(0), X[:1]), iter(OLD))


def old_skill(trainer, state):
    return np.mean(trainer.predict(state, X[1000:], 0).argmax(axis=1) == Y[1000:])


@cache
def skill_left_without_protect():
    trainer = cl_jax.trainer(EWC(strength=1000), pretrained(), optax.adam(0.01))
    return old_skill(trainer, learn(trainer, [NEW], epochs=10))


@pytest.mark.parametrize(
    "method",
    [
        EWC(strength=30),
        *(
            pytest.param(method, marks=pytest.mark.slow)
            for method in (MAS(strength=0.1), ER(), "agem", "gpm", "imm_mode", "regmean")
        ),
    ],
)
def test_the_old_skill_is_kept_while_another_is_learned(method):
    trainer, state = protected(method)
    assert_allclose(trainer.predict(state, X), pretrained()(X), atol=1e-4)
    state = learn(trainer, [NEW], state, epochs=10)
    assert old_skill(trainer, state) > skill_left_without_protect() + 0.1
    assert np.mean([np.mean(trainer.predict(state, x).argmax(axis=1) == y) for x, y in NEW]) > 0.3


def test_ewc_stores_the_fisher_information_of_the_pretrained_weights_over_its_floor():
    _, state = protected(EWC(labels="empirical", pretrained_floor=0.5))

    def log_likelihood(params, x, y):
        return jax.nn.log_softmax(Net().apply({"params": params}, x))[y]

    gradients = jax.vmap(jax.grad(log_likelihood), (None, 0, 0))(weights(), X[:640], Y[:640])
    expected = jax.tree.map(lambda g: np.mean(g**2, axis=0) + 0.5 * np.mean(g**2), gradients)
    memory = state.learner.state["ewc"]
    assert_allclose(flat(memory.fisher), flat(expected), rtol=1e-3)
    assert_allclose(flat(memory.anchor), flat(weights()), atol=1e-6)


def test_under_xda_the_protected_task_keeps_the_models_own_activation():
    trainer, state = protected([EWC(strength=1000), XdA()])
    state = trainer.begin_task(state, NEW[0])
    assert_allclose(trainer.predict(state, X, 0), pretrained()(X), atol=1e-4)
    assert not np.allclose(trainer.predict(state, X, 1), pretrained()(X), atol=0.1)
    state, _ = jax.jit(trainer.step)(state, NEW[1])
    assert np.isfinite(flat(state.learner.shared)).all()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ewc", "sgd_f", "lfl", "lwf", "derpp"])
def test_a_model_of_features_gets_a_head_for_its_old_skill(method):
    trainer, state = protected(method, pretrained(outputs=0), outputs=10, epochs=2)
    assert np.array_equal(flat(state.learner.shared), flat(weights())) and old_skill(trainer, state) > 0.85
    state = trainer.begin_task(state, NEW[0], train=NEW)
    assert state.task == 1


@pytest.mark.parametrize(
    ("method", "reason"),
    [("sgd", "does nothing against"), ("xda", "does nothing against"), ("si", "path of training"), ("ewc_ln", "ln ca")],
)
def test_a_method_that_cannot_protect_says_why(method, reason):
    with pytest.raises(cl_jax.InputError, match=reason):
        protected(method)


def test_protect_comes_once_and_needs_a_batch():
    trainer, state = protected("ewc")
    with pytest.raises(cl_jax.InputError, match="before any task"):
        trainer.protect(state, OLD)
    with pytest.raises(cl_jax.InputError, match="one batch or more"):
        trainer.protect(trainer.init(jax.random.key(0), X[:1]), [])
