"""Reading a run's sources, and bringing them into the form that its network takes."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cl_jax.config.benchmarks import BENCHMARKS
from cl_jax.config.parsing import check_local
from cl_jax.config.schema import Config
from cl_jax.data.names import class_names
from cl_jax.data.preprocessing import fitting
from cl_jax.data.preprocessing.arrays import checked_arrays, checked_targets
from cl_jax.data.preprocessing.columns import fit_columns, table_features
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.preprocessing.schema import Field, describe_schema, infer_schema, read_with_schema, users_decisions
from cl_jax.data.preprocessing.values import table_labels, table_texts, table_values
from cl_jax.data.readers.arrays import as_arrays, npy_folder, read_npz
from cl_jax.data.readers.benchmarks import CLASSES, read_cifar, read_digits, read_mnist
from cl_jax.data.readers.folders import ImageFolder, check_exists
from cl_jax.data.readers.images import DEFAULT_SIDE, Decoder, Size, working_size
from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.tables import FORMATS, Table, is_table, read_table
from cl_jax.data.readers.tfds import read_tfds
from cl_jax.data.tasks.corpus import Corpus
from cl_jax.data.tasks.curriculum import first_task
from cl_jax.data.tasks.source import Source, equal_groups, labelled_source
from cl_jax.errors import InputError
from cl_jax.pretrained.encoder import Encoder
from cl_jax.pretrained.sources import draw_filters, encoded, encoded_spec
from cl_jax.storage.disk import is_on_disk


def table_source(
    name: str, origin: Any, config: Config, stored: InputSpec | None, grouped: bool = True
) -> tuple[Source, InputSpec | None]:
    """Return the source, and the spec with all that this table decides. With `--text` the inputs are the texts."""
    label = config.label
    limits = Limits.of(config)
    numeric = config.objective != "classification"
    if not label:
        header = read_table(name, origin, encoding=config.encoding, limits=limits).frame.columns
        raise InputError(f"{name} is a table: give --label, one of {', '.join(header[:30])}")
    known = stored.schema if stored else ()
    kinds, decimal = users_decisions(config)
    notes: list[str] = []
    texts = [*config.text_columns, *config.data.categorical]
    if not numeric:
        texts.append(label)
    table = read_with_schema(name, origin, known, texts, [label], config.encoding, limits)
    labels = table_labels(table, label, numeric, decimal)
    if numeric:
        labels = checked_targets(f"{name}: the column '{label}'", labels, config.objective)
    elif len(labels.categories) > max(20, len(labels) / 2):
        raise InputError(f"{name}: most rows have a '{label}' of their own. For numbers, give --objective regression")

    def split(inputs: Any) -> Source:
        rows = {"x_train": np.arange(len(table)), "y_train": labels}
        return labelled_source(name, rows, config, equal_groups(inputs) if grouped else None)

    if config.text:
        x = table_texts(table, config.text)
        source = split(x)
        spec = stored
        x_train = x[source.x_train]
        x_test = x[source.x_test]
        notes.append(f"the texts are read from {', '.join(map(repr, config.text_columns))} only")
    else:
        schema = infer_schema(table, label, known, {} if known else kinds, decimal, grows=not known)
        if not (values := table_values(table, schema)):
            raise InputError("; ".join([f"{name} has no column to learn from", *describe_schema(schema)]))
        source = split(values)
        columns = fit_columns(values, source.x_train, stored.columns if stored else ())
        limits.check(name, len(table), 4 * len(table) * sum(column.width for column in columns))
        x_train = table_features(name, columns, values, notes if stored else [], source.x_train)
        x_test = table_features(name, columns, values, [], source.x_test)
        spec = dataclasses.replace(stored or InputSpec("features", x_train.shape[1:]), schema=schema, columns=columns)
    return dataclasses.replace(source, x_train=x_train, x_test=x_test, notes=(*source.notes, *notes)), spec


def read_inputs(name: str, origin: Any, schema: Sequence[Field], config: Config, keep: Sequence[str] = ()) -> Table:
    """Read a table to predict on."""
    limits = Limits(config.data.max_gb)
    return read_with_schema(name, origin, schema, [*config.text_columns, *keep], (), config.encoding, limits)


BACKBONE_SIDE = 256  # The side for a TFDS set whose images differ in size.

# A path, `tfds:NAME`, arrays, a data frame, or what a run kept of a source together with its fingerprint.
Origin = str | Mapping[str, Any] | tuple[Source, str]


def benchmark_corpus(
    config: Config, data_dir: str, cache: Path, spec: InputSpec | None = None, encoder: Encoder | None = None
) -> Corpus:
    benchmark = BENCHMARKS[config.benchmark]
    sources = [_benchmark_source(name, config, data_dir, cache) for name in benchmark.sources]
    if encoder:
        if not encoder.is_drawn:
            first = first_task(sources, config)
            draw_filters(sources[first.source], first.classes, encoder, Decoder(), config)
        sources = [encoded(source, encoder, Decoder(), config) for source in sources]
        spec = spec or encoded_spec(sources[0], encoder)
    if spec is None:
        x = sources[0].x_train
        spec = fitting.measured(fitting.of_bytes(x.shape[1:], benchmark.padding), x)
        if benchmark.normalisation:
            mean, deviation = benchmark.normalisation
            spec = dataclasses.replace(spec, mean=mean, deviation=deviation)
    return Corpus.of(sources, [source.fingerprint() for source in sources], spec)


def own_corpus(
    origins: Sequence[Origin],
    config: Config,
    data_dir: str,
    spec: InputSpec | None = None,
    model: fitting.Needs | None = None,
    ungrouped: int = 0,
    encoder: Encoder | None = None,
) -> Corpus:
    """`spec` is that of the run that is continued. The first `ungrouped` sources are split row by row."""
    sources, fingerprints = list[Source](), []
    for index, (name, origin) in enumerate(zip(config.data.sources, origins, strict=True)):
        if isinstance(origin, tuple):
            source, fingerprint = origin
        else:
            held = sum(x.nbytes for s in sources for x in (s.x_train, s.x_test) if not is_on_disk(x))
            own = config.changed({"data.resident_gb": max(config.data.resident_gb - held / 1e9, 0)})
            source, spec = _own_source(name, origin, data_dir, own, spec, model, index >= ungrouped, encoder)
            fingerprint, known = source.fingerprint(), [own for earlier in sources for own in earlier.classes]
            names = class_names(source.classes, known, config.data.merge_names)
            notes = [f"the class '{own}' is taken as '{other}'" for own, other in names.items() if own != other]
            source = dataclasses.replace(source, classes=tuple(names.values()), notes=(*source.notes, *notes))
        if sources and source.y_train.shape[1:] != (first := sources[0].y_train.shape[1:]):
            raise InputError(f"{name} has {source.y_train.shape[1]} columns of targets, but the run has {first[0]}")
        sources.append(source)
        fingerprints.append(fingerprint)
    assert spec is not None
    return Corpus.of(sources, fingerprints, spec)


def _own_source(
    name: str,
    origin: str | Mapping[str, Any],
    data_dir: str,
    config: Config,
    stored: InputSpec | None,
    model: fitting.Needs | None,
    grouped: bool,
    encoder: Encoder | None,
) -> tuple[Source, InputSpec]:
    """Return the source as the run holds it, and the spec with all that the source has decided."""

    def choose_size(sizes: Iterable[tuple[int, ...]]) -> Size:
        if stored and stored.kind == "images":
            return stored.shape[0], stored.shape[1]
        side = config.data.image_size
        return working_size(sizes, side, bool(model or encoder), BACKBONE_SIDE if encoder else DEFAULT_SIDE)

    decoder, limits, spec = stored.decoder if stored else Decoder(), Limits.of(config), stored
    path, decoded, notes = Path(origin).expanduser() if isinstance(origin, str) else None, False, list[str]()
    if path and not str(origin).lower().startswith("tfds:"):
        check_exists(path)
    if is_table(origin):
        source, spec = table_source(name, origin, config, stored, grouped)
    elif config.label:
        raise InputError(f"--label and --text name columns of a table, but {name} is not {FORMATS}")
    else:
        if not isinstance(origin, str) or not path:
            arrays = as_arrays(name, origin, limits)  # type: ignore[arg-type]
        elif origin.lower().startswith("tfds:"):
            arrays, decoded = read_tfds(origin[5:], data_dir, choose_size, limits), True
        elif not path.is_dir():
            arrays = read_npz(path, limits)
        elif not (arrays := npy_folder(path)):
            folder = ImageFolder(path, decoder)
            arrays = folder.files() if encoder else folder.images(choose_size, limits)
            decoder, decoded, notes = folder.decoder, True, folder.notes()
        if not decoded:
            arrays = checked_arrays(name, arrays, config.objective, limits)
        elif config.objective != "classification":
            raise InputError(f"{name} holds classes, but --objective {config.objective} needs arrays of targets")
        source = labelled_source(name, arrays, config, equal_groups(arrays["x_train"]) if grouped else None, notes)
    if encoder:
        if not encoder.is_drawn:
            is_split = len(config.data.sources) == 1
            classes = first_task([source], config).classes if is_split else range(len(source.classes))
            draw_filters(source, classes, encoder, decoder, config)
        source, decoded = encoded(source, encoder, decoder, config), False
        stored = spec = stored or encoded_spec(source, encoder)
    spec = spec or fitting.infer_spec(name, source.x_train, config, model, decoded)
    first = Decoder(spec.decoder.file_range or decoder.file_range, spec.decoder.wide_range or decoder.wide_range)
    spec = dataclasses.replace(spec, decoder=dataclasses.replace(first, colour_profiles=decoder.colour_profiles))
    return _conformed(source, spec, not stored, decoded, limits)


def _conformed(source: Source, spec: InputSpec, first: bool, decoded: bool, limits: Limits) -> tuple[Source, InputSpec]:
    """Bring the values into the run's units and shape. The `first` source also gives the run its statistics."""
    name, notes, splits = source.name, list(source.notes), {"x_train": source.x_train, "x_test": source.x_test}
    held = sum(len(x) for x in splits.values() if not is_on_disk(x)) * math.prod(spec.shape)
    limits.check(name, sum(map(len, splits.values())), held * min(source.x_train.itemsize, 4))
    splits = {split: x for split, x in splits.items() if len(x)}
    if not spec.columns:
        splits = {split: spec.read(f"{name}: {split}", x, notes, decoded) for split, x in splits.items()}
    spec = (fitting.measured if first else fitting.extended)(spec, splits["x_train"])
    for split, x in splits.items():
        if not first or split == "x_test":
            spec.check_scale(f"{name}: {split}", x)
        if not spec.columns and (far := fitting.far_off(spec, x)):
            notes.append(f"{name}: {split} lies far outside the values that the run began with, in column(s) {far[:5]}")
    splits.setdefault("x_test", splits["x_train"][:0])
    return dataclasses.replace(source, **splits, notes=tuple(notes)), spec


def _benchmark_source(name: str, config: Config, data_dir: str, cache: Path) -> Source:
    if name == "digits":
        arrays = dict(zip(("x_train", "y_train"), read_digits(), strict=True))
        return dataclasses.replace(labelled_source(name, arrays, config), notes=())
    if config.data.reader == "tfds":
        size, limits = partial(working_size, side=0, keep_large=True), Limits(config.data.max_gb, math.inf)
        source = labelled_source(f"tfds:{name}", read_tfds(name, data_dir, size, limits), config)
        if name not in CLASSES:
            return source  # CIFAR's classes are in alphabetical order already.
        official = np.array([CLASSES[name].index(label) for label in source.classes])
        y_train, y_test = official[source.y_train], official[source.y_test]
        return Source(name, CLASSES[name], source.x_train, y_train, source.x_test, y_test)
    check_local("--data-dir", data_dir)
    folder = Path(data_dir).expanduser() if data_dir else cache / "data"
    return Source(name, *(read_mnist if name in CLASSES else read_cifar)(name, folder))
