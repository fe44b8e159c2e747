"""ONNX Runtime gives what `predict` gives."""

import csv
import io
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import linen as nn
from numpy.testing import assert_allclose
from PIL import Image
from sklearn.datasets import load_sample_image

import cl_jax
from tests.data.test_tables import tickets
from tests.helpers import ROOT, SMALL, digit_arrays
from tests.tiny_backbones import pictures, write_bert, write_texts, write_vit

pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
slow = pytest.mark.slow


@pytest.fixture
def exported(cli):
    def export(*options):
        status, _, error = cli("export", "run", "model.onnx", *options)
        assert status == 0, error
        session = onnxruntime.InferenceSession("model.onnx")
        return lambda **inputs: session.run(None, inputs)[0], session.get_modelmeta().custom_metadata_map

    return export


def assert_as_predicted(cli, path, shares, facts, tolerance=2e-3):
    rows = list(csv.DictReader(io.StringIO(cli("predict", "run", path)[1])))
    assert [row["class"] for row in rows] == [json.loads(facts["classes"])[unit] for unit in shares.argmax(1)]
    assert_allclose([float(row["confidence"]) for row in rows], shares.max(1), atol=tolerance)


def resized(images, height, width):
    return np.array([Image.fromarray(image).convert("RGB").resize((width, height)) for image in images])


@pytest.mark.parametrize(
    ("method", "backbone", "settings"),
    [
        ("slda", "tiny", {}),
        (None, "tiny", {}),
        pytest.param("fecam", "tiny", {"data.show_examples": True}, marks=slow),
        pytest.param("fecam", "tiny", {"backbone.crop": True}, marks=slow),
        pytest.param("ranpac", "tiny", {"backbone.rank": 2, "epochs": 1, "ranpac.width": 100}, marks=slow),
        pytest.param("ncm", "patches", {"backbone.size": 16}, marks=slow),
    ],
)
def test_a_backbone_and_its_head_take_any_batch_and_size(cli, exported, method, backbone, settings):
    write_vit()
    geometry = {"size": {"shortest_edge": 20}, "crop_size": 16, "do_center_crop": True}
    processor = geometry | {"resample": 3, "do_normalize": False}
    Path("tiny/preprocessor_config.json").write_text(json.dumps(processor))
    cl_jax.run(method, data=(data := pictures([0, 1, 2])), backbone=backbone, settings=settings, out="run")
    run, facts = exported()
    for count, height, width in [(1, 8, 8), (13, 50, 37), (5, 16, 21)]:
        np.save("new.npy", images := resized(data["x_test"][:count], height, width))
        assert_as_predicted(cli, "new.npy", run(images=images), facts, 0.02)


@slow
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "timm/resnet18.a1_in1k"])
def test_a_real_backbone(cli, exported, name):
    photos = [load_sample_image(file) for file in ("china.jpg", "flower.jpg")]
    x = np.array([photo[i * 30 : i * 30 + 150, i * 40 : i * 40 + 200] for i in range(8) for photo in photos])
    cl_jax.run("ncm", data={"x_train": x, "y_train": np.arange(16) % 2}, backbone=name, out="run")
    np.save("new.npy", x[:4])
    run, facts = exported()
    assert_as_predicted(cli, "new.npy", run(images=x[:4]), facts, 0.01)


@slow
@pytest.mark.parametrize("method", ["ewc_xda", "hat", "pnn", "pathnet", "packnet", "imm_mode"])
def test_a_trained_convolutional_network_with_its_task(cli, exported, method):
    data = pictures([0, 1, 2, 3])
    data |= {key: resized(data[key], 20, 20) for key in ("x_train", "x_test")}
    settings = (
        SMALL
        | {"model.widths": [8, 8, 8, 16], "epochs": 2}
        | ({"pathnet.generations": 1} if method == "pathnet" else {})
    )
    cl_jax.run(method, data=data, tasks=2, settings=settings, out="run")
    assert "give the task" in cli("export", "run", "model.onnx")[2]
    run, facts = exported("--task", 1)
    assert json.loads(facts["classes"]) == cl_jax.load("run").class_names(1)
    assert_allclose(run(images=data["x_test"]), cl_jax.load("run")(data["x_test"], 1).probabilities, atol=1e-4)


@slow
@pytest.mark.parametrize("method", ["si_cos_axda", "si_sxda"])
def test_features_with_an_inferred_task(exported, method):
    data = {key: x.reshape(len(x), -1) * 1.0 if x.ndim > 1 else x for key, x in digit_arrays(range(4)).items()}
    cl_jax.run(method, data=data, tasks=2, scenario="class", settings=SMALL, out="run")
    x = data["x_test"].astype(np.float32)
    assert_allclose(exported()[0](features=x), cl_jax.load("run")(x).probabilities, atol=1e-4)


def test_a_table(exported):
    cl_jax.run("slda", data=(frame := tickets()), label="team", scenario="domain", out="run")
    run, facts = exported()
    frame.loc[0, "channel"] = "fax"
    inputs = {
        name: frame[json.loads(facts[name])].to_numpy(kind)
        for name, kind in [("features", "f"), ("categories", object)]
    }
    assert_allclose(run(**inputs), cl_jax.load("run")(frame).probabilities, atol=1e-4)


