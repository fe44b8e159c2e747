"""The inputs and the output of the `predict` command, for every product. Nothing here imports JAX."""

import argparse
import csv
import logging
import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cl_jax.cli.arguments import refuse_flags
from cl_jax.config.schema import Config
from cl_jax.data.preprocessing.checks import checked_numbers
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.preprocessing.schema import Field
from cl_jax.data.readers.arrays import open_npy, read_npz
from cl_jax.data.readers.folders import ImageFolder, check_exists
from cl_jax.data.readers.images import Decoder
from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.tables import FORMATS, Table, is_table
from cl_jax.data.sources import read_input_table
from cl_jax.errors import InputError
from cl_jax.report.tables import spreadsheet_text

MAX_TOP = 1000
INPUT_KEYS = ("x", "x_test", "arr_0")  # The first of these that an .npz has is read.
OUTPUT_COLUMN = re.compile(
    r"(file|class|confidence|task|novelty|best_guess|value|labels|completion|probability)(_\d+)?"
)
SIGNED_COLUMN = re.compile(r"(novelty|value)(_\d+)?")  # A minus sign here begins a number, and no formula.

Row = dict[str, str]

log = logging.getLogger("cl_jax")


class InputFile(NamedTuple):
    """One of the command's inputs, as it was read.

    Attributes:
        name: its path.
        examples: a table, an array of examples, or an array of the paths of images.
        rows: for each example, the cells that name it in the output.
    """

    name: str
    examples: Table | np.ndarray
    rows: Iterable[Row]


def check_predict_flags(options: argparse.Namespace) -> None:
    """Refuse the flags of `predict` that are wrong for any model, before one is loaded."""
    if not 1 <= options.top <= MAX_TOP:
        raise InputError(f"--top must be from 1 to {MAX_TOP}, not {options.top}")
    check_reading_flags(options, options.inputs)


def check_reading_flags(options: argparse.Namespace, sources: Sequence[str | Path]) -> None:
    """Refuse the flags that say how to read a table, if no source is a table."""
    if not any(map(is_table, sources)):
        refuse_flags(options, f"{sources[0]}, which is not a table", "encoding", "text")


def read_input_files(
    options: argparse.Namespace, config: Config, schema: Sequence[Field], spec: InputSpec | None, notes: list[str]
) -> Iterator[InputFile]:
    """Read the command's inputs, one at a time.

    Args:
        options: the command line, with its `inputs`, `keep` and `encoding`.
        config: the model's settings, which name the columns of texts and the limits.
        schema: the columns that the model learned from, if any.
        spec: the arrays that the model takes, or None if a backbone takes pictures of any size.
        notes: a list that gets a line for anything unusual.
    """
    if options.encoding:
        config = config.changed({"encoding": options.encoding})
    for path in options.inputs:
        check_exists(path)
        name = str(path)
        if is_table(path):
            table = read_input_table(name, path, schema, config, options.keep)
            yield InputFile(name, table, row_names(table, options.keep))
        elif options.keep or schema or config.text:
            subject = "--keep" if options.keep else "this model"
            raise InputError(f"{subject} needs a table, but {path} is not {FORMATS}")
        elif path.is_file() and path.suffix.lower() in (".npy", ".npz"):
            examples = _read_array(path, spec, Limits.of(config))
            yield InputFile(name, examples, [{"file": f"{path}[{row}]"} for row in range(len(examples))])
        else:
            files = _image_files(path, notes)
            yield InputFile(name, np.array(files, object), [{"file": str(file)} for file in files])


def row_names(table: Table, keep: Sequence[str]) -> Iterator[Row]:
    """Name each row by its place below the header, and by the columns to `keep`."""
    kept = {}
    for column in keep:
        header = f"{column}_input" if OUTPUT_COLUMN.fullmatch(column) else column
        kept[header] = table.texts(column).tolist()
    for place, index in enumerate(table.frame.index):
        kept_cells = {header: cells[place] for header, cells in kept.items()}
        yield {"file": f"{table.name}[{index}]", **kept_cells}


