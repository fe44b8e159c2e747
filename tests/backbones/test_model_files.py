"""Which of a pretrained model's files are read, from a folder or from a hub, and how a stored run recognises them."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_sample_image

import cl_jax
from experiments.publishers import IMAGE_MODELS, TEXT_MODELS, TEXTS
from tests.helpers import ROOT
from tests.tiny_backbones import (
    backbone_of,
    edit,
    features_of,
    first_checksum,
    fit_classifier,
    forget_loaded_backbones,
    safetensors,
    split_weights,
    stored_classifier,
    write_bert,
    write_texts,
    write_vit,
)
from tests.tiny_hub import REVISION, serving

huggingface_hub = pytest.importorskip("huggingface_hub")
TEXT_FILES = ("tokenizer.json", "modules.json", "1_Pooling/config.json", "sentence_bert_config.json")
SNAPSHOT = Path("cache/models--maker--bert/snapshots", REVISION)


@pytest.fixture
def go_offline(monkeypatch):
    """Point the hub's client at a loopback server and an empty cache, and return a function that cuts it off."""

    def cut_off():
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        forget_loaded_backbones()

    forget_loaded_backbones()
    with serving("served") as address:
        constants = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(Path("cache").absolute()),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        yield cut_off


def publish(name="maker/bert"):
    shutil.copytree("bert", Path("served", name))


@pytest.mark.parametrize("sharded", [False, True])
def test_a_stray_weight_file_is_ignored(sharded):
    weights = write_bert()
    expected = features_of("bert", "owl")
    if sharded:
        split_weights("bert")
    folder = stored_classifier("bert")
    safetensors.save_file({name: 2 * w for name, w in weights.items()}, "bert/older.safetensors")
    assert_array_equal(features_of("bert", "owl"), expected)
    assert cl_jax.load(folder).backbone.checksum == backbone_of("bert").checksum


def test_weight_files_with_other_names_are_read_unless_they_overlap():
    write_bert()
    expected = features_of("bert", "owl")
    Path("bert/model.safetensors").rename("bert/mine.safetensors")
    assert_array_equal(features_of("bert", "owl"), expected)
    shutil.copy("bert/mine.safetensors", "bert/yours.safetensors")
    with pytest.raises(cl_jax.InputError, match="twice"):
        fit_classifier("bert")
    edit("bert/config.json", transformers_weights="yours.safetensors")
    assert_array_equal(features_of("bert", "owl"), expected)


def test_a_missing_shard_is_named():
    write_bert()
    split_weights("bert")
    Path("bert/model-00002-of-00002.safetensors").unlink()
    with pytest.raises(cl_jax.InputError, match="lacks the file model-00002"):
        fit_classifier("bert")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_weights_are_computed_in_float32(dtype):
    halves = {name: w.astype(dtype) for name, w in write_bert().items()}
    safetensors.save_file({name: w.astype(np.float32) for name, w in halves.items()}, "bert/model.safetensors")
    expected = features_of("bert", "owl")
    safetensors.save_file(halves | {"embeddings.position_ids": np.arange(40)}, "bert/model.safetensors")
    assert_array_equal(features_of("bert", "owl"), expected)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.float8_e4m3fn])
def test_8_bit_weights_are_refused(dtype):
    weights = write_bert()
    name = "encoder.layer.0.output.dense.weight"
    safetensors.save_file(weights | {name: np.abs(100 * weights[name]).astype(dtype)}, "bert/model.safetensors")
    with pytest.raises(cl_jax.InputError, match=f"{name} as .*8.* quantized"):
        fit_classifier("bert")


@pytest.mark.parametrize("file", ["config.json", *TEXT_FILES, "tokenizer_config.json"])
@pytest.mark.parametrize("content", ["{", "[1]"])
def test_a_damaged_json_file_is_one_error(file, content):
    write_bert()
    Path("bert", file).write_text(content)
    with pytest.raises(cl_jax.InputError, match="damaged"):
        fit_classifier("bert")


@pytest.mark.parametrize(
    ("published", "name"), [("maker/bert", "maker/bert"), ("lone", "lone"), ("sentence-transformers/own", "own")]
)
def test_a_sharded_model_loads_from_the_hub_and_then_without_a_network(published, name, go_offline):
    write_bert()
    expected = features_of("bert", "owl")
    split_weights("bert")
    publish(published)
    assert_array_equal(features_of(name, "owl"), expected)
    go_offline()
    assert_array_equal(features_of(name, "owl"), expected)
    backbone = backbone_of(name)
    assert (backbone.revision, backbone.checksum) == (REVISION, backbone_of("bert").checksum)


