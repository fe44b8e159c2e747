"""Running the commands on a language model, and reading what they print."""

import io
import json
import signal
from pathlib import Path

import pandas as pd
import pytest

from tests.helpers import after_each_save


def jsonl(*records, name="source.jsonl"):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def write_task(name, prompts, answers):
    pd.DataFrame({"prompt": prompts, "completion": answers}).to_csv(name, index=False)


def turns(*contents):
    """Return a conversation in which the user and the assistant take turns."""
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(contents)]


def command(model, source, *flags):
    return ["--objective", "language", "--backbone", model, "--data", source, *flags]


def dry_run(cli, model, source, *flags):
    """Return how the source was read, and the example that is shown."""
    status, output, errors = cli(*command(model, source, "--dry-run", *flags))
    assert status == 0, errors
    description, _, example = output.partition("are scored:\n")
    return description, example.removesuffix("\n")


def refusal(cli, model, source, *flags):
    status, _, errors = cli(*command(model, source, "--dry-run", *flags))
    assert status == 2
    return errors


def train(cli, model, source, *flags, out="run"):
    """Fine-tune plainly, at a rate that suits the tiny models."""
    plain = ["--method", "sgd", "--out", out, "--set", "train.learning_rate=0.01"]
    status, output, errors = cli(*command(model, source, *plain, *flags))
    assert status == 0, errors
    return output + errors


def interrupt(cli, *arguments, at_batch=1):
    """Run a command, and stop it with Ctrl-C once it has saved so many batches of a task."""

    def press_keys(cursor):
        if cursor["batch"] >= at_batch:
            signal.raise_signal(signal.SIGINT)

    with pytest.MonkeyPatch.context() as patch:
        after_each_save(patch, press_keys)
        assert cli(*arguments, "--set", "checkpoint_every=0")[0] == 130


def completions(cli, *arguments):
    status, output, errors = cli("predict", *arguments)
    assert status == 0, errors
    return pd.read_csv(io.StringIO(output), dtype=str, keep_default_na=False).completion.tolist()
