"""The pretrained models and their generation, against NumPy forms of the same weights."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file
from scipy.special import log_softmax

import cl_jax
from cl_jax.pretrained.generation import after_opening, general_samples, generate, sample
from cl_jax.pretrained.language_model import ChatFormat, LanguageModel, Tokens
from cl_jax.pretrained.language_model_files import architecture_of, read_base
from cl_jax.runtime.devices import Devices
from tests.language.helpers import train
from tests.language.tiny import CONFIGS, END, TEMPLATE, encode, numpy_logits, write_model

IDS = np.array([encode("the cat sat: 42"), encode("on a mat, 7 = 7")])


def opened(kind, precision="float32"):
    """Return a tiny model's published weights, the model with no adapters, and the weights as it takes them."""
    weights = write_model(kind, kind)
    architecture = architecture_of(json.loads(Path(kind, "config.json").read_text()))
    base = read_base([Path(kind, "model.safetensors")], architecture, precision, Devices())
    return weights, LanguageModel(architecture, layers=(), rank=0, start=0, adds_start=False), base


def logits_of(model, base, batches):
    return jax.jit(lambda base: [model.logits({}, base, hidden) for hidden in model.hidden({}, base, batches)])(base)


@pytest.mark.parametrize("kind", CONFIGS)
def test_logits_are_those_of_the_published_weights_alone_or_joined_with_other_lengths(kind):
    weights, model, base = opened(kind)
    inputs = [Tokens.whole(IDS), Tokens(np.array([[*IDS[1, :5], -1, -1]]), np.array([[4, 1]]))]
    whole, padded = logits_of(model, base, inputs)
    expected = [numpy_logits(weights, ids, kind) for ids in IDS]
    assert_allclose(whole, expected, atol=1e-4)
    assert_allclose(padded[0], expected[1][[4, 1]], atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3_text"])
def test_the_cache_generates_what_running_the_whole_text_again_would(kind):
    (weights, model, base) = opened(kind)
    prompts = [[*IDS[0, :7]], [*IDS[1, :2]]]
    for prompt in prompts:
        for _ in range(6):
            prompt.append(numpy_logits(weights, prompt, kind)[-1].argmax())
    expected = [prompt[-6:] for prompt in prompts]
    batch = np.array([IDS[0, :7], [*IDS[1, :2], *[-1] * 5]])
    assert generate(model, {}, base, batch, 6).ids.tolist() == expected
    stop = int(expected[0][2])
    until = expected[0].index(stop)
    assert generate(model, {}, base, batch, 6, stops=(stop,)).ids[0].tolist() == expected[0][:until] + [-1] * (
        6 - until
    )


def test_skipping_the_padding_changes_no_logit():
    weights, model, base = opened("llama")
    ids = np.array([[*IDS[0, :3], -1, -1], [*IDS[1, :5]]])
    inputs = Tokens(ids, np.array([[2, 0], [4, 1]]), packed=np.array([0, 1, 2, 5, 6, 7, 8, 9, 3]))
    (logits,) = logits_of(model, base, [inputs])
    assert_allclose(logits, [numpy_logits(weights, IDS[0])[[2, 0]], numpy_logits(weights, IDS[1])[[4, 1]]], atol=1e-4)


def test_samples_that_are_drawn_in_parts_each_continue_their_own_prompt(monkeypatch):
    weights, model, base = opened("llama")
    monkeypatch.setattr("cl_jax.pretrained.generation.SAMPLING_CACHE_BYTES", 2 * 4 * model.architecture.cache_bytes)
    prompts = IDS[0, :10].reshape(5, 2)
    drawn = sample(model, {}, base, prompts, 2, jax.random.key(0), temperature=1e-4)
    assert drawn.ids[:, 0].tolist() == [numpy_logits(weights, prompt)[-1].argmax() for prompt in prompts]


def test_an_adapter_on_a_tied_output_layer_is_exported_whole_so_that_merging_leaves_the_embedding(cli, files):
    weights = write_model("gpt2", "gpt2")
    train(cli, "gpt2", "letters.csv", "--epochs", 1, "--set", "backbone.layers=[c_fc,lm_head]")
    assert cli("export", "run", "adapter")[0] == 0
    options = json.loads(Path("adapter/adapter_config.json").read_text())
    assert options["target_modules"] == ["mlp.c_fc"] and options["modules_to_save"] == ["lm_head"]
    adapter = load_file("adapter/adapter_model.safetensors")
    weights["lm_head.weight"] = adapter["base_model.model.lm_head.weight"]
    for name in ("transformer.h.0.mlp.c_fc", "transformer.h.1.mlp.c_fc"):
        change = adapter[f"base_model.model.{name}.lora_B.weight"] @ adapter[f"base_model.model.{name}.lora_A.weight"]
        weights[f"{name}.weight"] += 2 * change.T
    assert_allclose(cl_jax.load("run").logits(IDS)[0], numpy_logits(weights, IDS[0]), atol=1e-4)


def test_a_chat_models_samples_are_a_users_turn_and_its_answer_with_the_states_that_reading_them_gives():
    _, model, base = opened("llama")
    chat = ChatFormat(opening=(2, *encode("u:")), handover=(END, 2, *encode("a:")))
    model = dataclasses.replace(model, chat=chat, stops=(END,))
    ids, hidden = jax.jit(general_samples, static_argnums=(0, 3, 4))(model, base, jax.random.key(0), 32, 20)
    turn_ends = [sample.index(END) for sample in ids.tolist()]
    assert min(turn_ends) < max(turn_ends) == 11  # A turn ends by itself, or after half of the length.
    assert {tuple(sample[end : end + 4]) for sample, end in zip(ids.tolist(), turn_ends, strict=True)} == {
        chat.handover
    }
    assert_allclose(jax.jit(model.hidden)({}, base, [after_opening(model, ids)])[0], hidden, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "qwen2", "gemma3_text"])
