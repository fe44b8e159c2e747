"""Telling from a user's model whether `[examples, height, width]` needs a channel axis."""

import pytest
from flax import linen as nn

from cl_jax.models.adapters import adapt
from cl_jax.models.probe import Probe


class Pooling(nn.Module):
    """Without a channel axis it gives a row for each example all the same, but pools over their neighbours."""

    @nn.compact
    def __call__(self, x):
        return nn.Dense(4)(nn.avg_pool(x, (3, 3), padding="SAME").reshape(len(x), -1))


@pytest.mark.parametrize(
    ("module", "expected"),
    [(Pooling(), True), (nn.Conv(4, (3, 3)), True), (nn.Conv(4, (3,)), False), (nn.Dense(4), False)],
    ids=["pooling", "convolution over images", "convolution over series", "dense"],
)
def test_only_a_model_that_would_mix_examples_gets_a_channel_axis(module, expected):
    assert Probe(adapt(module)).takes_channel_axis((8, 8)) == expected


def test_a_model_that_reads_only_the_first_channel_gets_one():
    assert Probe(adapt(nn.Sequential([lambda x: (x / 2)[..., 0], nn.Dense(4)]))).takes_channel_axis((8, 8))
    assert not Probe(adapt(nn.Sequential([lambda x: x[:, -1], nn.Dense(4)]))).takes_channel_axis((8, 8))
