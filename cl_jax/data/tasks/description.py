"""What a run has made of its data, in words."""

import numpy as np

from cl_jax.data.preprocessing.input_spec import InputSpec, as_size
from cl_jax.data.preprocessing.schema import describe_schema
from cl_jax.data.tasks.corpus import Corpus, Source
from cl_jax.data.tasks.curriculum import Examples, Task
from cl_jax.storage.disk import is_on_disk

CLASSES_SHOWN = 1000
TASKS_SHOWN = 12


def describe_data(corpus: Corpus, tasks: list[Task], seed: int, raw: list[str]) -> str:
    """Describe the input, the sources and one seed's tasks. `raw` names the methods that take inputs as they are."""
    title = f"Input: {_describe_spec(corpus.spec)}"
    if raw and not corpus.spec.columns:
        title += f" (not for {', '.join(raw)})"
    lines = [title, *(f"  {line}" for line in describe_schema(corpus.spec.schema))]
    return "\n".join([*map(_printable, lines), describe_sources(corpus, tasks, seed)])


def describe_sources(corpus: Corpus, tasks: list[Task], seed: int) -> str:
    """Describe each source, and one seed's tasks."""
    lines = []
    for index, source in enumerate(corpus.sources):
        lines.append(_describe_sizes(source, [task for task in tasks if task.source == index]))
        labels = _describe_targets(source.y_train) if source.y_train.ndim == 2 else _describe_classes(source)
        lines += [f"  {line}" for line in (labels, *source.notes)]

    lines.append(f"Tasks of seed {seed} (training / validation / test examples):")
    for number, task in enumerate(tasks[:TASKS_SHOWN]):
        sizes = " / ".join(f"{len(split.rows):,}" for split in (task.train, task.valid, task.test))
        lines.append(f"  {number}: {task.name} ({sizes})")
    if len(tasks) > TASKS_SHOWN:
        lines.append(f"  and {len(tasks) - TASKS_SHOWN} more")
    return "\n".join(map(_printable, lines))


def _printable(line: str) -> str:
    """Escape any control characters, which the names in a user's files could send to the terminal."""
    return line if line.isprintable() else repr(line)[1:-1]


def _describe_spec(spec: InputSpec) -> str:
    parts = [f"{spec.kind} of shape {as_size(spec.shape)}"]
    if spec.backbone:
        checksum = spec.backbone[1]
        direction = "from" if spec.kind == "features" else "for"
        parts.append(f"{direction} the backbone with checksum {checksum[:12]}")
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


def _describe_sizes(source: Source, tasks: list[Task]) -> str:
    train = _distinct_rows([task.train for task in tasks])
    valid = _distinct_rows([task.valid for task in tasks])
    if source.kept_rows is not None:  # Its training examples are gone, so only its labels tell their number.
        train = len(source.y_train) - valid
    line = f"{source.name}: {train:,} training, {valid:,} validation and {len(source.y_test):,} test examples"
    return f"{line}, read from disk" if is_on_disk(source.x_train) else line


def _distinct_rows(splits: list[Examples]) -> int:
    if not splits:
        return 0
    return len(np.unique(np.concatenate([split.rows for split in splits])))


def _describe_targets(targets: np.ndarray) -> str:
    ranges = [f"{column.min():.4g} to {column.max():.4g}, mean {column.mean():.4g}" for column in targets.T]
    return f"{len(ranges)} column(s) of targets: {'; '.join(ranges[:CLASSES_SHOWN])}"


def _describe_classes(source: Source) -> str:
    count = len(source.classes)
    train = np.bincount(source.y_train, minlength=count)
    test = np.bincount(source.y_test, minlength=count)
    classes = [f"{name} ({train[i]}+{test[i]})" for i, name in enumerate(source.classes[:CLASSES_SHOWN])]
    if count > CLASSES_SHOWN:
        classes.append("...")
    return f"{count} classes (training and validation+test): {', '.join(classes)}"
