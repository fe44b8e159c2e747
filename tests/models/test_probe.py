"""Telling from a user's model whether `[examples, height, width]` needs a channel axis."""

import numpy as np
import pytest
from flax import linen as nn

import cl_jax

IMAGES = {"x_train": np.random.default_rng(0).integers(256, size=(20, 8, 8)), "y_train": np.arange(20) % 2}


@pytest.fixture
def gets_channel_axis(capsys):
    def ask(module):
        flat = nn.Sequential([module, lambda x: x.reshape(len(x), -1)])
        cl_jax.run("sgd", data=IMAGES, model=flat, out="unused", dry_run=True)
        return "images of shape 8×8×1" in capsys.readouterr().out

    return ask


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
def test_only_a_model_that_would_mix_examples_gets_a_channel_axis(gets_channel_axis, module, expected):
    assert gets_channel_axis(module) == expected


def test_a_model_that_reads_only_the_first_channel_gets_one(gets_channel_axis):
    assert gets_channel_axis(nn.Sequential([lambda x: (x / 2)[..., 0], nn.Dense(4)]))
    assert not gets_channel_axis(nn.Sequential([lambda x: x[:, -1], nn.Dense(4)]))
