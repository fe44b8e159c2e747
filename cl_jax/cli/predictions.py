"""The inputs and the output of the `predict` command, for a classifier and for an experiment alike."""

import argparse
import csv
import itertools
import logging
import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from cl_jax.cli.arguments import refuse_flags
from cl_jax.data.preprocessing.arrays import checked_numbers
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.readers.arrays import open_npy, read_npz
from cl_jax.data.readers.folders import ImageFolder
from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.tables import Table, is_table
from cl_jax.errors import InputError
from cl_jax.report.tables import spreadsheet_text

MOST_COLUMNS = 1000
INPUT_KEYS = ("x", "x_test", "arr_0")  # The first of these that an .npz has is read.
OWN_COLUMNS = re.compile(r"(file|class|confidence|task|novelty|best_guess|value|labels|completion|probability)(_\d+)?")

Row = dict[str, str]

log = logging.getLogger("cl_jax")


def check_top(top: int) -> None:
    if not 1 <= top <= MOST_COLUMNS:
        raise InputError(f"--top must be from 1 to {MOST_COLUMNS}, not {top}")


def check_reading_flags(options: argparse.Namespace, sources: Sequence[str | Path]) -> None:
    """Refuse the flags that say how to read a table, if no source is a table."""
    if not any(map(is_table, sources)):
        refuse_flags(options, f"{sources[0]}, which is not a table", "encoding", "text")


def row_names(table: Table, keep: Sequence[str]) -> Iterator[Row]:
    """Name each row by its place below the header, and by the columns to `keep`."""
    kept = {f"{name}_input" if OWN_COLUMNS.fullmatch(name) else name: table.texts(name).tolist() for name in keep}
    for place, index in enumerate(table.frame.index):
        yield {"file": f"{table.name}[{index}]"} | {name: cells[place] for name, cells in kept.items()}


def class_columns(shares: np.ndarray, names: Sequence[str], top: int) -> Row:
    """Give the likeliest classes with their probabilities. Columns beyond the last class stay empty."""
    best, row = np.argsort(-shares, kind="stable")[:top].tolist() if top > 1 else [int(shares.argmax())], {}
    for rank, place in itertools.zip_longest(range(top), [place for place in best if names[place]]):
        suffix = f"_{rank + 1}" * bool(rank)
        row[f"class{suffix}"] = "" if place is None else names[place]
        row[f"confidence{suffix}"] = "" if place is None else f"{shares[place]:.4f}"
    return row


def with_novelty(row: Row, excess: float) -> Row:
    """A declined row has no class, but keeps its best guess."""
    return row | {"class": "" if excess > 0 else row["class"], "novelty": f"{excess:.6g}", "best_guess": row["class"]}


def print_rows(rows: Iterable[Row], notes: list[str]) -> None:
    """Print nothing until every input has been read, so that a bad file leaves no half of a table."""
    lines: list[list[str]] = []
    for row in rows:
        lines += [] if lines else [[*map(spreadsheet_text, row)]]
        lines.append(
            [
                text if key.startswith(("novelty", "value")) and OWN_COLUMNS.fullmatch(key) else spreadsheet_text(text)
                for key, text in row.items()
            ]
        )
    for note in dict.fromkeys(notes):
        log.warning(note)
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    csv.writer(sys.stdout, lineterminator="\n").writerows(lines)


def is_array_file(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in (".npy", ".npz")


def read_array(path: Path, spec: InputSpec | None, limits: Limits) -> np.ndarray:
    """Read a batch, or one example that was saved without a batch axis. With no `spec`, they are pictures."""
    if path.suffix.lower() == ".npy":
        x = np.asarray(open_npy(path))
        limits.check(str(path), math.prod(x.shape[:1]), x.nbytes)
    else:
        arrays = read_npz(path, limits._replace(resident_gb=math.inf), INPUT_KEYS)
        x = next(arrays[key] for key in INPUT_KEYS if key in arrays)
    if not x.size or not x.ndim:
        raise InputError(f"{path} holds no examples")
    if spec is None:
        return checked_numbers(str(path), x[None] if x.ndim == 2 or (x.ndim == 3 and x.shape[-1] == 3) else x)
    for batch in (x, x[None]):
        with suppress(InputError):
            spec.arrange(str(path), batch)
            return checked_numbers(str(path), batch)
    return checked_numbers(str(path), x)


def image_files(folder: ImageFolder, notes: list[str]) -> list[Path]:
    """Return the images below a folder, or the one file that was named."""
    if not (files := folder.images_below(folder.root) if folder.root.is_dir() else [folder.root]):
        raise InputError("; ".join([f"{folder.root} holds no images", *folder.notes()]))
    notes += folder.notes()
    return files
