"""`Trainer.module` gives back a Flax module that equals `predict`."""

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from numpy.testing import assert_allclose

import cl_jax

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(8, 5)).astype(np.float32)
Y = np.arange(8) % 3


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(3)(cl_jax.activation(nn.BatchNorm(not train, momentum=0.5)(nn.Dense(8)(x))))


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(5, 8, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.output = nnx.Linear(8, 3, rngs=rngs)

    def __call__(self, x):
        return self.output(self.dropout(cl_jax.activation(self.norm(self.hidden(x)))))


def trained(method, model, **options):
    trainer = cl_jax.trainer(method, model, optax.sgd(0.1), tasks=2, steps_per_epoch=2, **options)
    state = trainer.init(jax.random.key(0), X)
    for batch in ((X, Y), (X + 1, Y[::-1])):
        state, _ = jax.jit(trainer.step)(trainer.begin_task(state, batch), batch)
        state = trainer.end_task(state, [batch])
    return trainer, state


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("method", "options", "task"),
    [
        ("xda", {}, 0),
        slow("si_xda", {"outputs": 3}, 1),
        slow("imm_mean+ln", {"outputs": 3, "scenario": "domain"}, None),
        slow("sxda", {"outputs": 3, "scenario": "class"}, None),
    ],
)
def test_an_nnx_module_comes_back_with_its_gates_and_heads(method, options, task):
    model = Nnx(nnx.Rngs(0))
    first_kernel = np.array(model.hidden.kernel[...])
    trainer, state = trained(method, model, **options)
    module = trainer.module(state, X[:1])
    expected = trainer.predict(state, X, task)
    assert_allclose(module(X, task), expected, atol=1e-5)
    assert_allclose(nnx.jit(lambda module: module(X, task))(nnx.clone(module)), expected, atol=1e-5)
    assert type(module.body) is Nnx and type(module.body.norm) is nnx.BatchNorm
    module.body.output.bias[...] += 1
    assert not np.allclose(module(X, task), expected)
    assert np.array_equal(model.hidden.kernel[...], first_kernel)


@pytest.mark.parametrize(
    ("method", "model"),
    [
        ("xda", Linen()),
        *(slow(method, Linen()) for method in ("packnet", "cos_axda", "icarl", "xdg")),
        *(slow(method, cl_jax.models.mlp([8])) for method in ("hat", "pnn")),
    ],
)
def test_a_linen_module_comes_back_bound_to_its_variables(method, model):
    trainer, state = trained(method, model, outputs=3)
    module = trainer.module(state, X[:1])
    tasks = np.arange(8) % 2 if method == "xda" else 1
    found = module(X, tasks)
    expected = trainer.predict(state, X, tasks)
    assert_allclose(found, expected, atol=1e-5)
    unbound, variables = module.unbind()
    assert_allclose(jax.jit(unbound.apply)(variables, X, tasks), expected, atol=1e-5)
    with pytest.raises(cl_jax.InputError, match="has tasks 0 to 1, not 2"):
        module(X, 2)


@pytest.mark.slow
def test_the_module_holds_no_replayed_example():
    trainer, state = trained("er+ewc+xda", Linen(), outputs=3)
    _, variables = trainer.module(state, X[:1]).unbind()
    assert any(np.isin(X, leaf).any() for leaf in jax.tree.leaves(state))
    assert not any(np.isin(X, leaf).any() for leaf in jax.tree.leaves(variables))
