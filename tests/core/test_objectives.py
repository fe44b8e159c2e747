"""Regression and several labels, in `trainer`, `run` and the command."""

import csv
import io
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import cl_jax
from tests.helpers import digits, results_in

X = digits()[0].reshape(-1, 64).astype(np.float32)
LABELS = np.column_stack([digits()[1] % 2, digits()[1] > 4, np.isin(digits()[1], (0, 6, 8, 9))])
OPTIONS = {"reference": "none", "model.widths": [32], "epochs": 25, "train.batch_size": 32}


def split(x, y):
    return {"x_train": x[:1400], "y_train": y[:1400], "x_test": x[1400:], "y_test": y[1400:]}


def value_tasks(count):
    """The digit's value, in other units each time, from shuffled pixels."""
    orders = [np.random.RandomState(task).permutation(64) for task in range(count)]
    return [split(X[:, order].reshape(-1, 8, 8), 1000 + 10.0**task * digits()[1]) for task, order in enumerate(orders)]


def rows_of(output):
    return list(csv.DictReader(io.StringIO(output)))


@pytest.mark.parametrize("objective", ["regression", "multilabel"])
def test_the_loss_and_the_fisher_match_a_calculation_by_hand(objective):
    x = X[:50] / 16
    y = LABELS[:50].astype(np.float32)
    options = {"objective": objective, "scenario": "domain", "settings": {"ewc.labels": "exact"}}
    trainer = cl_jax.trainer("ewc", cl_jax.models.mlp([6]), optax.sgd(0.0), outputs=3, **options)
    state, metrics = trainer.step(trainer.begin_task(trainer.init(jax.random.key(0), x), (x, y)), (x, y))
    fisher = trainer.end_task(state, [(x[:30], y[:30]), (x[30:], y[30:])]).learner.state["ewc"].fisher

    body, head = jax.tree.map(np.asarray, (state.learner.shared["body"]["layer0"], state.learner.shared["head"]))
    hidden = np.maximum(x @ body["kernel"], 0)
    z = hidden @ head["kernel"]
    p = 1 / (1 + np.exp(-z))
    if objective == "regression":
        loss = ((z - y) ** 2).sum(1).mean() / 2
        variance = np.ones_like(z)
        assert metrics["error"] == pytest.approx(((z - y) ** 2).mean(), rel=1e-5)
    else:
        loss = -np.log(np.where(y, p, 1 - p)).sum(1).mean()
        variance = p * (1 - p)
        assert metrics["accuracy"] == pytest.approx(np.mean((z > 0) == y))
    assert metrics["loss"] == pytest.approx(loss, rel=1e-5)
    assert_allclose(fisher["head"]["kernel"], hidden.T**2 @ variance / 50, rtol=1e-4)
    assert_allclose(
        fisher["body"]["layer0"]["kernel"], x.T**2 @ ((hidden > 0) * (variance @ head["kernel"].T ** 2)) / 50, rtol=1e-4
    )


@pytest.mark.slow
def test_ewc_and_si_end_with_under_half_of_sgds_error_on_the_first_task():
    errors = {
        method: cl_jax.run(method, data=value_tasks(4), objective="regression", out=method, **OPTIONS)["runs"][0][
            "error"
        ]
        for method in ("sgd", "ewc", "si")
    }
    assert max(errors["ewc"][-1][0], errors["si"][-1][0]) < errors["sgd"][-1][0] / 2
    assert all(error[3][3] < 1e6 * digits()[1].var() * 0.8 for error in errors.values()), "the last task is learned too"


@pytest.mark.slow
def test_a_regression_is_reported_predicted_and_continued_in_its_own_units(cli):
    for name, arrays in zip("ab", value_tasks(2), strict=True):
        np.savez(f"{name}.npz", **arrays)
    job = ["--method", "er", "--objective", "regression", "--epochs", "8", "--out", "run", "--data", "a.npz"]
    status, output, errors = cli(*job)
    assert status == 0 and "mean squared test error" in output and "1000 to 1009" in errors
    Path("a.npz").unlink()
    assert cli(*job, "b.npz")[0] == 0 and cli("report", "run")[0] == 0
    run = results_in("run")["runs"][0]
    assert run["error"][0][1] is None
    for task, arrays in enumerate(value_tasks(2)):
        np.save("x.npy", arrays["x_test"])
        printed = [float(row["value"]) for row in rows_of(cli("predict", "run", "x.npy", "--task", task)[1])]
        assert_allclose(cl_jax.load("run")(arrays["x_test"], task).probabilities[:, 0], printed, rtol=1e-5)
        error = np.mean((printed - arrays["y_test"]) ** 2)
        assert run["error"][1][task] == pytest.approx(error, rel=1e-2)
        assert run["accuracy"][1][task] == pytest.approx(1 - error / arrays["y_test"].var(), abs=1e-2)


def test_several_labels_and_a_users_metric(cli):
    def all_right(logits, labels):
        return ((logits > 0) == labels).all(axis=1)

    data = split(X, LABELS)
    run = cl_jax.run(data=data, objective="multilabel", out="run", metrics={"exact": all_right}, **OPTIONS)["runs"][0]
    found = np.asarray(cl_jax.load("run")(data["x_test"]).probabilities) > 0.5
    assert run["accuracy"][0][0] == pytest.approx(np.mean(found == data["y_test"])) and run["accuracy"][0][0] > 0.9
    assert run["metrics"]["exact"][0][0] == pytest.approx((found == data["y_test"]).all(axis=1).mean())
    np.save("x.npy", data["x_test"])
    printed = [row["labels"] for row in rows_of(cli("predict", "run", "x.npy")[1])]
    assert printed == ["|".join(map(str, np.flatnonzero(row))) for row in found]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "needs your own --data"),
        ({"scenario": "class"}, "no classes to choose from"),
        ({"tasks": 2}, "one source for each task"),
        ({"method": "lwf"}, "lwf distils"),
        ({"objective": "multilabel"}, "a column of 0 and 1"),
        ({"data": [*value_tasks(1), split(X.reshape(-1, 8, 8), LABELS)]}, "3 columns of targets, but the run has 1"),
        ({"data": split(X, np.where(digits()[1], 1, np.nan))}, "y_train holds NaN"),
        ({"metrics": {"mean": lambda values, targets: values.mean()}}, "one value an example"),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(cl_jax.InputError, match=message):
        cl_jax.run(**{"data": value_tasks(1), "objective": "regression", "out": "run"} | options)
    assert not Path("run").exists()
