"""`Classifier` as scikit-learn's users meet it, and on data that changes month by month."""

import doctest
import logging
import os
import pickle
import re
import sqlite3
import sys
import tracemalloc
from contextlib import closing
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from sklearn.decomposition import PCA
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import cl_jax
from cl_jax import Classifier, InputError
from tests.classifier.helpers import normals, xy
from tests.helpers import digits

X = digits()[0].reshape(-1, 64)
Y = digits()[1]
HEADS = pytest.mark.parametrize("head", [None, "slda"])


def fitted(*frames, **options):
    model = Classifier(**options)
    for frame in frames:
        model.partial_fit(*xy(frame))
    return model


def cache_folder():
    return Path(os.environ["CL_JAX_CACHE"])


def cached():
    with closing(sqlite3.connect(next((cache_folder() / "features").glob("*.sqlite")))) as database:
        return database.execute("SELECT count(*) FROM features").fetchone()[0]


@pytest.mark.slow
def test_it_passes_scikit_learns_checks():
    results = check_estimator(Classifier(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


def test_the_docstrings_examples_run():
    failed, attempted = doctest.testmod(sys.modules[Classifier.__module__])
    assert attempted and not failed


def test_it_works_in_a_pipeline_under_cross_validation_and_after_pickling():
    pipeline = make_pipeline(PCA(30, random_state=0), Classifier())
    assert cross_val_score(pipeline, X, Y, cv=3).mean() > 0.93
    copy = pickle.loads(pickle.dumps(pipeline.fit(X, Y)))
    assert_allclose(copy.predict_proba(X[:50]), pipeline.predict_proba(X[:50]), atol=1e-10)
    assert copy.classes_.dtype.kind == "i"


@pytest.mark.parametrize("head", [None, "ncm", "slda", "fecam", "ranpac"])
def test_it_learns_from_single_rows_and_tells_unknown_digits(head):
    model = Classifier(head=head, settings={"ranpac.width": 300})
    for row in range(3):
        assert model.partial_fit(X[[row]], Y[[row]]).predict(X[[row]]) == Y[row]
    known = Y < 5
    model.partial_fit(X[3:900][known[3:900]], Y[3:900][known[3:900]])
    novelty = model.novelty(X[900:])
    known = known[900:]
    assert model.score(X[900:][known], Y[900:][known]) > 0.85
    assert np.mean(novelty[known] > 0) < 0.2 and np.mean(novelty[~known] > 0) > 0.4
    assert np.mean(model.novelty(X[900:][known], decline=0.4) > 0) > 0.3


@HEADS
def test_probabilities_follow_the_classes_frequencies(head):
    def payments(seed):
        return pd.concat([normals(970, 0, seed=seed), normals(30, 1, seed=seed + 1).assign(y="fraud")])

    model = fitted(payments(0), head=head)
    (new, truth) = xy(payments(2))
    shares = model.predict_proba(new)
    assert np.sum(shares[:, 1] > 0.5) < 10 and shares[:, 1].mean() == pytest.approx(0.03, abs=0.015)
    assert model.evaluate(new, truth)["calibration_error"] < 0.03
    assert 200 < np.sum(model.set_params(class_weight="balanced").predict(new) == "fraud") < 500


def late_classes(seed):
    later = normals(200, 8, 12, seed=seed + 1).replace({"y": {"a": "c", "b": "d"}})
    return normals(200, 0, 4, seed=seed).assign(z=0.0), later.assign(z=np.random.default_rng(seed).uniform(0, 5e4, 200))


def outliers(seed):
    later = normals(200, 0, 4, 8, 12, seed=seed + 1)
    later.loc[:1, "z"] = 9999
    return normals(200, 0, 4, 8, 12, seed=seed), later


def rounding_noise(seed):
    return (normals(200, 0, 4, seed=seed).assign(z=np.resize([0.3, 0.3, 0.1 + 0.2], 200) if seed == 0 else 0.31),)


def late_column(absent):
    def tables(seed):
        first = normals(200, 0, 4, seed=seed)
        later = normals(200, 0, 4, seed=seed + 1)
        later = later.assign(z=later.x, x=later.z + 2)
        return ((first.drop(columns="z") if absent else first.assign(z=np.nan)), later)[seed > 0 :]

    return tables


def late_products(seed):
    def table(count, products, seed):
        numbers = np.resize(products, count)
        return normals(count, 0, seed=seed).assign(product=[f"p{n}" for n in numbers], y=numbers % 2)

    return table(200, range(4), seed), table(200, range(4, 64), seed + 1)


MONTHS = {
    "classes beyond the first range": (late_classes, 0.95),
    "two wild cells": (outliers, 0.93),
    "rounding noise": (rounding_noise, 0.96),
    "an empty column": (late_column(False), 0.94),
    "an absent column": (late_column(True), 0.94),
    "sixty new products": (late_products, 0.99),
}


@HEADS
@pytest.mark.parametrize("case", MONTHS)
def test_the_first_table_does_not_limit_the_later_ones(case, head):
    tables, least = MONTHS[case]
    new = pd.concat([table for seed in (10, 20, 30) for table in tables(seed)])
    assert fitted(*tables(0), head=head).score(*xy(new)) > least


@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_a_column_in_other_units_is_named(caplog, factor):
    logging.getLogger("cl_jax").addHandler(caplog.handler)
    model = fitted(normals(200, 0, 5))
    new = normals(50, 0, 5, seed=1)
    model.predict(new)
    assert "other units" not in caplog.text
    model.predict(new.assign(x=new.x * factor))
    assert "the column 'x' is on another scale" in caplog.text and "'z'" not in caplog.text


def test_equal_rows_are_events_but_a_repeated_table_is_skipped():
    frame = pd.concat([normals(20, 0, 3)] * 2).assign(id=range(40))
    model = fitted(frame, frame.sample(frac=1, random_state=0).iloc[:, ::-1])
    assert model.class_count_.sum() == 40
    assert fitted(frame, frame.assign(id=frame.id + 40), frame[:1], frame[:1]).class_count_.sum() == 82
    assert model.forget(*xy(frame[:5])).partial_fit(*xy(frame)).class_count_.sum() == 40


def test_copies_do_not_raise_the_cross_validated_accuracy():
    noise = pd.concat([normals(100, 0, 0).assign(**{f"c{n}": normals(100, 0, seed=n + 1).x for n in range(8)})] * 4)
    accuracy = re.search(r"cross-validation: (.*)% of the latest 400 ", fitted(noise).report().read_text())
    assert float(accuracy[1]) < 62


def test_a_mistake_changes_nothing():
    frame = normals(40, 0, 3)
    model = fitted(frame)
    before = fitted(frame).predict_proba(frame)
    for mistake, message in [
        (lambda: model.forget(*xy(pd.concat([frame[:3], normals(1, 9)]))), "example 4 was never learned"),
        (lambda: model.forget(*xy(frame[:1].assign(y="b"))), "was learned as 'a', not as 'b'"),
        (lambda: model.forget(*xy(frame.iloc[[0, 0]])), "more often than it was learned"),
        (lambda: model.rename({"a": "c", "bb": "d"}), "no class 'bb'; the nearest is 'b'"),
        (lambda: model.drop(["a", "b"]), "every class"),
        (lambda: model.edit(rename={"a": " "}, drop=["b"]), "not empty"),
        (lambda: model.learn(frame.x.to_numpy(), frame.y), "holds its own labels"),
        (lambda: model.evaluate(frame, report="page.csv"), "ends in .html"),
        (model.undo, "nothing to undo"),
        (lambda: model.partial_fit(frame[["x"]].assign(x="high"), frame.y), "among the numbers of the column 'x'"),
        (lambda: model.partial_fit(frame[["x", "z"]], ["new"] * 3), "40 examples and 3 labels"),
        (lambda: model.partial_fit(frame[["x", "z"]][:2], ["new", None]), "example 2 has no label"),
        (lambda: model.predict(frame[["x"]]), "has no column 'z'"),
        (lambda: model.merge(Classifier().fit(X[:9], Y[:9])), "do not take the same inputs"),
        (lambda: Classifier(head="lda").fit(*xy(frame)), "unknown head 'lda'"),
        (lambda: Classifier(settings={"ewc.strength": 1}).fit(*xy(frame)), "not ewc.strength"),
    ]:
        with pytest.raises(InputError, match=message):
            mistake()
    assert_allclose(model.predict_proba(frame), before, atol=1e-12)


def test_a_model_that_has_forgotten_everything_says_so_and_learns_again():
    frame = normals(10, 0, 9)
    model = fitted(frame).forget(*xy(frame)).save("model")
    with pytest.raises(InputError, match="has no class"):
        model.predict(frame)
    assert Classifier.load("model").partial_fit(*xy(frame)).score(*xy(frame)) == 1


def test_texts_are_skipped_or_moved_and_only_learned_ones_are_cached(tiny):
    tiny.write_bert()
    texts, labels = zip(*dict(tiny.write_texts("texts.csv", ["fruit", "tool"], 20)).items(), strict=True)
    model = Classifier("bert").fit(texts, labels).partial_fit([f" {texts[0]}"], labels[:1])
    assert model.class_count_.sum() == cached() == len(texts)
    model.predict(["the owl"])
    model.partial_fit(texts[1::2], ["hardware"] * (len(texts) // 2))
    assert model.classes_.tolist() == ["fruit", "hardware"] and model.predict_proba(texts[1:2])[0, 1] > 0.9
    assert model.forget(texts[:1], labels[:1]).class_count_.sum() == cached() == len(texts) - 1
    frame = pd.DataFrame({"id": 1, "body": texts})
    assert_allclose(Classifier("bert", text="body").fit(frame, labels).predict_proba(frame)[::2, 0], 1, atol=0.1)


def test_the_feature_cache_keeps_to_its_limit(monkeypatch, tiny):
    tiny.write_bert()
    monkeypatch.setenv("CL_JAX_FEATURE_CACHE_GB", "0.00005")
    Classifier("bert").fit(*zip(*tiny.write_texts("texts.csv", ["fruit", "tool"], 400), strict=True))
    assert 0 < cached() < 500 and sum(path.stat().st_size for path in cache_folder().glob("features/*")) < 70_000


def test_an_image_is_the_same_example_as_a_file_a_pillow_image_or_an_array(tiny):
    tiny.write_vit()
    data = tiny.pictures([0, 1])
    x = data["x_train"][:12]
    y = data["y_train"][:12]
    images = [Image.fromarray(own) for own in x]
    paths = [f"{row}.png" for row in range(12)]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    model = Classifier("tiny").fit(paths, y).partial_fit(images, y).partial_fit(x, y)
    assert model.class_count_.sum() == 12
    for same in (images, [*map(Path, paths)], list(x)):
        assert_allclose(model.predict_proba(same), model.predict_proba(x), atol=1e-5)
    served = cl_jax.load(model.save("model") and "model")
    assert_allclose(jax.jit(served)(x).probabilities, model.predict_proba(x), atol=0.02)
    Path("0.png").write_bytes(b"damaged")
    with pytest.raises(InputError, match=r"cannot read the image 0\.png"):
        model.partial_fit(paths[::-1], ["new"] * 12)
    assert model.forget(images[:2], y[:2]).class_count_.sum() == 10


def test_memory_stays_flat_over_many_calls():
    model = Classifier(head="slda")
    frame = normals(60, 0, 3)
    model.fit(*xy(frame[:20]))
    tracemalloc.start()
    sizes = []
    for row in range(20, 60):
        model.partial_fit(*xy(frame[row : row + 1])).predict(frame[:1])
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] - sizes[10] < 1e6
