"""Reading an experiment's sources into one corpus, in the form that its network takes."""

import dataclasses
import logging
import math
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from cl_jax.config.benchmarks import BENCHMARKS
from cl_jax.config.parsing import check_local
from cl_jax.config.schema import Config
from cl_jax.data.names import class_names
from cl_jax.data.preprocessing import fitting
from cl_jax.data.preprocessing.fixed_table import FixedTablePreprocessor
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.preprocessing.schema import describe_schema, infer_schema, users_decisions
from cl_jax.data.preprocessing.values import table_texts, table_values
from cl_jax.data.readers.benchmarks import CLASSES, read_cifar, read_digits, read_mnist
from cl_jax.data.readers.images import DEFAULT_SIDE, Decoder, Size, working_size
from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.tables import Table
from cl_jax.data.readers.tfds import read_tfds
from cl_jax.data.sources import BACKBONE_SIDE, Labelled, RawSource, is_gone, read_source
from cl_jax.data.tasks.corpus import Corpus, Source, equal_groups, labelled_source
from cl_jax.data.tasks.curriculum import first_task
from cl_jax.errors import InputError
from cl_jax.experiment.kept import kept_source_path, read_kept_source
from cl_jax.pretrained.encoder import Encoder, draw_filters, encoded, encoded_spec
from cl_jax.storage.disk import is_on_disk
from cl_jax.storage.files import Content, cache_folder
from cl_jax.storage.migrations.experiment import keeps_copies_together, recognised

log = logging.getLogger("cl_jax")


def read_corpus(
    config: Config,
    origins: Sequence[Any] | None = None,
    data_dir: str = "",
    *,
    folder: Path = Path(),
    stored_sources: Sequence[Content] = (),
    spec: InputSpec | None = None,
    model: fitting.ModelNeeds | None = None,
    encoder: Encoder | None = None,
) -> Corpus:
    """Read the benchmark, or the user's sources.

    Args:
        config: the settings that all methods share.
        origins: what stands in for the names in the `data` setting, where a Python caller brings arrays. An entry is
            None for a source that the run has learned.
        data_dir: where benchmarks and TFDS sets are kept.
        folder: the run's folder, which holds what the run kept of sources that are gone.
        stored_sources: the manifest's entry for each source that the run has learned.
        spec: what the run has decided about its inputs.
        model: what the user's own model takes.
        encoder: the backbone that the inputs go through.
    """
    names = config.data.sources
    if not names:
        return _benchmark_corpus(config, data_dir, spec, encoder)

    reader = _SourceReader(data_dir, model, encoder, spec)
    sources: list[Source] = []
    fingerprints = []
    for index, (name, origin) in enumerate(zip(names, origins or names, strict=True)):
        entry = stored_sources[index] if index < len(stored_sources) else None
        source = _kept_if_gone(name, origin, entry, folder, index)
        if source and entry:
            fingerprint = entry["fingerprint"]
        else:
            source = reader.read(name, origin, _with_memory_left(config, sources), keeps_copies_together(entry))
            fingerprint = source.fingerprint()
            source = _with_known_classes(source, sources, config)
            if entry:
                read_kept = partial(read_kept_source, folder, index, name)
                source, fingerprint = recognised(source, fingerprint, entry, read_kept)
        if sources and source.y_train.shape[1:] != sources[0].y_train.shape[1:]:
            columns = sources[0].y_train.shape[1]
            raise InputError(f"{name} has {source.y_train.shape[1]} columns of targets, but the run has {columns}")
        sources.append(source)
        fingerprints.append(fingerprint)
    assert reader.spec is not None
    return Corpus.of(sources, fingerprints, reader.spec)


def _kept_if_gone(name: str, origin: Any, entry: Content | None, folder: Path, index: int) -> Source | None:
    """Return what the run kept of an earlier source that is gone, or None if the source itself is to be read."""
    if entry is None:
        if origin is None:
            raise InputError(f"data[{index}] is None, which may only stand for a task that the run has learned")
        return None
    if origin is not None:
        if PurePath(name).name != PurePath(entry["name"]).name or not is_gone(origin):
            return None
        log.info(f"{name} is gone: using its test and validation examples that the run kept")
    source = read_kept_source(folder, index, entry["name"])
    if source is None:
        path = kept_source_path(folder, index)
        raise InputError(f"{entry['name']} is gone, and {path}, which stands in for it, is missing or damaged")
    return source


def _with_memory_left(config: Config, earlier: Sequence[Source]) -> Config:
    """Lower `data.resident_gb` by what the earlier sources hold in memory."""
    inputs = [x for source in earlier for x in (source.x_train, source.x_test)]
    held = sum(x.nbytes for x in inputs if not is_on_disk(x))
    return config.changed({"data.resident_gb": max(config.data.resident_gb - held / 1e9, 0)})


