"""One pass, with no task or boundary."""

import itertools

import numpy as np
import pytest

import cl_jax
from tests.helpers import learned_by, results_in, resumed_run, set_steps_per_chunk, small_run, spied_batches

ONLINE = {"benchmark": "split_digits", "class_order": "natural", "epochs": 1, "train__batch_size": 10}


def arrivals(kind, **settings):
    """Return the counts `[stretches, classes]`, and all labels in their order."""
    run, steps = spied_batches("sgd", stream=kind, stream__evaluations=1, **ONLINE, **settings)
    inputs, labels, weights = (np.concatenate(part) for part in zip(*(batch for _, batch in steps), strict=True))
    labels = labels[weights > 0]
    sizes = [task["n_train"] for task in run["tasks"]]
    assert len(np.unique(inputs[weights > 0], axis=0)) == len(labels) == sum(sizes), "each example comes exactly once"
    stretches = np.split(labels, np.cumsum(sizes)[:-1])
    return np.array([np.bincount(stretch, minlength=10) for stretch in stretches]), labels


def test_classes_arrive_sharp_blurry_or_gaussian():
    home = np.arange(10) // 2 == np.arange(5)[:, None]
    assert np.array_equal(arrivals("sharp")[0] > 0, home)

    counts, _ = arrivals("blurry")
    is_near_home = np.abs(np.arange(10) // 2 - np.arange(5)[:, None]) <= 1  # A stretch may end a little early or late.
    strays = (counts * ~is_near_home).sum(axis=0)
    assert (strays > 0).sum() == 5 and 0.03 < strays.sum() / counts[:, strays > 0].sum() <= 0.1

    _, labels = arrivals("gaussian", stream__spread=0.25)
    times = [np.flatnonzero(labels == label) * 5 / len(labels) for label in range(2, 8)]
    np.testing.assert_allclose([own.mean() for own in times], np.arange(2, 8) / 2 + 0.25, atol=0.1)
    np.testing.assert_allclose([own.std() for own in times], 0.25, atol=0.05)


class Spy(cl_jax.Strategy):
    takes_streams = True

    def init(self, learner, ctx):
        return learner.replace(state={"steps": 0, "told": 0})

    def observe(self, learner, step, ctx):
        told = ctx.task + step.batch.task + (~ctx.outputs_through(ctx.task)).sum()
        return learner.replace(state={"steps": learner.state["steps"] + 1, "told": learner.state["told"] + told})


def test_the_method_is_told_nothing_and_each_task_has_one_column():
    settings = {"stream.visits": 2, "stream.evaluations": 4, "model.widths": [48], "train.batch_size": 50}
    results = cl_jax.run("sgd", strategies=[Spy()], tasks=3, stream="sharp", settings=settings, out="run")
    (run,) = results["runs"]
    state = learned_by(cl_jax.load("run", strategies=[Spy()])).state["spy"]
    examples = 2 * sum(task["n_train"] for task in run["tasks"])
    assert (state["told"], state["steps"]) == (0, 6 * -(-run["tasks"][0]["n_train"] // 50))
    assert np.shape(run["accuracy"]) == (3, 3) and results["config"]["scenario"] == "domain"
    np.testing.assert_allclose([entry["examples"] for entry in run["anytime"]], np.arange(1, 5) * examples / 4, atol=50)
    assert run["anytime_accuracy"] == pytest.approx(np.mean([entry["accuracy"] for entry in run["anytime"]]))


@pytest.mark.parametrize(
    ("method", "kind"),
    [
        ("er_ace", "blurry"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("er", "sharp"), ("derpp", "gaussian"), ("gdumb", "sharp")]
        ),
    ],
)
def test_buffers_fill_as_examples_pass_and_a_stream_resumes_exactly(method, kind, monkeypatch):
    set_steps_per_chunk(monkeypatch, 7)
    settings = {f"{method}__capacity": 300, "stream": kind, "stream__visits": 2, **ONLINE}
    if method == "gdumb":
        settings["gdumb__epochs"] = 10
    whole = small_run(method, out="whole", **settings)
    assert np.mean(whole["accuracy"][-1]) > 0.8 and len(whole["anytime"]) == 20
    offered = learned_by(cl_jax.load("whole")).state[method].offered
    assert offered == 2 * sum(task["n_train"] for task in whole["tasks"])
    # With all test examples, the last anytime accuracy is the pooled one.
    pooled = np.average(whole["accuracy"][-1], weights=[task["n_test"] for task in whole["tasks"]])
    assert whole["anytime"][-1]["accuracy"] == pytest.approx(pooled)
    saves = itertools.count()
    assert resumed_run(lambda cursor: next(saves) == 12, method, **settings) == whole


def test_the_anytime_accuracy_counts_only_classes_that_have_arrived():
    run = small_run("sgd", stream="sharp", stream__evaluations=10_000, **ONLINE | {"train__batch_size": 100})
    ends = np.cumsum([task["n_train"] for task in run["tasks"]])
    at_ends = [entry["accuracy"] for entry in run["anytime"] if entry["examples"] in ends]
    counts = [task["n_test"] for task in run["tasks"]]
    pooled = [np.average(row[: task + 1], weights=counts[: task + 1]) for task, row in enumerate(run["accuracy"])]
    np.testing.assert_allclose(at_ends, pooled)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method", "ewc"], "ewc must be told where tasks end"),
        (["--scenario", "task"], "a stream tells of no task"),
        (["--epochs", 2], "one pass"),
        (["--set", "stream.blur=0.2"], "without --stream blurry"),
    ],
)
def test_what_cannot_work_is_refused(cli, flags, message):
    assert message in cli("--benchmark", "split_digits", "--stream", "sharp", *flags)[2]


@pytest.mark.slow
def test_a_stream_has_a_joint_reference_and_takes_no_more_tasks(cli):
    job = ["--benchmark", "split_digits", "--stream", "sharp", "--reference", "final", "--out", "run", "--tasks"]
    assert "anytime" in cli(*job, 2)[1] and results_in("run")["runs"][0]["forgetting_ratio"][-1] is not None
    assert "none to a stream" in cli(*job, 3)[2]
