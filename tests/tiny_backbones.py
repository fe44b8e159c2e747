"""Backbones with random weights, in the publishers' layouts."""

import hashlib
import json
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cl_jax
from cl_jax.pretrained import preprocessor
from experiments.publishers import IMAGE_MODELS
from tests.helpers import digit_arrays

safetensors = pytest.importorskip("safetensors.numpy")
WIDTH = 48
CONFIG = {
    "model_type": "vit",
    "hidden_size": WIDTH,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-6,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}


def write_vit():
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


WORDS = {
    "fruit": ["apple", "pear", "plum", "fig"],
    "tool": ["saw", "drill", "file", "axe"],
    "bird": ["owl", "wren", "gull", "crow"],
}
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "the", *(word for own in WORDS.values() for word in own)]


def write_bert():
    pytest.importorskip("tokenizers")
    layers = ["attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"]
    shapes = {
        f"encoder.layer.0.{name}.weight": (WIDTH, WIDTH) for name in [*layers, "intermediate.dense", "output.dense"]
    }
    rows = {"word": len(VOCABULARY), "position": 40, "token_type": 2}
    shapes |= {f"embeddings.{name}_embeddings.weight": (count, WIDTH) for name, count in rows.items()}
    drawn = {name: np.random.default_rng(i).normal(0, 0.15, shape) for i, (name, shape) in enumerate(shapes.items())}
    for norm in ("embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"):
        drawn |= {f"{norm}.LayerNorm.weight": np.ones(WIDTH), f"{norm}.LayerNorm.bias": np.zeros(WIDTH)}
    Path("bert/1_Pooling").mkdir(parents=True)
    safetensors.save_file({name: w.astype(np.float32) for name, w in drawn.items()}, "bert/model.safetensors")
    pieces = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    pieces |= {"max_input_chars_per_word": 100, "vocab": {word: index for index, word in enumerate(VOCABULARY)}}
    files = {
        "config.json": CONFIG | {"model_type": "bert", "max_position_embeddings": 40},
        "modules.json": [{"type": f"models.{name}"} for name in ("Transformer", "Pooling", "Normalize")],
        "1_Pooling/config.json": {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True},
        "sentence_bert_config.json": {"max_seq_length": 24, "do_lower_case": True},
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "normalizer": None,
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]},
            "model": pieces,
        },
    }
    for name, content in files.items():
        Path("bert", name).write_text(json.dumps(content))
    return drawn


def write_text_model(kind):
    """Write an MPNet, a RoBERTa or an XLM-RoBERTa into `bert/`. Its weights are returned under BERT's names."""
    drawn = write_bert()
    random = np.random.default_rng(9)
    drawn["embeddings.position_embeddings.weight"] = random.normal(0, 0.15, (162, WIDTH))
    drawn |= {name.replace("weight", "bias"): random.normal(0, 0.15, WIDTH) for name in drawn if "layer.0" in name}
    names = {name: f"roberta.{name}" for name in drawn}
    if kind == "mpnet":
        del drawn["embeddings.token_type_embeddings.weight"]
        drawn["encoder.relative_attention_bias.weight"] = random.normal(size=(32, 2))
        own = {"self.query": "attn.q", "self.key": "attn.k", "self.value": "attn.v", "output.dense": "attn.o"}
        own |= {"output.LayerNorm": "LayerNorm"}
        names = {name: re.sub(r"(?<=attention\.)\w+\.\w+", lambda part: own[part[0]], name) for name in drawn}
    safetensors.save_file({names[name]: w.astype(np.float32) for name, w in drawn.items()}, "bert/model.safetensors")
    edit("bert/config.json", model_type=kind, max_position_embeddings=162)
    edit("bert/sentence_bert_config.json", max_seq_length=None)
    return drawn


