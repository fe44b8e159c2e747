"""Models that return a pytree, and heads at each position."""

from functools import cache

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import cl_jax
from cl_jax.methods import EWC
from tests.helpers import flat
from tests.loops import TASKS, X, learn


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


class Autoencoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        latent = cl_jax.activation(nn.Dense(24)(x))
        return {"image": nn.Dense(64)(latent), "latent": (latent, latent.mean())}


def error(outputs, images):
    latent, _ = outputs["latent"]
    return optax.l2_loss(outputs["image"], images).sum(axis=-1) + 1e-3 * latent.sum(axis=-1)


RECONSTRUCTION = cl_jax.Objective(error, likelihood=lambda outputs, images: -error(outputs, images))
IMAGES = [[(x, x) for x, _ in TASKS[task]] for task in (0, 3)]


@cache
def first_error_at_the_end(method):
    trainer = cl_jax.trainer(method, Autoencoder(), optax.adam(0.01), objective=RECONSTRUCTION)
    state = learn(trainer, IMAGES, trainer.init(jax.random.key(0), X[:1], X[:1]), epochs=5)
    outputs = trainer.predict(state, X, 0)
    assert_allclose(flat(trainer.module(state, X[:1])(X, 0)), flat(outputs), atol=1e-4)
    return error(outputs, X).mean()


@pytest.mark.parametrize("method", ["ewc", *slow("si", "mas", "er", "agem", "gpm", "regmean", "imm_mode", "ewc_xda")])
def test_a_model_may_return_a_pytree(method):
    assert first_error_at_the_end(method) < 0.9 * first_error_at_the_end("sgd")


def test_the_fisher_of_a_pytree_is_that_of_the_users_likelihood():
    trainer = cl_jax.trainer(EWC(), Autoencoder(), optax.sgd(0), objective=RECONSTRUCTION)
    state = learn(trainer, [[(X[:8], X[:8])]])

    def loss(params, x):
        return error(Autoencoder().apply({"params": params}, x), x)

    gradients = jax.vmap(jax.grad(loss), (None, 0))(state.learner.shared["body"], X[:8])
    expected = jax.tree.map(lambda g: np.mean(g**2, axis=0), gradients)
    assert_allclose(flat(state.learner.state["ewc"].fisher), flat(expected), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("sgd", {}, "your own Objective"),
        ("sgd", {"objective": RECONSTRUCTION, "outputs": 3}, "no outputs="),
        ("derpp", {"objective": RECONSTRUCTION}, "derpp needs the trainer's own heads"),
    ],
)
def test_a_pytree_is_refused_where_one_array_is_needed(method, options, message):
    with pytest.raises(cl_jax.InputError, match=message):
        learn(cl_jax.trainer(method, Autoencoder(), optax.sgd(0.1), **options), IMAGES)


class Segmenter(nn.Module):
    @nn.compact
    def __call__(self, images):
        return cl_jax.activation(nn.Conv(16, (3, 3))(images))


PICTURES = X[:256].reshape(-1, 8, 8, 1)
# The first task finds the ink, and the second what lies to the right of it.
MASKS = [(PICTURES[..., 0] > 0).astype(int), np.roll(PICTURES[..., 0] > 0, 1, axis=2).astype(int)]


@pytest.mark.parametrize(
    "method", ["ewc", *slow("si", "mas", "er", "lwf", "ewc_xda", "agem", "sgd_f", "packnet", "gpm")]
)
def test_each_task_segments_with_its_own_head(method):
    settings = {"lwf.warm_up": 0} if method == "lwf" else {}
    trainer = cl_jax.trainer(method, Segmenter(), optax.adam(0.02), outputs=2, per_position=True, settings=settings)
    tasks = [list(zip(np.split(PICTURES, 8), np.split(masks, 8), strict=True)) for masks in MASKS]
    state = learn(trainer, tasks, trainer.init(jax.random.key(0), *tasks[0][0]), epochs=10)
    for task, masks in enumerate(MASKS):
        assert np.mean(trainer.predict(state, PICTURES, task).argmax(axis=-1) == masks) > 0.8
    mixed = trainer.predict(state, PICTURES[:2], np.array([1, 0]))
    assert_allclose(mixed[0], trainer.predict(state, PICTURES[:1], 1)[0], atol=1e-4)


class Tagger(nn.Module):
    @nn.compact
    def __call__(self, ids):
        return cl_jax.activation(nn.Embed(6, 16)(ids), nn.gelu)


@pytest.mark.parametrize("method", ["sgd", "ewc_xda"])
def test_tags_of_any_length_weigh_alike_and_padding_is_not_scored(method):
    trainer = cl_jax.trainer(method, Tagger(), optax.adam(0.05), outputs=3, per_position=True)
    random = np.random.default_rng(0)
    batches = []
    for length in (5, 9):
        ids = random.integers(6, size=(4, length))
        batches.append((ids, np.where(np.arange(length) <= np.arange(4)[:, None], ids % 3, -1)))
    state = learn(trainer, [batches], trainer.init(jax.random.key(0), batches[0][0]), epochs=2)
    ids, tags = batches[1]
    _, metrics = jax.jit(trainer.step)(state, (ids, tags))
    log_probabilities = log_softmax(trainer.predict(state, ids, 0), axis=-1)[tags >= 0]
    assert_allclose(metrics["loss"], -log_probabilities[np.arange(10), tags[tags >= 0]].mean(), rtol=1e-4)


def test_values_can_be_regressed_at_each_position():
    options = {"outputs": 1, "per_position": True, "objective": "regression"}
    trainer = cl_jax.trainer("ewc", Segmenter(), optax.adam(0.02), **options)
    state = learn(trainer, [[(PICTURES, 2 * PICTURES)]], trainer.init(jax.random.key(0), PICTURES), epochs=60)
    assert np.mean((trainer.predict(state, PICTURES, 0) - 2 * PICTURES) ** 2) < 0.1


def test_what_cannot_work_at_each_position_is_refused():
    with pytest.raises(cl_jax.InputError, match="lfl needs one output for each example"):
        cl_jax.trainer("lfl", Tagger(), optax.sgd(0.1), outputs=3, per_position=True)
    trainer = cl_jax.trainer("sgd", nn.Dense(4), optax.sgd(0.1), outputs=3, per_position=True)
    with pytest.raises(cl_jax.InputError, match="per_position needs features"):
        trainer.init(jax.random.key(0), X)
