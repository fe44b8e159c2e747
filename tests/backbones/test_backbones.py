"""Learning from a frozen network's features. A tiny ViT with random weights stands in for the real ones."""

import csv
import io
import json
import os
import shutil
import sqlite3
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from scipy.special import erf, softmax

import cl_jax
from tests.helpers import flat, learned_by, results_in
from tests.tiny_backbones import (
    CONFIG,
    WIDTH,
    backbone_of,
    pictures,
    write_bert,
    write_folder,
    write_texts,
    write_vit,
)


@pytest.fixture(autouse=True)
def weights(own_folder):
    return write_vit()


@pytest.fixture
def computed(monkeypatch):
    """The size of each batch that reaches the network."""
    sizes = []
    kind = type(backbone_of("tiny"))
    features = kind.features

    def counted(backbone, images):
        sizes.extend([len(images)] * isinstance(images, np.ndarray))
        return features(backbone, images)

    monkeypatch.setattr(kind, "features", counted)
    return sizes


def test_the_transformer_matches_a_calculation_by_hand(weights):
    def norm(x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)

    def dense(name, x):
        return x @ weights[f"encoder.layer.0.{name}.weight"].T

    image = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    patches = [(image[i : i + 8, j : j + 8] / 127.5 - 1).transpose(2, 0, 1).ravel() for i in (0, 8) for j in (0, 8)]
    tokens = patches @ weights["embeddings.patch_embeddings.projection.weight"].reshape(WIDTH, -1).T
    x = np.vstack([weights["embeddings.cls_token"][0], tokens]) + weights["embeddings.position_embeddings"][0]
    q, k, v = (np.split(dense(f"attention.attention.{name}", norm(x)), 2, 1) for name in ("query", "key", "value"))
    x += dense("attention.output.dense", np.hstack([softmax(q[h] @ k[h].T / 24**0.5, 1) @ v[h] for h in (0, 1)]))
    z = dense("intermediate.dense", norm(x))
    x += dense("output.dense", z * (1 + erf(z / 2**0.5)) / 2)
    assert_allclose(backbone_of("tiny").features(image[None])[0], norm(x)[0], atol=1e-4)


@pytest.mark.slow
def test_patch_filters_come_from_the_first_task_and_stay_with_the_run(cli):
    first = pictures([0, 1])
    later = pictures([2, 3])
    options = {"backbone": "patches", "settings": {"backbone.size": 16, "data.show_examples": True}}
    cl_jax.run("ncm", data=first, out="run", **options)
    results = cl_jax.run("ncm", data=[None, later], out="run", **options)
    joined = {key: np.concatenate([first[key], later[key]]) for key in first}
    split = cl_jax.run("ncm", data=joined, tasks=2, class_order="natural", out="split", **options)
    assert split["preprocessing"]["backbone"] == results["preprocessing"]["backbone"]
    predict = cl_jax.load("run")
    named = np.array(predict.class_names(), int)[predict(later["x_test"]).probabilities.argmax(1)]
    assert np.mean(named == later["y_test"]) == pytest.approx(results["runs"][0]["accuracy"][1][1], abs=0.02)
    assert results["runs"][0]["average_accuracy"] > 0.85

    Path("run/kept/patches.npz").unlink()
    with pytest.raises(cl_jax.InputError, match=r"patches\.npz is missing or damaged"):
        cl_jax.load("run")
    cl_jax.run("ncm", data=[first, None], out="run", **options)
    assert cl_jax.load("run").class_names() == predict.class_names()


@pytest.mark.slow
def test_texts_are_learned_month_by_month(cli):
    write_bert()
    write_texts("jan.csv", ["fruit", "tool"])
    rows = write_texts("feb.csv", ["bird"])
    assert cli("--backbone", "bert", "--data", "jan.csv", "--label", "team", "--text", "body", "--out", "run")[0] == 0
    declined = list(csv.DictReader(io.StringIO(cli("predict", "run", "feb.csv", "--unknown")[1])))
    assert np.mean([row["class"] == "" for row in declined]) > 0.9
    Path("jan.csv").unlink()
    assert cli("learn", "run", "feb.csv")[0] == 0
    predict = cl_jax.load("run")
    assert (
        np.mean(predict([text for text, _ in rows]).probabilities.argmax(1) == predict.class_names().index("bird"))
        > 0.95
    )
    assert "reads texts" in cli("--backbone", "bert", "--benchmark", "split_digits")[2]


@pytest.mark.parametrize("method", ["ewc", "slda", "imm_mode"])
@pytest.mark.slow
def test_only_the_adapters_train_and_a_closed_form_freezes_them_after_the_first_task(method, weights):
    data = [pictures([0, 1]), pictures([2, 3])]
    settings = {"backbone.rank": 2, "train.learning_rate": 0.01}
    bodies = []
    options = {"backbone": "tiny", "scenario": "task", "epochs": 5, "settings": settings, "out": "run"}
    for count in (1, 2):
        results = cl_jax.run(method, data=data[:count], **options)
        learner = learned_by(predict := cl_jax.load("run"))
        body = learner.shared["body"]
        bodies.append(body["below"].params if method == "slda" else body)
    assert sorted(name.split(".", 5)[5] for name in bodies[0]) == ["query.down", "query.up", "value.down", "value.up"]
    assert all(np.abs(adapter).max() > 0 for adapter in bodies[0].values())
    assert np.array_equal(flat(bodies[0]), flat(bodies[1])) == (method == "slda")
    assert all(np.array_equal(learner.stats[name], w.astype(np.float32)) for name, w in weights.items())
    named = np.array(predict.class_names(1), int)[predict(data[1]["x_test"], 1).probabilities.argmax(1)]
    assert np.mean(named == data[1]["y_test"]) == pytest.approx(results["runs"][0]["accuracy"][1][1], abs=0.04)
    assert results["runs"][0]["average_accuracy"] > 0.8 and not list(
        Path(os.environ["CL_JAX_CACHE"]).glob("features/*")
    )


