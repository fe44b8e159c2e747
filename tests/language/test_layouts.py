"""The files that fine-tuners have, seen through `--dry-run`."""

import json
from pathlib import Path

import pandas as pd
import pytest

import cl_jax
from tests.helpers import results_in
from tests.language.helpers import completions, dry_run, jsonl, refusal, train, turns
from tests.language.tiny import TEMPLATE, write_byte_model

TOOL_TEMPLATE = (
    "{% if tools is not none %}tools:{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<turn>{{ m.role[0] }}:{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>a:{% endif %}"
)
CALL = {"name": "add", "arguments": {"x": 1}}
SCHEMA = {"type": "function", "function": {"name": "add"}}
HI = "<turn>u:hi</s>.<turn>a:«yo</s>»."


@pytest.fixture(autouse=True)
def models():
    write_byte_model("chat", TEMPLATE)
    write_byte_model("tools", TOOL_TEMPLATE)
    write_byte_model("base")


def parts(kind, key, *texts):
    return [{"type": kind, key: text} for text in texts]


@pytest.mark.parametrize(
    ("record", "columns", "expected"),
    [
        ({"prompt": "007", "completion": 2.0, "text": "unused"}, "columns prompt, completion", "007«2.0</s>»"),
        ({"text": "a b"}, "column text", "a« b</s>»"),
        ({"messages": turns("hi", "yo"), "prompt": "hi", "text": "unused"}, "column messages", HI),
        ({"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]}, "conversations", HI),
        ({"messages": turns(parts("text", "text", "h", "i"), parts("text", "value", "yo"))}, "messages", HI),
        ({"instruction": "hi", "input": "", "output": "yo", "text": "unused"}, "instruction, input, output", HI),
        ({"prompt": turns("hi"), "completion": turns("", "yo")[1:]}, "prompt, completion", HI),
        ({"prompt": turns("hi"), "completion": "yo"}, "prompt, completion", HI),
        (
            {"instruction": "a", "input": "b", "output": "c", "system": "s", "history": [["d", "e"]]},
            "history, system",
            "<turn>s:s</s>.<turn>u:d</s>.<turn>a:«e</s>».<turn>u:a\n\nb</s>.<turn>a:«c</s>».",
        ),
        (
            {"prompt": turns("a", "b", "hi"), "completion": turns("", "yo")[1:]},
            "prompt, completion",
            f"<turn>u:a</s>.<turn>a:b</s>.{HI}",
        ),
        (
            {"messages": [*turns("a"), {"role": "assistant", "content": "b", "weight": 0}, *turns("hi", "yo")]},
            "messages",
            f"<turn>u:a</s>.<turn>a:b</s>.{HI}",
        ),
    ],
)
def test_each_layout_is_read_and_its_columns_are_named(cli, record, columns, expected):
    description, example = dry_run(cli, "chat", jsonl(record))
    assert example == expected
    assert f"{columns}\n" in description


def test_a_model_without_a_template_gets_instructions_in_alpacas_format_but_no_conversations(cli):
    description, example = dry_run(cli, "base", jsonl({"instruction": "Add.", "input": "1 2", "output": "3"}))
    assert example == "### Instruction:\nAdd.\n\n1 2\n\n### Response:\n«3</s>»"
    assert "Alpaca's format" in description
    assert "no chat template" in refusal(cli, "base", jsonl({"messages": turns("hi", "yo")}))


@pytest.mark.parametrize(
    "record",
    [
        {
            "messages": [
                *turns("hi"),
                {"role": "assistant", "content": None, "tool_calls": [{"function": CALL | {"arguments": '{"x": 1}'}}]},
                {"role": "tool", "content": "2"},
                {"role": "assistant", "content": "yo"},
            ],
            "tools": [SCHEMA],
        },
        {
            "conversations": [
                {"from": "human", "value": "hi"},
                {"from": "function_call", "value": json.dumps(CALL)},
                {"from": "observation", "value": "2"},
                {"from": "gpt", "value": "yo"},
            ],
            "tools": json.dumps([SCHEMA["function"]]),
        },
        {
            "messages": [
                *turns("hi", parts("tool_call", "value", json.dumps(CALL))),
                {"role": "tool", "content": parts("text", "value", "2")},
                {"role": "assistant", "content": parts("reasoning", "value", "y") + parts("text", "value", "o")},
            ],
            "tools": json.dumps([SCHEMA]),
        },
    ],
)
def test_tools_and_their_calls_are_rendered_and_learned_or_refused(cli, record):
    _, example = dry_run(cli, "tools", jsonl(record))
    assert example == (
        f"tools:{json.dumps([SCHEMA])}<turn>u:hi</s><turn>a:«{json.dumps(CALL)}</s>»<turn>t:2</s><turn>a:«yo</s>»"
    )
    assert "line 1 has tools, which the chat template of chat cannot show" in refusal(cli, "chat", jsonl(record))
    without_tools = {key: value for key, value in record.items() if key != "tools"}
    assert "line 1 has a tool call, which" in refusal(cli, "chat", jsonl(without_tools))


def test_a_template_that_asks_whether_there_are_tools_gets_none(cli):
    _, example = dry_run(cli, "tools", jsonl({"messages": turns("hi", "yo"), "tools": "[]"}))
    assert example == "<turn>u:hi</s><turn>a:«yo</s>»"


def test_conversations_are_the_same_in_a_csv_in_parquet_and_in_json(cli):
    messages = [*turns("a"), {"role": "assistant", "content": "b", "weight": 0}, *turns("hi", "yo")]
    pd.DataFrame({"messages": [messages]}).to_parquet("chat.parquet")
    pd.DataFrame({"messages": [json.dumps(messages)]}).to_csv("chat.csv", index=False)
    Path("chat.json").write_text(json.dumps([{"Messages": messages}], indent=1))
    for name in ("chat.parquet", "chat.csv", "chat.json"):
        assert dry_run(cli, "chat", name)[1] == f"<turn>u:a</s>.<turn>a:b</s>.{HI}"


def test_completions_that_are_marked_as_bad_are_not_learned(cli):
    rows = [{"prompt": "a", "completion": "bad", "label": False}, {"prompt": "b", "completion": "good", "label": True}]
    description, example = dry_run(cli, "base", jsonl(*rows))
    assert "1 training examples" in description
    assert example == "b«good</s>»"


def test_other_columns_are_named_by_flags(cli):
    source = jsonl({"subject": "a", "body": "b", "answer": "c"})
    assert "name the prompts' column with --text" in refusal(cli, "base", source)
    assert dry_run(cli, "base", source, "--text", "subject", "--text", "body", "--label", "answer")[1] == "a\nb«c</s>»"
    assert dry_run(cli, "base", source, "--text", "body")[1] == "b«</s>»"
    assert "no column 'reply'" in refusal(cli, "base", source, "--text", "body", "--label", "reply")


def test_a_folder_remembers_the_columns_and_a_dry_run_leaves_it_alone(cli, files):
    for name in ("letters", "digits"):
        pd.read_csv(f"{name}.csv").set_axis(["question", "answer"], axis=1).to_csv(f"my_{name}.csv", index=False)
    train(cli, "llama", "my_letters.csv", "--text", "question", "--label", "answer")
    assert completions(cli, "run", "my_letters.csv") == pd.read_csv("letters.csv").completion.tolist()
    assert cli("evaluate", "run", "my_letters.csv")[1] == cli("evaluate", "run", "letters.csv")[1]
    status, output, _ = cli("learn", "run", "my_digits.csv", "--dry-run")
    assert status == 0 and "from the columns question, answer" in output and "?«" in output
    assert len(results_in("run")["runs"][0]["tasks"]) == 1


def test_each_document_of_a_folder_is_a_text_and_each_line_of_a_text_file(cli):
    Path("docs/more").mkdir(parents=True)
    Path("docs/a.md").write_bytes(b"# Title\r\n\r\nBody\r\n")
    Path("docs/more/b.TXT").write_text("one\ntwo\nthree\n")
    Path("docs/.hidden.md").write_text("no")
    Path("docs/logo.png").write_bytes(b"\x89PNG")
    assert "2 training examples" in dry_run(cli, "base", "docs")[0]
    assert "3 training examples" in dry_run(cli, "base", "docs/more/b.TXT")[0]
    assert dry_run(cli, "base", "docs/a.md")[1] == "#« Title\n\nBody\n</s>»"
    jsonl({"text": "a"}, name="docs/rows.jsonl")
    assert "has the table docs/rows.jsonl" in refusal(cli, "base", "docs")


def test_long_pairs_are_counted(cli):
    source = jsonl({"prompt": "a" * 600, "completion": "b"}, {"prompt": "a", "completion": "b"})
    assert "1 of more than 512 tokens are left out" in dry_run(cli, "base", source)[0]


def test_a_csv_with_prompts_of_several_lines_keeps_the_space_before_a_completion(cli):
    pd.DataFrame({"prompt": ['She said, "a"\nReply:'], "completion": [" yes"]}).to_csv("lines.csv", index=False)
    assert dry_run(cli, "base", "lines.csv")[1] == 'She said, "a"\nReply:« yes</s>»'


def test_a_table_as_users_save_it_is_the_same_source(cli, files):
    frame = pd.read_csv("letters.csv")
    untidy = frame[::-1].rename(columns=str.title).to_csv(index=False, sep=";")
    Path("untidy.csv").write_text(f"My examples\n\n{untidy};\n", "utf-8-sig")
    frame.to_json("letters.jsonl", orient="records", lines=True)
    first = cl_jax.run("sgd", objective="language", backbone="llama", data=frame, out="run", epochs=1)
    status, _, errors = cli("learn", "run", "letters.csv", "untidy.csv", "letters.jsonl")
    assert status == 0 and errors.count("is skipped") == 3
    assert results_in("run") == first


def test_conversations_that_all_open_alike_are_split(cli):
    follow_ups = [{"messages": turns("hi", "hello", f"question {number}", "answer")} for number in range(20)]
    assert "18 training examples, 2 held out" in dry_run(cli, "chat", jsonl(*follow_ups))[0]
    greetings = [{"messages": turns("hi", f"hello {number}")} for number in range(20)]
    assert "18 training examples, 2 held out" in dry_run(cli, "chat", jsonl(*greetings))[0]
    assert "too few to hold out" in dry_run(cli, "chat", jsonl(*greetings[:3]))[0]


def test_no_prompt_lies_on_both_sides_of_the_split(cli):
    """A tenth would be four examples, but each prompt has three."""
    rows = [{"prompt": f"question {number}", "completion": answer} for number in range(14) for answer in "abc"]
    assert "39 training examples, 3 held out" in dry_run(cli, "base", jsonl(*rows))[0]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"completion": "b"}, "line 2 has no prompt"),
        ({"prompt": "a", "completion": None}, "line 2 has no completion"),
        ({"instruction": "a", "output": " "}, "line 2 has no output"),
        ({"instruction": "", "output": "b"}, "line 2 has no instruction"),
        ({"messages": "hello"}, "line 2 must have a list of messages"),
        ({"messages": turns("a")}, "line 2 has no answer by the assistant"),
        ({"messages": turns("a", None)}, "line 2, message 2 has no content"),
        ({"messages": turns(None, "b")}, "line 2, message 1 has no content"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "line 2, message 1 has the role 'narrator'"),
        ({"messages": turns(parts("image_url", "image_url", "x"), "b")}, "a part of the type 'image_url'"),
        ({"messages": [*turns("a"), {"role": "assistant", "content": "b", "weight": 0.5}]}, "has the weight 0.5"),
        ({"messages": turns("a", parts("tool_call", "value", "{"))}, "message 2 has a tool call that is not an object"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(cli, record, message):
    good_rows = {
        "completion": {"prompt": "a", "completion": "b"},
        "output": {"instruction": "a", "output": "b"},
        "messages": {"messages": turns("a", "b")},
    }
    assert message in refusal(cli, "chat", jsonl(good_rows[list(record)[-1]], record))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "a"}, "needs the columns prompt and completion"),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "text": "d"}, "no column 'completion'"),
        ({"prompt": "a" * 999, "completion": "b"}, "all have more than 512 tokens"),
    ],
)
def test_a_bad_source_is_refused_with_its_cause(cli, record, message):
    assert message in refusal(cli, "chat", jsonl(record))
