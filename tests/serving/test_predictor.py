"""`cl_jax.Predictor` is the same interface for an experiment and for a classifier."""

import jax
import pytest
from numpy.testing import assert_allclose

import cl_jax
from tests.data.test_tables import tickets
from tests.tiny_backbones import write_bert, write_texts


@pytest.mark.parametrize("product", ["classifier", pytest.param("experiment", marks=pytest.mark.slow)])
def test_a_table_is_encoded_outside_jit_and_predicted_inside(product):
    frame = tickets()
    if product == "classifier":
        cl_jax.Classifier(head="ncm").fit(frame.drop(columns="team"), frame["team"]).save("run")
    else:
        cl_jax.run("sgd", data=frame, label="team", scenario="domain", epochs=1, reference="none", out="run")
    predictor = cl_jax.load("run")
    assert isinstance(predictor, cl_jax.Predictor)
    traced = jax.jit(lambda predictor, encoded: predictor.predict_encoded(encoded))(predictor, predictor.encode(frame))
    assert_allclose(traced.probabilities, predictor(frame).probabilities, atol=1e-5)


@pytest.mark.slow
def test_a_classifier_of_a_list_of_texts_predicts_on_such_a_list():
    write_bert()
    texts, labels = map(list, zip(*write_texts("texts.csv", ["fruit", "tool"], 20), strict=True))
    classifier = cl_jax.Classifier("bert").fit(texts, labels).save("model")
    assert_allclose(cl_jax.load("model")(texts).probabilities, classifier.predict_proba(texts), atol=1e-3)
