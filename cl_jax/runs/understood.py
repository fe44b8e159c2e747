"""What a run has made of its data, in words."""

import numpy as np

from cl_jax.data.columns import Column, describe_columns
from cl_jax.data.contract import Contract, as_size
from cl_jax.data.corpus import Corpus
from cl_jax.data.disk import is_on_disk
from cl_jax.data.source import Source
from cl_jax.data.tasks import Task

CLASSES_SHOWN, TASKS_SHOWN = 1000, 12


def describe_data(corpus: Corpus, tasks: list[Task], seed: int, raw: list[str]) -> str:
    """`raw` names the methods that take the inputs as they are."""
    lines = [
        f"Input: {_describe_contract(corpus.contract)}"
        + (f" (not for {', '.join(raw)})" if raw and not corpus.contract.columns else "")
    ]
    for source in corpus.sources:
        lines += _describe_source(source)
    lines.append(f"Tasks of seed {seed} (training / validation / test examples):")
    for number, task in enumerate(tasks[:TASKS_SHOWN]):
        sizes = " / ".join(f"{len(split.rows):,}" for split in (task.train, task.valid, task.test))
        lines.append(f"  {number}: {task.name} ({sizes})")
    lines += [f"  and {len(tasks) - TASKS_SHOWN} more"] * (len(tasks) > TASKS_SHOWN)
    return "\n".join(line if line.isprintable() else repr(line)[1:-1] for line in lines)


def _describe_contract(contract: Contract) -> str:
    parts = [f"{contract.kind} of shape {as_size(contract.shape)}"]
    if contract.backbone:
        parts.append(
            f"{'from' if contract.kind == 'features' else 'for'} the backbone with checksum {contract.backbone[1][:12]}"
        )
    if contract.columns:
        return f"{parts[0]}, from the columns {describe_columns([Column(*fields) for fields in contract.columns])}"
    if contract.channels_first:
        parts.append("with the channels moved last")
    if contract.padding:
        parts.append(f"padded to {as_size(contract.padded_shape)}")
    if contract.pixel_range:
        parts.append(f"pixels from 0 to {contract.pixel_range}")
    if contract.file_range:
        parts.append(f"16-bit files from 0 to {contract.file_range}")
    if contract.kind == "tokens":
        return f"{parts[0]}, passed unchanged"
    unit = "channel" if contract.kind == "images" else "feature"
    scaling = "standardised as a whole" if len(contract.mean) == 1 else f"standardised for each {unit}"
    if constant := contract.deviation.count(0):
        scaling += f" ({constant} never varied)"
    return ", ".join([*parts, scaling])


def _describe_source(source: Source) -> list[str]:
    place = ", read from disk" * is_on_disk(source.x_train)
    if source.y_train.ndim == 2:
        y = source.y_train
        columns = [f"{y[:, i].min():.4g} to {y[:, i].max():.4g}, mean {y[:, i].mean():.4g}" for i in range(y.shape[1])]
        return [
            f"{source.name}: {len(y):,} training and {len(source.y_test):,} test examples{place}",
            f"  {len(columns)} column(s) of targets: {'; '.join(columns[:CLASSES_SHOWN])}",
            *(f"  {note}" for note in source.notes),
        ]
    train, test = (np.bincount(y, minlength=len(source.classes)) for y in (source.y_train, source.y_test))
    counts = [f"{name} ({train[i]}+{test[i]})" for i, name in enumerate(source.classes[:CLASSES_SHOWN])]
    counts += ["..."] * (len(source.classes) > CLASSES_SHOWN)
    return [
        f"{source.name}: {train.sum():,} training and {test.sum():,} test examples{place}",
        f"  {len(source.classes)} classes (training+test): {', '.join(counts)}",
        *(f"  {note}" for note in source.notes),
    ]
