"""The default method: an adapter for each task, a router, and a folder that holds no example."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import cl_jax
from tests.helpers import results_in, snapshot
from tests.language.helpers import completions, write_task
from tests.language.tiny import encode

BEGIN = ["--objective", "language", "--backbone", "llama", "--set", "train.learning_rate=0.01", "routed.waves=256"]
UNRELATED = ["tell me what you want", "why not, you say", "who runs up north", "o"]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The place of a folder that has learned the letters and the digits."""
    return tmp_path_factory.mktemp("routed")


@pytest.fixture
def bot(cli, files, stored, monkeypatch):
    """A copy of that folder, which remembers its sources in the test's own place."""
    if not (stored / "bot").exists():
        status, output, errors = cli("learn", "bot", "letters.csv", "digits.csv", *BEGIN)
        assert status == 0, errors
        shutil.copytree("bot", stored / "bot")
        (stored / "printed").write_text(errors + output)
    else:
        shutil.copytree(stored / "bot", "bot")
        assert cli("learn", "bot", "letters.csv", "digits.csv")[2].count("is skipped") == 2
    return (stored / "printed").read_text()


def predictions(cli, *arguments):
    return pd.read_csv(io.StringIO(cli("predict", *arguments)[1]), dtype=str, keep_default_na=False)


def exact(folder, source, **flags):
    return cl_jax.load(folder).score(source, **flags).exact


def own_adapter(folder, task):
    cl_jax.load(folder).export("adapter", task)
    return Path("adapter/adapter_model.safetensors").read_bytes()


def test_each_prompt_gets_its_own_tasks_answer_and_any_other_gets_the_base_models(cli, bot):
    for name in ("letters", "digits"):
        rows = predictions(cli, "bot", f"{name}.csv")
        assert set(rows.task) == {name}
        assert rows.completion.tolist() == pd.read_csv(f"{name}.csv", dtype=str).completion.tolist()
    model = cl_jax.load("bot", settings={"generate.tokens": 4})
    assert model.tasks == ["letters", "digits"]
    assert model.route([*UNRELATED, "aej="]) == [*["base"] * len(UNRELATED), "letters"]
    assert model(UNRELATED) == model(UNRELATED, task="base") != model(UNRELATED, task="LETTERS")
    assert exact("bot", "letters.csv", task="digits") < 0.5


def test_a_run_says_what_it_is_doing_and_reports_answers(bot):
    assert "compiling the first step" in bot and "step 81 of 81, training loss" in bot
    assert "general prompts are still answered as the base model answers" in bot
    (run,) = results_in("bot")["runs"]
    assert run["exact"] == run["routed"] == [[1, None], [1, 1]]
    assert run["loss"][1][0] == run["loss"][0][0]


def test_routing_reads_none_of_the_models_blocks(bot, monkeypatch):
    monkeypatch.delattr("cl_jax.language.pretrained.read_base")
    assert cl_jax.load("bot").route(["aej=", "162?"]) == ["letters", "digits"]


def test_the_folder_holds_no_example_even_after_a_report(cli, bot):
    status, output, _ = cli("report", "bot")
    prompts = pd.read_csv("letters.csv").prompt
    assert status == 0 and "tuned model" in output and any(prompt in output for prompt in prompts)
    stored_bytes = b"".join(snapshot("bot").values())
    for prompt in prompts:
        ids = encode(prompt)
        spellings = [prompt.encode(), np.int32(ids).tobytes(), json.dumps(ids)[1:-1].encode()]
        assert not any(spelling in stored_bytes for spelling in spellings)

    assert cli("report", "bot", "--out", "pages")[0] == 0
    assert any(prompt in Path("pages/report.html").read_text() for prompt in prompts)


