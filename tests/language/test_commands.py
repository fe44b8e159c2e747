"""A language model through the commands."""

import json
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import cl_jax
from tests.helpers import ROOT, after_each_save, flat, python, results_in, snapshot
from tests.language.helpers import completions, interrupt

START = ["--objective", "language", "--backbone", "llama", "--data", "letters.csv"]
PLAIN = [*START, "--method", "sgd", "--out", "run", "--set", "train.learning_rate=0.01"]


def test_it_learns_reports_the_cost_predicts_and_goes_on_without_its_first_file(cli, files):
    status, output, _ = cli(*PLAIN)
    assert status == 0 and "no --general was given" in output and "general text" in output
    assert completions(cli, "run", "letters.csv") == pd.read_csv("letters.csv").completion.tolist()
    before = snapshot("run")
    assert (
        cli(*PLAIN)[1] == output and "is skipped" in cli("learn", "run", "letters.csv")[2] and snapshot("run") == before
    )

    status, output, _ = cli("learn", "run", "digits.csv")
    (run,) = results_in("run")["runs"]
    assert status == 0 and f"{run['loss'][1][0]:.3f}" in output and len(run["general_loss"]) == 3
    assert run["loss"][0][1] is None and run["loss"][1][0] > 1 > run["loss"][1][1]
    assert cl_jax.load("run")(["162?", "381?"]) == ["6", "8"]

    Path("letters.csv").unlink()
    assert cli("undo", "run")[0] == 0
    status, output, _ = cli(*PLAIN, "--data", "digits.csv")
    assert status == 0 and "letters.csv is gone" in output and "100.0% exact, but later tasks" in output
    assert results_in("run")["runs"][0]["loss"][1] == [None, run["loss"][1][1]]
    for path in Path("run/versions").iterdir():
        stored_bytes = sum(array.nbytes for name, array in np.load(path).items() if name != "facts")
        assert stored_bytes < 2.5 * flat(cl_jax.load("run").adapters).nbytes  # It holds no copy of the base model.

    before = snapshot("run")
    other = ["--objective", "language", "--out", "run", "--data"]
    for arguments, message in (
        ([*other, "digits.csv", "digits.csv"], "is not what run learned as task 0"),
        ([*other, "letters.csv", "digits.csv", "--epochs", 3], "epochs was 0, now 3"),
        ([*other, "letters.csv", "digits.csv", "--general", "digits.csv"], "on other text"),
        (["learn", "run", "missing.csv"], "missing.csv does not exist"),
        (["predict", "run", "digits.csv", "--top", 2], "--top has no effect"),
        (["export", "run", "model.onnx"], "a folder for PEFT"),
        (["export", "run", "a.gguf"], "a folder for PEFT"),
        (["export", "run", "adapter", "--task", "digits"], "--task has no effect"),
        (["edit", "run", "--drop", "digits"], "sgd mixes all tasks in one adapter"),
        (["export", "run", "adapter", "--seed", 0], "--seed has no effect"),
        (["export", "run", "adapter", "--method", "sgd"], "--method has no effect"),
        (["predict", "run", "digits.csv", "--task", "digits"], "--task can only be base"),
        (["predict", "run", "digits.csv", "--decline", 0], "--decline has no effect"),
        (["predict", "run", "digits.csv", "--seed", 1], "--seed has no effect on greedy decoding"),
        ([*other, "letters.csv", "digits.csv", "--set", "train.batch_size=2"], "train.batch_size was 8, now 2"),
        (["forget", "run", "digits.csv"], "holds a language model, which takes only"),
    ):
        status, _, errors = cli(*arguments)
        assert status == 2 and message in errors and snapshot("run") == before
    Path("llama/config.json").write_text(Path("llama/config.json").read_text().replace("100.0", "99.0"))
    assert "differ from those that the run began with" in cli("predict", "run", "digits.csv")[2]


@pytest.mark.slow
def test_one_conversation_is_enough_and_is_answered(cli, files):
    turns = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}]
    Path("chat.jsonl").write_text(json.dumps({"messages": turns}))
    status, output, _ = cli(*PLAIN[:4], *PLAIN[6:], "--data", "chat.jsonl", "--epochs", 40)
    assert status == 0 and "too small to hold examples out" in output
    assert completions(cli, "run", "chat.jsonl") * 2 == cl_jax.load("run")([turns[:1], "hi"]) == ["yes"] * 2
    assert "were cut off" in cli("predict", "run", "chat.jsonl", "--set", "generate.tokens=2")[2]
    drawn = [cl_jax.load("run", seed=seed, settings={"generate.temperature": 9})(["a", "a"]) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]


