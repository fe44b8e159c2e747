"""Reading a source of labelled examples, whichever way it is stored."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cl_jax.config.schema import Config
from cl_jax.data.preprocessing.checks import checked_arrays, checked_targets
from cl_jax.data.preprocessing.schema import Field, read_with_schema, users_decisions
from cl_jax.data.preprocessing.values import table_labels
from cl_jax.data.readers.arrays import as_arrays, npy_folder, read_npz
from cl_jax.data.readers.folders import ImageFolder, check_exists
from cl_jax.data.readers.images import Decoder, Size, working_size
from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.tables import FORMATS, Table, is_table, read_table
from cl_jax.data.readers.tfds import read_tfds
from cl_jax.errors import InputError
from cl_jax.storage.files import is_present

TFDS_PREFIX = "tfds:"
BACKBONE_SIDE = 256  # For a backbone, a TFDS set whose images differ in size is resized to this side.

SizeChooser = Callable[[Iterable[tuple[int, ...]]], Size]  # It chooses one size for images of the given sizes.


class Labelled(NamedTuple):
    """One split of a source."""

    name: str
    x: Any  # It is a table, an array of paths, or an array of examples.
    labels: Any


class RawSource(NamedTuple):
    """A source as it was read, before any preprocessing.

    Attributes:
        train: all its examples, but for a test split of its own. A table still has its column of labels.
        test: that test split.
        notes: what the user should know of how it was read.
        decoder: how its image files are decoded, or None if it holds none.
    """

    train: Labelled
    test: Labelled | None = None
    notes: Sequence[str] = ()
    decoder: Decoder | None = None


def read_source(
    name: str,
    origin: Any,
    config: Config,
    schema: Sequence[Field] = (),
    data_dir: str = "",
    *,
    decoder: Decoder = Decoder(),
    choose_size: SizeChooser | None = None,
    decodes_files: bool = False,
) -> RawSource:
    """Read and check a table, arrays, a TFDS set or a folder of images.

    Args:
        name: what messages call the source.
        origin: a path, `tfds:NAME`, a mapping of arrays, or a data frame.
        config: the settings, which name the objective and a table's column of labels.
        schema: what earlier tables have decided about their columns.
        data_dir: where TFDS keeps its sets.
        decoder: what earlier image files have decided about their decoding.
        choose_size: the rule for the size of images that are decoded here. By default they suit a backbone.
        decodes_files: whether a folder gives an array of images, in place of their paths.
    """
    if is_path(origin):
        check_exists(Path(origin).expanduser())
    if is_table(origin):
        return RawSource(_read_labelled_table(name, origin, config, schema))
    if config.label:
        raise InputError(f"--label and --text name columns of a table, but {name} is not {FORMATS}")

    limits = Limits.of(config)
    if not isinstance(origin, str):
        return _of_arrays(name, as_arrays(name, origin, limits), config)
    if choose_size is None:
        choose_size = partial(working_size, side=config.data.image_size, keep_large=True, otherwise=BACKBONE_SIDE)
    if not is_path(origin):
        images = read_tfds(origin[len(TFDS_PREFIX) :], data_dir, choose_size, limits)
        return _of_images(name, images, config, decoder, ())

    path = Path(origin).expanduser()
    if not path.is_dir():
        return _of_arrays(name, read_npz(path, limits), config)
    if arrays := npy_folder(path):
        return _of_arrays(name, arrays, config)
    folder = ImageFolder(path, decoder)
    images = folder.images(choose_size, limits) if decodes_files else folder.files()
    return _of_images(name, images, config, folder.decoder, folder.notes())


def read_labelled(
    name: str, origin: Any, schema: Sequence[Field], config: Config, notes: list[str], data_dir: str = ""
) -> tuple[Labelled, Labelled | None]:
    """Return a source's examples and its own test split, with the labels as a classifier gives them back.

    A table comes without its column of labels.
    """
    source = read_source(name, origin, config, schema, data_dir)
    notes += source.notes
    _, x, labels = source.train
    if isinstance(x, Table):
        _check_are_classes(name, labels, config.label)
        classes = _typed_labels(labels.categories.to_numpy(object))
        return Labelled(name, x.without(config.label), classes[labels.codes]), None
    train = Labelled(name, x, _typed_labels(labels))
    if source.test is None:
        return train, None
    return train, Labelled(name, source.test.x, _typed_labels(source.test.labels))


def read_input_table(
    name: str, origin: Any, schema: Sequence[Field], config: Config, others: Sequence[str] = ()
) -> Table:
    """Read a table by a model's schema. The `others` are further columns, which stay text."""
    texts = [*config.text_columns, *config.data.categorical, *others]
    return read_with_schema(name, origin, schema, texts, (), config.encoding, Limits.of(config))


