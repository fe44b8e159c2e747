"""What a language model is trained on: the tokens of whole texts, each with the same weight."""

import datetime
import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, softmax

import cl_jax
from cl_jax.methods.language import TextReplay
from tests.helpers import flat, results_in, snapshot
from tests.language.helpers import command, completions, dry_run, interrupt, jsonl, refusal, train, turns
from tests.language.tiny import (
    END,
    TEMPLATE,
    edit_json,
    encode,
    write_byte_model,
    write_model,
    write_sentencepiece_model,
)

START = 0
SPACE_Y = 46  # The tiny SentencePiece has this token for " y".
HI = {"messages": turns("hi", "yo")}
LONG_ANSWER = " no, that is not so at all"


def loss_on(model, ids, first_scored):
    log_probabilities = log_softmax(np.asarray(model.logits([ids]))[0], axis=1)
    return -np.mean([log_probabilities[place - 1, ids[place]] for place in range(first_scored, len(ids))])


def test_a_sentencepiece_model_learns_the_tokens_of_the_whole_text_and_keeps_a_leading_space(cli):
    write_sentencepiece_model("model")
    pairs = {"id=": "42", "ok?": " yes", "no:": " 7"}
    source = jsonl(*({"prompt": prompt, "completion": answer} for prompt, answer in pairs.items()))
    train(cli, "model", source, "--epochs", 60)
    model = cl_jax.load("run")
    assert model(list(pairs)) == model([f"<s> {prompt}" for prompt in pairs]) == list(pairs.values())
    # These two were not learned, so their losses are large, and would differ on other tokens.
    for prompt, answer, ids in (("a=", "42", encode("42")), ("a=", " yes", [SPACE_Y, *encode("es")])):
        found = model.score(pd.DataFrame({"prompt": [prompt], "completion": [answer]}))
        assert found.loss == pytest.approx(loss_on(model, [START, *encode(" a="), *ids, END], 4), abs=1e-4)


@pytest.mark.slow
def test_a_prompt_that_ends_inside_a_token_is_answered_as_it_was_learned(cli):
    write_sentencepiece_model("model")
    pairs = {"a: ": "yes", "b: ": "no", "c=": "#1", "d=": "2"}
    source = jsonl(*({"prompt": prompt, "completion": answer} for prompt, answer in pairs.items()))
    assert "some prompts end inside a token" in train(cli, "model", source, "--epochs", 80)
    assert completions(cli, "run", source) == list(pairs.values())


@pytest.mark.parametrize(
    ("record", "expected", "tokens"),
    [
        ({"text": "<s>ab</s>"}, "<s>«ab</s>»", 4),
        ({"prompt": "<s>a", "completion": "b</s>\n"}, "<s>a«b</s>»", 4),
        ({"messages": turns("a", "b</s>")}, "<turn>u:a</s>.<turn>a:«b</s>».", 12),
    ],
)
def test_special_tokens_that_a_text_has_are_not_doubled_and_no_turn_gains_a_space(cli, record, expected, tokens):
    write_sentencepiece_model("model", TEMPLATE)
    description, example = dry_run(cli, "model", jsonl(record))
    assert example == expected
    assert f"of {tokens} tokens" in description


@pytest.mark.parametrize("token_map", [{"eos_token": {"content": "</s>"}}, None])
def test_a_template_gets_an_end_token_that_only_another_file_names(cli, token_map):
    write_model("model", template=TEMPLATE, eos_token_id=2 if token_map else END)
    Path("model/tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    if token_map:
        Path("model/special_tokens_map.json").write_text(json.dumps(token_map))
    assert dry_run(cli, "model", jsonl(HI))[1] == "<turn>u:hi</s>.<turn>a:«yo</s>»."


@pytest.mark.parametrize("turn_end", ["<s>.", pytest.param(" ##", marks=pytest.mark.slow)])
def test_generation_stops_where_the_template_ends_a_turn(cli, turn_end):
    write_model("model", template=TEMPLATE.replace("{{ eos_token }}.", turn_end))
    train(cli, "model", jsonl(HI), "--epochs", 40)
    status, output, errors = cli("predict", "run", "source.jsonl")
    assert status == 0 and output.endswith(",yo\n") and "cut off" not in errors


def test_a_template_may_mark_what_is_generated(cli):
    marked = TEMPLATE.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}")
    write_model("model", template=marked)
    assert dry_run(cli, "model", jsonl(HI))[1] == "<turn>u:hi</s>.<turn>a:«yo</s>»."


def test_an_answer_that_later_turns_rewrite_is_learned_as_it_is_generated(cli):
    reasons_last = TEMPLATE.replace("{{ m.content }}", "{{ m.reasoning_content if loop.last }}{{ m.content }}")
    write_byte_model("model", reasons_last)
    messages = turns("a", "b", "c", "d")
    messages[1]["reasoning_content"] = "why:"
    assert "2 training examples" in dry_run(cli, "model", jsonl({"messages": messages}))[0]
    messages[3]["weight"] = 0
    assert dry_run(cli, "model", jsonl({"messages": messages}))[1] == "<turn>u:a</s>.<turn>a:«why:b</s>»."


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.pop() }}", "unsafe"),
        ("{% if %}", "is not valid Jinja"),
        ("{{ raise_exception('no such role') }}", "line 1: the chat template of model fails on it: no such role"),
        ("{{ messages[0].content }}", "does not show the assistant's answers"),
    ],
)
def test_a_template_that_cannot_be_used_is_refused_with_the_cause(cli, template, message):
    write_model("model", template=template)
    assert message in refusal(cli, "model", jsonl(HI))


