"""The built-in ResNet."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from numpy.testing import assert_allclose

import cl_jax
from tests.helpers import resumed_run, small_run, unequal_tasks

slow = pytest.mark.slow


def test_the_resnet_matches_flaxs_layers_and_ignores_padding():
    model = cl_jax.models.resnet18([4, 6])
    x = jax.random.normal(jax.random.key(0), (5, 9, 9, 3))
    params, stats = model.init(jax.random.key(1), x)

    def unit(name, x, stride=1):
        side, _, _, width = (own := params[name])["kernel"].shape
        z = nn.Conv(width, (side, side), stride, side // 2, use_bias=False).apply(
            {"params": {"kernel": own["kernel"]}}, x
        )
        return (z - z.mean((0, 1, 2))) / jnp.sqrt(z.var((0, 1, 2)) + 1e-5), z

    @jax.jit
    def obvious(x):
        h = nn.relu(unit("stem", x)[0])
        for index, stride in enumerate([1, 1, 2, 1]):
            shortcut = unit(f"block{index}shortcut", h, stride)[0] if stride > 1 else h
            h = nn.relu(shortcut + unit(f"block{index}b", nn.relu(unit(f"block{index}a", h, stride)[0]))[0])
        return h.mean((1, 2)), unit("stem", x)[1]

    features, new = jax.jit(model.apply, static_argnums=5)(params, stats, x, jnp.array([1.0, 1, 1, 1, 0]), None, True)
    expected, z = obvious(x[:4])
    assert_allclose(features[:4], expected, atol=1e-4)
    assert_allclose(new["stem"]["variance"], 0.9 + 0.1 * z.var((0, 1, 2), ddof=1), rtol=1e-5)
    shapes = jax.eval_shape(cl_jax.models.resnet18().init, jax.random.key(0), x)[0]
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == 11_173_962 - 5130  # the usual count, less the head


@slow
@pytest.mark.parametrize(("method", "scenario"), [("si_xda", "task"), ("er", "class"), ("icarl", "class")])
def test_a_resnet_learns_with_augmentation_and_resumes_exactly(method, scenario):
    pytest.importorskip("dm_pix")
    data = unequal_tasks()[:2]
    settings = {"model__kind": "resnet18", "model__widths": [8, 16], "augment": ["crop"], "train__learning_rate": 0.1}
    settings |= {"scenario": scenario, "epochs": 8}
    whole = small_run(method, data, **settings)
    accuracy = whole["accuracy"]
    assert min(accuracy[0][0], accuracy[1][1]) > 0.75 and (scenario == "task" or accuracy[1][0] > 0.75)
    resumed = resumed_run(lambda cursor: cursor["task"] == 1 and cursor["epoch"] == 5, method, data, **settings)
    assert resumed == whole
