"""Run by test_engine.py in its own process, because the number of devices is fixed when JAX starts."""

import shutil
from functools import partial

import jax
import numpy as np

import cl_jax
from cl_jax.core.stages import Fit
from cl_jax.core.values import Batch
from cl_jax.engine import kernels
from cl_jax.engine.batches import index_batches
from cl_jax.engine.network import Clock
from cl_jax.engine.step import Fitting, TrainState, train_step
from tests.helpers import SMALL, Trained, digit_arrays, flat, make_job

assert jax.device_count() == 4
UNEVEN = {"train__batch_size": 30, "epochs": 1, "train__schedule": "fixed"}


def check(name, left, right):
    np.testing.assert_allclose(left, right, rtol=1e-3, atol=1e-5)
    print(name, "agrees")


def sharded_steps():
    """Two steps a task, with dropout, the Fisher pass, the buffer and XdA's means."""
    data = [digit_arrays([0, 1], 70), digit_arrays([2, 3, 4], 75)]
    jobs = [make_job("er+ewc+si+xda", data, devices=count, model__dropout=0.2, **UNEVEN) for count in (1, 4)]
    one, four = map(Trained, jobs)
    assert len(four.session.state.learner.heads["bias"].devices()) == 4
    check("sharding", flat(one.learners[1]), flat(four.learners[1]))


def pmap_step():
    job = make_job("si_xda", tasks=2, devices=1, **UNEVEN)
    learner = kernels._current_head(job.method, jax.device_put(Trained(job).learners[1]), 1)
    state = TrainState(learner, job.optimizer.init(learner.trained()))
    batch = job.tables.batch(
        job.pool, index_batches({1: job.tasks[1].train}, 21, 32)[0], False
    )  # one shard is all padding
    tables, clock = jax.tree.map(jax.numpy.asarray, jax.device_get(job.tables)), Clock.at(0, 1)
    step = partial(
        train_step, Fitting(job.network, job.optimizer, Fit()), job.method, tables, state, clock=clock, rate=0.1
    )
    shards = (np.reshape(x, (4, 8, *x.shape[1:])) for x in (batch.inputs, batch.labels, batch.weight))
    mapped = jax.pmap(lambda x, y, w: step(batch=Batch(x, y, np.int32(1), w, "devices")), "devices")(*shards)
    for device in (0, 3):
        check(
            "pmap",
            flat(jax.tree.map(lambda leaf, i=device: np.asarray(leaf)[i], mapped)),
            flat(jax.jit(step)(batch=batch)),
        )


def resuming_elsewhere():
    def run(out, tasks, devices):
        settings = SMALL | {"epochs": 1, "train.batch_size": 30, "model.widths": [48], "data.train_per_task": 300}
        return cl_jax.run("si", out=out, tasks=tasks, devices=devices, settings=settings)["runs"][0]["accuracy"][-1]

    run("moved", 1, devices=4)
    shutil.copytree("moved", "stayed")
    check("four to one", run("moved", 2, devices=1), run("stayed", 2, devices=4))
    check("one to three", run("moved", 3, devices=3), run("stayed", 3, devices=4))


sharded_steps()
pmap_step()
resuming_elsewhere()
