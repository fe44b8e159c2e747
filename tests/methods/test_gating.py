"""XdA, and finding the task from its thresholds."""

import jax
import jax.flatten_util
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.helpers import flat, unequal_tasks
from tests.internals import context_in, first_batch
from tests.methods.helpers import ONE_STEP, examples, train


def test_xda_starts_at_the_first_batchs_means_layer_after_layer():
    trained = train("xda", unequal_tasks(), **ONE_STEP)
    x = np.asarray(examples(trained.job, 1)[0]).reshape(-1, 64)
    state = trained.learners[1].state["xda"]
    for site, layer in enumerate(trained.learners[0].shared["body"].values()):
        z = x @ layer["kernel"] + layer["bias"]
        h = (z - z.mean(1, keepdims=True)) / np.sqrt(z.var(1, keepdims=True) + 1e-5)
        assert_allclose([state.phi[site][1], state.mu[site][1]], [h.mean(0)] * 2, atol=1e-4)
        x = np.where(h >= h.mean(0), h, 0)


def test_xda_moves_only_the_current_context_and_only_by_its_penalty():
    free, still = (train("xda", xda__strength=strength).learners for strength in (10, 0))
    first = free[0].state["xda"]
    last = free[2].state["xda"]
    assert_array_equal(
        flat(jax.tree.map(lambda stack: stack[0], first)), flat(jax.tree.map(lambda stack: stack[0], last))
    )
    distance, distance_without = (np.abs(s.phi[0][0] - s.mu[0][0]).mean() for s in (first, still[0].state["xda"]))
    assert distance > distance_without + 0.02
    unmoved = train("xda", xda__strength=0, xda__momentum=1).learners[0].state["xda"]
    assert_array_equal(unmoved.phi[0], unmoved.mu[0])
    assert_array_equal(unmoved.phi[0], still[0].state["xda"].phi[0])


@pytest.mark.slow
def test_self_prediction_trains_like_xda_and_reports_both_figures():
    given = train("si_xda")
    inferred = train("si_cos_axda", axda__compare=True)
    readouts = inferred.record["readouts"]
    assert inferred.record["params_sha256"] == given.record["params_sha256"]
    assert readouts["task_given"]["accuracy"] == given.accuracy
    assert set(readouts) == {"per_example", "task_given", "abs", "mse", "abs_per_example", "mse_per_example"}
    confusion = np.array(readouts["per_example"]["task_confusion"])
    assert_allclose(confusion.sum(axis=1), 1)
    assert 0.8 < readouts["per_example"]["task_identification"][-1] == pytest.approx(confusion.trace() / 3)
    assert np.shape(readouts["per_example"]["layer_identification"]) == (3, 2)


def test_per_example_prediction_never_reads_the_task():
    trained = train("si_cos_axda", unequal_tasks(), scenario="class")
    job = trained.job
    ctx = context_in(job, jax.device_put(trained.learners[3]), 3, "predict")
    batch = first_batch(job, 0, "test")
    assert_array_equal(ctx.forward(batch).logits, ctx.forward(batch.replace(task=np.int32(2))).logits)


@pytest.mark.parametrize("own", [False, True])
def test_weight_decay_leaves_the_thresholds_alone(own):
    decay = {"optimizer": optax.adamw(0.01, weight_decay=1.0)} if own else {"train__weight_decay": 0.1}
    state = train("xda", tasks=1, xda__strength=0, xda__momentum=1, **decay).learners[0].state["xda"]
    assert_array_equal(flat(state.phi), flat(state.mu))
