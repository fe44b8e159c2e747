"""Backbones with random weights, in the publishers' layouts."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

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


def write_texts(name, topics, count=60):
    random = np.random.default_rng(len(topics))
    rows = [(" ".join(random.choice(["the", *WORDS[t]], random.integers(4, 30))), t) for t in topics * count]
    Path(name).write_text("body,team\n" + "".join(f"{text},{topic}\n" for text, topic in rows))
    return rows
