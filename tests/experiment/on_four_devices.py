"""test_loop.py runs this in its own process, because the number of devices is fixed when JAX starts."""

import shutil

import jax
import numpy as np
import optax

import cl_jax
from tests.helpers import SMALL, digit_arrays, digits, flat, learned_by, small_run

UNEVEN = {"train__batch_size": 30, "epochs": 1, "train__schedule": "fixed"}


def check(name, left, right):
    np.testing.assert_allclose(left, right, rtol=1e-3, atol=1e-5)
    print(name, "agrees")


def sharded_steps():
    """Two steps a task, with dropout, the Fisher pass, the buffer and XdA's means."""
    data = [digit_arrays([0, 1], 70), digit_arrays([2, 3, 4], 75)]
    weights = []
    for count in (1, 4):
        small_run("er+ewc+si+xda", data, out=f"on-{count}", devices=count, model__dropout=0.2, **UNEVEN)
        weights.append(flat(learned_by(cl_jax.load(f"on-{count}"))))
    check("sharding", *weights)


def mapped_trainer():
    """Three tasks, so that the state grows. The last shard of each batch is all padding."""
    x = digits()[0].reshape(-1, 64) / 8 - 0.6
    y = digits()[1]
    weights = np.arange(32) < 21
    tasks = [[(np.roll(x[i : i + 32], task, 1), y[i : i + 32], weights) for i in (0, 32)] for task in range(3)]

    def train(method, axis_name):
        options = {"outputs": 10, "steps_per_epoch": 2, "axis_name": axis_name}
        trainer = cl_jax.trainer(method, cl_jax.models.mlp([24]), optax.sgd(0.05), **options)
        step = jax.pmap(trainer.step, axis_name) if axis_name else jax.jit(trainer.step)
        state = trainer.init(jax.random.key(0), x[:1])
        for batches in tasks:
            state = trainer.begin_task(state, batches[1])  # `learn` in loops.py says why it is not the first batch.
            if axis_name:
                state = jax.tree.map(lambda leaf: np.stack([leaf] * 4), state)
            for batch in batches:
                shards = tuple(part.reshape(4, 8, *part.shape[1:]) for part in batch)
                state, metrics = step(state, shards if axis_name else batch)
            if axis_name:
                state, metrics = jax.tree.map(lambda leaf: np.asarray(leaf)[3], (state, metrics))
            state = trainer.end_task(state, batches)
        return flat((state.learner, metrics))

    for method in ("er+ewc+si+xda", "hat"):
        check(f"pmap of {method}", train(method, "devices"), train(method, None))


def sharded_trainer():
    x = digits()[0].reshape(-1, 64)[:32] / 8 - 0.6
    y = digits()[1][:32]
    trainer = cl_jax.trainer("er+ewc+si", cl_jax.models.mlp([24], dropout=0.1), optax.sgd(0.05), outputs=10)

    def train(batch):
        state = trainer.init(jax.random.key(0), x[:1])
        for _ in range(2):
            state, _ = jax.jit(trainer.step)(trainer.begin_task(state, batch), batch)
            state = trainer.end_task(state, [batch])
        return flat((state.learner, trainer.predict(state, batch[0], 0)))

    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        sharding = jax.NamedSharding(jax.make_mesh((4,), ("batch",), (kind,)), jax.P("batch"))
        check(f"jit on {kind}", train(jax.device_put((x, y), sharding)), train((x, y)))
    with jax.set_mesh(sharding.mesh):
        inside = train(jax.device_put((x, y), sharding))
    check("jit within set_mesh", inside, train((x, y)))


def resuming_elsewhere():
    def run(out, tasks, devices):
        settings = SMALL | {"epochs": 1, "train.batch_size": 30, "model.widths": [48], "data.train_per_task": 300}
        return cl_jax.run("si", out=out, tasks=tasks, devices=devices, settings=settings)["runs"][0]["accuracy"][-1]

    run("moved", 1, devices=4)
    shutil.copytree("moved", "stayed")
    check("four to one", run("moved", 2, devices=1), run("stayed", 2, devices=4))
    check("one to three", run("moved", 3, devices=3), run("stayed", 3, devices=4))


if __name__ == "__main__":
    assert jax.device_count() == 4
    sharded_steps()
    mapped_trainer()
    sharded_trainer()
    resuming_elsewhere()