@pytest.mark.parametrize("method", ["routed+self_distill", "self_distill+ewc+si"])
@pytest.mark.slow
def test_a_run_that_is_interrupted_again_and_again_ends_bit_for_bit_the_same(cli, files, monkeypatch, method):
    command = [
        *START,
        "digits.csv",
        "--method",
        method,
        "--epochs",
        1,
        "--set",
        "train.accumulate=2",
        "data.train_per_task=21",
    ]
    assert cli(*command, "--out", "whole")[0] == 0

    after_each_save(monkeypatch, lambda cursor: signal.raise_signal(signal.SIGINT))
    starts = 1
    while cli(*command, "--out", "cut", "--checkpoint-every", 0)[0] == 130:
        starts += 1
    assert starts > 4 and results_in("cut")["runs"] == results_in("whole")["runs"]
    assert np.array_equal(*(flat(cl_jax.load(name).adapters) for name in ("cut", "whole")))


@pytest.mark.slow
def test_four_devices_share_the_weights_and_agree_with_one(cli, files):
    command = [*START, "--epochs", 1, "--set", "train.batch_size=6", "--out"]
    assert cli(*command, "one")[0] == python(ROOT / "run.py", *command, "four", devices=4).returncode == 0
    one, four = (results_in(name)["runs"][0] for name in ("one", "four"))
    assert [*four["loss"][0], *four["general_loss"]] == pytest.approx([*one["loss"][0], *one["general_loss"]], abs=2e-3)
    script = """
import cl_jax, jax
model = cl_jax.load("four")
leaves = jax.tree.leaves(model._model.pretrained.weights())
print(sum(x.addressable_shards[0].data.nbytes for x in leaves) / sum(x.nbytes for x in leaves), *model(["aej="]))
"""
    share, completion = python("-c", script, devices=4).stdout.split(maxsplit=1)
    assert float(share) < 0.27 and [completion[:-1]] == cl_jax.load("four")(["aej="])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (START[:2] + START[4:], "needs a --backbone"),
        (START[:4], "needs --data"),
        ([*START, "--method", "hat"], "has no method 'hat'"),
        ([*START, "--method", "regmean"], "use routed, and then export"),
        ([*START, "--method", "routed+er"], "routed cannot be combined with er"),
        ([*START, "--scenario", "class"], "scenario has no effect"),
        ([*START, "--set", "ewc.strength=1"], "ewc.strength has no effect"),
        ([*START, "--set", "backbone.rank=4,8"], "takes one value"),
        ([*START, "--set", "backbone.layers=[query]"], "no linear layer 'query'"),
        ([*START, "--general", "missing.txt"], "missing.txt"),
        (["--general", "letters.csv"], "--general is for a language model"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(cli, files, arguments, message):
    status, _, errors = cli(*arguments, "--out", "run")
    assert status == 2 and message in errors and not Path("run").exists()


def test_a_later_task_may_take_smaller_batches_and_the_estimate_counts_the_samples(cli, files, monkeypatch):
    """Each of 4,096 samples has 62 states of 32 numbers, which makes 33 MB for each earlier task."""
    settings = ["--method", "self_distill", "--set", "self_distill.samples=4096", "self_distill.written_rows=1"]
    settings += ["self_distill.length=2"]
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=50e6))
    status, _, errors = cli(*START, "digits.csv", "--out", "large", *settings)
    assert status == 2 and "GB here, but there are 0.05" in errors and not Path("large/cl_jax.json").exists()

    assert cli(*PLAIN, "--epochs", 1)[0] == 0
    assert cli("learn", "run", "digits.csv", "--set", "train.batch_size=2", "train.accumulate=4")[0] == 0
    assert [task["settings"]["train.batch_size"] for task in results_in("run")["runs"][0]["tasks"]] == [8, 2]


def test_the_training_time_of_a_resumed_task_is_that_of_all_its_parts(cli, files, monkeypatch):
    """On this clock, each save takes a second and nothing else takes any time."""
    saves = []
    after_each_save(monkeypatch, saves.append)
    monkeypatch.setattr("time.perf_counter", lambda: float(len(saves)))
    interrupt(cli, *PLAIN, "--epochs", 1, at_batch=5)
    seconds_before = len(saves) - 1  # A checkpoint cannot know how long its own saving takes.
    assert cli(*PLAIN, "--epochs", 1)[0] == 0
    assert results_in("run")["cost"][0]["training_seconds"] == seconds_before > 3
