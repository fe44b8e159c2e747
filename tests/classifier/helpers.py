import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd


def normals(count, *means, seed=0, z=0.0):
    """One class for each mean of x, named a, b, c, ...; z is noise unless it is given."""
    random = np.random.default_rng(seed)
    classes = np.arange(count) % len(means)
    x = random.normal(np.take(means, classes))
    return pd.DataFrame({"x": x, "z": random.normal(z, 1, count), "y": np.take([*"abcdefgh"], classes)})


def xy(frame):
    return frame.drop(columns="y"), frame.y


def saved(frame, name):
    frame.to_csv(name, index=False)
    return name


def done(cli, *arguments):
    status, output, errors = cli(*arguments)
    assert status == 0, errors
    return output


def predicted(cli, *arguments):
    return list(csv.DictReader(io.StringIO(done(cli, "predict", *arguments))))


def content_of(folder):
    """Every byte, also with the zeros of NumPy's wide characters taken out."""
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()).replace(b"\0", b"")