def test_classes_are_added_month_by_month_and_predicted_with_no_task(cli, computed):
    write_folder("jan", [0, 1, 2])
    write_folder("feb", [3, 4])
    job = ["--backbone", "tiny", "--out", "run", "--set", "data.show_examples=true", "--data", "jan"]
    assert cli(*job)[0] == 0 and sum(computed) == 184 + 64
    shutil.copytree("jan/test", "new")
    shutil.rmtree("jan")
    assert cli(*job, "feb")[0] == 0
    results = results_in("run")
    before = sum(computed)
    assert (results["method"], results["config"]["scenario"]) == ("fecam", "class")
    rows = list(csv.DictReader(io.StringIO(cli("predict", "run", "new")[1])))
    right = np.mean([row["class"] == Path(row["file"]).parent.name for row in rows])
    assert right == results["runs"][0]["accuracy"][1][0] > 0.8 and sum(computed) == before

    cli("report", "run")
    assert all("png" in mistake for mistake in results["mistakes"]) and {m["task"] for m in results["mistakes"]} >= {0}
    assert results["mistakes"][0]["png"] in Path("run/report.html").read_text()

    with sqlite3.connect(next(Path(os.environ["CL_JAX_CACHE"]).glob("features/*"))) as cache:
        cache.execute("UPDATE features SET value = zeroblob(length(value))")
    assert list(csv.DictReader(io.StringIO(cli("predict", "run", "new")[1]))) == rows and sum(computed) > before

    Path("tiny/config.json").write_text(json.dumps(CONFIG | {"num_attention_heads": 4}))
    assert "differ from those that the run began with" in cli("predict", "run", "new")[2]


def test_the_main_command_with_a_backbone_leaves_a_classifier_that_takes_every_command(cli, computed):
    write_folder("jan", [0, 1, 2])
    write_folder("feb", [3, 4])
    assert cli("--backbone", "tiny", "--out", "run", "--data", "jan")[0] == 0 and sum(computed) == 184 + 64
    assert results_in("run")["method"] == "ridge" and results_in("run")["runs"][0]["average_accuracy"] > 0.8
    assert "accuracy on its test split" in cli("learn", "run", "feb")[1]
    assert json.loads(cli("evaluate", "run", "jan", "--json", "--report")[1])["accuracy"] > 0.8
    assert cli("forget", "run", "jan")[0] == 0
    assert {row["class"] for row in csv.DictReader(io.StringIO(cli("predict", "run", "jan")[1]))} <= {"3", "4"}


@pytest.mark.slow
def test_a_trained_method_learns_from_arrays_and_the_loaded_run_takes_any_size_and_range():
    data = pictures([0, 1, 2, 3])
    results = cl_jax.run("er", data=data, backbone="tiny", tasks=2, epochs=10, out="run")
    predict = cl_jax.load("run")
    x = data["x_test"]
    assert results["runs"][0]["average_accuracy"] > 0.75
    for form in (x, x / 255, np.stack([x] * 3, 1), np.array([Image.fromarray(one).resize((24, 30)) for one in x])):
        named = np.array(predict.class_names())[jax.jit(predict)(form).probabilities.argmax(1)]
        assert np.mean(named.astype(int) == data["y_test"]) == pytest.approx(
            results["runs"][0]["average_accuracy"], abs=0.07
        )


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda: Path("tiny/config.json").write_text('{"model_type": "swin"}'), {}, "architecture is 'swin'"),
        (lambda: Path("tiny/model.safetensors").rename("tiny/pytorch_model.bin"), {}, "no .safetensors file"),
        (lambda: Path("tiny/model.safetensors").write_bytes(b"half"), {}, "damaged or incomplete"),
        (lambda: None, {"backbone": "./nowhere"}, "neither a folder nor"),
        (lambda: None, {"data": {"x_train": np.eye(9), "y_train": np.arange(9) % 2}}, "a backbone takes images"),
        (lambda: None, {"data": None}, "needs pictures"),
    ],
)
def test_what_cannot_work_is_refused(spoil, options, message):
    spoil()
    with pytest.raises(cl_jax.InputError, match=message):
        cl_jax.run("slda", **{"backbone": "tiny", "data": pictures([0, 1]), "out": "run"} | options)
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_backbone_whose_features_are_too_wide_for_fecam_gets_slda():
    def chosen(backbone, **settings):
        settings["data.show_examples"] = True
        return cl_jax.run(data=pictures([0, 1]), backbone=backbone, out=f"run-{backbone}", settings=settings)["method"]

    assert (chosen("tiny"), chosen("patches", **{"backbone.size": 16})) == ("fecam", "slda")
