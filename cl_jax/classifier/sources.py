"""Reading the files that the commands give to a classifier."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cl_jax.classifier.model import Model
from cl_jax.config.schema import Config
from cl_jax.data.preprocessing.arrays import checked_arrays
from cl_jax.data.preprocessing.schema import read_with_schema
from cl_jax.data.preprocessing.values import table_labels
from cl_jax.data.readers.arrays import as_arrays, npy_folder, read_npz
from cl_jax.data.readers.folders import ImageFolder, check_exists
from cl_jax.data.readers.images import Decoder, working_size
from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.tables import FORMATS, Table, is_table
from cl_jax.data.readers.tfds import read_tfds
from cl_jax.errors import InputError

TFDS_SIDE = 256  # A TFDS set whose images differ in size is resized to this side.


class Labelled(NamedTuple):
    name: str
    x: Any  # It is a table without its labels, an array of paths, or an array of examples.
    labels: np.ndarray


def read_labelled(
    name: str, origin: Any, model: Model | None, config: Config, notes: list[str], data_dir: str = ""
) -> tuple[Labelled, Labelled | None]:
    """Return a source's examples, and its test split if it has one of its own."""
    limits = Limits.of(config)
    if isinstance(origin, str) and not origin.lower().startswith("tfds:"):
        check_exists(Path(origin).expanduser())
    if is_table(origin):
        return _labelled_table(name, origin, model, config), None
    if config.label:
        raise InputError(f"--label and --text name columns of a table, but {name} is not {FORMATS}")
    if isinstance(origin, Mapping):
        arrays = checked_arrays(name, as_arrays(name, origin, limits), "classification", limits)
    elif origin.lower().startswith("tfds:"):
        size = partial(working_size, side=config.data.image_size, keep_large=True, otherwise=TFDS_SIDE)
        arrays = read_tfds(origin[5:], data_dir, size, limits)
    elif not (path := Path(origin).expanduser()).is_dir():
        arrays = checked_arrays(name, read_npz(path, limits), "classification", limits)
    elif arrays := npy_folder(path):
        arrays = checked_arrays(name, arrays, "classification", limits)
    else:
        arrays = (folder := ImageFolder(path, Decoder())).files()
        notes += folder.notes()
    splits = [
        Labelled(name, arrays[f"x_{own}"], _typed(arrays[f"y_{own}"]))
        for own in ("train", "test")
        if f"x_{own}" in arrays
    ]
    return splits[0], splits[1] if splits[1:] else None


def read_inputs(name: str, origin: Any, model: Model | None, config: Config, others: Sequence[str] = ()) -> Table:
    """Read a table by the model's schema. The `others` are further columns, which stay text."""
    inputs: Any = model and model.inputs
    schema = getattr(getattr(inputs, "spec", inputs), "schema", ())
    texts = [*config.text_columns, *config.data.categorical, *others]
    return read_with_schema(name, origin, schema, texts, (), config.encoding, Limits.of(config))


def _labelled_table(name: str, origin: Any, model: Model | None, config: Config) -> Labelled:
    table = read_inputs(name, origin, model, config, [label := config.label])
    if not label:
        raise InputError(f"{name} is a table: give --label, one of {', '.join(table.frame.columns[:30])}")
    if table.column(label).name in map(table.find, config.text_columns):
        raise InputError("--text and --label name the same column")
    labels = table_labels(table, label)
    fractions = [
        text for text in labels.categories if text.replace(",", ".").replace(".", "", 1).lstrip("-").isdecimal()
    ]
    if len(labels.categories) > max(20, len(labels) / 2) and sum(not text.isdecimal() for text in fractions) > 10:
        raise InputError(f"{name}: the column '{label}' holds measurements, and a classifier needs classes")
    return Labelled(name, table.without(label), _typed(labels.categories.to_numpy(object))[labels.codes])


def typed_label(label: Any) -> Any:
    """A label that spells a whole number is that number, as it is when pandas reads the same file."""
    return int(label) if isinstance(label, str) and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) else label


def _typed(labels: np.ndarray) -> np.ndarray:
    return np.array([*map(typed_label, labels)], object) if labels.dtype == object else labels