def write_resnet(of_timm):
    """Write a ResNet of two stages into `resnet/`, in the layout of timm or of transformers."""
    if of_timm:
        units = {"conv1": "bn1", "layer2.0.downsample.0": "layer2.0.downsample.1"}
        units |= {f"layer{stage}.0.conv{index}": f"layer{stage}.0.bn{index}" for stage in (1, 2) for index in (1, 2)}
        config = {"architecture": "resnet18", "model_args": {"layers": [1, 1]}}
        config["pretrained_cfg"] = {"input_size": [3, 16, 16]}
    else:
        names = ["embedder.embedder", "encoder.stages.1.layers.0.shortcut"]
        names += [f"encoder.stages.{stage}.layers.0.layer.{index}" for stage in (0, 1) for index in (0, 1)]
        units = {f"{name}.convolution": f"{name}.normalization" for name in names}
        config = {"model_type": "resnet", "depths": [1, 1]}
    drawn = {}
    random = np.random.default_rng(0)
    for (convolution, norm), side in zip(units.items(), (7, 1, 3, 3, 3, 3), strict=True):
        drawn[f"{convolution}.weight"] = random.normal(0, 0.2, (4, 3 if side == 7 else 4, side, side))
        drawn |= {f"{norm}.{n}": random.uniform(0.5, 1, 4) for n in ("weight", "bias", "running_mean", "running_var")}
        drawn[f"{norm}.num_batches_tracked"] = np.array(7)
    Path("resnet").mkdir()
    safetensors.save_file(drawn, "resnet/model.safetensors")
    edit("resnet/config.json", **config)
    if not of_timm:
        edit("resnet/preprocessor_config.json", size=16)
    return drawn


def edit(file, **options):
    """Set options in a JSON file, which is made if need be. None removes an option."""
    options = (json.loads(Path(file).read_text()) if Path(file).exists() else {}) | options
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(json.dumps({name: value for name, value in options.items() if value is not None}))


def split_weights(folder):
    """Replace model.safetensors with two shards and their index."""
    weights = safetensors.load_file(f"{folder}/model.safetensors")
    shards = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(weights)}
    for shard in set(shards.values()):
        safetensors.save_file({name: w for name, w in weights.items() if shards[name] == shard}, f"{folder}/{shard}")
    edit(f"{folder}/model.safetensors.index.json", weight_map=shards)
    Path(folder, "model.safetensors").unlink()


def first_checksum(folder, files):
    """Return the checksum that version 0.1.0 stored in its runs."""
    config, *others = (json.loads(Path(folder, file).read_text()) for file in ("config.json", *files))
    digest = hashlib.sha256(json.dumps([config, dict(zip(files, others, strict=True))], sort_keys=True).encode())
    for path in sorted(Path(folder).glob("*.safetensors")):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def forget_loaded_backbones():
    """Make the next load read its files, as it would in a new process."""
    preprocessor._loaded.cache_clear()


def reads_images(name):
    return name in ("tiny", "resnet", *IMAGE_MODELS)


def fit_classifier(name, **settings):
    """Return a classifier that has learned four examples through the backbone: texts if it is a BERT, else images."""
    images = np.arange(4 * 16 * 16).reshape(4, 16, 16).astype(np.uint8) // np.uint8([[[1]], [[2]], [[3]], [[4]]])
    examples = images if reads_images(name) else ["owl", "wren", "fig", "plum"]
    return cl_jax.Classifier(name, head="ncm", settings=settings).fit(examples, [0, 0, 1, 1])


def stored_classifier(name, **settings):
    """Return the folder of such a classifier."""
    folder = Path(tempfile.mkdtemp(dir="."), "model")
    fit_classifier(name, **settings).save(folder)
    return folder


def backbone_of(name, crop=False, **settings):
    """Return the backbone with which such a classifier predicts."""
    if crop and reads_images(name):
        settings["backbone.crop"] = True
    return cl_jax.load(stored_classifier(name, **settings)).backbone


def features_of(name, example):
    backbone = backbone_of(name, crop=True)
    return np.asarray(backbone.features(backbone.preprocessing.fitted(example)[None])[0])


def write_texts(name, topics, count=60):
    random = np.random.default_rng(len(topics))
    rows = [(" ".join(random.choice(["the", *WORDS[t]], random.integers(4, 30))), t) for t in topics * count]
    Path(name).write_text("body,team\n" + "".join(f"{text},{topic}\n" for text, topic in rows))
    return rows