def set_today(monkeypatch, day):
    class Today(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return cls(2030, 1, day, tzinfo=tz)

    monkeypatch.setattr(datetime, "datetime", Today)


def test_a_template_that_writes_the_date_resumes_and_is_finished_on_the_next_day(cli, monkeypatch):
    write_model("model", template="{{ strftime_now('%d') }}" + TEMPLATE)
    source = jsonl(*({"messages": turns(letter, "yo")} for letter in "abcdefghij"))
    arguments = command("model", source, "--method", "sgd", "--epochs", 3, "--out")
    set_today(monkeypatch, 1)
    assert dry_run(cli, "model", source)[1].startswith("01<turn>")
    assert cli(*arguments, "whole")[0] == 0
    interrupt(cli, *arguments, "cut")

    set_today(monkeypatch, 2)
    assert cli(*arguments, "cut")[0] == 0
    assert results_in("cut")["runs"] == results_in("whole")["runs"]
    before = snapshot("whole")
    assert cli(*arguments, "whole")[0] == 0
    assert "is skipped" in cli("learn", "whole", source)[2]
    assert snapshot("whole") == before


@pytest.mark.parametrize("name", ["chat_template.jinja", "special_tokens_map.json"])
def test_a_template_or_a_special_token_that_is_replaced_is_refused(cli, name):
    write_model("model")
    Path("model/chat_template.jinja").write_text(TEMPLATE)
    train(cli, "model", jsonl(HI), "--epochs", 1)
    Path("model", name).write_text('{"eos_token": "<turn>"}')
    for arguments in (
        ["predict", "run", "source.jsonl"],
        ["export", "run", "adapter"],
        ["learn", "run", "source.jsonl"],
    ):
        status, _, errors = cli(*arguments)
        assert status == 2 and "differ from those that the run began with" in errors


def test_a_long_text_is_cut_without_losing_a_token(cli, files):
    Path("text.txt").write_bytes(b"abcdefghijklmnopqrst\r\n\r\n")
    train(cli, "llama", "text.txt", "--epochs", 1, "--set", "backbone.size=8")
    model = cl_jax.load("run")
    pieces = [encode("abcdefgh"), encode("hijklmno"), [*encode("opqrst"), END]]
    expected = np.average([loss_on(model, ids, 1) for ids in pieces], weights=[7, 7, 6])
    assert model.score("text.txt").loss == pytest.approx(expected, abs=1e-4)


def mostly_long_answers():
    """Return 300 prompts that say nothing of their answer, which is short in 30% of them."""
    answers = [" yes" if number % 10 < 3 else LONG_ANSWER for number in range(300)]
    return pd.DataFrame({"prompt": "ok?", "completion": answers})


def share_of_short_answers(folder):
    probabilities = softmax(np.asarray(cl_jax.load(folder).logits([encode("ok? ")]))[0, -1])
    return probabilities[encode("y")[0]]


@pytest.mark.parametrize(
    "settings",
    [{}, pytest.param({"train.batch_size": 2, "train.accumulate": 4}, marks=pytest.mark.slow)],
)
def test_a_short_answer_is_learned_to_be_as_likely_as_the_data_has_it(files, settings):
    settings |= {"train.learning_rate": 0.01, "data.test_share": 0}
    cl_jax.run("sgd", objective="language", backbone="llama", data=mostly_long_answers(), out="run", settings=settings)
    assert share_of_short_answers("run") == pytest.approx(0.3, abs=0.04)


@pytest.mark.slow
def test_replay_keeps_a_short_answer_as_likely_as_the_data_has_it(files):
    data = [mostly_long_answers(), "digits.csv"]
    settings = {"train.learning_rate": 0.01, "data.test_share": 0, "epochs": 20}
    method = TextReplay(task_rows=1, strength=0.2)
    cl_jax.run(method, objective="language", backbone="llama", data=data, out="run", settings=settings)
    assert share_of_short_answers("run") == pytest.approx(0.3, abs=0.15)


@pytest.mark.slow
def test_accumulating_passes_gives_the_result_of_one_large_batch(files):
    rows = pd.read_csv("letters.csv")[:29]
    rows["completion"] *= 1 + np.arange(29) % 7

    def adapters(name, **settings):
        settings["data.test_share"] = 0
        cl_jax.run("sgd", objective="language", backbone="llama", data=rows, out=name, epochs=3, settings=settings)
        return flat(jax.tree.map(np.asarray, cl_jax.load(name).adapters))

    whole = adapters("whole", **{"train.batch_size": 12})
    parts = adapters("parts", **{"train.batch_size": 3, "train.accumulate": 4, "train.remat": True})
    np.testing.assert_allclose(parts, whole, atol=1e-4)


def test_a_gpt2_tokenizer_splits_words_as_transformers_does_whatever_its_file_says(cli):
    """The file keeps digits apart, as SmolLM2's does. transformers ignores that step, and so joins the two."""
    write_model("model")
    tokenizer = json.loads(Path("model/tokenizer.json").read_text())
    vocabulary = {"42" if token == "-" else token: number for token, number in tokenizer["model"]["vocab"].items()}
    digits = {"type": "Digits", "individual_digits": True}
    edit_json(
        "model/tokenizer.json",
        model={"type": "BPE", "merges": ["4 2"], "vocab": vocabulary},
        pre_tokenizer={"type": "Sequence", "pretokenizers": [digits, tokenizer["pre_tokenizer"]]},
    )
    assert "of 4 tokens" in dry_run(cli, "model", jsonl({"text": "a42"}))[0]
    edit_json("model/tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert "of 3 tokens" in dry_run(cli, "model", "source.jsonl")[0]
