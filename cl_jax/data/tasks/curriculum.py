"""Splitting a corpus into one seed's sequence of tasks."""

import dataclasses
import hashlib
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
from PIL import Image

from cl_jax.config.benchmarks import BENCHMARKS
from cl_jax.config.schema import Config
from cl_jax.data.tasks.corpus import Corpus
from cl_jax.data.tasks.holdout import held_out
from cl_jax.data.tasks.source import Source
from cl_jax.data.tasks.splits import PIXEL_STREAM, SPLIT_STREAM, Blueprint, blueprints, random_stream, task_order
from cl_jax.errors import InputError


class Examples(NamedTuple):
    rows: np.ndarray  # These are indices into the corpus's pool.
    labels: np.ndarray  # These are output units, or rows of targets for other objectives.

    @property
    def units(self) -> np.ndarray:
        return self.labels if self.labels.ndim == 1 else np.zeros_like(self.rows)


@dataclasses.dataclass(frozen=True)
class Task:
    name: str
    classes: tuple[str, ...]
    outputs: tuple[int, ...]  # Each class has one output unit.
    train: Examples
    valid: Examples
    test: Examples
    permutation: np.ndarray | None
    has_training_data: bool
    fingerprint: str  # It is a hash of the task's content.
    source: int
    target_scale: np.ndarray | None = None  # A regression is standardised by this mean and deviation, `[2, outputs]`.
    arriving: Examples | None = None  # In a stream, these training examples arrive during its stretch, in order.

    @property
    def training(self) -> Examples:
        return self.arriving or self.train


@dataclasses.dataclass(frozen=True)
class Curriculum:
    tasks: list[Task]
    outputs: int  # This is the width of a head.


def make_curriculum(corpus: Corpus, config: Config, seed: int) -> Curriculum:
    offered = blueprints(corpus.sources, config, seed)
    order = task_order(len(offered), config, seed)
    # A benchmark's heads are as wide as its longest run needs, so that adding tasks changes no rounding.
    unused = [i for i in range(len(offered)) if i not in order and offered[i].shuffle is None]
    chosen = [offered[i] for i in (*order, *unused)]
    classes = [_class_names(corpus.sources[plan.source], plan, config.scenario) for plan in chosen]
    outputs = _assign_outputs(classes, config.scenario)
    splits = [_split(source, config, seed) for source in corpus.sources]
    tasks = [
        _task(corpus, plan, splits[plan.source], classes[i], outputs[i], config, seed)
        for i, plan in enumerate(chosen[: len(order)])
    ]
    if config.objective == "regression":  # A shared head's outputs must mean the same in every task.
        scales = [_scale((task if config.scenario == "task" else tasks[0]).train.labels) for task in tasks]
        tasks = [dataclasses.replace(task, target_scale=scale) for task, scale in zip(tasks, scales, strict=True)]
    return Curriculum(tasks, 1 + max(map(max, outputs)))


def validation_rows(source: Source, config: Config, seed: int) -> np.ndarray:
    return _split(source, config, seed)[1]


def _scale(targets: np.ndarray) -> np.ndarray:
    mean, deviation = targets.mean(axis=0, dtype=float), targets.std(axis=0, dtype=float)
    return np.array([mean, np.where(deviation > 1e-6 * abs(mean), deviation, 1)], np.float32)


def _class_names(source: Source, plan: Blueprint, scenario: str) -> tuple[str, ...]:
    # To choose among all classes is to tell the permutations apart too.
    prefix = f"p{plan.shuffle}/" if plan.shuffle is not None and scenario == "class" else ""
    return tuple(prefix + source.classes[index] for index in plan.classes)


def _assign_outputs(classes: list[tuple[str, ...]], scenario: str) -> list[tuple[int, ...]]:
    """In a shared head a returning class keeps its unit. New ones add units (class), or reuse them (domain)."""
    units: dict[str, int] = {}
    outputs = []
    for names in classes:
        if scenario == "task":
            units = {}
        taken: dict[int, str] = {}
        for name in names:
            if name in units and (other := taken.setdefault(units[name], name)) != name:
                raise InputError(f"'{other}' and '{name}' share an output, yet meet in one task: use --scenario class")
        start = len(units) if scenario == "class" else 0
        free = (unit for unit in range(start, start + len(names)) if unit not in taken)
        units |= {name: next(free) for name in names if name not in units}
        outputs.append(tuple(units[name] for name in names))
    return outputs


