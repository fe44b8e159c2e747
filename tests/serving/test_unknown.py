"""Declining unknown inputs, calibrated confidences, and what the results say of each class."""

import csv
import io

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.metrics import confusion_matrix, log_loss, roc_auc_score

import cl_jax
from cl_jax.data.tasks.corpus import held_out
from cl_jax.data.tasks.curriculum import SPLIT_STREAM
from tests.helpers import ROOT, SMALL, digit_arrays

KNOWN = digit_arrays(range(5))
UNKNOWN = digit_arrays(range(5, 10))
CLASS = {"scenario": "class", "reference": "none", "data": KNOWN, "out": "run"}


def test_sldas_novelty_is_the_mahalanobis_distance_beyond_that_of_95_percent_of_validation_examples(cli):
    cl_jax.run("slda", class_order="natural", settings={"data.show_examples": True}, **CLASS)
    x = KNOWN["x_train"].reshape(-1, 64) * 1.0
    y = KNOWN["y_train"]
    valid = held_out(y, 0.1, np.random.RandomState([0, SPLIT_STREAM]).permutation(len(y)))
    means = np.array([x[~valid & (y == c)].mean(0) for c in range(5)])
    within = np.cov((x - means[y])[~valid].T, bias=True)
    inverse = np.linalg.inv(0.9 * within + 0.1 * within.diagonal().mean() * np.eye(64))

    def distance(images):
        return cdist(images.reshape(-1, 64), means, "mahalanobis", VI=inverse).min(1)

    threshold = np.sort(distance(x[valid]))[int(np.ceil(0.95 * (valid.sum() + 1))) - 1]
    new = np.concatenate([KNOWN["x_test"], UNKNOWN["x_test"]])
    np.save("new.npy", new)
    rows = list(csv.DictReader(io.StringIO(cli("predict", "run", "new.npy", "--unknown")[1])))
    novelty = np.array([float(row["novelty"]) for row in rows])
    declined = np.array([not row["class"] for row in rows])
    assert_allclose(novelty, distance(new) - threshold, atol=2e-3)
    assert_allclose(cl_jax.load("run").novelty(new), novelty, atol=1e-3)
    assert np.array_equal(declined, novelty > 0) and declined[: len(KNOWN["x_test"])].mean() < 0.12 < declined.mean()
    assert "novelty" not in cli("predict", "run", "new.npy")[1]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ncm", "fecam", "ranpac", "er"])
def test_every_head_tells_unknown_digits_from_known_ones(method):
    cl_jax.run(method, settings={"ranpac": {"ranpac.width": 500}, "er": SMALL | {"epochs": 20}}.get(method), **CLASS)
    known, unknown = (cl_jax.load("run").novelty(data["x_test"]) for data in (KNOWN, UNKNOWN))
    assert roc_auc_score([0] * len(known) + [1] * len(unknown), np.concatenate([known, unknown])) > 0.85


def test_a_trained_network_is_calibrated_on_request_and_its_confusions_are_those_of_predict():
    slow = SMALL | {"epochs": 2, "train.learning_rate": 0.01}
    losses = []
    truth = KNOWN["y_test"]
    for calibrate in (False, True):
        options = CLASS | {"out": f"run-{calibrate}", "class_order": "natural"}
        results = cl_jax.run("sgd", settings=slow | {"data.calibrate": calibrate}, **options)
        shares = np.asarray(cl_jax.load(options["out"])(KNOWN["x_test"]).probabilities)
        losses.append(log_loss(truth, shares))
    assert losses[1] < 0.9 * losses[0]

    classes = results["runs"][0]["classes"]
    expected = confusion_matrix(truth, shares.argmax(1))
    assert classes["confusions"] == [[*place, expected[*place]] for place in np.argwhere(expected).tolist()]
    worst = np.where(shares.argmax(1) != truth, shares.max(1), 0).argmax()
    assert (results["mistakes"][0]["true"], results["mistakes"][0]["confidence"]) == (
        str(truth[worst]),
        pytest.approx(shares[worst].max(), abs=1e-4),
    )


def test_a_run_without_a_threshold_says_so():
    predict = cl_jax.load(ROOT / "tests" / "fixtures" / "format-1" / "run")
    with pytest.raises(cl_jax.InputError, match="no threshold"):
        predict.novelty(np.zeros((1, *predict.spec.shape)), 0)
