"""The heads that follow from sums."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from numpy.testing import assert_allclose
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import cl_jax
from cl_jax import ops
from tests.helpers import (
    Trained,
    digits,
    make_job,
)

X, Y = digits()[0].reshape(-1, 64).astype(np.float64), digits()[1]
TRAIN, TEST = np.arange(1400), np.arange(1400, len(X))
ONE_CHOICE = {
    "ncm": {},
    "slda": {"slda.shrinkages": [0.1]},
    "fecam": {"fecam.shrinkages": [1.0]},
    "ranpac": {"ranpac.ridges": [0.1], "ranpac.width": 300},
}


def source(rows, classes=range(10)):
    train, test = (own[np.isin(Y[own], classes)] for own in (rows, TEST))
    return {"x_train": X[train], "y_train": Y[train], "x_test": X[test], "y_test": Y[test]}


def by_hand(method, drawn):
    """Each class's score on the test examples, in float64."""
    x, y, new = X[TRAIN], Y[TRAIN], X[TEST]
    unit = lambda f: f / np.linalg.norm(f, axis=1, keepdims=True)  # noqa: E731
    if method == "ncm":
        return unit(new) @ unit(np.array([x[y == c].mean(0) for c in range(10)])).T
    if method == "slda":
        model = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.1).fit(x, y)
        return model.decision_function(new) - np.log(model.priors_)
    if method == "ranpac":
        h = np.maximum(x @ drawn, 0)
        gram = h.T @ h
        return np.maximum(new @ drawn, 0) @ np.linalg.solve(
            gram + 0.1 * gram.trace() / 300 * np.eye(300), h.T @ np.eye(10)[y]
        )
    scores = []
    for own in (unit(x)[y == c] for c in range(10)):
        covariance = np.cov(own.T, bias=True)
        covariance += covariance.diagonal().mean() * np.eye(64)
        deviation, gap = np.sqrt(covariance.diagonal()), unit(new) - own.mean(0)
        scores.append(-np.sum(gap @ np.linalg.inv(covariance / np.outer(deviation, deviation)) * gap, axis=1))
    return np.transpose(scores)


@pytest.mark.parametrize("method", ONE_CHOICE)
def test_in_any_order_and_grouping_it_is_the_classifier_of_all_examples(method):
    """The digit 7 gets more examples in the last source."""
    sources = [source(TRAIN[:900], [7, 8, 9]), source(TRAIN, range(7)), source(TRAIN[900:], [7, 8, 9])]
    job = make_job(method, sources, scenario="class", **ONE_CHOICE[method])
    body = Trained(job).learners[-1].shared["body"]
    units = {int(name): unit for task in job.tasks for name, unit in zip(task.classes, task.outputs, strict=True)}
    scores = job.network.model.apply(body, None, X[TEST].astype(np.float32), None, None, False)[0] / body["sharpness"]
    ours, theirs = np.asarray(scores)[:, [units[c] for c in range(10)]], by_hand(method, body["drawn"])
    assert_allclose(ours - ours[:, :1], theirs - theirs[:, :1], atol=1e-3 * np.ptp(theirs[0]))


@pytest.mark.slow
def test_a_run_chooses_its_regulariser_is_calibrated_and_continues_without_the_old_data():
    options = {"scenario": "class", "reference": "none", "out": "run", "settings": {"ranpac.width": 500}}
    options["settings"]["data.show_examples"] = True
    options["settings"]["ranpac.ridges"] = [1e6, 0.1]
    cl_jax.run("ranpac", data=[source(TRAIN, range(4))], **options)
    run = cl_jax.run("ranpac", data=[None, source(TRAIN, range(4, 10))], **options)["runs"][0]
    assert run["diagnostics"]["ranpac.choice"] == [1, 1]
    predict = cl_jax.load("run")
    shares = np.asarray(predict(X[TEST]).probabilities)
    right = np.array(predict.class_names()).astype(int)[shares.argmax(1)] == Y[TEST]
    assert right[Y[TEST] < 4].mean() == pytest.approx(run["accuracy"][1][0])
    assert right.mean() > 0.9 and shares.max(1).mean() == pytest.approx(right.mean(), abs=0.06)


@pytest.mark.parametrize("method", ["slda", "fecam"])
def test_one_class_of_two_examples_is_enough_to_begin(method):
    first = source(TRAIN, [0])
    first |= {key: first[key][:2] for key in ("x_train", "y_train")}
    accuracy = Trained(make_job(method, [first, source(TRAIN, [1, 2])], scenario="class")).accuracy
    assert accuracy[0] == [1] and accuracy[1][1] > 0.85


def test_a_compensated_sum_keeps_what_float32_drops():
    def add(carry, value):
        return ops.compensated_add(*carry, value), None

    values = jnp.full(10_000, 1e-4)
    assert jax.lax.scan(add, (jnp.float32(1e4), jnp.float32(0)), values)[0][0] == pytest.approx(10_001, abs=2e-3)
    assert jax.lax.scan(lambda total, value: (total + value, None), jnp.float32(1e4), values)[0] == 1e4


@pytest.mark.parametrize("method", ["slda", pytest.param("si_sxda", marks=pytest.mark.slow)])
def test_it_exports_with_any_number_of_examples(method):
    cl_jax.run(method, benchmark="split_digits", scenario="class", tasks=2, epochs=1, reference="none", out="run")
    predict, x = cl_jax.load("run"), np.arange(3 * 64, dtype=np.float32).reshape(3, 8, 8) % 16
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 8, 8"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: predict(x).probabilities))(shape)
    np.testing.assert_allclose(exported.call(x), predict(x).probabilities, atol=1e-4)


@pytest.mark.parametrize(("given", "size"), [(0, 8), (512, 512)])
def test_under_a_model_a_few_examples_are_not_padded_to_a_large_batch(given, size):
    job = make_job("slda", module=nn.Dense(4), train__batch_size=8, slda__batch_size=given)
    assert {stage.definition.batch_size for stage in job.stages(1)} == {size}
