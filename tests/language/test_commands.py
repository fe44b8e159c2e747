"""A language model through the commands."""

import io
import json
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import cl_jax
from cl_jax.storage.checkpoints import Checkpoints
from tests.helpers import ROOT, flat, python, results_in, snapshot

START = ["--objective", "language", "--backbone", "llama", "--data", "letters.csv"]
PLAIN = [*START, "--method", "sgd", "--out", "run", "--set", "train.learning_rate=0.01"]


def completions(cli, *arguments):
    status, output, errors = cli("predict", *arguments)
    assert status == 0, errors
    return pd.read_csv(io.StringIO(output), dtype=str, keep_default_na=False).completion.tolist()


def test_it_learns_reports_the_cost_predicts_and_goes_on_without_its_first_file(cli, files):
    status, output, _ = cli(*PLAIN)
    assert status == 0 and "no --general was given" in output and "general text" in output
    assert completions(cli, "run", "letters.csv") == pd.read_csv("letters.csv").completion.tolist()
    before = snapshot("run")
    assert (
        cli(*PLAIN)[1] == output and "is skipped" in cli("learn", "run", "letters.csv")[2] and snapshot("run") == before
    )

    Path("letters.csv").unlink()
    status, output, _ = cli("learn", "run", "digits.csv")
    (run,) = results_in("run")["runs"]
    assert status == 0 and f"{run['loss'][1][0]:.3f}" in output and len(run["general_loss"]) == 3
    assert run["loss"][0][1] is None and run["loss"][1][0] > 1 > run["loss"][1][1]
    assert cl_jax.load("run")(["162?", "381?"]) == ["6", "8"]
    assert cli(*PLAIN, "--data", "digits.csv")[0] == 0
    assert all(
        "/body/" in name or name.startswith("serving/") for name in Checkpoints(Path("run/checkpoints")).latest().arrays
    )

    before, other = snapshot("run"), ["--objective", "language", "--out", "run", "--data"]
    for arguments, message in (
        ([*other, "digits.csv", "digits.csv"], "is not what run learned as task 0"),
        ([*other, "letters.csv", "digits.csv", "--epochs", 3], "epochs was 0, now 3"),
        ([*other, "letters.csv", "digits.csv", "--general", "digits.csv"], "on other text"),
        (["learn", "run", "missing.csv"], "missing.csv does not exist"),
        (["predict", "run", "digits.csv", "--top", 2], "--top has no effect"),
        (["export", "run", "model.onnx"], "a folder for PEFT"),
        (["undo", "run"], "holds a language model"),
        (["report", "run"], "language model's results"),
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


@pytest.mark.parametrize("method", ["sgd", pytest.param("self_distill+ewc+si", marks=pytest.mark.slow)])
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

    def save(self, checkpoint, save=Checkpoints.save):
        save(self, checkpoint)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Checkpoints, "save", save)
    starts = 1
    while cli(*command, "--out", "cut", "--checkpoint-every", 0)[0] == 130:
        starts += 1
    assert starts > 4 and results_in("cut")["runs"] == results_in("whole")["runs"]
    assert np.array_equal(*(flat(cl_jax.load(name).adapters) for name in ("cut", "whole")))


@pytest.mark.slow
def test_accumulation_and_rematerialisation_take_the_same_steps(files):
    def adapters(name, **settings):
        rows = pd.read_csv("letters.csv")[:16]
        cl_jax.run(
            "sgd",
            objective="language",
            backbone="llama",
            data=rows,
            out=name,
            epochs=3,
            settings={"data.test_share": 0} | settings,
        )
        return flat(jax.tree.map(np.asarray, cl_jax.load(name).adapters))

    whole = adapters("whole", **{"train.batch_size": 16})
    np.testing.assert_allclose(adapters("parts", **{"train.accumulate": 2, "train.remat": True}), whole, atol=1e-4)


@pytest.mark.slow
def test_four_devices_share_the_weights_and_agree_with_one(cli, files):
    command = [*START, "--epochs", 1, "--set", "train.batch_size=6", "--out"]
    assert cli(*command, "one")[0] == python(ROOT / "run.py", *command, "four", devices=4).returncode == 0
    one, four = (results_in(name)["runs"][0] for name in ("one", "four"))
    assert [*four["loss"][0], *four["general_loss"]] == pytest.approx([*one["loss"][0], *one["general_loss"]], abs=2e-3)
    script = """
import cl_jax, jax
model = cl_jax.load("four")
leaves = jax.tree.leaves(model._base)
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


def test_a_stored_folder_predicts_as_it_did(cli, files):
    shutil.copytree(ROOT / "tests" / "fixtures" / "format-3" / "language", "run")
    assert completions(cli, "run", "letters.csv") == pd.read_csv("letters.csv").completion.tolist()


@pytest.mark.slow
def test_a_stored_folder_goes_on(cli, files):
    shutil.copytree(ROOT / "tests" / "fixtures" / "format-3" / "language", "run")
    first = results_in("run")["runs"][0]["loss"][0][0]
    assert cli("learn", "run", "digits.csv")[0] == 0 and results_in("run")["runs"][0]["loss"][0] == [first, None]
