"""XdA as a layer, in Linen and in NNX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from cl_jax import layers, transforms
from tests.helpers import digits, flat

FIRST, SECOND = np.random.default_rng(0).normal(size=(2, 16, 5)).astype(np.float32)
MUTABLE = ["xda", "xda_penalty"]


def linen_steps(steps, **options):
    """The last output and penalty, and the contexts."""
    layer = layers.XdA(tasks=3, scale=1e6, **options)
    variables = layer.init(jax.random.key(0), FIRST, 0)
    for z, task in steps:
        output, changed = layer.apply(variables, z, task, True, mutable=MUTABLE)
        variables |= {"xda": changed["xda"]}
    return output, layers.total_penalty(changed), variables["xda"]["phi"], variables["xda"]["mu"]


def nnx_steps(steps, **options):
    layer = layers.NnxXdA(5, tasks=3, scale=1e6, **options)
    for z, task in steps:
        output = layer(z, task)
    return output, layers.total_penalty(layer), layer.phi[...], layer.mu[...]


@pytest.mark.parametrize("run", [linen_steps, nnx_steps])
def test_it_primes_tracks_and_keeps_contexts_apart(run):
    means = [np.mean((z - z.mean(1, keepdims=True)) / z.std(1, keepdims=True), axis=0) for z in (FIRST, SECOND)]
    *_, phi, mu = run([(FIRST, 1), (SECOND, 1)])
    assert_allclose(phi, [np.zeros(5), means[0], np.zeros(5)], atol=1e-4)
    assert_allclose(mu, [np.zeros(5), 0.99 * means[0] + 0.01 * means[1], np.zeros(5)], atol=1e-4)
    distance = 1e6 * np.abs(0.01 * (means[1] - means[0])).sum()
    assert 10 - run([(FIRST, 1), (SECOND, 1), (SECOND, 1)])[1] == pytest.approx(
        10 * distance / (distance + 1000), rel=1e-3
    )


@pytest.mark.parametrize("run", [linen_steps, nnx_steps])
def test_a_mixed_batch_is_its_tasks_apart_also_over_devices(run):
    tasks = np.array([0] * 4 + [2] * 12)
    batches = (FIRST, SECOND, FIRST)
    mixed = run([(z, tasks) for z in batches])
    few, many = (run([(z[tasks == task], task) for z in batches]) for task in (0, 2))
    expected = np.concatenate([few[0], many[0]]), few[1] / 4 + 3 * many[1] / 4, few[2] + many[2], few[3] + many[3]
    assert_allclose(flat(mixed), flat(expected), atol=1e-4)

    def shard(batches, tasks):
        return run([(z, tasks) for z in batches], axis_name="devices")

    output, *rest = jax.vmap(shard, axis_name="devices")([z.reshape(2, 8, 5) for z in batches], tasks.reshape(2, 8))
    assert_allclose(flat((output, [part[1] for part in rest])), flat(expected), atol=1e-4)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.dense = nnx.Linear(64, 128, rngs=rngs)
        self.head = nnx.Linear(128, 10, rngs=rngs)
        self.xda = layers.NnxXdA(128, tasks=2)

    def __call__(self, x, task):
        return self.head(self.xda(self.dense(x), task))


def test_an_nnx_model_learns_two_tasks_with_its_optimizer():
    model = Net(nnx.Rngs(0))
    y = digits()[1]
    tasks = [np.roll(digits()[0].reshape(-1, 64) / 8 - 0.6, 9 * task, 1) for task in range(2)]
    optimizer = nnx.Optimizer(model, optax.chain(transforms.si(strength=1.0), optax.sgd(0.1)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x, task):
        def loss(model):
            return optax.softmax_cross_entropy_with_integer_labels(model(x, task), y).mean() + layers.total_penalty(
                model
            )

        optimizer.update(model, nnx.grad(loss)(model))

    for task, x in enumerate(tasks):
        for _ in range(60):
            step(model, optimizer, x, jnp.int32(task))
        transforms.consolidate_si(optimizer, nnx.state(model, nnx.Param))
    model.eval()
    before = flat(nnx.state(model))
    assert min(np.mean(model(x, task).argmax(-1) == y) for task, x in enumerate(tasks)) > 0.75
    assert (flat(nnx.state(model)) == before).all() and np.abs(model.xda.offset[...]).max(axis=1).min() > 0


def test_a_sparse_layer_opens_the_least_used_units_and_keeps_finished_tasks():
    z = np.random.default_rng(0).normal(size=(6, 20)).astype(np.float32)
    layer = layers.SparseXdA(tasks=5, share=0.2)
    variables = layer.init(jax.random.key(0), z, 0)
    is_open = np.asarray(variables["xda"]["open"], bool)
    assert (is_open.sum(axis=0) == 1).all() and (is_open.sum(axis=1) == 4).all()

    variables["params"]["affine"] += 0.5
    trained, changed = layer.apply(variables, z, 1, True, mutable=["xda"])
    own = z[:, is_open[1]]
    standard = (own - own.mean(1, keepdims=True)) / own.std(1, keepdims=True)
    assert_allclose(trained[:, is_open[1]], np.maximum(1.5 * standard + 0.5, 0), atol=1e-3)
    assert not trained[:, ~is_open[1]].any()

    decayed = {"params": {"affine": 0 * variables["params"]["affine"]}, **changed}
    assert_allclose(layer.apply(decayed, z, np.array([1, 1, 1, 0, 0, 0]))[:3], trained[:3], rtol=1e-6)

    twin = layers.NnxSparseXdA(20, tasks=5, rngs=nnx.Rngs(0))
    twin.open[...] = variables["xda"]["open"]
    twin.affine[...] = variables["params"]["affine"]
    assert_allclose(twin(z, 1), trained, rtol=1e-6)
    twin.affine[...] *= 0
    twin.eval()
    assert_allclose(twin(z, 1), trained, rtol=1e-6)
