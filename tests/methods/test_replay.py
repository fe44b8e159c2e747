"""The methods that store examples."""

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
from numpy.testing import assert_allclose

import cl_jax
from cl_jax import ops
from tests.helpers import unequal_tasks
from tests.internals import Trained, make_job
from tests.methods.helpers import train


def test_one_new_class_a_task_needs_rehearsal_and_never_predicts_unseen_classes():
    settings = {"benchmark": "split_digits", "scenario": "class", "data__classes_per_task": 1, "tasks": 4, "epochs": 8}
    plain = train("sgd", **settings)
    rehearsed = train("er", **settings)
    assert np.mean(plain.accuracy[3]) < 0.5 < 0.9 < np.mean(rehearsed.accuracy[3])
    probabilities = jax.nn.softmax(rehearsed.outputs(task=2, after=2).logits)
    assert (probabilities[:, :3] > 0).all() and not probabilities[:, 3:].any()


def test_the_buffer_holds_real_examples_of_every_task():
    trained = train("er", unequal_tasks(), er__capacity=200)
    buffer = trained.learners[3].state["er"]
    sizes = [len(task.train.rows) for task in trained.job.tasks]
    assert buffer.offered == sum(sizes)
    assert len(np.unique(buffer.examples["inputs"], axis=0)) == 200
    assert_allclose(np.bincount(buffer.examples["task"]) / 200, np.divide(sizes, sum(sizes)), atol=0.07)


def classes(**settings):
    return [
        "".join(task.classes) for task in make_job("sgd", benchmark="split_digits", scenario="class", **settings).tasks
    ]


def test_er_aces_new_examples_leave_the_old_outputs_alone():
    def outputs_moved(method, **settings):
        model = cl_jax.models.mlp([8])
        trainer = cl_jax.trainer(method, model, optax.sgd(0.1), outputs=5, scenario="class", settings=settings)
        # The stored inputs are 0, and so are their features: replay cannot move the head's kernel.
        old = (jnp.zeros((2, 3)), jnp.array([0, 1]))
        new = (jnp.eye(3)[:2], jnp.array([2, 3]))
        state = trainer.end_task(
            trainer.begin_task(trainer.init(jax.random.key(0), old[0]), old, classes=[0, 1]), [old]
        )
        state = trainer.begin_task(state, new, classes=[2, 3, 4])
        before, after = (own.learner.shared["head"]["kernel"] for own in (state, jax.jit(trainer.step)(state, new)[0]))
        return (np.abs(after - before).max(axis=0) > 1e-7).tolist()

    assert outputs_moved("er_ace") == [False, False, True, True, True] and outputs_moved("er") == [True] * 5
    assert outputs_moved("er_ace", **{"er_ace.only_present": True}) == [False, False, True, True, False]


def test_icarl_shares_its_capacity_and_predicts_by_the_nearest_mean_of_exemplars():
    trained = Trained(make_job("icarl", unequal_tasks(), scenario="class", icarl__capacity=60, icarl__candidates=400))
    first, last = (learner.state["icarl"] for learner in (trained.learners[0], trained.learners[-1]))
    assert (
        np.bincount(first.examples["labels"]).tolist() == [20] * 3
        and np.bincount(last.examples["labels"]).tolist() == [6] * 10
    )
    assert np.array_equal(
        last.examples["inputs"][last.examples["labels"] == 0],
        first.examples["inputs"][first.examples["labels"] == 0][:6],
    )
    h = last.examples["inputs"].reshape(60, -1)
    for layer in trained.learners[-1].shared["body"].values():
        h = np.maximum(h @ layer["kernel"] + layer["bias"], 0)
    means = ops.unit_length(np.array([ops.unit_length(h[last.examples["labels"] == c]).mean(0) for c in range(10)]))
    outputs = trained.outputs(task=0, after=3)
    nearest = np.linalg.norm(ops.unit_length(outputs.features)[:, None] - means, axis=2).argmin(1)
    assert np.array_equal(outputs.logits.argmax(1), nearest) and np.mean(trained.accuracy[-1]) > 0.75
