"""The default head's mathematics."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.preprocessing import normalize

from cl_jax import Classifier
from cl_jax.heads import new_head
from tests.classifier.conftest import few_waves  # noqa: F401

pytestmark = pytest.mark.usefixtures("few_waves")

COUNT = 60
LABELS = np.arange(COUNT) % 4
TARGETS = np.eye(4)[LABELS]


def examples(width):
    random = np.random.RandomState(0)
    return random.randn(4, width)[LABELS] / 6 + random.randn(COUNT, width)


def learned(kind, x, names):
    head = new_head("ridge", kind, x.shape[1], {})
    head.set_inputs(names)
    head.regroup(np.zeros(0, int), 4)
    head.add(x, TARGETS)
    return head


def test_it_is_ridge_regression_and_its_accuracy_is_that_of_leaving_each_row_out():
    x = examples(300)
    head = learned("arrays", x, [str(feature) for feature in range(300)])
    features = head.embed(x)
    ridge = Ridge(alpha=head.map.ridge, fit_intercept=False)
    weights = head.solved()["solution"]["weights"]
    assert_allclose(features @ weights.T, ridge.fit(features, TARGETS).predict(features), atol=1e-8)

    others = [np.arange(COUNT) != row for row in range(COUNT)]
    scores = np.concatenate([ridge.fit(features[rows], TARGETS[rows]).predict(features[~rows]) for rows in others])
    held_out = head.held_out(x, TARGETS)
    assert_allclose(held_out.novelty, 1 - scores.max(axis=1), atol=1e-8)
    assert np.array_equal(held_out.logits.argmax(axis=1), scores.argmax(axis=1))
    logits = head.logits(head.solved(), x)
    assert np.array_equal(Classifier().fit(x, LABELS).predict(x), logits.argmax(axis=1))


def test_an_images_novelty_adds_the_cosine_to_each_mean_and_is_held_out_exactly():
    x = examples(20)
    names = [str(feature) for feature in range(20)]
    head = learned("images", x, names)
    held_out = head.held_out(x, TARGETS).novelty[0]
    head.add(x[:1], -TARGETS[:1])

    features = head.embed(x)
    scores = Ridge(alpha=head.map.ridge, fit_intercept=False).fit(features[1:], TARGETS[1:]).predict(features[:1])
    cosines = cosine_similarity(x[:1], TARGETS[1:].T @ normalize(x[1:]))
    expected = 1 - (scores + cosines).max()
    assert_allclose([held_out, *head.novelty(head.solved(), x[:1], np.arange(4))], expected, atol=1e-7)


def test_a_tables_novelty_is_its_leverage_for_one_row_and_for_many():
    x = examples(3)
    head = learned("table", x, [json.dumps([column, 1.0, column * 64]) for column in "abc"])
    features = head.embed(x)
    penalised = features.T @ features + head.map.ridge * np.eye(features.shape[1])
    leverage = np.diag(features @ np.linalg.solve(penalised, features.T))
    for rows in (slice(1), slice(None)):
        assert_allclose(head.novelty(head.solved(), x[rows], np.arange(4)), leverage[rows])
