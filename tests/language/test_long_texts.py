"""Long texts are taken in parts, which changes no result and keeps the memory in proportion to the length."""

import dataclasses
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import cl_jax
from cl_jax.core.composition import Combination
from cl_jax.core.objectives import LANGUAGE
from cl_jax.language.task_loop import take_step
from cl_jax.pretrained.blocks import causal_attention
from cl_jax.pretrained.language_model import LanguageModel, Tokens
from cl_jax.pretrained.language_model_files import HEAD, architecture_of
from cl_jax.runtime.devices import Devices
from cl_jax.training.optimizer import Optimizer
from tests.language.helpers import command, jsonl, train
from tests.language.tiny import CONFIGS, edit_json, write_model

LLAMA = architecture_of(CONFIGS["llama"] | {"model_type": "llama", "vocab_size": 50, "tie_word_embeddings": True})
normal = np.random.default_rng(0).normal


@pytest.mark.parametrize(("length", "window"), [(9, 4), (131, 1000), (700, 200)])
def test_attention_and_its_gradient_are_those_of_jax(length, window):
    inputs = [jnp.float32(normal(size=(2, length, heads, 4))) for heads in (6, 2, 2)]
    reference = partial(jax.nn.dot_product_attention, scale=1.0, is_causal=True, local_window_size=(window - 1, 0))

    def with_gradient(attend):
        attended, backward = jax.vjp(attend, *inputs)
        return attended, *backward(inputs[0])

    ours = jax.jit(lambda: with_gradient(partial(causal_attention, window=window)))()
    for found, expected in zip(ours, jax.jit(lambda: with_gradient(reference))(), strict=True):
        assert_allclose(found, expected, atol=1e-4)


def test_a_loss_in_parts_has_the_value_and_the_gradient_of_the_whole(monkeypatch):
    monkeypatch.setattr("cl_jax.pretrained.language_model.MOST_LOGITS", 3 * 2 * 50)
    model = LanguageModel(LLAMA, (HEAD,), rank=2, start=0, adds_start=False)
    width = LLAMA.hidden_size
    embedding = jnp.float32(normal(0, 0.2, (50, width)))
    adapter = {"down": jnp.float32(normal(0, 0.2, (1, width, 2))), "up": jnp.float32(normal(0, 0.2, (1, 2, 50)))}
    hidden = jnp.float32(normal(size=(2, 7, width)))
    labels = jnp.array([[3, 1, 4, 1, 5, 9, 2], [6, 5, 3, -1, -1, -1, -1]])

    def in_parts(adapter, hidden):
        return model.score({HEAD: adapter}, {LLAMA.embedding: embedding}, hidden, labels)[0].sum()

    def whole(adapter, hidden):
        logits = hidden @ (embedding.T + 2 * adapter["down"][0] @ adapter["up"][0])
        return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, 50)).sum()

    found, expected = (jax.jit(jax.value_and_grad(loss, (0, 1)))(adapter, hidden) for loss in (in_parts, whole))
    jax.tree.map(partial(assert_allclose, atol=1e-4), found, expected)


def step_bytes(length, vocab_size):
    """Return the memory that XLA plans for the temporary arrays of a step on one text."""
    architecture = dataclasses.replace(LLAMA, vocab_size=vocab_size)
    model = LanguageModel(architecture, tuple(architecture.linear_layers), rank=2, start=0, adds_start=False)
    base = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in architecture.outer_shapes.items()}
    blocks = architecture.block_shapes.items()
    base["blocks"] = {name: jax.ShapeDtypeStruct((LLAMA.num_layers, *shape), "float32") for name, shape in blocks}
    ids = np.zeros((1, length), np.int32)
    batch = cl_jax.Batch(Tokens.whole(ids), ids, np.int32(0), np.ones(1, np.float32))
    problem = cl_jax.Problem("domain", 0, 0, (), 1, objective=LANGUAGE)
    trainer = cl_jax.Trainer(Combination(), model, Optimizer(custom=optax.sgd(0.01)), problem)
    state = trainer.open_task(trainer.init(jax.random.key(0), batch.inputs, ids), batch)
    (stage,) = trainer.stages(state, batch)
    step = take_step.lower(Devices(), trainer, base, state, stage, batch, np.float32(1))
    return step.compile().memory_analysis().temp_size_in_bytes


@pytest.mark.slow
def test_a_step_holds_neither_all_attention_scores_nor_all_logits():
    assert step_bytes(8192, 50) < 5 * step_bytes(2048, 50)
    all_logits = 4 * 8192 * 50_000
    assert step_bytes(8192, 50_000) < all_logits / 3


@pytest.mark.slow
def test_a_completion_is_the_same_if_its_cache_has_to_grow(cli, files, monkeypatch):
    train(cli, "llama", "letters.csv", "train.max_steps=1")
    model = cl_jax.load("run", settings={"generate.tokens": 13})
    prompts = ["abc", "12", "a" * 55]  # The last one meets the model's limit.
    at_once = model(prompts)
    monkeypatch.setattr("cl_jax.language.answers.FIRST_STEPS", 4)
    assert model(prompts) == at_once and max(map(len, at_once)) > 8


@pytest.mark.parametrize(("method", "is_too_large"), [("sgd", False), ("ewc", True)])
def test_the_memory_estimate_counts_all_logits_only_for_a_fisher_information(cli, monkeypatch, method, is_too_large):
    """Eight texts of 60 tokens have 1.9 GB of logits. A run that fits goes on, to find that the weights are smaller."""
    write_model("llama")
    edit_json(Path("llama/config.json"), vocab_size=1_000_000)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=2e9))
    source = jsonl(*({"text": letter * 60} for letter in "abcdefghij"))
    status, _, errors = cli(*command("llama", source, "--method", method, "--out", "run"))
    assert status == 2 and ("GB here" if is_too_large else "shape") in errors