@pytest.mark.parametrize("file", [*TEXT_FILES, "tokenizer_config.json", "config_sentence_transformers.json"])
@pytest.mark.parametrize("listed", [True, False])
def test_a_file_that_cannot_be_reached_is_not_taken_as_absent(file, listed, go_offline):
    write_bert()
    edit("bert/tokenizer_config.json", do_lower_case=False)
    edit("bert/config_sentence_transformers.json", truncate_dim=4)
    publish()
    for published in Path("bert").rglob("*.*"):
        huggingface_hub.hf_hub_download("maker/bert", published.relative_to("bert").as_posix())
    if listed:
        huggingface_hub.snapshot_download("maker/bert")
    go_offline()
    folder = stored_classifier("maker/bert")
    (SNAPSHOT / file).unlink()
    forget_loaded_backbones()
    with pytest.raises(cl_jax.InputError, match=f"fetched now .*{file}"):
        fit_classifier("maker/bert")
    with pytest.raises(cl_jax.InputError, match=f"fetched now .*{file}"):
        cl_jax.load(folder)(["owl"])


def test_with_no_network_the_message_says_what_to_fetch_and_where_to_put_it(go_offline):
    write_bert()
    go_offline()
    with pytest.raises(cl_jax.InputError, match=r"model\.safetensors .* into a folder maker/bert here"):
        fit_classifier("maker/bert")
    shutil.copytree("bert", "maker/bert")
    assert backbone_of("maker/bert").checksum == backbone_of("bert").checksum


def test_an_id_that_the_hub_does_not_know_is_refused(go_offline):
    with pytest.raises(cl_jax.InputError, match="nowhere is neither a folder nor"):
        fit_classifier("nowhere")


def test_the_checksum_covers_every_file_that_decides_the_features():
    write_bert()
    fit_classifier("bert").save("model")
    edit("bert/tokenizer_config.json", strip_accents=False)
    with pytest.raises(cl_jax.InputError, match="differ from those that the run began with"):
        cl_jax.Classifier.load("model").predict(["owl"])


@pytest.mark.parametrize(
    ("name", "expected"), [("bert", "683f52c5151b7f0f3306396f"), ("tiny", "24f23e3f9149a8a782d2bdfe")]
)
def test_features_are_cached_in_the_file_where_stored_classifiers_look(name, expected, monkeypatch):
    monkeypatch.setenv("CL_JAX_CACHE", "cache")
    weights = write_bert() if name == "bert" else write_vit()
    exact = {key: np.resize(np.arange(-3, 4, dtype=np.float32) / 8, weight.shape) for key, weight in weights.items()}
    safetensors.save_file(exact, f"{name}/model.safetensors")
    fit_classifier(name)
    assert [path.stem for path in Path("cache/features").iterdir()] == [expected]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_wait_for_features_shows_a_bar_only_on_a_terminal(is_terminal, monkeypatch, capsys):
    write_bert()
    monkeypatch.setattr("cl_jax.runtime.progress_bar.SECONDS_BEFORE_SHOWN", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("CL_JAX_CACHE", "cache")
    fit_classifier("bert")
    assert ("4/4" in capsys.readouterr().err) == is_terminal


def test_a_run_of_the_first_version_opens_offline_with_the_files_that_it_fetched(go_offline, monkeypatch):
    write_bert()
    edit("bert/tokenizer_config.json", do_lower_case=True)
    publish()
    texts = [text for text, _ in write_texts("texts.csv", ["fruit", "tool"], 20)]
    with monkeypatch.context() as patch:
        patch.setattr("cl_jax.pretrained.backbone.checksum_of", lambda *_: first_checksum("bert", TEXT_FILES))
        cl_jax.run("ncm", data="texts.csv", label="team", text="body", backbone="maker/bert", out="run")
        expected = cl_jax.load("run")(texts).probabilities
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("first").absolute()))
    monkeypatch.setenv("CL_JAX_CACHE", "empty")
    for file in ("config.json", "model.safetensors", *TEXT_FILES):
        huggingface_hub.hf_hub_download("maker/bert", file)
    go_offline()
    assert_allclose(cl_jax.load("run")(texts).probabilities, expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*IMAGE_MODELS, *TEXT_MODELS])
def test_each_real_model_gives_its_publishers_features(name):
    published = json.loads((ROOT / "experiments/results/publishers.json").read_text())["cells"][name]
    largest = {int(index): value for index, value in published["their largest features"].items()}
    features = features_of(name, TEXTS["short"] if name in TEXT_MODELS else load_sample_image("china.jpg"))
    assert_allclose(features[[*largest]], [*largest.values()], rtol=0.01)


@pytest.mark.parametrize(("status", "cause"), [(403, "access is denied"), (401, "gated or private")])
def test_a_refusal_by_the_hub_is_not_blamed_on_the_connection(cli, go_offline, status, cause):
    write_texts("texts.csv", ["fruit", "tool"], 2)
    reading = ["--label", "team", "--text", "body", "--backbone", f"refused/{status}"]
    exit_status, _, message = cli("learn", "model", "texts.csv", *reading)
    assert exit_status == 2 and f"answers {status}" in message and cause in message
    assert "connection" not in message