def test_a_whole_exported_model_gives_the_same_logits_and_can_be_fine_tuned_again(cli, files, kind):
    write_model(kind, kind, TEMPLATE)
    layers = "[c_proj,lm_head]" if kind == "gpt2" else "[v_proj,up_proj,lm_head]"
    settings = ["--set", f"backbone.layers={layers}", "routed.waves=16", "train.learning_rate=0.01"]
    assert cli("learn", "run", "letters.csv", "--objective", "language", "--backbone", kind, *settings)[0] == 0
    assert cli("export", "run", "whole", "--merged")[0] == 0
    logits = cl_jax.load("run").logits(IDS)[0]
    assert_allclose(logits, numpy_logits(load_file("whole/model.safetensors"), IDS[0], kind), atol=2e-4)
    assert np.abs(logits - cl_jax.load("run").logits(IDS, "base")[0]).max() > 0.1
    train(cli, "whole", "digits.csv", "--epochs", 1, out="again")
    assert_allclose(cl_jax.load("again").logits(IDS, "base")[0], logits, atol=2e-4)


def test_bfloat16_halves_the_weights_and_stays_near():
    weights, model, base = opened("llama", precision="bfloat16")
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(base)) < 0.51 * sum(w.nbytes for w in weights.values())
    (logits,) = logits_of(model, base, [Tokens.whole(IDS)])
    assert_allclose(logits[0], numpy_logits(weights, IDS[0]), atol=0.15)


@pytest.mark.parametrize(
    ("kind", "method", "layers"),
    [
        ("llama", "imm_mean", "[q_proj,down_proj,lm_head]"),
        pytest.param("gpt2", "sgd", "[c_attn,c_proj]", marks=pytest.mark.slow),
    ],
)
def test_the_exported_adapter_added_to_the_published_weights_gives_the_same_logits_and_loss(
    cli, files, kind, method, layers
):
    weights = write_model(kind, kind)
    Path("general.txt").write_text("the cat sat: 42\n\non a mat\n")
    command = (
        f"--objective language --backbone {kind} --method {method} --data letters.csv digits.csv --general general.txt"
    )
    assert cli(*command.split(), "--epochs", 1, "--out", "run", "--set", f"backbone.layers={layers}")[0] == 0
    assert cli("export", "run", "adapter")[0] == 0
    options = json.loads(Path("adapter/adapter_config.json").read_text())
    adapter = load_file("adapter/adapter_model.safetensors")
    assert options["r"] == (32 if method == "imm_mean" else 16) and len(adapter) == (10 if kind == "llama" else 12)
    merged = dict(weights)
    for name in (key.removesuffix(".lora_A.weight") for key in adapter if "lora_A" in key):
        change = (
            options["lora_alpha"] / options["r"] * adapter[f"{name}.lora_B.weight"] @ adapter[f"{name}.lora_A.weight"]
        )
        key = f"{name.removeprefix('base_model.model.')}.weight"
        merged[key] = weights[key] + (change.T if options["fan_in_fan_out"] else change)
    assert_allclose(cl_jax.load("run").logits(IDS)[0], numpy_logits(merged, IDS[0]), atol=1e-4)

    def loss(own, texts, first=1):
        return -np.concatenate(
            [log_softmax(numpy_logits(own, ids), 1)[range(first - 1, len(ids) - 1), ids[first:]] for ids in texts]
        ).mean()

    general = json.loads(Path("run/results.json").read_text())["runs"][0]["general_loss"]
    passages = [IDS[0], encode("on a mat")]
    assert general[::2] == pytest.approx([loss(weights, passages), loss(merged, passages)], abs=1e-4)
    assert abs(general[2] - general[0]) > 0.01
    pairs = [[*encode(prompt + answer), END] for prompt, answer in pd.read_csv("letters.csv").to_numpy()]
    assert json.loads(cli("evaluate", "run", "letters.csv", "--json")[1])["loss"] == pytest.approx(
        loss(merged, pairs, 4), abs=1e-4
    )


def test_llama_3_slows_only_the_low_frequencies():
    rope = {
        "rope_type": "llama3",
        "factor": 8,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        "original_max_position_embeddings": 128,
    }
    config = {"model_type": "llama", "vocab_size": 8, **CONFIGS["llama"], "rope_scaling": rope}
    between = (128 * 0.1 / (2 * np.pi) - 1) / 3
    assert architecture_of(config).rope_frequencies[0] == pytest.approx(
        [1, 0.1**0.5, 0.1 * (between + (1 - between) / 8), 0.1**1.5 / 8]
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, 'model_type to "mamba"'),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2}}, 'rope_type to "yarn"'),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30}, "final_logit_softcapping to 30"),
        ({"hidden_act": "mish"}, 'hidden_act to "mish"'),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"intermediate_size": 40}, "does not have the shape"),
        ({"num_hidden_layers": 3}, "weights lack layers.2"),
        ({"hidden_size": 2**14, "num_hidden_layers": 10**4}, "GB here, but there are"),
    ],
)
def test_other_models_are_refused_by_name(cli, files, changes, message):
    write_model("other", **changes)
    status, _, errors = cli("--objective", "language", "--backbone", "other", "--data", "letters.csv", "--out", "run")
    assert status == 2 and message in errors and not Path("run/cl_jax.json").exists()
