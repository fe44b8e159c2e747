"""A language model beside transformers with PEFT: `python -m experiments.speed.language PART --peer-python PATH`.

`logits` compares the base model's, and those of an exported adapter. `step` times a plain LoRA step, each side in a
process of its own. `method` times a second task's whole `learn`, with the default method and with plain LoRA. It needs
`--files` with Banking77.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import cl_jax
from cl_jax.data.readers.layouts import Records
from cl_jax.language.config import language_request
from cl_jax.language.pretrained import Pretrained
from cl_jax.language.task_loop import TaskLoop, language_trainer
from cl_jax.language.tasks import TextTask
from cl_jax.pretrained.hub import open_model
from cl_jax.pretrained.tokenizer import Example, Tokenizer
from cl_jax.runtime.devices import Devices
from cl_jax.runtime.process import tune_process
from experiments.language import INSTRUCTIONS, as_conversations, intents

PEER = Path(__file__).parents[1] / "language_peer.py"
COMMAND = [sys.executable, Path(__file__).parents[2] / "run.py"]
ROWS = 8
LENGTH = 32
SCORED = 8
TEXT = "The quick brown fox jumps over the lazy dog, and then it asks about its card's arrival."


def output(*command: object) -> str:
    return subprocess.run([*map(str, command)], check=True, capture_output=True, text=True).stdout


def logits(options: argparse.Namespace, folder: Path) -> None:
    rows = pd.DataFrame({"prompt": [TEXT], "completion": [" card_arrival"]})
    quick = {"train.batch_size": 1, "epochs": 3, "data.general_tokens": 16}
    (folder / "general.txt").write_text(TEXT)
    cl_jax.run(
        "sgd",
        objective="language",
        backbone=options.backbone,
        data=rows,
        general=folder / "general.txt",
        out=folder / "run",
        settings=quick,
    )
    model = cl_jax.load(folder / "run")
    model.export(folder / "adapter")
    ids = [Tokenizer(open_model(options.backbone)).encode_text(TEXT)]
    output(options.peer_python, PEER, "logits", options.backbone, folder / "adapter", ids, folder / "theirs.npy")
    theirs = np.load(folder / "theirs.npy")
    adapted = model.logits(ids)
    base_gap, adapted_gap = (
        np.abs(ours - own).max() for ours, own in zip((model.logits(ids, "base"), adapted), theirs, strict=True)
    )
    print(f"largest difference: {base_gap:.1e} in the base model, and {adapted_gap:.1e} with the adapter")
    print(f"the largest is {np.abs(theirs).max():.0f}, and adapting moves one by {np.ptp(theirs, axis=0).max():.1f}")


def our_step(options: argparse.Namespace, folder: Path) -> None:
    request = language_request({"backbone": options.backbone, "method": "sgd", "epochs": 8}, {})
    pretrained = Pretrained(request.config, Devices())
    ends = []
    examples = [
        Example(ids, np.arange(LENGTH + 1) > LENGTH - SCORED)
        for ids in np.random.randint(1000, size=(ROWS, LENGTH + 1))
    ]
    task = TextTask(Records("random", [], "random tokens"), examples, examples, too_long=0, is_held_out=False)
    loop = TaskLoop(language_trainer(request.method, pretrained), pretrained, task, 0)
    loop.run(lambda progress: ends.append(time.perf_counter()))
    print(json.dumps([np.median(np.diff(ends[3:])), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3]))


def step(options: argparse.Namespace, folder: Path) -> None:
    sides = {
        "cl_jax": [sys.executable, "-m", __spec__.name, "our_step", "--backbone", options.backbone],
        "PEFT": [options.peer_python, PEER, "step", options.backbone, ROWS, LENGTH, SCORED],
    }
    for name, command in [*sides.items()] * 2:
        print("{}: {:.2f} s a step, and {:,.0f} MB at most".format(name, *json.loads(output(*command))))


def method(options: argparse.Namespace, folder: Path) -> None:
    for start, name in enumerate(("first", "second")):
        pairs = intents(options.files, "banking77", slice(start, None, 4), 711)["train"]
        if "Instruct" in options.backbone:
            pairs = as_conversations(pairs, INSTRUCTIONS["Banking77"])
        pairs.to_csv(folder / f"{name}.csv", index=False)
    for name in ("sgd", "routed+self_distill"):
        begin = ["--objective", "language", "--backbone", options.backbone, "--method", name, "--max-steps", 1]
        output(*COMMAND, "learn", folder / name, folder / "first.csv", *begin)
        started = time.perf_counter()
        output(*COMMAND, "learn", folder / name, folder / "second.csv", "--max-steps", 80)
        print(f"{name}: {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (logits, step, our_step, method)}
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("part", choices=parts)
    arguments.add_argument("--backbone", default="HuggingFaceTB/SmolLM2-135M")
    arguments.add_argument("--peer-python", help="a Python that has transformers and peft")
    arguments.add_argument("--files", type=Path, default=Path("data"))
    given = arguments.parse_args()
    tune_process()
    with tempfile.TemporaryDirectory() as scratch:
        parts[given.part](given, Path(scratch))