def test_a_dropped_task_goes_to_the_base_model_and_undo_brings_it_back_unless_it_is_erased(cli, bot):
    letters = own_adapter("bot", "letters")
    assert "dropped digits" in cli("edit", "bot", "--drop", "Digits")[1]
    assert cl_jax.load("bot").route(["162?", "aej="]) == ["base", "letters"]
    assert own_adapter("bot", "letters") == letters
    assert [task["task"] for task in results_in("bot")["runs"][0]["tasks"]] == ["letters"]
    assert cl_jax.load("bot").undo().route(["162?"]) == ["digits"]

    cl_jax.load("bot").drop("digits", erase=True)
    assert "nothing to undo" in cli("undo", "bot")[2]
    assert len(list(Path("bot/versions").iterdir())) == 3  # These are the router, one adapter and the samples.


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["edit", "bot", "--drop", "figures"], "there is no task 'figures': the folder has letters, digits"),
        (["edit", "bot", "--drop", "letters", "digits"], "no task would be left"),
        (["edit", "bot", "--rename", "a=b"], "--rename has no effect"),
        (["predict", "bot", "letters.csv", "--task", "0"], "there is no task '0'"),
        (["learn", "bot", "other.csv", "--task", "Base"], "cannot be called Base"),
        (["learn", "bot", "other.csv", "--valid", "a.csv", "--valid", "b.csv"], "one file for each source"),
        (["export", "bot", "out", "--task", "base"], "has no adapter"),
        (["export", "bot", "out", "--rank", "0"], "1 or more"),
        (["export", "bot", "llama", "--merged"], "holds the base model"),
        (["evaluate", "bot", "letters.csv", "--min", "exact=90"], "a share from 0 to 1"),
        (["evaluate", "bot", "letters.csv", "--min", "0.9"], "FIGURE=NUMBER"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(cli, bot, arguments, message):
    write_task("other.csv", ["x="], ["y"])
    before = snapshot(".")
    status, _, errors = cli(*arguments)
    assert status == 2 and message in errors and snapshot(".") == before


def test_evaluate_fails_below_a_threshold(cli, bot):
    write_task("test.csv", ["aej=", "bej=", "162?", "262?"], ["a", "b", "6", "6 7 8"])
    status, output, _ = cli("evaluate", "bot", "test.csv", "--json", "--min", "exact=75%")
    figures = json.loads(output)
    assert status == 0 and figures["exact"] == 0.75 and figures["examples"] == 4
    assert figures["rouge_l"] == (3 + 2 * 1 / (1 + 3)) / 4 and figures["tasks"] == {"letters": 2, "digits": 2}
    status, output, errors = cli("evaluate", "bot", "test.csv", "--min", "exact=0.8", "--max", "loss=100")
    assert status == 1 and "75.0% exact" in output and "exact is 0.75, which is below 0.8" in errors


@pytest.mark.slow
def test_learning_three_tasks_and_dropping_one_equals_learning_the_others_in_any_order(cli, files):
    prompts = [f"{a}{b}#" for a in "nopqrs" for b in "tuvwxyz"]
    write_task("pairs.csv", prompts, [prompt[1] for prompt in prompts])
    assert cli("learn", "all", "letters.csv", "digits.csv", "pairs.csv", *BEGIN, "--epochs", 2)[0] == 0
    assert cli("edit", "all", "--drop", "digits")[0] == 0
    assert cli("learn", "two", "pairs.csv", *BEGIN, "--epochs", 2)[0] == 0
    assert cli("learn", "two", "letters.csv")[0] == 0

    for task in ("letters", "pairs", None):
        assert own_adapter("all", task) == own_adapter("two", task)

    def router(folder):
        latest = json.loads(Path(folder, "cl_jax.json").read_text())["history"][-1]["file"]
        with np.load(Path(folder, "versions", latest)) as arrays:
            return np.sort(arrays["weights"], axis=1), np.sort(arrays["bars"])  # The classes come in another order.

    for first, second in zip(router("all"), router("two"), strict=True):
        assert_allclose(first, second, atol=1e-9)
    mixed = ["".join(symbols) for symbols in np.random.RandomState(0).choice(list("aej=16?nt#"), (200, 4))]
    routes = cl_jax.load("all").route(mixed)
    assert routes == cl_jax.load("two").route(mixed) and len(set(routes)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("is_gone", [False, True])
def test_a_task_is_continued_without_losing_what_it_knew(cli, bot, is_gone):
    prompts = [f"{a}{b}{c}=" for a in "nopq" for b in "rstuv" for c in "wxyz"]
    write_task("february.csv", prompts, [prompt[2] for prompt in prompts])
    digits = own_adapter("bot", "digits")
    Path("letters.csv").rename("january.csv" if is_gone else "letters.csv")
    status, output, errors = cli("learn", "bot", "february.csv", "--task", "letters")
    assert status == 0 and ("letters.csv is gone" in output) == ("is kept beside" in errors) == is_gone

    assert cl_jax.load("bot").tasks == ["letters", "digits"]
    assert set(predictions(cli, "bot", "february.csv").task) == {"letters"}
    assert exact("bot", "february.csv") > 0.95
    assert exact("bot", "january.csv" if is_gone else "letters.csv") > 0.95
    assert own_adapter("bot", "digits") == digits


@pytest.mark.slow
def test_a_later_answer_to_a_prompt_replaces_the_earlier_one(cli, bot):
    prompts = [prompt for prompt in pd.read_csv("letters.csv").prompt if prompt[0] == "a"]
    write_task("corrections.csv", prompts, ["z"] * len(prompts))
    assert cli("learn", "bot", "corrections.csv", "--task", "letters")[0] == 0
    assert completions(cli, "bot", "corrections.csv") == ["z"] * len(prompts)
    assert cl_jax.load("bot")(["bej=", "cfk=", "dim="]) == ["b", "c", "d"]


@pytest.mark.slow
def test_a_source_like_an_earlier_one_is_pointed_out_and_gets_a_name_of_its_own(cli, bot):
    Path("later").mkdir()
    pd.read_csv("letters.csv")[::2].to_csv("later/letters.csv", index=False)
    write_task("valid.csv", ["aej=", "bej=", "cej="], ["a", "b", "c"])
    status, _, errors = cli("learn", "bot", "later/letters.csv", "--valid", "valid.csv", "--max-steps", 7)
    assert status == 0 and "cannot be told from the task letters" in errors and "--task letters" in errors
    assert "40 training examples, 3 to validate on" in errors and "step 7 of 7," in errors
    assert cl_jax.load("bot").tasks == ["letters", "digits", "letters-2"]
    assert "letters and letters-2 look too alike" in cli("export", "bot", "adapter", "--refit", 0)[1]


@pytest.mark.slow
def test_one_exported_adapter_does_both_tasks_at_the_rank_that_is_asked_for(cli, bot):
    status, output, _ = cli("export", "bot", "adapter", "--rank", 12)
    assert status == 0 and "exported exact" in output and "too alike" not in output
    assert json.loads(Path("adapter/adapter_config.json").read_text())["r"] == 12
    assert min(exact("bot", f"{name}.csv", task="merged") for name in ("letters", "digits")) > 0.8

    Path("digits.csv").unlink()
    status, output, errors = cli("export", "bot", "adapter")
    assert status == 0 and "digits.csv is gone" in output and "is not refitted" in errors
    assert json.loads(Path("adapter/adapter_config.json").read_text())["r"] == 32
    assert "holds an adapter" in cli("export", "bot", "adapter", "--merged")[2]
