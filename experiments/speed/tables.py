"""Reading a CSV of a million rows and 20 columns, beside `pandas.read_csv`: `python -m experiments.speed.tables`.

Each side runs in a new process. Time and memory are counted from the end of the imports.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from cl_jax.config.schema import Config
from cl_jax.data.preprocessing.schema import infer_schema, read_with_schema
from cl_jax.data.preprocessing.values import table_labels, table_values
from cl_jax.experiment.reading import read_corpus
from experiments.speed.timing import read_peak_bytes, timed

ROWS = 1_000_000
TURNS = 5
SIDES = {"pandas": "pandas", "frame": "read", "values": "and typed", "all": "and split, and encoded for a network"}
FORMS: dict[str, dict[str, str]] = {"numbers": {}, "mixed": {}, "mixed, decimal commas": {"sep": ";", "decimal": ","}}


def write_table(path: Path, form: str) -> None:
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(0, 100, (ROWS, 19)).round(4)).add_prefix("x")
    if form != "numbers":
        frame["x0"] = np.arange(ROWS)
        frame["x1"] = random.choice(pd.date_range("2024", "2025").astype(str), ROWS)
        for name in ("x2", "x3", "x4", "x5"):
            frame[name] = random.choice(["mail", "phone", "app", "shop, north", "shop, south"], ROWS)
        for name in ("x6", "x7", "x8"):
            frame[name] = pd.Series(random.integers(0, 1000, ROWS), dtype="Int64").mask(random.random(ROWS) < 0.1)
    frame.assign(y=random.choice(["a", "b", "c"], ROWS)).to_csv(path, index=False, **FORMS[form])


def read(side: str, path: str, form: str) -> None:
    if side == "pandas":
        pd.read_csv(path, **FORMS[form])
    elif side == "frame":
        read_with_schema(path, path, (), ["y"])
    elif side == "values":
        table = read_with_schema(path, path, (), ["y"])
        table_values(table, infer_schema(table, "y")), table_labels(table, "y")
    else:
        read_corpus(Config(label="y").changed({"data": (path,)}))


def measure(side: str, path: str, form: str) -> None:
    before = read_peak_bytes(os.getpid())
    seconds = timed(lambda: read(side, path, form))()
    print(json.dumps([seconds, (read_peak_bytes(os.getpid()) - before) / 2**20]))


def main() -> None:
    print(f"| table | {' | '.join(SIDES.values())} |\n|{' --- |' * 5}")
    with tempfile.TemporaryDirectory() as folder:
        for form in FORMS:
            write_table(path := Path(folder, "table.csv"), form)
            commands = [[sys.executable, "-m", __spec__.name, side, path, form] for side in SIDES]
            turns = [[json.loads(subprocess.check_output(command)) for command in commands] for _ in range(TURNS)]
            cells = [f"{seconds:.2f} s, {memory:.0f} MB" for seconds, memory in np.median(turns, axis=0)]
            print(f"| {form} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
