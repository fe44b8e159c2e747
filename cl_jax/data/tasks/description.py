"""What a run has made of its data, in words."""

import numpy as np

from cl_jax.data.preprocessing.input_spec import InputSpec, as_size
from cl_jax.data.preprocessing.schema import describe_schema
from cl_jax.data.tasks.corpus import Corpus
from cl_jax.data.tasks.curriculum import Task
from cl_jax.data.tasks.source import Source
from cl_jax.storage.disk import is_on_disk

CLASSES_SHOWN, TASKS_SHOWN = 1000, 12


def describe_data(corpus: Corpus, tasks: list[Task], seed: int, raw: list[str]) -> str:
    """`raw` names the methods that take the inputs as they are."""
    lines = [
        f"Input: {_describe_spec(corpus.spec)}"
        + (f" (not for {', '.join(raw)})" if raw and not corpus.spec.columns else "")
    ]
    lines += [f"  {line}" for line in describe_schema(corpus.spec.schema)]
    return "\n".join([*map(_printable, lines), describe_sources(corpus, tasks, seed)])


def describe_sources(corpus: Corpus, tasks: list[Task], seed: int) -> str:
    lines = []
    for index, source in enumerate(corpus.sources):
        lines += _describe_source(source, [task for task in tasks if task.source == index])
    lines.append(f"Tasks of seed {seed} (training / validation / test examples):")
    for number, task in enumerate(tasks[:TASKS_SHOWN]):
        sizes = " / ".join(f"{len(split.rows):,}" for split in (task.train, task.valid, task.test))
        lines.append(f"  {number}: {task.name} ({sizes})")
    lines += [f"  and {len(tasks) - TASKS_SHOWN} more"] * (len(tasks) > TASKS_SHOWN)
    return "\n".join(map(_printable, lines))


def _printable(line: str) -> str:
    return line if line.isprintable() else repr(line)[1:-1]


def _describe_spec(spec: InputSpec) -> str:
    parts = [f"{spec.kind} of shape {as_size(spec.shape)}"]
    if spec.backbone:
        parts.append(
            f"{'from' if spec.kind == 'features' else 'for'} the backbone with checksum {spec.backbone[1][:12]}"
        )
    if spec.columns:
        return f"{parts[0]}, from a table"
    if spec.channels_first:
        parts.append("with the channels moved last")
    if spec.padding:
        parts.append(f"padded to {as_size(spec.padded_shape)}")
    if spec.pixel_range:
        parts.append(f"pixels from 0 to {spec.pixel_range}")
    if spec.decoder.file_range:
        parts.append(f"16-bit files from 0 to {spec.decoder.file_range}")
    if spec.decoder.wide_range:
        parts.append(f"32-bit files from 0 to {spec.decoder.wide_range}")
    if spec.kind == "tokens":
        return f"{parts[0]}, passed unchanged"
    unit = "channel" if spec.kind == "images" else "feature"
    scaling = "standardised as a whole" if len(spec.mean) == 1 else f"standardised for each {unit}"
    if constant := spec.deviation.count(0):
        scaling += f" ({constant} never varied)"
    return ", ".join([*parts, scaling])


def _describe_source(source: Source, tasks: list[Task]) -> list[str]:
    place = ", read from disk" * is_on_disk(source.x_train)
    train, valid = (
        len(np.unique(np.concatenate([[], *(getattr(own, split).rows for own in tasks)])))
        for split in ("train", "valid")
    )
    train = train if source.kept_rows is None else len(source.y_train) - valid
    sizes = f"{source.name}: {train:,} training, {valid:,} validation and {len(source.y_test):,} test examples{place}"
    if source.y_train.ndim == 2:
        y = source.y_train
        columns = [f"{y[:, i].min():.4g} to {y[:, i].max():.4g}, mean {y[:, i].mean():.4g}" for i in range(y.shape[1])]
        return [
            sizes,
            f"  {len(columns)} column(s) of targets: {'; '.join(columns[:CLASSES_SHOWN])}",
            *(f"  {note}" for note in source.notes),
        ]
    rest, test = (np.bincount(y, minlength=len(source.classes)) for y in (source.y_train, source.y_test))
    counts = [f"{name} ({rest[i]}+{test[i]})" for i, name in enumerate(source.classes[:CLASSES_SHOWN])]
    counts += ["..."] * (len(source.classes) > CLASSES_SHOWN)
    return [
        sizes,
        f"  {len(source.classes)} classes (training and validation+test): {', '.join(counts)}",
        *(f"  {note}" for note in source.notes),
    ]