def is_path(origin: Any) -> bool:
    """Return whether a source is a file or a folder."""
    return isinstance(origin, str) and not origin.lower().startswith(TFDS_PREFIX)


def is_gone(origin: Any) -> bool:
    """Return whether a source is a file or a folder that does not exist."""
    return is_path(origin) and not is_present(Path(origin).expanduser())


def typed_label(label: Any) -> Any:
    """Return a label that spells a whole number as that number, which is how pandas reads the same file."""
    if isinstance(label, str) and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label):
        return int(label)
    return label


def _read_labelled_table(name: str, origin: Any, config: Config, schema: Sequence[Field]) -> Labelled:
    label = config.label
    limits = Limits.of(config)
    if not label:
        header = read_table(name, origin, encoding=config.encoding, limits=limits).frame.columns
        raise InputError(f"{name} is a table: give --label, one of {', '.join(header[:30])}")

    has_classes = config.objective == "classification"
    texts = [*config.text_columns, *config.data.categorical]
    if has_classes:
        texts.append(label)
    table = read_with_schema(name, origin, schema, texts, [label], config.encoding, limits)
    if table.column(label).name in map(table.find, config.text_columns):
        raise InputError("--text and --label name the same column")

    if has_classes:
        return Labelled(name, table, table_labels(table, label))
    _, decimal = users_decisions(config)
    targets = table_labels(table, label, numeric=True, mark=decimal)
    return Labelled(name, table, checked_targets(f"{name}: the column '{label}'", targets, config.objective))


def _of_arrays(name: str, arrays: Mapping[str, Any], config: Config) -> RawSource:
    return RawSource(*_splits(name, checked_arrays(name, arrays, config.objective, Limits.of(config))))


def _of_images(
    name: str, images: Mapping[str, Any], config: Config, decoder: Decoder, notes: Sequence[str]
) -> RawSource:
    if config.objective != "classification":
        raise InputError(f"{name} holds classes, but --objective {config.objective} needs arrays of targets")
    return RawSource(*_splits(name, images), notes, decoder)


def _splits(name: str, arrays: Mapping[str, Any]) -> tuple[Labelled, Labelled | None]:
    train = Labelled(name, arrays["x_train"], arrays["y_train"])
    if "x_test" not in arrays:
        return train, None
    return train, Labelled(name, arrays["x_test"], arrays["y_test"])


def _check_are_classes(name: str, labels: pd.Categorical, column: str) -> None:
    """Refuse labels that are mostly different, and of which many are fractions or negative numbers."""
    if len(labels.categories) <= max(20, len(labels) / 2):
        return
    if sum(map(_is_measurement, labels.categories)) > 10:
        raise InputError(f"{name}: the column '{column}' holds measurements, and a classifier needs classes")


def _is_measurement(text: str) -> bool:
    digits = text.replace(",", ".").replace(".", "", 1).lstrip("-")
    return digits.isdecimal() and not text.isdecimal()


def _typed_labels(labels: np.ndarray) -> np.ndarray:
    if labels.dtype != object:
        return labels
    return np.array([typed_label(label) for label in labels], object)