def _with_known_classes(source: Source, earlier: Sequence[Source], config: Config) -> Source:
    """Spell the source's classes as the earlier sources do."""
    known = [name for other in earlier for name in other.classes]
    names = class_names(source.classes, known, config.data.merge_names)
    notes = [f"the class '{spelling}' is taken as '{name}'" for spelling, name in names.items() if spelling != name]
    return dataclasses.replace(source, classes=tuple(names.values()), notes=(*source.notes, *notes))


@dataclasses.dataclass
class _SourceReader:
    """A reader of the user's sources in turn, whose `spec` holds all that they have decided so far."""

    data_dir: str
    model: fitting.ModelNeeds | None
    encoder: Encoder | None
    spec: InputSpec | None

    def read(self, name: str, origin: Any, config: Config, groups_copies: bool) -> Source:
        """Return a source as the run holds it. With `groups_copies`, equal examples go to the same split."""
        stored = self.spec
        decoder = stored.decoder if stored else Decoder()
        raw = read_source(
            name,
            origin,
            config,
            stored.schema if stored else (),
            self.data_dir,
            decoder=decoder,
            choose_size=partial(self._choose_size, config),
            decodes_files=not self.encoder,
        )
        decoder = raw.decoder or decoder
        is_decoded = raw.decoder is not None and not self.encoder

        spec = stored
        if not isinstance(raw.train.x, Table):
            source = _array_source(raw, config, groups_copies)
        elif config.text:
            source = _text_source(raw.train, config, groups_copies)
        else:
            source, spec = _table_source(raw.train, config, groups_copies, stored)

        if self.encoder:
            source = _through_backbone(source, self.encoder, decoder, config)
            spec = stored or encoded_spec(source, self.encoder)
        elif spec is None:
            spec = fitting.infer_spec(name, source.x_train, config, self.model, is_decoded)
        needs_statistics = not stored and not self.encoder  # A backbone's spec comes with its own.
        spec = _with_first_ranges(spec, decoder)
        source, self.spec = _conformed(source, spec, needs_statistics, is_decoded, Limits.of(config))
        return source

    def _choose_size(self, config: Config, sizes: Iterable[tuple[int, ...]]) -> Size:
        """Return the size that image files are brought to."""
        if self.spec and self.spec.kind == "images":
            return self.spec.shape[0], self.spec.shape[1]
        keep_large = bool(self.model or self.encoder)
        return working_size(sizes, config.data.image_size, keep_large, BACKBONE_SIDE if self.encoder else DEFAULT_SIDE)


def _array_source(raw: RawSource, config: Config, groups_copies: bool) -> Source:
    arrays = {"x_train": raw.train.x, "y_train": raw.train.labels}
    if raw.test:
        arrays |= {"x_test": raw.test.x, "y_test": raw.test.labels}
    groups = equal_groups(raw.train.x) if groups_copies else None
    return labelled_source(raw.train.name, arrays, config, groups, raw.notes)


def _text_source(rows: Labelled, config: Config, groups_copies: bool) -> Source:
    """Return a source whose inputs are a table's texts."""
    _check_has_classes(rows, config)
    texts = table_texts(rows.x, config.text)
    split = _split_rows(rows, config, equal_groups(texts) if groups_copies else None)
    note = f"the texts are read from {', '.join(map(repr, config.text_columns))} only"
    return dataclasses.replace(
        split, x_train=texts[split.x_train], x_test=texts[split.x_test], notes=(*split.notes, note)
    )


def _table_source(
    rows: Labelled, config: Config, groups_copies: bool, stored: InputSpec | None
) -> tuple[Source, InputSpec]:
    """Return a source whose inputs are a table's features, and the spec with all that this table decides."""
    _check_has_classes(rows, config)
    name, table, _ = rows
    kinds, decimal = users_decisions(config)
    if stored and stored.schema:
        schema = infer_schema(table, config.label, stored.schema, decimal=decimal, grows=False)
    else:
        schema = infer_schema(table, config.label, kinds=kinds, decimal=decimal)
    values = table_values(table, schema)
    if not values:
        raise InputError("; ".join([f"{name} has no column to learn from", *describe_schema(schema)]))

    split = _split_rows(rows, config, equal_groups(values) if groups_copies else None)
    preprocessor = FixedTablePreprocessor.fitted(schema, values, split.x_train, stored)
    Limits.of(config).check(name, len(table), 4 * len(table) * preprocessor.spec.shape[0])
    notes: list[str] = []
    x_train = preprocessor.source_features(name, values, split.x_train, notes)
    x_test = preprocessor.source_features(name, values, split.x_test, [])
    source = dataclasses.replace(split, x_train=x_train, x_test=x_test)
    if stored:  # The first source has nothing to be unlike.
        source = dataclasses.replace(source, notes=(*source.notes, *notes))
    return source, preprocessor.spec


def _check_has_classes(rows: Labelled, config: Config) -> None:
    if config.objective == "classification" and len(rows.labels.categories) > max(20, len(rows.labels) / 2):
        raise InputError(
            f"{rows.name}: most rows have a '{config.label}' of their own. For numbers, give --objective regression"
        )


