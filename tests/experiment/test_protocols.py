"""The splits, schedules and metrics of today's papers."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cl_jax
from cl_jax import ops
from tests.helpers import ROOT, SMALL, digit_arrays, python, results_in, small_run, unequal_tasks

slow = pytest.mark.slow


def classes(**settings):
    run = small_run("sgd", benchmark="split_digits", scenario="class", epochs=1, **settings)
    return ["".join(task["classes"]) for task in run["tasks"]]


def test_classes_come_in_the_order_and_the_groups_that_are_asked_for():
    assert classes(class_order="icarl") == ["42", "76", "03", "58", "91"]
    assert classes(class_order="9, 8,7,6,5,4,3,2,1,0", task_sizes=[4, 3]) == ["9876", "543", "210"]
    assert classes(class_order="natural", task_sizes=[3, 2]) == ["012", "34", "56", "78", "9"]
    assert classes(class_order="natural", task_sizes=[3, 2], tasks=2) == ["012", "34"]
    assert [*map(len, classes(task_sizes=[6, 2], seeds=[3]))] == [6, 2, 2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"class_order": "0,1,2"}, "has '3' 0 times"),
        ({"class_order": "0,ten"}, "unknown class 'ten'"),
        ({"task_sizes": [8, 4]}, "adds up to 12"),
        ({"train__schedule": "step"}, "need each other"),
        ({"data__valid_share": 0, "train__schedule": "plateau"}, "needs validation data"),
        ({"data__valid_share": 0, "train__learning_rate": [0.1, 0.2]}, "a sweep chooses on validation"),
        ({"augment": ["blur"]}, "unknown augmentation"),
        ({"augment": ["jax.numpy:add"]}, "fails on a key and one example"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(cl_jax.InputError, match=message):
        classes(**settings)


def test_schedules_the_first_tasks_own_and_no_validation_split():
    def rates(**settings):
        run = small_run("sgd", unequal_tasks()[:2], data__valid_share=0, train__learning_rate=0.1, **settings)
        assert run["tasks"][0]["n_train"] == len(unequal_tasks()[0]["y_train"])
        return [entry["rate"] for entry in run["history"]]

    step = {"train__schedule": "step", "train__milestones": [1, 3], "train__rate_divisor": 10}
    first = {"train__first_epochs": 3, "train__first_learning_rate": 0.2, "train__first_milestones": [2]}
    assert_allclose(rates(**step, **first), [0.2, 0.2, 0.02, 0.1, 0.01, 0.01, 0.001])
    assert_allclose(rates(train__schedule="cosine"), [0.1, 0.0853553, 0.05, 0.0146447] * 2, rtol=1e-5)


def test_the_three_means_differ_on_uneven_tasks(cli):
    assert_allclose(ops.pooled_accuracy([[0.9, np.nan], [0.5, 1.0]], [30, 10]), [0.9, 0.625])
    job = [
        "--method",
        "sgd",
        "--benchmark",
        "split_digits",
        "--scenario",
        "class",
        "--task-sizes",
        6,
        2,
        "--out",
        "run",
    ]
    job += ["--epochs", 1, "--reference", "none", "--set", "model.widths=[48,48]"]
    output = cli(*job)[1]
    (run,) = results_in("run")["runs"]
    counts = [task["n_test"] for task in run["tasks"]]
    pooled = [np.dot(row[: t + 1], counts[: t + 1]) / sum(counts[: t + 1]) for t, row in enumerate(run["accuracy"])]
    assert (run["pooled_accuracy"], run["average_incremental_accuracy"]) == pytest.approx((pooled[-1], np.mean(pooled)))
    assert abs(run["pooled_accuracy"] - run["average_accuracy"]) > 0.02
    assert "average incremental: the mean of the pooled" in output and cli(*job)[1] == output


@slow
def test_trials_in_other_processes_give_the_serial_results(cli):
    np.savez("digits.npz", **digit_arrays(range(4)))
    job = ["--method", "sgd", "si", "--data", "digits.npz", "--tasks", 2, "--seeds", 0, 1, "--epochs", 2]
    job += ["--set", "si.strength=0.1,10", f"model.widths={SMALL['model.widths']}"]
    spread = python(ROOT / "run.py", *job, "--jobs", 2, "--out", "spread")
    assert spread.returncode == 0 and "6 trials run in 2 jobs" in spread.stderr and "done: acc" not in spread.stderr
    assert cli(*job, "--out", "serial")[0] == 0
    for method, key in itertools.product(["sgd", "si"], ["runs", "sweep"]):
        assert results_in(f"spread/{method}")[key] == results_in(f"serial/{method}")[key]
