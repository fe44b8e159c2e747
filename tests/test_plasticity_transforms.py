"""The plasticity methods as Optax transformations, with Linen and NNX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

from cl_jax import transforms
from tests.helpers import flat

KEY = jax.random.key(0)
X = jax.random.normal(jax.random.key(1), (16, 4, 4, 2))
DEAD = jnp.array([0.0, -100, 0])
RESETS = {
    "redo": lambda optimizer, layers: transforms.redo(optimizer, KEY, layers, interval=2),
    "cbp": lambda optimizer, layers: transforms.cbp(optimizer, KEY, layers, rate=0.4, maturity=1),
}


class ActorCritic(nn.Module):
    @nn.compact
    def __call__(self, x):
        h = nn.relu(nn.Conv(3, (2, 2), name="conv")(x) + DEAD)
        flat = h.reshape(len(x), -1)
        return nn.Dense(2, name="actor")(flat).sum() + nn.Dense(1, name="critic")(flat).sum(), {"conv": h}


class NnxActorCritic(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(2, 3, (2, 2), rngs=rngs)
        self.actor = nnx.Linear(48, 2, rngs=rngs)
        self.critic = nnx.Linear(48, 1, rngs=rngs)

    def __call__(self, x):
        h = nn.relu(self.conv(x) + DEAD)
        flat = h.reshape(len(x), -1)
        return self.actor(flat).sum() + self.critic(flat).sum(), {"conv": h}


def with_linen(optimizer):
    @jax.jit
    def step(params, state):
        grads, activations = jax.grad(ActorCritic().apply, has_aux=True)(params, X)
        # A dead unit has no gradient, so its moments would be 0 whether they were cleared or not.
        updates, state = optimizer.update(jax.tree.map(lambda g: g + 1, grads), state, params, activations=activations)
        return optax.apply_updates(params, updates), state

    start = ActorCritic().init(KEY, X)
    params, state = step(*step(start, optimizer.init(start)))
    return start["params"], params["params"], optax.tree.get(state, "nu")["params"]


def with_nnx(transformation):
    @nnx.jit
    def step(model, optimizer):
        grads, activations = nnx.grad(lambda model: model(X), has_aux=True)(model)
        optimizer.update(model, jax.tree.map(lambda g: g + 1, grads), activations=activations)

    model = NnxActorCritic(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, transformation, wrt=nnx.Param)
    start = nnx.to_pure_dict(nnx.state(model))
    step(model, optimizer)
    step(model, optimizer)
    return start, nnx.to_pure_dict(nnx.state(model)), nnx.to_pure_dict(optimizer.opt_state.inner[0].nu)


@pytest.mark.parametrize("train", [with_linen, with_nnx])
@pytest.mark.parametrize("method", RESETS)
def test_a_dead_channel_is_reset_with_its_moments_and_nothing_else(method, train):
    start, params, moments = train(RESETS[method](optax.adam(0.001), {"conv": ["actor", "critic"]}))
    moved = abs(params["conv"]["kernel"] - start["conv"]["kernel"]).max(axis=(0, 1, 2))
    assert moved[1] > 0.1 and 0 < moved[::2].max() < 0.003 and params["conv"]["bias"][1] == 0
    assert_array_equal(moments["conv"]["kernel"].any(axis=(0, 1, 2)), [True, False, True])
    for tree in (params, moments):
        for name in ("actor", "critic"):
            assert_array_equal(tree[name]["kernel"].any(axis=1), np.arange(48) % 3 != 1)


def test_l2_init_is_the_gradient_of_its_penalty_whether_it_wraps_or_is_chained():
    start, params, grads = ({"w": jax.random.normal(jax.random.key(seed), (3, 2))} for seed in range(3))
    total = jax.grad(lambda w: jnp.sum(w * grads["w"]) + 0.3 / 2 * jnp.sum((w - start["w"]) ** 2))(params["w"])
    sgd = optax.sgd(0.1)
    for optimizer in (transforms.l2_init(sgd, 0.3), optax.chain(transforms.l2_init(strength=0.3), sgd)):
        assert_allclose(optimizer.update(grads, optimizer.init(start), params)[0]["w"], -0.1 * total, atol=1e-6)


def test_shrink_and_perturb_leads_an_idle_layer_to_a_new_initialisation_and_spares_a_gain():
    start = {"kernel": 0.2 * jax.random.normal(KEY, (50, 40)), "scale": jnp.ones(40)}
    optimizer = transforms.shrink_perturb(optax.sgd(0.1), jax.random.PRNGKey(0), shrink=0.2, perturb=0.6, interval=2)

    def step(carry, _):
        updates, state = optimizer.update(optax.tree.zeros_like(start), carry[1], carry[0])
        return (params := optax.apply_updates(carry[0], updates), state), params["kernel"]

    (params, _), kernels = jax.lax.scan(step, (start, optimizer.init(start)), length=60)
    assert_array_equal(kernels[0], start["kernel"])
    assert abs(np.corrcoef(flat(params["kernel"]), flat(start["kernel"]))[0, 1]) < 0.07
    assert params["kernel"].std() == pytest.approx(0.2, rel=0.05) and np.all(params["scale"] == 1)


def test_mistakes_are_named():
    params = jax.eval_shape(ActorCritic().init, KEY, X)
    adam = optax.adam(0.1)
    params = optax.tree.zeros_like(params)
    with pytest.raises(ValueError, match=r"'Conv_0' must name one .* layer, of: params/actor, params/conv, "):
        transforms.cbp(adam, KEY, {"Conv_0": "actor"}).init(params)
    with pytest.raises(ValueError, match="cannot be the layers that read the 3 units of 'conv'"):
        transforms.cbp(adam, KEY, {"conv": "conv"}).init(params)
    with pytest.raises(ValueError, match="layers must map"):
        transforms.redo(adam, KEY, ["conv", "actor"])
    optimizer = transforms.redo(adam, KEY, {"conv": "actor"})
    for extra in ({}, {"activations": {"conv": X}}):
        with pytest.raises(ValueError, match=r"activations=\{'conv': an array \[examples, \.\.\., 3\]"):
            optimizer.update(params, optimizer.init(params), params, **extra)