def _split_rows(rows: Labelled, config: Config, groups: np.ndarray | None) -> Source:
    """Hold out a table's test rows. The inputs of the result are row numbers."""
    return labelled_source(rows.name, {"x_train": np.arange(len(rows.x)), "y_train": rows.labels}, config, groups)


def _through_backbone(source: Source, encoder: Encoder, decoder: Decoder, config: Config) -> Source:
    """Encode a source. A backbone whose filters are not drawn yet draws them from the first task."""
    if not encoder.is_drawn:
        is_split_by_class = len(config.data.sources) == 1
        classes = first_task([source], config).classes if is_split_by_class else range(len(source.classes))
        draw_filters(source, classes, encoder, decoder, config)
    return encoded(source, encoder, decoder, config)


def _with_first_ranges(spec: InputSpec, decoder: Decoder) -> InputSpec:
    """Store the ranges of deep image files, which the first source that has such files decides."""
    stored = Decoder(
        file_range=spec.decoder.file_range or decoder.file_range,
        wide_range=spec.decoder.wide_range or decoder.wide_range,
        colour_profiles=decoder.colour_profiles,
    )
    return dataclasses.replace(spec, decoder=stored)


def _conformed(
    source: Source, spec: InputSpec, needs_statistics: bool, is_decoded: bool, limits: Limits
) -> tuple[Source, InputSpec]:
    """Bring the values into the run's units and shape, and return the spec with the statistics that they add."""
    name = source.name
    splits = {"x_train": source.x_train}
    if len(source.x_test):
        splits["x_test"] = source.x_test
    held_values = sum(len(x) for x in splits.values() if not is_on_disk(x)) * math.prod(spec.shape)
    limits.check(name, sum(map(len, splits.values())), held_values * min(source.x_train.itemsize, 4))

    notes = list(source.notes)
    if not spec.columns:
        splits = {split: spec.read(f"{name}: {split}", x, notes, is_decoded) for split, x in splits.items()}
    x_train = splits["x_train"]
    spec = fitting.with_statistics(spec, x_train) if needs_statistics else fitting.with_new_scales(spec, x_train)
    for split, x in splits.items():
        if split == "x_test" or not needs_statistics:
            spec.check_scale(f"{name}: {split}", x)
        far = [] if spec.columns else fitting.far_off_columns(spec, x)
        if far:
            notes.append(f"{name}: {split} lies far outside the values that the run began with, in column(s) {far[:5]}")
    x_test = splits.get("x_test", x_train[:0])
    return dataclasses.replace(source, x_train=x_train, x_test=x_test, notes=tuple(notes)), spec


def _benchmark_corpus(config: Config, data_dir: str, spec: InputSpec | None, encoder: Encoder | None) -> Corpus:
    benchmark = BENCHMARKS[config.benchmark]
    sources = [_benchmark_source(name, config, data_dir) for name in benchmark.sources]
    if encoder:
        if not encoder.is_drawn:
            first = first_task(sources, config)
            draw_filters(sources[first.source], first.classes, encoder, Decoder(), config)
        sources = [encoded(source, encoder, Decoder(), config) for source in sources]
        spec = spec or encoded_spec(sources[0], encoder)
    if spec is None:
        x = sources[0].x_train
        spec = fitting.with_statistics(fitting.byte_image_spec(x.shape[1:], benchmark.padding), x)
        if benchmark.normalisation:
            mean, deviation = benchmark.normalisation
            spec = dataclasses.replace(spec, mean=mean, deviation=deviation)
    return Corpus.of(sources, [source.fingerprint() for source in sources], spec)


def _benchmark_source(name: str, config: Config, data_dir: str) -> Source:
    if name == "digits":
        images, labels = read_digits()
        source = labelled_source(name, {"x_train": images, "y_train": labels}, config)
        return dataclasses.replace(source, notes=())
    if config.data.reader == "tfds":
        return _benchmark_from_tfds(name, config, data_dir)
    check_local("--data-dir", data_dir)
    folder = Path(data_dir).expanduser() if data_dir else cache_folder() / "data"
    read = read_mnist if name in CLASSES else read_cifar
    return Source(name, *read(name, folder))


def _benchmark_from_tfds(name: str, config: Config, data_dir: str) -> Source:
    """Read a benchmark through TFDS, with its classes in the publisher's order."""
    keep_size = partial(working_size, side=0, keep_large=True)
    arrays = read_tfds(name, data_dir, keep_size, Limits(config.data.max_gb, resident_gb=math.inf))
    source = labelled_source(f"tfds:{name}", arrays, config)
    if name not in CLASSES:
        return source  # CIFAR's classes are in alphabetical order already.
    official = np.array([CLASSES[name].index(label) for label in source.classes])
    return Source(name, CLASSES[name], source.x_train, official[source.y_train], source.x_test, official[source.y_test])
