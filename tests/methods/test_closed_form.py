"""The heads that follow from sums, as methods of an experiment."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from numpy.testing import assert_allclose
from scipy.special import log_softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import cl_jax
from cl_jax import ops
from tests.helpers import digits

X = digits()[0].reshape(-1, 64).astype(np.float64)
Y = digits()[1]
TRAIN = np.arange(1400)
TEST = np.arange(1400, len(X))
AS_EXPERIMENT = {"data.show_examples": True, "reference": "none", "scenario": "class"}
ONE_CHOICE = {
    "ridge": {},
    "ncm": {},
    "slda": {"slda.shrinkages": [0.1]},
    "fecam": {"fecam.shrinkages": [1.0]},
    "ranpac": {"ranpac.ridges": [0.1], "ranpac.width": 300},
}


def source(rows, classes=range(10)):
    train = rows[np.isin(Y[rows], classes)]
    test = TEST[np.isin(Y[TEST], classes)]
    return {"x_train": X[train], "y_train": Y[train], "x_test": X[test], "y_test": Y[test]}


def probabilities_by_digit(folder):
    predict = cl_jax.load(folder)
    order = np.argsort(np.array(predict.class_names(), int))
    return np.asarray(predict(X[TEST]).probabilities)[:, order]


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def scores_by_hand(method, drawn):
    """Return each class's score on the test examples."""
    x = X[TRAIN]
    y = Y[TRAIN]
    new = X[TEST]
    if method == "ncm":
        return unit(new) @ unit(np.array([x[y == digit].mean(0) for digit in range(10)])).T
    if method == "slda":
        model = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.1).fit(x, y)
        return model.decision_function(new) - np.log(model.priors_)
    if method == "ranpac":
        hidden = np.maximum(x @ drawn, 0)
        gram = hidden.T @ hidden
        weights = np.linalg.solve(gram + 0.1 * gram.trace() / 300 * np.eye(300), hidden.T @ np.eye(10)[y])
        return np.maximum(new @ drawn, 0) @ weights
    scores = []
    for digit in range(10):
        members = unit(x)[y == digit]
        covariance = np.cov(members.T, bias=True)
        covariance += covariance.diagonal().mean() * np.eye(64)
        deviation = np.sqrt(covariance.diagonal())
        gap = unit(new) - members.mean(0)
        scores.append(-np.sum(gap @ np.linalg.inv(covariance / np.outer(deviation, deviation)) * gap, axis=1))
    return np.transpose(scores)


@pytest.mark.parametrize("method", ONE_CHOICE)
def test_in_any_order_and_grouping_it_is_the_classifier_of_all_examples(method):
    """The digits 7 to 9 get more examples in the last source."""
    sources = [source(TRAIN[:900], [7, 8, 9]), source(TRAIN, range(7)), source(TRAIN[900:], [7, 8, 9])]
    cl_jax.run(method, data=sources, out="run", settings=AS_EXPERIMENT | ONE_CHOICE[method])
    ours = probabilities_by_digit("run")
    if method == "ridge":
        assert_allclose(ours, cl_jax.Classifier().fit(X[TRAIN], Y[TRAIN]).predict_proba(X[TEST]), atol=1e-3)
        return

    drawn = [leaf for leaf in jax.tree.leaves(cl_jax.load("run")) if np.shape(leaf) == (64, 300)]
    scores = scores_by_hand(method, np.asarray(drawn[0], float) if drawn else None)
    log_priors = np.log(np.bincount(Y[TRAIN]))
    sharpnesses = 2.0 ** np.arange(-14, 16, 0.25)
    theirs = np.exp(log_softmax(sharpnesses[:, None, None] * scores + log_priors, axis=2))
    assert np.abs(theirs - ours).max(axis=(1, 2)).min() < 1e-3


@pytest.mark.slow
def test_a_run_chooses_its_regulariser_is_calibrated_and_continues_without_the_old_data():
    settings = AS_EXPERIMENT | {"ranpac.width": 500, "ranpac.ridges": [0.1, 1e6]}
    cl_jax.run("ranpac", data=[source(TRAIN, range(4))], out="run", settings=settings)
    (run,) = cl_jax.run("ranpac", data=[None, source(TRAIN, range(4, 10))], out="run", settings=settings)["runs"]
    assert run["diagnostics"]["ranpac.choice"] == [0, 0]
    shares = probabilities_by_digit("run")
    right = shares.argmax(1) == Y[TEST]
    assert right[Y[TEST] < 4].mean() == pytest.approx(run["accuracy"][1][0])
    assert right.mean() > 0.9
    assert shares.max(1).mean() == pytest.approx(right.mean(), abs=0.06)


@pytest.mark.slow
def test_with_a_head_for_each_task_it_is_calibrated_although_the_tasks_have_the_same_classes():
    sources = [source(TRAIN[:700]), source(TRAIN[700:])]
    cl_jax.run("slda", data=sources, out="run", scenario="task", reference="none", settings={"data.valid_share": 0})
    predict = cl_jax.load("run")
    shares = np.asarray(predict(X[TEST], 1).probabilities)
    right = np.array(predict.class_names(1), int)[shares.argmax(1)] == Y[TEST]
    assert right.mean() > 0.85
    assert shares.max(1).mean() == pytest.approx(right.mean(), abs=0.08)


@pytest.mark.parametrize("method", ["slda", pytest.param("fecam", marks=pytest.mark.slow)])
def test_one_class_of_two_examples_is_enough_to_begin(method):
    first = source(TRAIN, [0])
    first |= {key: first[key][:2] for key in ("x_train", "y_train")}
    (run,) = cl_jax.run(method, data=[first, source(TRAIN, [1, 2])], out="run", settings=AS_EXPERIMENT)["runs"]
    assert run["accuracy"][0][0] == 1
    assert run["accuracy"][1][1] > 0.85


def test_a_compensated_sum_keeps_what_float32_drops():
    def add(carry, value):
        return ops.compensated_add(*carry, value), None

    values = jnp.full(10_000, 1e-4)
    assert jax.lax.scan(add, (jnp.float32(1e4), jnp.float32(0)), values)[0][0] == pytest.approx(10_001, abs=2e-3)
    assert jax.lax.scan(lambda total, value: (total + value, None), jnp.float32(1e4), values)[0] == 1e4


@pytest.mark.parametrize(
    "method", ["slda", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ridge", "si_sxda"))]
)
def test_it_exports_with_any_number_of_examples(method):
    cl_jax.run(method, benchmark="split_digits", scenario="class", tasks=2, epochs=1, reference="none", out="run")
    predict = cl_jax.load("run")
    x = np.arange(3 * 64, dtype=np.float32).reshape(3, 8, 8) % 16
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 8, 8"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: predict(x).probabilities))(shape)
    assert_allclose(exported.call(x), predict(x).probabilities, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("given", "largest"), [(0, False), (512, True)])
def test_under_a_model_a_few_examples_are_not_padded_to_a_large_batch(given, largest):
    sizes = set()

    class Noting(nn.Module):
        @nn.compact
        def __call__(self, x):
            sizes.add(x.shape[0])
            return nn.Dense(4)(x / 16)

    settings = {"train.batch_size": 8, "slda.batch_size": given, "epochs": 1, "reference": "none"}
    cl_jax.run("slda", data=source(TRAIN[:200], [0, 1]), model=Noting(), out="run", settings=settings)
    assert (512 in sizes) == largest
