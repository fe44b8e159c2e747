"""The classifier's latency, beside sentence-transformers: `python -m experiments.speed.classifier --peer-python PATH`.

`--files` holds `text/clinc150_train.csv` and `tables/` with `white_wine.csv` and `bank_marketing.csv`.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from cl_jax import Classifier
from cl_jax.data.preprocessing.factory import TEXT_BACKBONE
from cl_jax.pretrained.backbone import Backbone

TEXT = "I was charged twice for the same payment"
PEER = f"""
import statistics, timeit, sentence_transformers
model = sentence_transformers.SentenceTransformer({TEXT_BACKBONE!r})
print(statistics.median(timeit.repeat(lambda: model.encode([{TEXT!r}]), number=1, repeat=300)))
"""
IMPORTS = "import numpy, pandas, pyarrow.csv, pyarrow.compute, scipy.linalg, scipy.special, PIL.Image, filelock"
COMMAND = [sys.executable, str(Path(__file__).parents[2] / "run.py")]


def seconds(work: Callable[[], object], times: int = 1) -> float:
    taken = []
    for _ in range(times):
        started = time.perf_counter()
        work()
        taken.append(time.perf_counter() - started)
    return float(np.median(taken))


def process(*command: object) -> float:
    return seconds(lambda: subprocess.run([*map(str, command)], check=True, capture_output=True))


def on_texts(files: Path, peer: str, folder: Path) -> None:
    frame = pd.read_csv(files / "text" / "clinc150_train.csv").sample(frac=1, random_state=0)
    model = Classifier(TEXT_BACKBONE).fit(frame.text[1000:], frame.category[1000:])
    later = frame[:1000]
    ours = []
    theirs = []
    for _ in range(3):
        ours.append(seconds(lambda: model.predict([TEXT]), 300))
        theirs.append(float(subprocess.check_output([peer, "-c", PEER], stderr=subprocess.DEVNULL)))
    print(f"one text: predict {1e3 * np.median(ours):.1f} ms, their encode {1e3 * np.median(theirs):.1f} ms")
    before = Backbone.features._cache_size()  # type: ignore[attr-defined]
    for words in range(1, 300):
        model.predict(["card " * words])
    print(f"texts of 299 lengths compiled {Backbone.features._cache_size() - before} more programs")  # type: ignore[attr-defined]

    calls = []
    memory = []
    for text, label in zip(later.text, later.category, strict=True):
        calls.append(seconds(lambda text=text, label=label: model.partial_fit([text], [label]).predict([TEXT])))
        memory.append(psutil.Process().memory_info().rss / 1e6)
    first, last = (1e3 * np.median(part) for part in (calls[:100], calls[-100:]))
    print(f"partial_fit of one text, then predict: {first:.0f} ms in calls 1 to 100, {last:.0f} ms in 901 to 1,000")
    print(f"memory: {memory[100]:.0f} MB after 100 calls, {memory[-1]:.0f} MB after 1,000")
    for _ in range(5):
        model.save(folder / "texts")
    print(f"the folder after five changes: {sum(p.stat().st_size for p in folder.glob('texts/**/*')) / 1e6:.0f} MB")


def on_tables(files: Path, folder: Path) -> None:
    for name, label in {"white_wine": "quality", "bank_marketing": "y"}.items():
        table = files / "tables" / f"{name}.csv"
        turns = []
        for turn in range(5):
            model = folder / f"{name}-{turn}"
            learn = ["learn", model, table, "--label", label]
            predict = ["predict", model, table]
            turns.append(
                [process(sys.executable, "-c", IMPORTS), process(*COMMAND, *learn), process(*COMMAND, *predict)]
            )
        print("{}: bare import {:.2f} s, learn {:.2f} s, predict {:.2f} s".format(name, *np.median(turns, axis=0)))
    frame = pd.read_csv(table)
    for rows in (20_000, 200_000):
        x = frame.sample(rows, replace=True, random_state=0)
        print(f"fit on {rows:,} rows: {seconds(lambda x=x: Classifier().fit(x.drop(columns='y'), x.y)):.1f} s")


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--files", type=Path, default=Path("data"))
    arguments.add_argument("--peer-python", help="a Python that has sentence-transformers; without it, only tables")
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        on_tables(options.files, Path(scratch))
        if options.peer_python:
            on_texts(options.files, options.peer_python, Path(scratch))
