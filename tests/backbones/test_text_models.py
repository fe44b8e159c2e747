"""Text models are read as sentence-transformers reads them. Tiny random models are checked against NumPy."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import erf, softmax

import cl_jax
from tests.helpers import learned_by
from tests.tiny_backbones import (
    VOCABULARY,
    WIDTH,
    backbone_of,
    edit,
    features_of,
    fit_classifier,
    safetensors,
    write_bert,
    write_text_model,
    write_texts,
)

CONFIG = "bert/config.json"
POOLING = "bert/1_Pooling/config.json"
TOKENIZER = "bert/tokenizer.json"
TRANSFORMER = "bert/sentence_bert_config.json"
TOKENIZER_CONFIG = "bert/tokenizer_config.json"
MODEL = "bert/config_sentence_transformers.json"


def mpnet_bucket(query, key):
    distance = abs(key - query)
    return 16 * (key > query) + (distance if distance < 8 else min(15, int(8 + 2 * math.log2(distance / 8))))


def token_vectors(weights, words, kind="bert", epsilon=1e-6):
    def norm(name, x):
        standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
        return standard * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    def dense(name, x):
        return x @ weights[f"encoder.layer.0.{name}.weight"].T + weights.get(f"encoder.layer.0.{name}.bias", 0)

    ids = np.array([VOCABULARY.index(word) for word in ["[CLS]", *words.split(), "[SEP]"]])
    places = np.arange(len(ids)) if kind == "bert" else 1 + np.cumsum(ids != 1) * (ids != 1)
    x = weights["embeddings.word_embeddings.weight"][ids] + weights["embeddings.position_embeddings.weight"][places]
    if kind == "mpnet":
        buckets = [[mpnet_bucket(query, key) for key in range(len(ids))] for query in range(len(ids))]
        bias = weights["encoder.relative_attention_bias.weight"][buckets]
    else:
        x = x + weights["embeddings.token_type_embeddings.weight"][0]
        bias = np.zeros(2)
    x = norm("embeddings", x)
    q, k, v = (np.split(dense(f"attention.self.{name}", x), 2, 1) for name in ("query", "key", "value"))
    heads = [softmax(q[h] @ k[h].T / 24**0.5 + bias[..., h], 1) @ v[h] for h in (0, 1)]
    x = norm("encoder.layer.0.attention.output", x + dense("attention.output.dense", np.hstack(heads)))
    z = dense("intermediate.dense", x)
    return norm("encoder.layer.0.output", x + dense("output.dense", z * (1 + erf(z / 2**0.5)) / 2))


def unit(x):
    return x / np.linalg.norm(x)


def write_modules(*modules):
    listed = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in modules]
    Path("bert/modules.json").write_text(json.dumps(listed))


def tokens_of(text, vocabulary=VOCABULARY):
    return " ".join(vocabulary[id] for id in backbone_of("bert").preprocessing.fitted(text) if id >= 0)


@pytest.mark.parametrize("kind", ["bert", "mpnet", "roberta", "xlm-roberta"])
def test_each_family_matches_numpy_whatever_the_padding(kind):
    weights = write_bert() if kind == "bert" else write_text_model(kind)
    backbone = backbone_of("bert")
    processor = backbone.preprocessing
    long = np.random.default_rng(0).choice(VOCABULARY[4:], 200)
    assert processor.length == (24 if kind == "bert" else 160)
    # The unknown token has id 1 here, which all but BERT take for padding when they count positions.
    for text, words in [("The hoots OWL", "the [UNK] owl"), (" ".join(long), " ".join(long[: processor.length - 2]))]:
        ids = processor.fitted(text)
        for form in (ids, processor.padded(ids)):
            expected = unit(token_vectors(weights, words, kind).mean(0))
            assert_allclose(backbone.features(form[None])[0], expected, atol=1e-5)


def test_options_that_config_json_leaves_out_have_the_defaults_of_transformers():
    weights = write_bert()
    weights |= {name: w / 1000 for name, w in weights.items() if "_embeddings" in name}  # The epsilon now matters.
    safetensors.save_file(weights, "bert/model.safetensors")
    edit(CONFIG, layer_norm_eps=None, hidden_act=None)
    assert_allclose(features_of("bert", "owl"), unit(token_vectors(weights, "owl", epsilon=1e-12).mean(0)), atol=1e-5)


@pytest.mark.parametrize(
    ("transformer", "tokenizer", "length"),
    [
        ({}, {"model_max_length": 7}, 7),
        ({}, {"model_max_length": 1e30}, 40),
        ({"max_seq_length": 9}, {"model_max_length": 7}, 9),
        ({"max_seq_length": 9, "tokenizer_args": {"model_max_length": 5}}, {}, 5),
    ],
)
def test_texts_are_cut_where_the_files_say(transformer, tokenizer, length):
    write_bert()
    edit(TRANSFORMER, **{"max_seq_length": None} | transformer)
    edit(TOKENIZER_CONFIG, **tokenizer)
    assert tokens_of("owl " * 99) == f"[CLS] {'owl ' * (length - 2)}[SEP]"


@pytest.mark.parametrize(
    ("options", "text", "tokens"),
    [
        ({}, "The ówl", "the owl"),
        ({"do_lower_case": False}, "The ówl", "[UNK] [UNK]"),
        ({"do_lower_case": False, "strip_accents": True}, "The ówl", "[UNK] owl"),
        ({"strip_accents": False}, "The ówl", "the [UNK]"),
        ({}, "owl鳥", "owl [UNK]"),
        ({"tokenize_chinese_chars": False}, "owl鳥", "[UNK]"),
        ({"tokenizer_class": "PreTrainedTokenizerFast", "do_lower_case": True}, "The owl", "[UNK] owl"),
        ({"truncation_side": "left"}, "the " * 999 + "owl fig", "owl fig"),
        ({}, " " * 999 + "owl", "owl"),
        ({}, "owl [SEP]", "owl [SEP]"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_tokenizer_config_decides_the_tokens(options, text, tokens):
    write_bert()
    edit(TRANSFORMER, do_lower_case=False, max_seq_length=4)
    edit(TOKENIZER_CONFIG, **options)
    assert tokens_of(text) == f"[CLS] {tokens} [SEP]"


@pytest.mark.parametrize(
    ("kind", "options", "text", "tokens"),
    [
        ("roberta", {}, "a a ", "a Ġa Ġ"),
        ("roberta", {"add_prefix_space": True}, "a a", "Ġa Ġa"),
        ("xlm-roberta", {}, "aa  a ", "▁a a ▁a"),
    ],
)
def test_spaces_are_tokenised_as_the_family_does(kind, options, text, tokens):
    write_text_model(kind)
    vocabulary = ["<s>", "<pad>", "</s>", "<unk>", "a", "Ġ", "Ġa", "▁", "▁a"]
    bpe = {"type": "BPE", "vocab": {token: id for id, token in enumerate(vocabulary)}, "merges": ["Ġ a"]}
    unigram = {"type": "Unigram", "vocab": [[token, -1.0] for token in vocabulary], "unk_id": 3}
    edit(TOKENIZER, model=bpe if kind == "roberta" else unigram)
    edit(TOKENIZER_CONFIG, **options)
    edit(TRANSFORMER, do_lower_case=False)
    assert tokens_of(text, vocabulary) == f"<s> {tokens} </s>"


@pytest.mark.parametrize(("include_prompt", "skipped"), [(True, 0), (False, 3)])
def test_the_default_prompt_goes_before_each_text(include_prompt, skipped):
    weights = write_bert()
    edit(MODEL, prompts={"query": "the fig ", "other": "saw "}, default_prompt_name="query")
    edit(POOLING, include_prompt=include_prompt)
    assert_allclose(
        features_of("bert", "owl"), unit(token_vectors(weights, "the fig owl")[skipped:].mean(0)), atol=1e-5
    )


def test_every_pooling_mode_is_read_from_the_folder_that_modules_json_names():
    x = token_vectors(write_bert(), "the owl")
    expected = {
        "lasttoken": x[-1],
        "cls": x[0],
        "max": x.max(0),
        "mean": x.mean(0),
        "mean_sqrt_len_tokens": x.sum(0) / 2,
        "weightedmean": np.average(x, 0, [1, 2, 3, 4]),
    }
    write_modules(("Transformer", ""), ("Pooling", "pool"))
    edit("bert/pool/config.json", pooling_mode=[*expected], pooling_mode_cls_token=True)
    assert_allclose(features_of("bert", "the owl"), np.concatenate([*expected.values()]), atol=1e-5)
    edit("bert/pool/config.json", pooling_mode=None, pooling_mode_max_tokens=True)
    assert_allclose(features_of("bert", "the owl"), np.concatenate([x[0], x.max(0)]), atol=1e-5)


@pytest.mark.parametrize("architecture", ["BertModel", "BertForCausalLM"])
def test_without_modules_json_the_other_files_of_sentence_transformers_are_not_read(architecture):
    x = token_vectors(write_bert(), "owl " * 30)
    Path("bert/modules.json").unlink()
    edit(CONFIG, architectures=[architecture])
    edit(POOLING, pooling_mode="cls")
    assert_allclose(features_of("bert", "owl " * 30), x.mean(0) if architecture == "BertModel" else x[-1], atol=1e-5)


def test_dense_modules_normalising_and_truncate_dim_apply_in_order():
    pooled = token_vectors(write_bert(), "owl").mean(0)
    random = np.random.default_rng(0)
    weight = random.normal(size=(6, WIDTH))
    bias = random.normal(size=6)
    write_modules(("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "n"), ("Dense", "d"), ("Normalize", "n"))
    edit("bert/d/config.json", activation_function="torch.nn.modules.activation.Tanh")
    safetensors.save_file({"linear.weight": weight, "linear.bias": bias}, "bert/d/model.safetensors")
    edit(MODEL, truncate_dim=4)
    assert_allclose(features_of("bert", "owl"), unit(np.tanh(weight @ unit(pooled) + bias))[:4], atol=1e-5)
    assert backbone_of("bert").width == 4


@pytest.mark.parametrize(
    ("file", "option", "value"),
    [
        (CONFIG, "is_decoder", True),
        (CONFIG, "hidden_act", "gelu_new"),
        (CONFIG, "position_embedding_type", "relative_key"),
        (CONFIG, "quantization_config", {"load_in_8bit": True}),
        (CONFIG, "auto_map", {"AutoModel": "own.Model"}),
        (POOLING, "pooling_mode", "median"),
        (MODEL, "default_prompt_name", "absent"),
        (MODEL, "model_type", "SparseEncoder"),
        (TRANSFORMER, "transformer_task", "fill-mask"),
        (TRANSFORMER, "config_args", {"num_hidden_layers": 2}),
        (TRANSFORMER, "processing_kwargs", {"text": {"max_length": 5}}),
        (TOKENIZER_CONFIG, "tokenizer_class", "BertJapaneseTokenizer"),
        (TOKENIZER_CONFIG, "tokenizer_class", "RobertaTokenizer"),
        (TOKENIZER_CONFIG, "split_special_tokens", True),
    ],
)
def test_an_option_that_is_not_supported_is_refused_by_name(file, option, value):
    write_bert()
    edit(file, **{option: value})
    with pytest.raises(cl_jax.InputError, match=f"{Path(file).name} sets {option}"):
        fit_classifier("bert")


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([("Transformer", ""), ("Pooling", "1_Pooling"), ("LayerNorm", "2")], "LayerNorm"),
        ([("Transformer", "0_Transformer"), ("Pooling", "1_Pooling")], "0_Transformer"),
        ([("Transformer", ""), ("Pooling", "elsewhere")], "lacks the file elsewhere/config.json"),
        ([("Transformer", ""), ("Pooling", "../bert/1_Pooling")], "outside its folder"),
    ],
)
def test_modules_that_cannot_be_followed_are_refused(modules, message):
    write_bert()
    write_modules(*modules)
    with pytest.raises(cl_jax.InputError, match=re.escape(message)):
        fit_classifier("bert")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "rank"), [("mpnet", 0), ("mpnet", 2), ("roberta", 0), ("roberta", 2)])
def test_the_other_families_take_adapters_and_export_to_onnx(kind, rank, cli):
    runtime = pytest.importorskip("onnxruntime")
    write_text_model(kind)
    edit(POOLING, pooling_mode=["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"])
    texts = ["the hoots owl", "", *(text for text, _ in write_texts("texts.csv", ["fruit", "tool"], 30)[:8])]
    options = {"backbone": "bert", "settings": {"backbone.rank": rank, "backbone.size": 32}, "out": "run"}
    results = cl_jax.run("sgd" if rank else "ncm", data="texts.csv", label="team", text="body", **options)
    assert results["runs"][0]["average_accuracy"] > 0.7
    predict = cl_jax.load("run")
    processor = predict.backbone.preprocessing
    if rank:
        adapters = learned_by(predict).shared["body"]
        assert len(adapters) == 4 and all(np.abs(adapter).max() > 0 for adapter in adapters.values())
    assert cli("export", "run", "model.onnx")[0] == 0
    ids = np.array([processor.padded(processor.fitted(text)) for text in texts], np.int64)
    inputs = {"input_ids": ids.clip(0), "attention_mask": (ids >= 0).astype(np.int64)}
    assert_allclose(
        runtime.InferenceSession("model.onnx").run(None, inputs)[0], predict(texts).probabilities, atol=1e-3
    )
