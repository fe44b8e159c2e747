"""Sparse XdA: its gate, its narrow step, finding a context, and streams."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal

import cl_jax
from cl_jax import ops
from cl_jax.methods import SI
from cl_jax.methods.gating.context_statistics import ClassGaussians
from tests.helpers import flat, results_in, set_steps_per_chunk
from tests.internals import Trained, make_job
from tests.loops import TASKS, X, accuracy, learn

RANDOM = np.random.default_rng(0)
WIDE = {"model.widths": [128, 128], "sxda.shares": [0.2], "reference": "none"}


def test_the_gate_normalises_the_open_channels_alone():
    z = RANDOM.normal(size=(2, 3, 3, 4))
    is_open = np.array([[1, 0, 1, 0], [0, 1, 1, 1]], float)
    h = ops.sparse_xda(z, is_open, np.full(4, 2.0), np.full(4, 0.5))
    for example, channels in enumerate(is_open.astype(bool)):
        own = z[example][..., channels]
        assert_allclose(h[example][..., channels], np.maximum(2 * (own - own.mean()) / own.std() + 0.5, 0), atol=1e-4)
        assert not h[example][..., ~channels].any()


def test_the_least_used_units_open_unless_others_appeal():
    uses = jnp.array([2.0, 0, 1, 0, 3])
    key = jax.random.key(0)
    assert ops.least_used(key, uses, 3).tolist() == [1, 2, 3]
    assert ops.least_used(key, uses, 3, jnp.array([0, 0, 0, 0, 2.5])).tolist() == [1, 3, 4]
    assert {int(ops.least_used(jax.random.key(seed), uses, 1)[0]) for seed in range(8)} == {1, 3}


def gaussians_of(features, labels):
    gaussians = ClassGaussians.blank(len(features), labels.max() + 1, features.shape[-1])
    for context, own in enumerate(features):
        gaussians = gaussians.add(context, jnp.asarray(own), jax.nn.one_hot(labels, labels.max() + 1))
    return gaussians


def test_the_scores_are_gaussian_log_densities_with_one_covariance():
    labels = np.arange(60) % 2
    features = RANDOM.normal(size=(3, 60, 4)) @ RANDOM.normal(size=(4, 4)) + RANDOM.normal(size=(3, 2, 4))[:, labels]
    means = np.stack([features[:, labels == label].mean(axis=1) for label in (0, 1)], axis=1)
    within = np.cov((features - means[:, labels]).reshape(-1, 4).T, bias=True)
    covariance = 0.8 * within + 0.2 * np.trace(within) / 4 * np.eye(4)
    x = RANDOM.normal(size=(5, 4))
    expected = np.stack([multivariate_normal(mean, covariance).logpdf(x) for mean in means.reshape(6, 4)], axis=1)
    scores = gaussians_of(features, labels).solved(0.2).search(x, np.ones((3, 2), bool), 0)[1].reshape(5, 6)
    assert_allclose(scores - scores[:, :1], expected - expected[:, :1], atol=2e-3)


def test_the_shortlist_finds_what_the_exact_search_finds():
    labels = np.concatenate([y for _, y in TASKS[0]])
    orders = [RANDOM.permutation(64) for _ in range(70)]
    index = jax.jit(lambda: gaussians_of(np.stack([X[:640, order] for order in orders]), labels).solved(0.1))()
    x = np.concatenate([X[1000:1005, order] for order in orders])
    allowed = np.ones((70, 10), bool)
    (_, exact), (contexts, scores) = (index.search(x, allowed, shortlist) for shortlist in (0, 4))
    assert scores.shape == (350, 4, 10)
    assert_allclose(scores, np.take_along_axis(exact, contexts[..., None], 1), atol=1e-3)
    found = np.take_along_axis(contexts, scores.max(2).argmax(1)[:, None], 1)[:, 0]
    assert np.mean(found == exact.max(2).argmax(1)) > 0.99 and np.mean(found == np.arange(350) // 5) > 0.98


@pytest.mark.parametrize(
    ("model", "scenario", "optimizer"),
    [
        (cl_jax.models.mlp([40, 30]), "domain", optax.adam(1e-3)),
        pytest.param(cl_jax.models.alexnet([8, 8, 8, 16], 0.0), "task", optax.sgd(0.01, 0.9), marks=pytest.mark.slow),
    ],
)
def test_training_only_the_open_units_equals_masking_the_others(model, scenario, optimizer, monkeypatch):
    shape = (27, 27, 1) if model.layers[0].kernel else (12,)
    tasks = [[(RANDOM.normal(size=(8, *shape)).astype("f"), np.arange(8) % 3)] * 3 for _ in range(2)]

    def trained():
        settings = {"sxda.shares": [0.6], "sxda.features": "inputs"}
        trainer = cl_jax.trainer("si_sxda", model, optimizer, outputs=3, scenario=scenario, settings=settings, tasks=2)
        state = learn(trainer, tasks, trainer.init(jax.random.key(0), tasks[0][0][0]))
        return state.learner, jax.jit(trainer.step).lower(state, tasks[0][0]).as_text()

    narrow, program = trained()
    monkeypatch.setattr(SI, "acts_per_weight", False)
    masked, whole_program = trained()
    assert_allclose(flat(narrow.trained()), flat(masked.trained()), atol=2e-4)
    assert np.abs(flat(narrow.own) - flat(narrow.own).round()).max() > 1e-3, "the gains and biases learn"
    activations = f"tensor<8x{model.layers[-1].width}xf32>"
    assert activations in whole_program and activations not in program


@pytest.mark.parametrize(
    ("method", "optimizer"),
    [
        ("si_sxda", optax.sgd(0.1)),
        pytest.param("er+si+sxda", optax.sgd(0.1), marks=pytest.mark.slow),
        pytest.param("ewc_sxda", optax.adafactor(0.03, min_dim_size_to_factor=8), marks=pytest.mark.slow),
    ],
)
def test_a_users_loop_needs_no_task_even_within_one(method, optimizer):
    trainer = cl_jax.trainer(method, cl_jax.models.mlp([200, 100]), optimizer, outputs=10, scenario="domain")
    state = trainer.begin_task(learn(trainer, TASKS[:2], epochs=3), TASKS[2][0])
    for batch in TASKS[2] * 3:
        state, _ = jax.jit(trainer.step)(state, batch)
    *ended, current = (accuracy(trainer, state, task, given=False) for task in range(3))
    assert min(ended) > 0.8 and current > 0.7, "until its end, a task is known only by its first batch's mean"


@pytest.mark.slow
def test_it_holds_tasks_that_si_loses_and_a_stored_run_finds_them(cli):
    job = {"scenario": "domain", "tasks": 12, "epochs": 4, "train.schedule": "fixed", "data.test_every": 5}
    sparse = cl_jax.run("si_sxda", out="run", settings=job | WIDE | {"sxda.compare": True})["runs"][0]
    plain = cl_jax.run("si", out="plain", settings=job | {"model.widths": [128, 128], "reference": "none"})["runs"][0]
    assert sparse["readouts"]["network_alone"]["average_accuracy"] > plain["average_accuracy"] + 0.05
    assert sparse["average_accuracy"] > 0.9 and sparse["task_identification"][-1] > 0.98

    tested = np.isfinite(np.array(sparse["accuracy"], float))
    assert np.flatnonzero(tested[1:, 0]).tolist() == [3, 8, 10] and tested.diagonal().all()
    assert sparse["forward_transfer"] is None and sparse["backward_transfer"] is not None
    assert cli("report", "run")[0] == 0

    predictor = cl_jax.load("run")
    raw = (X[:50].reshape(-1, 8, 8) + 0.6) * 8
    shuffled = raw.reshape(50, -1)[:, predictor._data.permutations[7]].reshape(raw.shape)
    assert np.mean(predictor(shuffled).task == 7) > 0.95
    assert_allclose(predictor(shuffled[:1]).probabilities, predictor(shuffled).probabilities[:1], atol=1e-4)


STREAM = {"stream": "sharp", "tasks": 4, "stream__visits": 2, "epochs": 1, "train__batch_size": 10}
STREAM |= {"model__widths": [128, 128], "sxda__shares": [0.2], "stream__evaluations": 3}


@pytest.mark.slow
def test_a_stream_opens_a_context_a_task_returns_to_it_and_resumes_exactly(monkeypatch):
    set_steps_per_chunk(monkeypatch, 50)
    whole = Trained(job := make_job("si_sxda", **STREAM), interval=0)
    changes = whole.record["context_changes"]
    size = len(job.tasks[0].train.rows)
    settled = [change for change in changes if change["context"] == change["task"]]
    assert whole.record["contexts"] == 4 and [change["task"] for change in settled] == [0, 1, 2, 3] * 2
    assert all(0 <= change["examples"] - number * size <= 10 for number, change in enumerate(settled))
    assert min(whole.accuracy[-1]) > 0.85

    # SI consolidates where the change is noticed, and not where the stretch ends.
    names = ("si/importance/head/kernel", "sxda/opened")
    for checkpoint in whole.checkpoints.saved:
        importance, opened = (checkpoint.arrays[f"run/learner/state/{name}"] for name in names)
        assert importance.any() == (opened > 1)
    for checkpoint in whole.checkpoints.saved[2::7]:
        resumed = Trained(job, checkpoint)
        assert resumed.record == whole.record
        jax.tree.map(assert_array_equal, resumed.session.learned, whole.session.learned)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "settings", "contexts"),
    [
        ("er+si+sxda", {}, 4),
        ("si_sxda", {"benchmark": "split_digits"}, 4),
        ("sxda", {"sxda__most": 2}, 2),
        ("sxda", {"train__batch_size": 1, "train__learning_rate": 0.01}, 4),
    ],
)
def test_other_streams(method, settings, contexts):
    whole = Trained(make_job(method, **STREAM | settings))
    assert whole.record["contexts"] == contexts
    assert np.mean(whole.accuracy[-1]) > (0.85 if contexts == 4 else 0.5)


@pytest.mark.slow
def test_the_report_draws_a_streams_contexts(cli, tmp_path):
    assert cli("--method", "si_sxda", "--tasks", 2, "--stream", "sharp", "--out", "run")[0] == 0
    assert results_in("run")["runs"][0]["contexts"] == 2 and cli("report", "run")[0] == 0
    assert list(tmp_path.glob("run/figures/*contexts.png"))
    assert "ewc must be told where tasks end" in cli("--method", "ewc_sxda", "--stream", "sharp")[2]


@pytest.mark.slow
def test_patch_features_find_a_texture_wherever_it_lies():
    def stripes(count, periods):
        labels = np.arange(count) % 2
        phases = np.arange(20) / np.take(periods, labels)[:, None] + RANDOM.random((count, 1))
        images = 128 + 80 * np.sin(2 * np.pi * phases)[:, None, :, None] + RANDOM.normal(0, 9, (count, 20, 20, 3))
        return images.astype(np.uint8), np.take(periods, labels)

    data = [
        dict(zip(("x_train", "y_train", "x_test", "y_test"), (*stripes(80, own), *stripes(40, own)), strict=True))
        for own in ([2, 5], [4, 10])
    ]
    options = {"epochs": 1, "model__widths": [8, 8, 8, 16], "model__kind": "alexnet"}
    job = make_job("sxda", data, **options)
    on_pixels = make_job("sxda", data, **options, sxda__features="inputs")
    found = [Trained(own).record["readouts"]["task_inferred"]["task_identification"][-1] for own in (job, on_pixels)]
    assert found[0] == 1 and found[1] < 0.8


@pytest.mark.slow
def test_classes_compete_within_a_context_without_changing_its_probability():
    job = {"benchmark": "split_digits", "scenario": "class", "task_sizes": [2, 8], "epochs": 1, "reference": "none"}
    cl_jax.run("si_sxda", out="run", settings=job | WIDE | {"sxda.temperature": 50})
    raw = (X[:50].reshape(-1, 8, 8) + 0.6) * 8
    alone, voting = (cl_jax.load("run", settings={"sxda.vote": vote})(raw).probabilities for vote in (0, 3))
    assert np.abs(alone - voting).max() > 0.1
    assert_allclose(alone[:, :2].sum(axis=1), voting[:, :2].sum(axis=1), atol=1e-4)
