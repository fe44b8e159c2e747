"""From files to tokenised examples, and from those to batches."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cl_jax import InputError
from cl_jax.backbones.hub import open_model
from cl_jax.language.batching import grouped
from cl_jax.language.config import LanguageConfig
from cl_jax.language.sources import Example, read_task, text_table
from cl_jax.language.tokeniser import Tokeniser
from tests.language.tiny import END, encode, write_model


def read(origin, longest=64, model="llama", **settings):
    return read_task("source", origin, Tokeniser(open_model(model)), longest, LanguageConfig(**settings), "")


def jsonl(*records):
    Path("source.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return "source.jsonl"


def test_only_the_completion_and_its_end_are_scored_and_digits_stay_text(files):
    Path("one.csv").write_text("prompt,completion\n007,08\n")
    ((ids, scored),) = read("one.csv").train
    assert ids.tolist() == [*encode("00708"), END] and scored.tolist() == [False] * 3 + [True] * 3


def test_a_conversation_follows_the_models_template_and_scores_only_the_answers(files):
    turns = [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant"] * 2, ["hi", "yo", "ok?", "no"], strict=True)
    ]
    ((ids, scored),) = read(jsonl({"messages": turns})).train
    assert ids.tolist() == [
        n for own in turns for n in (2, *encode(f"{own['role'][0]}:{own['content']}"), END, *encode("."))
    ]
    assert ids[scored].tolist() == [*encode("yo"), END, *encode("no"), END]


def test_long_pairs_are_counted_and_long_texts_are_cut_without_losing_a_token(cli, files):
    source = jsonl({"prompt": "a" * 70, "completion": "b"}, {"prompt": "a", "completion": "b"})
    assert (
        "1 of more than 64 tokens are left out"
        in cli("--objective", "language", "--backbone", "llama", "--data", source, "--dry-run")[1]
    )
    Path("text.txt").write_bytes(b"abcdefghijklmnopqrst\r\n\r\nxy\r\n")
    scored = np.concatenate([ids[scored] for ids, scored in read("text.txt", 8, test_share=0).train])
    assert sorted(scored) == sorted([*encode("bcdefghijklmnopqrsty"), END, END])


def test_a_table_as_users_save_it_is_the_same_source(files):
    frame = pd.read_csv("letters.csv")
    untidy = frame[::-1].rename(columns=str.title).to_csv(index=False, sep=";")
    Path("untidy.csv").write_text(f"My examples\n\n{untidy};\n", "utf-8-sig")
    frame.to_json("letters.jsonl", orient="records", lines=True)
    tasks = [read(origin) for origin in ("letters.csv", "untidy.csv", "letters.jsonl", frame)]
    assert len({(task.fingerprint, b"".join(own.ids.tobytes() for own in task.test)) for task in tasks}) == 1


def test_a_csv_with_prompts_of_several_lines_keeps_the_space_before_a_completion(files):
    rows = pd.DataFrame({"prompt": ['She said, "a"\nReply:', "b, "], "completion": [" yes", " no"]})
    rows.to_csv("lines.csv", index=False)
    assert list(text_table("lines.csv", "lines.csv", "").texts("completion")) == [" yes", " no"]


def test_no_prompt_lies_on_both_sides_of_the_split(files):
    frame = pd.read_csv("letters.csv")
    task = read(pd.concat([frame, frame.assign(completion="z")]))
    train, test = ({own.ids[:4].tobytes() for own in split} for split in (task.train, task.test))
    assert len(task.test) == 16 and len(task.train) == 144 and not train & test


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "a"}, "needs the columns prompt and completion"),
        ({"prompt": "a"}, "no column 'completion'"),
        ({"prompt": "a", "completion": None}, "row 1 below the header has no completion"),
        ({"prompt": "a" * 99, "completion": "b"}, "all have more than 64 tokens"),
        ({"messages": "hello"}, "must be a list of messages"),
        ({"messages": [{"role": "user", "content": "a"}]}, "no answer by the assistant"),
    ],
)
def test_a_bad_source_is_refused_with_its_cause(files, record, message):
    with pytest.raises(InputError, match=message):
        read(jsonl(record))


@pytest.mark.parametrize(("template", "message"), [(None, "no chat template"), ("{{ messages.pop() }}", "unsafe")])
def test_a_template_must_exist_and_runs_in_a_sandbox(template, message):
    write_model("other", template=template)
    with pytest.raises(InputError, match=message):
        read(jsonl({"messages": [{"role": role, "content": "a"} for role in ("user", "assistant")]}), model="other")


def test_batches_hold_every_example_once_in_few_shapes_with_little_padding():
    lengths = np.random.RandomState(0).geometric(1 / 60, 3001) + 1
    examples = [Example(np.full(length, number), np.arange(length) > 0) for number, length in enumerate(lengths)]
    first, second = (grouped(examples, 8, (0, epoch)) for epoch in (0, 1))
    batches = [group.padded(8) for group in first]
    assert sorted(np.concatenate([batch.inputs.ids[batch.weights > 0, 0] for batch in batches])) == [*range(3001)]
    assert (
        sum(np.sum(batch.targets >= 0) for batch in batches)
        == sum(lengths - 1)
        > 0.65 * sum(batch.targets.size for batch in batches)
    )
    assert len({group[1:] for group in first + second}) <= 6 and first[0].examples[0] is not second[0].examples[0]
