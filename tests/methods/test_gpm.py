"""Gradient Projection Memory."""

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from numpy.testing import assert_allclose

import cl_jax
from cl_jax.methods import CBP, GPM, LN, ShrinkPerturb
from tests.helpers import digits, flat
from tests.internals import make_job

IMAGES = digits()[0][:200, ..., None] / np.float32(16)
LABELS = digits()[1][:200]
KEEP_ALL = GPM(shares=(1.0,))


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        h = nn.relu(nn.Conv(6, (3, 2), strides=2)(x))
        return nn.relu(nn.Dense(32)(nn.LayerNorm()(nn.Conv(8, (3, 3))(h)).reshape(len(x), -1)))


def two_tasks(method, model, optimizer, images):
    """The first task has so few examples that the basis can hold them all, and still leave room for the second."""
    trainer = cl_jax.trainer(method, model, optimizer, outputs=10, scenario="domain", tasks=2)
    state = trainer.init(jax.random.key(0), images)
    states = []
    for batch in ((images[:4], LABELS[:4]), (images[100:], LABELS[100:])):
        state = trainer.begin_task(state, batch)
        state, metrics = jax.lax.scan(lambda state, _, batch=batch: trainer.step(state, batch), state, length=40)
        states.append(state := trainer.end_task(state, [batch]))
    return [trainer.predict(own, images[:4]) for own in states], metrics["loss"]


@pytest.mark.parametrize(
    ("others", "model", "optimizer", "scale"),
    [
        ([], cl_jax.models.mlp([32, 32]), optax.adamw(0.01), 1),
        ([], Convolutional(), optax.sgd(0.03, momentum=0.9), 1),
        pytest.param([], cl_jax.models.alexnet([16, 16, 16, 32], 0), optax.adam(0.001), 3, marks=pytest.mark.slow),
        pytest.param(
            [LN(), CBP(rate=0.01, maturity=5), ShrinkPerturb(shrink=0.01)],
            cl_jax.models.mlp([32, 32]),
            optax.adam(0.01),
            1,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["mlp", "linen", "alexnet", "with others"],
)
def test_the_outputs_on_remembered_inputs_stay_while_another_task_is_learned(others, model, optimizer, scale):
    images = IMAGES.repeat(scale, axis=1).repeat(scale, axis=2)
    (before, after), losses = two_tasks([KEEP_ALL, *others], model, optimizer, images)
    assert_allclose(after, before, atol=0.01 * np.abs(before).max())
    assert losses[-1] < 0.98 * losses[0]


@pytest.mark.parametrize("known", [{}, {"sgd_rate": 0.1}])
def test_with_sgd_a_step_is_the_papers_projected_gradient(known):
    batch = (IMAGES.reshape(-1, 64), LABELS)
    model = cl_jax.models.mlp([16])
    changes = []
    for method in (GPM(shares=(0.9,)), "sgd"):
        trainer = cl_jax.trainer(method, model, optax.sgd(0.1), outputs=10, **known)
        state = trainer.end_task(trainer.begin_task(trainer.init(jax.random.key(0), batch[0]), batch), [batch])
        state = trainer.begin_task(state, batch)
        changes.append(optax.tree.sub(jax.jit(trainer.step)(state, batch)[0].learner.shared, state.learner.shared))
    _, values, directions = np.linalg.svd(batch[0].astype(float))
    basis = directions[: 1 + np.searchsorted(np.cumsum(values**2) / np.sum(values**2), 0.9)]
    (projected,), (free,) = (change["body"].values() for change in changes)
    assert_allclose(projected["kernel"], free["kernel"] - basis.T @ basis @ free["kernel"], atol=1e-6)
    assert len(basis) > 1 and flat(free["bias"]).any() and not flat(projected["bias"]).any()


def test_bad_requests_name_their_cause():
    with pytest.raises(cl_jax.InputError, match="gpm must be told where tasks end"):
        make_job("gpm", stream="sharp", epochs=1)
    with pytest.raises(cl_jax.InputError, match="gpm found no dense or convolutional layer"):
        cl_jax.trainer("gpm", nn.LayerNorm(), optax.sgd(0.1), outputs=2).init(jax.random.key(0), np.zeros((1, 3)))
