"""Folders that released versions stored. Those under `sentencepiece` were trained on pieces that were encoded alone."""

import shutil

import pandas as pd
import pytest

import cl_jax
from tests.helpers import ROOT, results_in
from tests.language.helpers import command, completions, jsonl
from tests.language.tiny import TEMPLATE, write_sentencepiece_model

FORMAT_3 = ROOT / "tests" / "fixtures" / "format-3"


@pytest.fixture
def stored():
    shutil.copytree(FORMAT_3 / "sentencepiece", ".", dirs_exist_ok=True)
    write_sentencepiece_model("model", TEMPLATE)


def test_a_stored_folder_predicts_as_it_did(cli, files):
    shutil.copytree(FORMAT_3 / "language", "run")
    assert completions(cli, "run", "letters.csv") == pd.read_csv("letters.csv").completion.tolist()


@pytest.mark.slow
def test_a_stored_folder_goes_on(cli, files):
    shutil.copytree(FORMAT_3 / "language", "run")
    first = results_in("run")["runs"][0]["loss"][0][0]
    config = results_in("run")["config"]
    assert cli("learn", "run", "letters.csv", "digits.csv")[0] == 0
    results = results_in("run")
    assert results["config"].items() >= config.items() and "routed" not in results["method"]
    (run,) = results["runs"]
    assert run["loss"][0] == [first, None] and None not in (*run["loss"][1], *run["general_loss"])

    shutil.rmtree("run/kept")
    assert cli("undo", "run")[0] == 0
    assert "letters.csv is gone" in cli("learn", "run", "digits.csv")[1]
    assert cli("report", "run")[0] == 0


def test_folders_that_learned_other_tokens_predict_as_they_did(stored):
    assert cl_jax.load("pairs")(["id=", "ok?", "no:", " zz"]) == ["42", "yes", "7", ""]
    assert cl_jax.load("chat")(["hi", "who?", "zz"]) == ["yo", "me", "no"]


@pytest.mark.parametrize(("name", "flags"), [("pairs", ["--general", "general.txt"]), ("chat", [])])
def test_they_know_the_sources_that_they_learned_from_others(cli, stored, name, flags):
    (before,) = results_in(name)["runs"]
    assert cli(*command("model", f"{name}.jsonl", "--out", name, *flags))[0] == 0
    assert "is skipped" in cli("learn", name, f"{name}.jsonl")[2]
    (after,) = results_in(name)["runs"]
    assert after.pop("tasks")[0].items() >= before.pop("tasks")[0].items()
    assert after.items() >= before.items()
    other = jsonl({"prompt": "a", "completion": "b"})
    assert "is not what" in cli(*command("model", other, "--out", name))[2]


@pytest.mark.slow
def test_they_go_on_with_the_tokens_of_whole_texts(cli, stored):
    source = jsonl({"prompt": "a=", "completion": "1"}, {"prompt": "b=", "completion": " 2"})
    assert cli("learn", "pairs", source)[0] == 0
    assert completions(cli, "pairs", source) == ["1", " 2"]
    assert cli("learn", "pairs", "pairs.jsonl", source)[2].count("is skipped") == 2
    assert "pairs.jsonl" in cli("history", "pairs")[1]
    assert cli("undo", "pairs")[0] == 0
    assert completions(cli, "pairs", "pairs.jsonl") == ["42", "yes", "7"]


def test_an_unfinished_task_goes_on_from_its_checkpoint(cli, stored):
    status, _, errors = cli(*command("model", "pairs.jsonl", "--out", "unfinished"))
    assert status == 0 and "dropped" not in errors
    assert cl_jax.load("unfinished")(["id=", "ok?", "no:"]) == ["42", "yes", "7"]
