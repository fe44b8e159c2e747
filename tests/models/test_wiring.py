"""Finding the weights into and out of a model's units."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx

import cl_jax
from cl_jax import activation
from cl_jax.models.flax_modules import adapt
from cl_jax.models.wiring import hidden_units


def wired(module, shape):
    """Return the names of each site's incoming and outgoing weights."""
    model = adapt(module)
    x = jnp.zeros((1, *shape))
    body, stats = jax.tree.map(jnp.zeros_like, jax.eval_shape(model.init, jax.random.key(0), x))
    names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in jax.tree.leaves_with_path(body)]
    found = hidden_units(model, body, stats, x, len(names))
    names = [*names, "head"]
    return {site: [" ".join(names[i] for i in side) for side in units[1:3]] for site, units in found.items()}


class Wired(nn.Module):
    how: object

    @nn.compact
    def __call__(self, x):
        return self.how(x)


def test_the_built_in_alexnet_is_a_chain():
    following = [*(f"layer{index}.kernel" for index in (1, 2, 3)), "head"]
    expected = {index: [f"layer{index}.kernel layer{index}.bias", following[index]] for index in range(4)}
    assert wired(cl_jax.models.alexnet([16, 16, 16, 8]), (32, 32, 3)) == expected


def test_a_resnet_offers_the_units_inside_its_blocks():
    expected = {
        2 * block + 1: [f"block{block}a.kernel block{block}a.bias block{block}a.scale", f"block{block}b.kernel"]
        for block in range(4)
    }
    assert wired(cl_jax.models.resnet18([16, 16]), (8, 8, 3)) == expected


def test_linen_layers_are_followed_through_norms_pooling_and_branches():
    def branches(x):
        h = nn.max_pool(activation(nn.LayerNorm()(nn.Conv(4, (3, 3))(x))), (2, 2), (2, 2)).reshape(len(x), -1)
        return jnp.concatenate([nn.Dense(2)(h), nn.Dense(3)(h)], axis=1)

    incoming = "Conv_0.kernel Conv_0.bias LayerNorm_0.bias LayerNorm_0.scale"
    assert wired(Wired(branches), (6, 6, 1)) == {0: [incoming, "Dense_0.kernel Dense_1.kernel"]}


def test_nnx_layers_are_found():
    rngs = nnx.Rngs(0)
    module = nnx.Sequential(nnx.Conv(1, 4, 3, rngs=rngs), activation, nnx.Linear(4, 5, rngs=rngs), activation)
    assert wired(module, (6, 1)) == {
        0: ["layers.0.kernel layers.0.bias", "layers.2.kernel"],
        1: ["layers.2.kernel layers.2.bias", "head"],
    }


def tied(x):
    layer = nn.Dense(4)
    return layer(activation(layer(x)))


def skipping(x):
    z = nn.Dense(4)(x)
    return z + nn.Dense(4)(activation(z))


@pytest.mark.parametrize(
    "how",
    [
        tied,
        skipping,
        lambda x: nn.Dense(4)(jnp.concatenate([x, activation(nn.Dense(4)(x))], axis=-1)),
        lambda x: nn.Dense(4)(activation(nn.Dense(4)(x)).mT),
        lambda x: nn.Dense(4)(activation(nn.Dense(4)(x))[..., :2]),
        lambda x: nn.Conv(4, (1,), feature_group_count=4)(activation(nn.Dense(4)(x))),
        lambda x: nn.Dense(4)(activation(nn.Dense(3)(x)).sum(axis=-1)),
    ],
    ids=["tied", "skipping", "joined", "transposed", "sliced", "depthwise", "summed"],
)
def test_units_that_cannot_be_reset_by_themselves_are_left_out(how):
    assert wired(Wired(how), (4, 4)) == {}
