"""A language model's folder through `learn`, `history`, `undo` and `report`, and through the loaded model."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cl_jax
from tests.helpers import flat, results_in, snapshot
from tests.language.helpers import completions, interrupt

BEGIN = ["learn", "bot", "letters.csv", "--objective", "language", "--backbone", "llama", "--method", "sgd"]
SHORT = ["--epochs", 1, "--set", "train.learning_rate=0.01"]


def task_settings(key):
    return [task["settings"][key] for task in results_in("bot")["runs"][0]["tasks"]]


def test_tasks_are_learned_with_their_own_settings_listed_reported_and_taken_back(cli, files):
    assert cli(*BEGIN, *SHORT)[0] == 0
    first_results = results_in("bot")
    first_answers = completions(cli, "bot", "letters.csv")
    assert "nothing to undo" in cli("undo", "bot")[2]

    assert cli("learn", "bot", "digits.csv", "--epochs", 2)[0] == 0
    assert task_settings("epochs") == [1, 2]
    assert task_settings("train.learning_rate") == [0.01, 0.01]
    _, first, second = cli("history", "bot")[1].splitlines()
    assert "letters.csv" in first and "digits.csv" in second
    loss = f"{results_in('bot')['runs'][0]['loss'][1][1]:.3f}"
    assert loss in cli("report", "bot")[1] and loss in Path("bot/report.html").read_text()

    assert "Took back change 2, learn: digits.csv" in cli("undo", "bot")[1]
    assert results_in("bot") == first_results
    assert completions(cli, "bot", "letters.csv") == first_answers
    assert len(list(Path("bot/versions").iterdir())) == 1


@pytest.mark.slow
def test_learn_makes_the_folder_that_the_main_command_makes_and_the_loaded_model_does_what_commands_do(cli, files):
    assert cli(*BEGIN, *SHORT)[0] == 0
    assert cli(*BEGIN[3:], *SHORT, "--data", "letters.csv", "digits.csv", "--out", "whole")[0] == 0
    model = cl_jax.load("bot")
    first_adapters = flat(model.adapters)

    model.learn(pd.read_csv("digits.csv"))
    assert np.array_equal(flat(model.adapters), flat(cl_jax.load("whole").adapters))
    assert [entry["examples"] for entry in model.history()] == [72, 72]
    assert model.report("pages") == Path("pages/report.html")
    model.export("adapter")
    assert Path("adapter/adapter_model.safetensors").exists()
    assert np.array_equal(flat(model.undo().adapters), first_adapters)


def test_an_unfinished_task_keeps_its_settings_and_is_lost_only_on_request(cli, files):
    assert cli(*BEGIN, *SHORT)[0] == 0
    interrupt(cli, "learn", "bot", "digits.csv", "--epochs", 2)
    before = snapshot("bot")
    status, _, errors = cli("learn", "bot", "digits.csv", "--epochs", 3)
    assert status == 2 and "epochs was 2, now 3" in errors and snapshot("bot") == before
    assert "A task is unfinished" in cli("history", "bot")[1]
    assert "never finished" in cli("undo", "bot")[1]
    assert len(cli("history", "bot")[1].splitlines()) == 2

    interrupt(cli, "learn", "bot", "digits.csv", "--epochs", 3)
    assert cli("learn", "bot", "digits.csv")[0] == 0
    assert task_settings("epochs") == [1, 3]


@pytest.mark.slow
def test_an_unfinished_task_starts_again_with_smaller_batches(cli, files):
    interrupt(cli, *BEGIN, *SHORT)
    status, _, errors = cli(*BEGIN, *SHORT, "train.batch_size=4", "train.accumulate=2")
    assert status == 0 and "starts again" in errors
    assert task_settings("train.batch_size") == [4]


def test_a_method_whose_code_was_edited_is_refused(files):
    def method(factor):
        class Decay(cl_jax.Strategy):
            def penalty(self, learner, ctx):
                return factor * 0.0

        return Decay()

    run = {"objective": "language", "backbone": "llama", "data": "letters.csv", "epochs": 1, "out": "bot"}
    assert cl_jax.run(method(1), **run) == cl_jax.run(method(1), **run)
    with pytest.raises(cl_jax.InputError, match="other code"):
        cl_jax.run(method(2), **run)


@pytest.mark.parametrize("flags", [["--epochs", 2], ["--general", "letters.csv"]])
def test_a_classifier_refuses_the_flags_of_a_language_model(cli, files, flags):
    status, _, errors = cli("learn", "model", "letters.csv", "--label", "completion", *flags)
    assert status == 2 and f"{flags[0]} has no effect on a classifier" in errors
