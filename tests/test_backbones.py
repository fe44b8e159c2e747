"""Learning from a frozen network's features. A tiny ViT with random weights stands in for the real ones."""

import csv
import io
import json
import shutil
import sqlite3
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from scipy.special import erf, softmax
from sklearn.datasets import load_sample_image

import cl_jax
from cl_jax.backbones.backbone import Backbone, load_backbone
from cl_jax.files import cache_folder
from tests.helpers import digit_arrays, results_in

safetensors = pytest.importorskip("safetensors.numpy")
WIDTH = 48
CONFIG = {
    "model_type": "vit",
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-6,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}


@pytest.fixture(autouse=True)
def weights(own_folder):
    square = dict.fromkeys(["attention.attention.query", "attention.attention.key", "attention.attention.value"], WIDTH)
    square |= dict.fromkeys(["attention.output.dense", "intermediate.dense", "output.dense"], WIDTH)
    shapes = {f"encoder.layer.0.{name}.weight": (WIDTH, WIDTH) for name in square}
    shapes |= {"embeddings.cls_token": (1, 1, WIDTH), "embeddings.position_embeddings": (1, 5, WIDTH)}
    shapes |= {"embeddings.patch_embeddings.projection.weight": (WIDTH, 3, 8, 8)}
    drawn = {name: np.random.default_rng(i).normal(0, 0.15, shape) for i, (name, shape) in enumerate(shapes.items())}
    drawn["embeddings.patch_embeddings.projection.bias"] = np.zeros(WIDTH)
    for norm in ("layernorm", "encoder.layer.0.layernorm_before", "encoder.layer.0.layernorm_after"):
        drawn |= {f"{norm}.weight": np.ones(WIDTH), f"{norm}.bias": np.zeros(WIDTH)}
    Path("tiny").mkdir()
    safetensors.save_file({f"vit.{name}": w.astype(np.float32) for name, w in drawn.items()}, "tiny/model.safetensors")
    Path("tiny/config.json").write_text(json.dumps(CONFIG))
    Path("tiny/preprocessor_config.json").write_text(
        json.dumps({"size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3})
    )
    return drawn


def pictures(classes):
    arrays = digit_arrays(classes, 240)
    return arrays | {key: arrays[key] * np.uint8(15) for key in ("x_train", "x_test")}


def write_folder(name, classes):
    arrays = pictures(classes)
    for split in ("train", "test"):
        for number, (image, label) in enumerate(zip(arrays[f"x_{split}"], arrays[f"y_{split}"], strict=True)):
            Path(name, split, str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).resize((20 + number % 3, 20)).save(f"{name}/{split}/{label}/{number}.png")


@pytest.fixture
def computed(monkeypatch):
    """The size of each batch that reaches the network."""
    sizes, features = [], Backbone.features

    def counted(backbone, images):
        sizes.extend([len(images)] * isinstance(images, np.ndarray))
        return features(backbone, images)

    monkeypatch.setattr(Backbone, "features", counted)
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
    assert_allclose(load_backbone("tiny", False).features(image[None])[0], norm(x)[0], atol=1e-4)


def test_classes_are_added_month_by_month_and_predicted_with_no_task(cli, computed):
    write_folder("jan", [0, 1, 2])
    write_folder("feb", [3, 4])
    job = ["--backbone", "tiny", "--out", "run", "--data", "jan"]
    assert cli(*job)[0] == 0 and sum(computed) == 184 + 64
    shutil.copytree("jan/test", "new")
    shutil.rmtree("jan")
    assert cli(*job, "feb")[0] == 0
    results, before = results_in("run"), sum(computed)
    assert (results["method"], results["config"]["scenario"]) == ("slda", "class")
    rows = list(csv.DictReader(io.StringIO(cli("predict", "run", "new")[1])))
    right = np.mean([row["class"] == Path(row["file"]).parent.name for row in rows])
    assert right == results["runs"][0]["accuracy"][1][0] > 0.8 and sum(computed) == before

    with sqlite3.connect(next(cache_folder().glob("features/*"))) as cache:
        cache.execute("UPDATE features SET value = zeroblob(length(value))")
    assert list(csv.DictReader(io.StringIO(cli("predict", "run", "new")[1]))) == rows and sum(computed) > before

    Path("tiny/config.json").write_text(json.dumps(CONFIG | {"num_attention_heads": 4}))
    assert "differ from those that the run began with" in cli("predict", "run", "new")[2]


@pytest.mark.slow
def test_a_trained_method_learns_from_arrays_and_the_loaded_run_takes_any_size_and_range():
    data = pictures([0, 1, 2, 3])
    results = cl_jax.run("er", data=data, backbone="tiny", tasks=2, epochs=10, out="run")
    predict, x = cl_jax.load("run"), data["x_test"]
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
        (lambda: None, {"backbone": "nowhere"}, "neither a folder nor"),
        (lambda: None, {"data": {"x_train": np.eye(9), "y_train": np.arange(9) % 2}}, "a backbone takes images"),
        (lambda: None, {"data": None}, "needs pictures"),
    ],
)
def test_what_cannot_work_is_refused(spoil, options, message):
    spoil()
    with pytest.raises(cl_jax.InputError, match=message):
        cl_jax.run("slda", **{"backbone": "tiny", "data": pictures([0, 1]), "out": "run"} | options)
    assert not Path("run").exists()


def test_with_no_network_the_message_says_what_to_fetch_and_where_to_put_it(monkeypatch):
    def offline(*arguments, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(cl_jax.InputError, match=r"model\.safetensors .* into a folder maker/tiny here"):
        load_backbone("maker/tiny", False)
    shutil.copytree("tiny", "maker/tiny")
    assert load_backbone("maker/tiny", False).checksum == load_backbone("tiny", False).checksum


# The largest features of the publishers' own code, as `experiments/publishers.py` prints them.
PUBLISHED = {
    "facebook/dinov2-small": {61: 6.597, 170: 6.618, 29: 6.734, 88: 7.255},
    "google/vit-base-patch16-224": {37: 2.383, 576: 2.613, 553: 2.76, 668: 2.87},
    "microsoft/resnet-50": {946: 1.421, 1513: 1.628, 678: 1.706, 738: 2.742},
    "timm/resnet18.a1_in1k": {369: 1.265, 466: 1.537, 248: 1.607, 231: 1.847},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_each_real_family_gives_its_publishers_features(name):
    backbone = load_backbone(name, crop=True)
    features = np.asarray(backbone.features(backbone.preprocessing.fitted(load_sample_image("china.jpg"))[None]))[0]
    assert_allclose(features[list(PUBLISHED[name])], list(PUBLISHED[name].values()), atol=0.02)
    assert len(backbone.revision) == 40
