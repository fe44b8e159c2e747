"""Labels, columns, texts and images are taken as users give them, and nothing of them is dropped without a word."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sklearn.model_selection import cross_val_score

import cl_jax
from cl_jax import Classifier, InputError
from tests.classifier.helpers import done, normals, predicted, saved, xy

X = np.array([[0.0, 1.0], [0.1, 1.0], [0.2, 1.0], [1.0, 0.0], [1.0, 0.1], [1.0, 0.2]])
# Only the subject tells fruit from tools, and only the body tells birds from either.
TICKETS = pd.DataFrame(
    [
        (f"{subject} {'the ' * repeats}".strip(), body, team)
        for subject, body, team in [("apple", "the", "fruit"), ("saw", "the", "tool"), ("apple", "owl", "bird")]
        for repeats in range(4)
    ],
    columns=["subject", "body", "team"],
)
BOTH = ["--label", "team", "--text", "subject", "--text", "body", "--backbone", "bert"]


@pytest.mark.parametrize("merge", [True, False])
@pytest.mark.parametrize("names", [(" <=50K", " >50K"), ("1.0", "2.0"), ("cafe\u0301", "tea\t"), (1.0, 2.0)])
def test_labels_come_back_as_they_were_first_given(names, merge):
    y = np.repeat(names, 3)
    model = Classifier(settings={"data.merge_names": merge}).fit(X, y)
    assert model.predict(X).tolist() == y.tolist()
    assert cross_val_score(model, X, y, cv=3, scoring="accuracy").tolist() == [1, 1, 1]

    model.partial_fit(X[:1] * 2, y[:1]).forget(X[1:2], y[1:2]).save("model")
    assert Classifier.load("model").classes_.tolist() == sorted(names)


def test_another_spelling_is_the_same_class_also_to_score(cli):
    model = Classifier().fit(X, np.repeat([" <=50K", " >50K"], 3))
    later = np.repeat(["<=50K.", ">50K."], 3)
    assert model.partial_fit(X * 2, later).classes_.tolist() == [" <=50K", " >50K"]
    assert model.score(X, later) == 1
    assert model.score(X, ["unheard of", *later[1:]], sample_weight=[5, 1, 1, 1, 1, 1]) == 0.5
    model.save("model")
    done(cli, "edit", "model", "--rename", "<=50K=1.0")
    assert Classifier.load("model").classes_.tolist() == [" >50K", "1.0"]


def test_a_data_frame_gives_feature_names():
    frame = normals(20, 0, 4).rename(columns={"x": "unit  price "})
    model = Classifier().fit(*xy(frame))
    assert model.feature_names_in_.dtype == object
    assert model.feature_names_in_.tolist() == ["unit  price ", "z"] and model.n_features_in_ == 2
    model.save("model")
    assert Classifier.load("model").feature_names_in_.tolist() == ["unit price", "z"]
    for unnamed in (X, pd.DataFrame(X)):
        assert not hasattr(model.fit(unnamed, [0, 0, 0, 1, 1, 1]), "feature_names_in_")
    assert not hasattr(Classifier(), "feature_names_in_")


def test_several_columns_of_texts_are_all_read(cli, tiny):
    tiny.write_bert()
    done(cli, "learn", "model", saved(TICKETS, "tickets.csv"), *BOTH)
    assert [row["class"] for row in predicted(cli, "model", "tickets.csv")] == TICKETS.team.tolist()

    joined = Classifier("bert").fit((TICKETS.subject + " " + TICKETS.body).tolist(), TICKETS.team)
    in_python = Classifier("bert", text=["subject", "body"]).fit(TICKETS, TICKETS.team).save("python")
    for model in (in_python, Classifier.load("python"), Classifier.load("model")):
        assert_allclose(model.predict_proba(TICKETS[:1]), joined.predict_proba(["apple the"]), atol=1e-5)

    renamed = [saved(TICKETS.set_axis(["a", "b", "team"], axis=1), "renamed.csv"), "--text", "a", "--text", "b"]
    assert [row["class"] for row in predicted(cli, "model", *renamed)] == TICKETS.team.tolist()
    assert json.loads(done(cli, "evaluate", "model", *renamed, "--json"))["accuracy"] == 1
    assert "Forgot 12" in done(cli, "forget", "model", *renamed)


@pytest.mark.slow
def test_an_experiment_reads_several_columns_and_counts_the_texts_that_are_cut(cli, tiny):
    tiny.write_bert()
    long = TICKETS[:1].assign(body="the " * 30)
    tickets = pd.concat([*(TICKETS.assign(body=TICKETS.body + " the" * count) for count in range(5)), long])
    job = ["--data", saved(tickets, "tickets.csv"), *BOTH, "--method", "ncm", "--seeds", 0, 1, "--out", "run"]
    status, _, progress = cli(*job)
    assert status == 0 and "1 of 61 text(s) are cut" in progress
    assert cli("--config", "run/settings.toml", "--out", "run")[0] == 0

    shares = cl_jax.load("run")(TICKETS).probabilities
    assert_allclose(shares, cl_jax.load("run")((TICKETS.subject + " " + TICKETS.body).tolist()).probabilities)
    renamed = saved(long.set_axis(["a", "b", "team"], axis=1), "renamed.csv")
    status, _, notes = cli("predict", "run", renamed, "--text", "a", "--text", "b")
    assert status == 0 and "1 of 1 text(s) are cut" in notes


def test_the_output_counts_the_texts_that_are_cut(cli, tiny):
    """The backbone takes 24 tokens, of which two are special."""
    tiny.write_bert()
    bodies = ["the " * words + last for words, last in [(1, "fig"), (21, "axe"), (22, "fig"), (300, "axe")]]
    source = saved(pd.DataFrame({"body": bodies, "team": ["fruit", "tool"] * 2}), "texts.csv")
    reading = ["--label", "team", "--text", "body", "--backbone", "bert"]
    for command in (["learn", "model", source, *reading], ["predict", "model", source], ["evaluate", "model", source]):
        assert "2 of 4 text(s) are cut, and only their first 24 tokens" in cli(*command)[2]
    assert (
        "cut"
        not in cli("learn", "longer", saved(pd.read_csv(source)[:3], "3.csv"), *reading, "--set", "backbone.size=32")[2]
    )


def test_an_image_may_be_bytes_or_an_open_file(tiny):
    tiny.write_vit()
    pixels = np.random.default_rng(0).integers(0, 256, (4, 20, 20, 3), np.uint8)
    buffers = [io.BytesIO() for _ in pixels]
    for image, buffer in zip(pixels, buffers, strict=True):
        Image.fromarray(image).save(buffer, "PNG")
    contents = [buffer.getvalue() for buffer in buffers]

    model = Classifier("tiny").fit(contents, ["a", "b", "a", "b"])
    expected = model.predict_proba([Image.fromarray(image) for image in pixels])
    for given in (contents, buffers, buffers, pd.Series(contents), [*map(bytearray, contents)]):
        assert_array_equal(model.predict_proba(given), expected)
    for alone in (contents[0], buffers[0]):
        assert_allclose(model.predict_proba(alone), expected[:1], atol=1e-5)
    model.save("model")
    assert_allclose(cl_jax.load("model")(contents).probabilities, expected, atol=1e-3)
    assert model.forget(buffers[::2], ["a", "a"]).classes_.tolist() == ["b"]

    for wrong, message in [
        (b"no picture", "image of 10 bytes"),
        (None, "type NoneType"),
        ({"bytes": b""}, "type dict"),
    ]:
        with pytest.raises(InputError, match=message):
            model.predict([contents[0], wrong])
