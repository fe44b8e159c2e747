"""A language model beside transformers with PEFT.

`python -m experiments.speed.language logits --peer-python PATH` compares the base model's logits, and those of an
exported adapter. `method` in its place times a second task's whole `learn`, with the default method and with plain
LoRA, and needs `--files` with Banking77.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import cl_jax
from cl_jax.data.readers.layouts import Records
from cl_jax.language.config import language_request
from cl_jax.language.pretrained import Pretrained
from cl_jax.language.task_loop import TaskLoop, language_trainer, take_step
from cl_jax.language.tasks import TextTask
from cl_jax.pretrained.hub import open_model
from cl_jax.pretrained.tokenizer import Example, Tokenizer
from cl_jax.runtime.devices import Devices
from cl_jax.runtime.process import tune_process
from experiments.language import INSTRUCTIONS, as_conversations, intents
from experiments.speed.timing import (
    COMMAND,
    Measure,
    alternate,
    answer,
    compare_commands,
    compare_workers,
    timed,
    worker,
)

PEER = Path(__file__).parents[1] / "language_peer.py"
BACKBONE = "HuggingFaceTB/SmolLM2-135M"
TOKENS = 48
TEXT = "The quick brown fox jumps over the lazy dog, and then it asks about its card's arrival."


def output(*command: object) -> str:
    return subprocess.run([*map(str, command)], check=True, capture_output=True, text=True).stdout


def small_run(backbone: str, folder: Path, learning_rate: float) -> Path:
    """Fine-tune for three steps, and return the run's folder."""
    rows = pd.DataFrame({"prompt": [TEXT], "completion": [" card_arrival"]})
    quick = {"train.batch_size": 1, "train.learning_rate": learning_rate, "epochs": 3, "data.general_tokens": 16}
    general = folder / "general.txt"
    general.write_text(TEXT)
    run = folder / "run"
    cl_jax.run("sgd", objective="language", backbone=backbone, data=rows, general=general, out=run, settings=quick)
    return run


def logits(options: argparse.Namespace, folder: Path) -> None:
    model = cl_jax.load(small_run(options.backbone, folder, learning_rate=2e-3))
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


def our_step(rows: int, length: int, scored: int) -> Measure:
    """Return a measure of a plain LoRA step on so many `rows` of `length` tokens, of which the last are `scored`."""
    request = language_request({"backbone": BACKBONE, "method": "sgd", "train.batch_size": rows}, {})
    pretrained = Pretrained(request.config, Devices())
    texts = np.random.default_rng(0).integers(1000, size=(rows, length + 1))
    examples = [Example(ids, np.arange(length + 1) > length - scored) for ids in texts]
    task = TextTask(Records("random", [], "random tokens"), examples, examples, too_long=0, is_held_out=False)
    loop = TaskLoop(language_trainer(request.method, pretrained), pretrained, task, 0)
    (stage,) = loop.stages
    loop.begin_stage(stage)
    batch = pretrained.batch(loop.chunks(stage)[0])

    def step() -> None:
        loop.state, loss = take_step(loop.devices, loop.trainer, loop.base, loop.state, stage, batch, np.float32(1e-3))
        loss.block_until_ready()

    return timed(step)


def compare_step(name: str, shape: list[int], options: Any, rounds: int) -> dict[str, Any]:
    ours = worker(sys.executable, "-m", __spec__.name, "step", "--shape", *shape)
    return compare_workers(rounds, ours=ours, peer=worker(options.peer_python, PEER, "step", BACKBONE, *shape))


def compare_learn(name: str, options: Any, rounds: int) -> dict[str, Any]:
    """One epoch of plain LoRA on 32 texts of about 300 to 500 tokens. Only cl_jax also reports on general text."""
    words = (options.files / "text" / "wikipedia_test.txt").read_text().split()
    ends = np.cumsum(np.random.default_rng(0).integers(210, 330, 36))
    texts = [" ".join(words[start:end]) for start, end in itertools.pairwise([0, *ends])]
    settings = ["--objective", "language", "--backbone", BACKBONE, "--method", "sgd", "--epochs", 1]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "texts.jsonl")
        pd.DataFrame({"text": texts}).to_json(source, orient="records", lines=True)
        return compare_commands(
            rounds,
            Path(folder),
            ours=lambda out: [*COMMAND, "learn", out, source, *settings],
            peer=lambda out: [options.peer_python, PEER, "learn", BACKBONE, source, out],
        )


def compare_generation(name: str, counts: list[int], options: Any, rounds: int) -> dict[str, Any]:
    """Time greedy completions of each of the `counts` of prompts. The peer has the adapter merged into its weights."""
    words = (options.files / "text" / "wikipedia_test.txt").read_text().split()
    prompts = [" ".join(words[start : start + 12]) for start in range(0, 100 * max(counts), 100)]
    cells = {}
    with tempfile.TemporaryDirectory() as folder:
        run = small_run(BACKBONE, Path(folder), learning_rate=1e-6)
        model = cl_jax.load(run, settings={"generate.tokens": TOKENS})
        adapter = Path(folder, "adapter")
        model.export(adapter)
        for count in counts:
            with worker(options.peer_python, PEER, "generate", adapter, json.dumps(prompts[:count]), TOKENS) as peer:
                cells[str(count)] = alternate(rounds, ours=timed(partial(model, prompts[:count])), peer=peer)
    return cells


def step(options: argparse.Namespace, folder: Path) -> None:
    answer(our_step(*options.shape))


def method(options: argparse.Namespace, folder: Path) -> None:
    for start, name in enumerate(("first", "second")):
        pairs = intents(options.files, "banking77", slice(start, None, 4), 711)["train"]
        if "Instruct" in options.backbone:
            pairs = as_conversations(pairs, INSTRUCTIONS["Banking77"])
        pairs.to_csv(folder / f"{name}.csv", index=False)
    for name in ("sgd", "routed+self_distill"):
        begin = ["--objective", "language", "--backbone", options.backbone, "--method", name, "--max-steps", 1]
        output(*COMMAND, "learn", folder / name, folder / "first.csv", *begin)
        second_task = partial(output, *COMMAND, "learn", folder / name, folder / "second.csv", "--max-steps", 80)
        print(f"{name}: {timed(second_task)():.0f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (logits, step, method)}
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("part", choices=parts)
    arguments.add_argument("--backbone", default=BACKBONE)
    arguments.add_argument("--shape", type=int, nargs=3, help=argparse.SUPPRESS)
    arguments.add_argument("--peer-python", help="a Python that has transformers and peft")
    arguments.add_argument("--files", type=Path, default=Path("data"))
    given = arguments.parse_args()
    tune_process()
    with tempfile.TemporaryDirectory() as scratch:
        parts[given.part](given, Path(scratch))