def _split(source: Source, config: Config, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the training, validation and test examples, each in random order."""
    order = random_stream(seed, SPLIT_STREAM).permutation(len(source.y_train))
    held = held_out(source.y_train, config.data.valid_share, order, source.groups)[order]
    # The test examples are shuffled so that a batch is a fair sample, in the same order for every seed.
    return order[~held], order[held], random_stream(config.data.split_seed).permutation(len(source.y_test))


def _task(
    corpus: Corpus,
    plan: Blueprint,
    split: tuple[np.ndarray, ...],
    classes: tuple[str, ...],
    outputs: tuple[int, ...],
    config: Config,
    seed: int,
) -> Task:
    source, (train_start, test_start) = corpus.sources[plan.source], corpus.starts[plan.source]
    name, permutation = _task_name(source, plan), None
    if plan.shuffle is not None:
        random, pixels = random_stream(seed, PIXEL_STREAM, plan.shuffle), corpus.pool[0].size
        if BENCHMARKS[config.benchmark].rotated:
            degrees = random.uniform(0, 180) if plan.shuffle else 0
            name, permutation = f"{source.name} {degrees:.0f}°", _rotation(corpus.pool.shape[1], degrees)
        else:
            permutation = random.permutation(pixels) if plan.shuffle else np.arange(pixels)
    if len(classes) < 2 and config.scenario != "class" and config.objective == "classification":
        raise InputError(
            f"task '{name}' has one class, so there is nothing to learn: use fewer tasks, or --scenario class"
        )
    units = np.full(len(source.classes), -1, np.int32)
    units[plan.classes] = outputs
    digest = hashlib.sha256(repr((corpus.fingerprints[plan.source], plan.classes, outputs)).encode())
    digest.update(b"" if permutation is None else permutation.astype("<i4").tobytes())

    def examples(kind: str, indices: np.ndarray) -> Examples:
        labels = source.y_test if kind == "test" else source.y_train
        if labels.ndim == 1:
            labels = units[labels]
            indices = indices[labels[indices] >= 0]
        limit = config.data.train_per_task if kind == "training" else config.data.test_per_task
        indices = indices[: limit or None]
        if not len(indices) and (kind != "validation" or config.data.valid_share):
            raise InputError(f"{source.name}: task '{name}' has too few examples; none is left for {kind}")
        digest.update(indices.astype("<i4").tobytes())
        rows = indices if source.kept_rows is None or kind == "test" else np.searchsorted(source.kept_rows, indices)
        return Examples((rows + (test_start if kind == "test" else train_start)).astype(np.int32), labels[indices])

    train, valid = map(examples, ("training", "validation"), split)
    test = examples("test", split[2]) if len(source.y_test) or not len(valid.rows) else valid
    return Task(
        name,
        classes,
        outputs,
        train,
        valid,
        test,
        permutation,
        source.kept_rows is None,
        digest.hexdigest(),
        plan.source,
    )


def _rotation(side: int, degrees: float) -> np.ndarray:
    """Return each rotated pixel's nearest in the original. One from outside the image gets the blank corner."""
    places = Image.fromarray(np.arange(side * side, dtype=np.int32).reshape(side, side))
    return np.asarray(places.rotate(degrees, Image.Resampling.NEAREST)).ravel()


def _task_name(source: Source, plan: Blueprint) -> str:
    name = PurePath(source.name).name or source.name
    if plan.shuffle is not None:
        return f"{name} p{plan.shuffle}"
    if len(plan.classes) == len(source.classes):
        return name
    first = ", ".join(source.classes[index] for index in plan.classes[:2])
    return f"{name}: {first}" + (f" +{len(plan.classes) - 2}" if len(plan.classes) > 2 else "")