def _read_array(path: Path, spec: InputSpec | None, limits: Limits) -> np.ndarray:
    """Read a batch, or one example that was saved without a batch axis."""
    if path.suffix.lower() == ".npy":
        array = np.asarray(open_npy(path))
        limits.check(str(path), math.prod(array.shape[:1]), array.nbytes)
    else:
        arrays = read_npz(path, limits._replace(resident_gb=math.inf), INPUT_KEYS)
        array = next(arrays[key] for key in INPUT_KEYS if key in arrays)
    if not array.size or not array.ndim:
        raise InputError(f"{path} holds no examples")
    return checked_numbers(str(path), _with_batch_axis(array, spec))


def _with_batch_axis(array: np.ndarray, spec: InputSpec | None) -> np.ndarray:
    """Add a batch axis if the array is a single example. With no `spec`, the examples are pictures."""
    if spec is None:
        is_one_picture = array.ndim == 2 or (array.ndim == 3 and array.shape[-1] == 3)
        return array[None] if is_one_picture else array
    for batch in (array, array[None]):
        with suppress(InputError):
            spec.arrange("", batch)
            return batch
    return array  # The model refuses it, and says which shape it takes.


def _image_files(path: Path, notes: list[str]) -> list[Path]:
    """Return the images below a folder, or the one file that was named."""
    folder = ImageFolder(path, Decoder())
    files = folder.images_below(folder.root) if folder.root.is_dir() else [folder.root]
    if not files:
        raise InputError("; ".join([f"{folder.root} holds no images", *folder.notes()]))
    notes += folder.notes()
    return files


def output_columns(objective: str, outputs: np.ndarray, names: Sequence[str], top: int) -> Row:
    """Return the cells for one example's outputs: its classes, its values or its labels."""
    if objective == "regression":
        return _value_columns(outputs)
    if objective == "multilabel":
        return _label_columns(outputs, names)
    return class_columns(outputs, names, top)


def class_columns(probabilities: np.ndarray, names: Sequence[str], top: int) -> Row:
    """Return the `top` likeliest classes with their probabilities. Columns beyond the last class stay empty."""
    # Sorting is slow for many classes, and the common case needs none.
    ranking = [int(probabilities.argmax())] if top == 1 else np.argsort(-probabilities, kind="stable")[:top].tolist()
    best = [output for output in ranking if names[output]]
    row = {}
    for rank in range(top):
        suffix = f"_{rank + 1}" if rank else ""
        has_class = rank < len(best)
        row[f"class{suffix}"] = names[best[rank]] if has_class else ""
        row[f"confidence{suffix}"] = f"{probabilities[best[rank]]:.4f}" if has_class else ""
    return row


def _value_columns(values: np.ndarray) -> Row:
    if len(values) == 1:
        return {"value": f"{values[0]:.7g}"}
    return {f"value_{output}": f"{value:.7g}" for output, value in enumerate(values)}


def _label_columns(probabilities: np.ndarray, names: Sequence[str]) -> Row:
    labels = [name for name, probability in zip(names, probabilities, strict=True) if probability > 0.5]
    row = {"labels": "|".join(labels)}
    for output, probability in enumerate(probabilities):
        row[f"probability_{output}"] = f"{probability:.4f}"
    return row


def with_novelty(row: Row, novelty: float) -> Row:
    """Add the novelty to a row. Above 0 the row is declined: it has no class, but keeps its best guess."""
    best_guess = row["class"]
    return row | {"class": "" if novelty > 0 else best_guess, "novelty": f"{novelty:.6g}", "best_guess": best_guess}


def print_rows(rows: Iterable[Row], notes: list[str]) -> None:
    """Print the rows as CSV, but only once all are known, so that a bad file leaves no half of a table."""
    lines: list[list[str]] = []
    for row in rows:
        if not lines:
            lines.append([spreadsheet_text(header) for header in row])
        lines.append([_cell_text(header, text) for header, text in row.items()])
    for note in dict.fromkeys(notes):
        log.warning(note)
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    csv.writer(sys.stdout, lineterminator="\n").writerows(lines)


def _cell_text(header: str, text: str) -> str:
    return text if SIGNED_COLUMN.fullmatch(header) else spreadsheet_text(text)