def test_a_classifiers_file_gives_novelty_unless_told_not_to(cli):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(200, 2)), columns=["a", "b"])
    model = cl_jax.Classifier().fit(frame, frame.a.to_numpy() > 0).save("run")
    new = pd.DataFrame({"a": [0.1, -0.5, 40.0], "b": [0.2, 0.3, -90.0]})
    session = onnxruntime.InferenceSession(model.export("model.onnx"))
    (novelty,) = session.run(["novelty"], {"features": new.to_numpy("f")})
    assert_allclose(novelty, model.novelty(new), atol=1e-3)
    assert (novelty > 0).tolist() == [False, False, True]

    assert cli("export", "run", "plain.onnx", "--no-novelty")[0] == 0
    assert [output.name for output in onnxruntime.InferenceSession("plain.onnx").get_outputs()] == ["probabilities"]


@slow
@pytest.mark.parametrize("head", ["ridge", "ncm", "slda", "fecam"])
def test_the_novelty_of_pictures_is_the_classifiers(head):
    write_vit()
    data = pictures([0, 1, 2])
    model = cl_jax.Classifier("tiny", head=head).fit(data["x_train"], data["y_train"])
    images = resized(data["x_test"], 16, 16)
    (novelty,) = onnxruntime.InferenceSession(model.export("model.onnx")).run(["novelty"], {"images": images})
    assert_allclose(novelty, model.novelty(images), rtol=0.02, atol=0.02)


@slow
def test_the_novelty_of_an_experiment_is_its_predictors(cli):
    data = {key: x.reshape(len(x), -1) * 1.0 if x.ndim > 1 else x for key, x in digit_arrays(range(4)).items()}
    cl_jax.run("ewc", data=data, tasks=2, settings=SMALL, out="run")
    assert "novelty [N]" in cli("export", "run", "model.onnx", "--task", 1)[1]
    x = data["x_test"].astype(np.float32)
    (novelty,) = onnxruntime.InferenceSession("model.onnx").run(["novelty"], {"features": x})
    assert_allclose(novelty, cl_jax.load("run").novelty(x, 1), atol=1e-3)


def test_a_table_takes_raw_categories_and_unix_times(exported):
    random = np.random.default_rng(0)
    kinds = ["iPhone", "Straße", "ÉCOLE x", " spaced", ""]
    frame = pd.DataFrame({"time": 1.7e9 + random.uniform(0, 200, 200), "kind": random.choice(kinds, 200)})
    frame["team"] = frame.kind.str.len() + 10 * (frame.time > 1.7e9 + 100)
    cl_jax.run("slda", data=frame, label="team", scenario="domain", out="run")
    frame.loc[:5, "kind"] = ["IPHONE", "iphonE", "STRASSE", "école X", "spaced", "N/A"]
    shares = exported()[0](features=frame[["time"]].to_numpy(), categories=frame[["kind"]].to_numpy(object))
    assert_allclose(shares, cl_jax.load("run")(frame).probabilities, atol=1e-3)
    assert len(set(shares.argmax(1))) == 6


@slow
def test_the_documented_example_classifies_texts_with_the_tokeniser_in_the_file(cli, exported):
    write_bert()
    texts = [text for text, _ in write_texts("texts.csv", ["fruit", "tool"], 20)]
    cl_jax.run(data="texts.csv", label="team", text="body", backbone="bert", out="run")
    _, facts = exported()
    example = (ROOT / "docs" / "export.md").read_text().split("## Texts")[1].split("```")[1]
    names = {}
    exec(example.removeprefix("python"), names)
    assert_as_predicted(cli, "texts.csv", names["classify"](texts), facts)


class Own(nn.Module):
    sorts: bool = False

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.gelu(nn.BatchNorm(use_running_average=not train)(nn.remat(nn.Conv)(4, (3, 3))(x)))
        x = nn.avg_pool(nn.max_pool(x, (2, 2), (2, 2)), (2, 2))
        return jnp.sort(x) if self.sorts else nn.LayerNorm()(x)


@slow
def test_your_own_model_is_written_or_refused_by_the_operation_that_is_missing(cli, exported):
    data = pictures([0, 1])
    name = "tests.export.test_onnx:Own"
    cl_jax.run("sgd", data=data, model=name, epochs=1, reference="none", out="run")
    shares = exported("--model", name)[0](images=data["x_test"][..., None])
    assert_allclose(shares, cl_jax.load("run", model=name)(data["x_test"]).probabilities, atol=1e-4)
    cl_jax.run("sgd", data=data, model=name, epochs=1, reference="none", settings={"own.sorts": True}, out="other")
    assert "uses JAX's sort" in cli("export", "other", "other.onnx", "--model", name)[2]
    assert "must end in .onnx" in cli("export", "run", "model.pt")[2] and not list(Path().glob("other.*"))
