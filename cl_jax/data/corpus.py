"""All of a run's examples in one pool of rows, in memory or on disk. Tasks only point into it."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from cl_jax.data import format_1, settling
from cl_jax.data.arrays import array_source
from cl_jax.data.cifar import read_cifar
from cl_jax.data.columns import Column
from cl_jax.data.contract import Contract
from cl_jax.data.disk import Joined, is_on_disk
from cl_jax.data.encoded import Encoder, draw_filters, encoded, encoded_contract
from cl_jax.data.folders import ImageFolder, check_exists
from cl_jax.data.images import DEFAULT_SIDE, Decoder, Size, working_size
from cl_jax.data.mnist import CLASSES, read_digits, read_mnist
from cl_jax.data.npz import npy_folder, read_npz
from cl_jax.data.records import as_arrays
from cl_jax.data.sheets import is_sheet, read_sheet
from cl_jax.data.source import Source, check_size, labelled_source
from cl_jax.data.spellings import respelled
from cl_jax.data.splits import first_task
from cl_jax.data.tables import table_source
from cl_jax.data.tfds import tfds_source
from cl_jax.errors import InputError
from cl_jax.settings.benchmarks import BENCHMARKS
from cl_jax.settings.conflicts import check_local
from cl_jax.settings.setting import Settings

BACKBONE_SIDE = 256  # of a TFDS set whose images differ in size

# A path, `tfds:NAME`, arrays, a data frame, or what a run kept of a source together with its fingerprint.
Origin = str | Mapping[str, Any] | tuple[Source, str]


@dataclasses.dataclass(frozen=True)
class Corpus:
    pool: np.ndarray | Joined
    sources: list[Source]  # their inputs are the pool's
    starts: list[tuple[int, int]]  # where each source's training and test examples begin
    fingerprints: list[str]
    contract: Contract

    def targets(self) -> np.ndarray | None:
        """A row for each of the pool's, unless the examples have classes."""
        if self.sources[0].y_train.ndim == 1:
            return None
        splits = [(s.y_train if s.kept_rows is None else s.y_train[s.kept_rows], s.y_test) for s in self.sources]
        return np.concatenate([y for pair in splits for y in pair])


def benchmark_corpus(
    settings: Settings, data_dir: str, cache: Path, contract: Contract | None = None, encoder: Encoder | None = None
) -> Corpus:
    benchmark = BENCHMARKS[settings["benchmark"]]
    sources = [_benchmark_source(name, settings, data_dir, cache) for name in benchmark.sources]
    if encoder:
        if not encoder.is_drawn:
            first = first_task(sources, settings)
            draw_filters(sources[first.source], first.classes, encoder, Decoder(), settings)
        sources = [encoded(source, encoder, Decoder(), settings) for source in sources]
        contract = contract or encoded_contract(sources[0], encoder)
    if contract is None:
        x = sources[0].x_train
        contract = settling.measured(settling.of_bytes(x.shape[1:], benchmark.padding), x)
        if benchmark.normalisation:
            mean, deviation = benchmark.normalisation
            contract = dataclasses.replace(contract, mean=mean, deviation=deviation)
    return _pooled(sources, [source.fingerprint() for source in sources], contract)


def own_corpus(
    origins: Sequence[Origin],
    settings: Settings,
    data_dir: str,
    contract: Contract | None = None,
    model: settling.Needs | None = None,
    format_1_sources: int = 0,
    encoder: Encoder | None = None,
) -> Corpus:
    """`contract` is that of the run that is continued, and `model` the user's own."""
    sources, fingerprints = list[Source](), []
    for index, (name, origin) in enumerate(zip(settings["data"], origins, strict=True)):
        if isinstance(origin, tuple):
            source, fingerprint = origin
        else:
            held = sum(x.nbytes for s in sources for x in (s.x_train, s.x_test) if not is_on_disk(x))
            room = math.inf if index < format_1_sources else settings["data.resident_gb"] - held / 1e9
            own = settings | {"data.resident_gb": room}
            source, contract = _own_source(
                name, origin, data_dir, own, contract, model, index < format_1_sources, encoder
            )
            fingerprint = source.fingerprint()
        if sources and source.y_train.shape[1:] != (first := sources[0].y_train.shape[1:]):
            raise InputError(f"{name} has {source.y_train.shape[1]} columns of targets, but the run has {first[0]}")
        known = [name for earlier in sources for name in earlier.classes]
        classes, notes = respelled(source.classes, known, settings["data.merge_names"])
        sources.append(dataclasses.replace(source, classes=classes, notes=(*source.notes, *notes)))
        fingerprints.append(fingerprint)
    assert contract is not None
    return _pooled(sources, fingerprints, contract)


