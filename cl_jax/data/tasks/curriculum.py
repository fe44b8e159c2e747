"""Cutting a corpus into one seed's sequence of tasks, or into a stream.

Draws use `RandomState`, whose streams NumPy never changes, so a stored run meets the same tasks in any later version.
"""

import dataclasses
import hashlib
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
from PIL import Image

from cl_jax.config.benchmarks import BENCHMARKS
from cl_jax.config.schema import MAX_TASKS, Config
from cl_jax.data.names import class_names
from cl_jax.data.tasks.corpus import Corpus
from cl_jax.data.tasks.source import Source, held_out
from cl_jax.errors import InputError, unknown

CLASS_STREAM, ORDER_STREAM, SPLIT_STREAM, PIXEL_STREAM = range(4)
ICARL_SEED = 1993


class Blueprint(NamedTuple):
    source: int
    classes: list[int]
    shuffle: int | None = None  # This numbers the task's permutation of the pixels.


def random_stream(seed: int, *stream: int) -> np.random.RandomState:
    return np.random.RandomState([seed, *stream])


def first_task(sources: Sequence[Source], config: Config) -> Blueprint:
    """Return the first task of the first seed."""
    offered = blueprints(sources, config, config.seeds[0])
    return offered[task_order(len(offered), config, config.seeds[0])[0]]


def blueprints(sources: Sequence[Source], config: Config, seed: int) -> list[Blueprint]:
    """Return every task that the data offers, in natural order."""
    benchmark, per_task = config.chosen_benchmark, config.data.classes_per_task
    if per_task and (benchmark.permuted if benchmark else len(sources) > 1):
        raise InputError("data.classes_per_task applies only where one data set is split by class")
    if config.objective != "classification":
        return [Blueprint(index, list(range(len(source.classes)))) for index, source in enumerate(sources)]
    found, named = [], _named_order(sources, config.class_order)
    for index, source in enumerate(sources):
        classes = np.arange(len(source.classes))
        if benchmark and benchmark.permuted:
            return [Blueprint(index, classes.tolist(), shuffle) for shuffle in range(MAX_TASKS)]
        if config.class_order == "random":
            # The draw starts from the order of first appearance, which no renaming of the labels changes.
            present, first = np.unique(source.y_train, return_index=True)
            classes = random_stream(seed, CLASS_STREAM, index).permutation(present[np.argsort(first)])
        elif config.class_order == "icarl":
            classes = np.random.RandomState(ICARL_SEED).permutation(len(classes))
        elif named:
            classes = np.argsort([named.index(name) for name in source.classes])
        if sizes := config.task_sizes:
            if len(sources) > 1:
                raise InputError("--task-sizes applies only where one data set is split by class")
            if sum(sizes) > len(classes):
                raise InputError(f"--task-sizes adds up to {sum(sizes)}, but {source.name} has {len(classes)} classes")
            groups = np.split(classes, [*np.cumsum(sizes[:-1], dtype=int), *range(sum(sizes), len(classes), sizes[-1])])
        elif size := per_task or (benchmark.sources[list(benchmark.sources)[index]] if benchmark else 0):
            groups = np.split(classes, range(size, len(classes), size))
        elif (count := 1 if len(sources) > 1 else config.tasks) > len(classes):
            raise InputError(f"{source.name} has {len(classes)} classes, too few for {count} tasks")
        else:
            groups = np.array_split(classes, count)
        found += [Blueprint(index, group.tolist()) for group in groups]
    return found


def _named_order(sources: Sequence[Source], order: str) -> list[str]:
    if "," not in order:
        return []
    known = [name for source in sources for name in source.classes]
    named = [class_names([name], known)[name] for name in order.split(",")]
    for name in named:
        if name not in known:
            raise unknown("class", name, known)
    if wrong := [name for name in known if named.count(name) != 1]:
        raise InputError(f"--class-order must name each class once, and has '{wrong[0]}' {named.count(wrong[0])} times")
    return named


def task_count(sources: Sequence[Source], config: Config) -> int:
    """Return how many tasks the data offers, up to `MAX_TASKS`."""
    return min(MAX_TASKS, len(blueprints(sources, config, 0)))


def task_order(available: int, config: Config, seed: int) -> list[int]:
    order, count = list(config.task_order), config.tasks
    if len(set(order)) < len(order) or max(order, default=0) >= available:
        raise InputError(f"--task-order takes numbers from 0 to {available - 1}, each at most once")
    count = min(count, available) if config.task_sizes and count == MAX_TASKS else count
    if count > (limit := len(order) or available):
        raise InputError(f"--tasks is {count}, but {'--task-order lists' if order else 'the data makes'} only {limit}")
    benchmark = config.chosen_benchmark
    if not order and benchmark and not benchmark.permuted and config.class_order == "random" and not config.task_sizes:
        order = random_stream(seed, ORDER_STREAM).permutation(available).tolist()
    return (order or list(range(available)))[:count]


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


ARRIVAL_STREAM = 4


def streamed(curriculum: Curriculum, config: Config, seed: int) -> Curriculum:
    tasks, random = curriculum.tasks, random_stream(seed, ARRIVAL_STREAM)
    rows, labels = (np.concatenate(column) for column in zip(*(task.train for task in tasks), strict=True))
    sizes = [len(task.train.rows) for task in tasks]
    stretches, times = np.repeat(np.arange(len(tasks)), sizes), random.random_sample(len(rows))
    if config.stream.kind != "sharp":
        offsets = np.cumsum([0, *(len(task.outputs) for task in tasks)])
        places = [np.argsort(task.outputs)[np.searchsorted(np.sort(task.outputs), task.train.labels)] for task in tasks]
        classes = offsets[stretches] + np.concatenate(places)  # They are numbered in their order of arrival.
    if config.stream.kind == "blurry" and len(tasks) > 1:
        blurry = random.permutation(offsets[-1]) >= round(config.stream.disjoint * offsets[-1])
        strays = random.permutation(np.flatnonzero(blurry[classes]))
        strays = strays[: round(config.stream.blur * len(strays))]
        stretches[strays] = (stretches[strays] + random.randint(1, len(tasks), len(strays))) % len(tasks)
    elif config.stream.kind == "gaussian":
        times = (classes + 0.5) * len(tasks) / offsets[-1] + config.stream.spread * random.randn(len(rows))
        stretches = stretches[np.argsort(np.argsort(times))]
    order, arriving = np.lexsort((times, stretches)), []
    # Each fingerprint covers the whole stream, because no task can be added to it.
    stream = config.stream
    settings = [stream.kind, stream.visits, stream.disjoint, stream.blur, stream.spread]
    whole = repr((settings, [task.fingerprint for task in tasks]))
    for task, own in zip(tasks, np.split(order, np.cumsum(np.bincount(stretches, minlength=len(tasks)))), strict=False):
        fingerprint = hashlib.sha256((task.fingerprint + whole).encode()).hexdigest()
        # A tiny task may have lost all its examples.
        own = own if len(own) else np.flatnonzero(rows == task.train.rows[0])[:1]
        arriving.append(dataclasses.replace(task, arriving=Examples(rows[own], labels[own]), fingerprint=fingerprint))
    return dataclasses.replace(curriculum, tasks=arriving)