def _own_source(
    name: str,
    origin: str | Mapping[str, Any],
    data_dir: str,
    settings: Settings,
    stored: Contract | None,
    model: settling.Needs | None,
    of_format_1: bool,
    encoder: Encoder | None,
) -> tuple[Source, Contract]:
    """The source as the run holds it, and the contract with all that the source has settled."""

    def choose_size(sizes: Iterable[tuple[int, ...]]) -> Size:
        if stored and stored.kind == "images":
            return stored.shape[0], stored.shape[1]
        side = settings["data.image_size"]
        return working_size(sizes, side, bool(model or encoder), BACKBONE_SIDE if encoder else DEFAULT_SIDE)

    decoder, decoded = Decoder(stored.file_range, stored.format_1) if stored else Decoder(), True
    columns = [Column(*fields) for fields in stored.columns] if stored else []
    if is_sheet(origin):
        if isinstance(origin, str):
            check_exists(Path(origin).expanduser())
        (source, columns), decoded = table_source(read_sheet(name, origin, settings), settings, columns), False
    elif settings["label"]:
        raise InputError(f"--label and --text name columns of a table, but {name} is no .csv, .tsv or .parquet file")
    elif not isinstance(origin, str):
        source, decoded = array_source(name, as_arrays(name, origin, settings), settings), False
    elif origin.lower().startswith("tfds:"):
        source = tfds_source(origin[5:], data_dir, choose_size, settings)
    elif arrays := npy_folder(path := Path(origin).expanduser()):
        source, decoded = array_source(name, arrays, settings), False
    elif path.is_dir():
        folder = ImageFolder(path, decoder, of_format_1)
        source, decoder = folder.files(settings) if encoder else folder.source(choose_size, settings), folder.decoder
    else:
        check_exists(path)
        source, decoded = array_source(name, read_npz(path, settings), settings), False

    if decoded and settings["objective"] != "classification":
        raise InputError(f"{name} holds classes, but --objective {settings['objective']} needs arrays of targets")
    if encoder:
        if not encoder.is_drawn:
            classes = (
                first_task([source], settings).classes if len(settings["data"]) == 1 else range(len(source.classes))
            )
            draw_filters(source, classes, encoder, decoder, settings)
        source, decoded = encoded(source, encoder, decoder, settings), False
        stored = contract = stored or encoded_contract(source, encoder)
    elif columns:
        contract = dataclasses.replace(
            stored or Contract("features", source.x_train.shape[1:]), columns=tuple(map(tuple, columns))
        )
    else:
        contract = stored or settling.settle(name, source.x_train, settings, model, decoded)
    count, notes = len(source.x_train) + len(source.x_test), list(source.notes)
    held = sum(len(x) for x in (source.x_train, source.x_test) if not is_on_disk(x))
    check_size(name, count, held * math.prod(contract.shape) * min(source.x_train.itemsize, 4), settings)
    x_train, x_test = (
        format_1.read(contract, name, x, "last" if decoded else settings["data.channels"])
        if of_format_1
        else contract.read(f"{name}: {split}", x, notes, decoded)
        for split, x in {"x_train": source.x_train, "x_test": source.x_test}.items()
    )
    contract = (settling.extended if stored else settling.measured)(contract, x_train)
    for split, x in {"x_train": x_train, "x_test": x_test}.items():
        if not of_format_1 and (stored or split == "x_test"):
            contract.check_scale(f"{name}: {split}", x)
        if far := [_column_name(columns, place) for place in settling.far_off(contract, x)]:
            notes.append(f"{name}: {split} lies far outside the values that the run began with, in column(s) {far[:5]}")
    source = dataclasses.replace(source, x_train=x_train, x_test=x_test, notes=tuple(notes))
    return source, dataclasses.replace(contract, file_range=decoder.file_range)


def _column_name(columns: list[Column], place: int) -> str | int:
    return [column.name for column in columns for _ in range(column.width)][place] if columns else place


def _benchmark_source(name: str, settings: Settings, data_dir: str, cache: Path) -> Source:
    if name == "digits":
        return dataclasses.replace(labelled_source(name, read_digits(), None, settings), notes=())
    if settings["data.reader"] == "tfds":
        resident = settings | {"data.resident_gb": math.inf}
        source = tfds_source(name, data_dir, partial(working_size, side=0, keep_large=True), resident)
        if name not in CLASSES:
            return source  # CIFAR's classes are in alphabetical order already
        official = np.array([CLASSES[name].index(label) for label in source.classes])
        return Source(
            name, CLASSES[name], source.x_train, official[source.y_train], source.x_test, official[source.y_test]
        )
    check_local("--data-dir", data_dir)
    folder = Path(data_dir).expanduser() if data_dir else cache / "data"
    return read_mnist(name, folder) if name in CLASSES else read_cifar(name, folder)


def _pooled(sources: list[Source], fingerprints: list[str], contract: Contract) -> Corpus:
    parts = [x for source in sources for x in (source.x_train, source.x_test)]
    edges = np.cumsum([0, *map(len, parts)]).tolist()
    starts = list(zip(edges[::2], edges[1::2], strict=False))
    if any(map(is_on_disk, parts)):
        return Corpus(Joined(parts), sources, starts, fingerprints, contract)
    pool = np.empty((edges[-1], *contract.padded_shape), np.result_type(*parts))
    views = [pool[start:end] for start, end in pairwise(edges)]
    for view, part in zip(views, parts, strict=True):
        view[:] = contract.pad(part)
    sources = [dataclasses.replace(s, x_train=views[2 * i], x_test=views[2 * i + 1]) for i, s in enumerate(sources)]
    return Corpus(pool, sources, starts, fingerprints, contract)
