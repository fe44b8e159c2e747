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
from cl_jax.data.tasks.corpus import Corpus, Source, held_out
from cl_jax.errors import InputError, unknown

# Each kind of draw has its own stream of random numbers, so that none disturbs another.
CLASS_STREAM, ORDER_STREAM, SPLIT_STREAM, PIXEL_STREAM, ARRIVAL_STREAM = range(5)
ICARL_SEED = 1993


class Examples(NamedTuple):
    """Some of a corpus's examples."""

    rows: np.ndarray  # These are indices into the corpus's pool.
    labels: np.ndarray  # These are output units, or rows of targets for other objectives.

    @property
    def units(self) -> np.ndarray:
        """The output unit of each example's class, or 0 if the examples have targets."""
        return self.labels if self.labels.ndim == 1 else np.zeros_like(self.rows)


@dataclasses.dataclass(frozen=True)
class Task:
    """One task of a curriculum.

    Attributes:
        name: what results call it.
        classes: the names of its classes.
        outputs: the output unit of each class.
        train: its training examples.
        valid: its validation examples.
        test: its test examples, or the validation examples if its source has none.
        permutation: the order in which it takes an image's pixels, in a permuted or rotated benchmark.
        has_training_data: whether its training examples can still be read.
        fingerprint: a hash of its content.
        source: the index of its source in the corpus.
        target_scale: the mean and the deviation that standardise a regression's targets, `[2, outputs]`.
        arriving: in a stream, the training examples that arrive during its stretch, in order.
    """

    name: str
    classes: tuple[str, ...]
    outputs: tuple[int, ...]
    train: Examples
    valid: Examples
    test: Examples
    permutation: np.ndarray | None
    has_training_data: bool
    fingerprint: str
    source: int
    target_scale: np.ndarray | None = None
    arriving: Examples | None = None

    @property
    def training(self) -> Examples:
        """The examples that are trained on during this task."""
        return self.arriving or self.train


@dataclasses.dataclass(frozen=True)
class Curriculum:
    """One seed's tasks, in the order in which they are learned."""

    tasks: list[Task]
    outputs: int  # This is the width of a head.


class Blueprint(NamedTuple):
    """A task before its examples are drawn."""

    source: int
    classes: list[int]
    shuffle: int | None = None  # This numbers the task's permutation of the pixels.


class Split(NamedTuple):
    """The indices of a source's training, validation and test examples, each in random order."""

    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray


def make_curriculum(corpus: Corpus, config: Config, seed: int) -> Curriculum:
    """Cut the corpus into this seed's tasks."""
    offered = _blueprints(corpus.sources, config, seed)
    order = _task_order(len(offered), config, seed)
    # A benchmark's heads are as wide as its longest run needs, so that adding tasks changes no rounding.
    unused = [index for index, plan in enumerate(offered) if index not in order and plan.shuffle is None]
    plans = [offered[index] for index in (*order, *unused)]
    classes = [_class_names(corpus.sources[plan.source], plan, config.scenario) for plan in plans]
    outputs = _assign_outputs(classes, config.scenario)
    splits = [_split(source, config, seed) for source in corpus.sources]

    tasks = []
    for index, plan in enumerate(plans[: len(order)]):
        tasks.append(_make_task(corpus, plan, splits[plan.source], classes[index], outputs[index], config, seed))
    if config.objective == "regression":
        tasks = _with_target_scales(tasks, config.scenario)
    return Curriculum(tasks, outputs=1 + max(max(units) for units in outputs))


def first_task(sources: Sequence[Source], config: Config) -> Blueprint:
    """Return the first task of the first seed."""
    seed = config.seeds[0]
    offered = _blueprints(sources, config, seed)
    return offered[_task_order(len(offered), config, seed)[0]]


def task_count(sources: Sequence[Source], config: Config) -> int:
    """Return how many tasks the data offers, up to `MAX_TASKS`."""
    return min(MAX_TASKS, len(_blueprints(sources, config, 0)))


def validation_rows(source: Source, config: Config, seed: int) -> np.ndarray:
    """Return the indices of the training examples that this seed holds out for validation."""
    return _split(source, config, seed).valid


def random_stream(seed: int, *stream: int) -> np.random.RandomState:
    return np.random.RandomState([seed, *stream])


# Which classes each task has, and in which order the tasks come.


def _blueprints(sources: Sequence[Source], config: Config, seed: int) -> list[Blueprint]:
    """Return every task that the data offers, in natural order."""
    benchmark = config.chosen_benchmark
    is_permuted = benchmark is not None and benchmark.permuted
    has_whole_sources = is_permuted if benchmark else len(sources) > 1
    if config.data.classes_per_task and has_whole_sources:
        raise InputError("data.classes_per_task applies only where one data set is split by class")
    if config.objective != "classification":
        return [Blueprint(index, list(range(len(source.classes)))) for index, source in enumerate(sources)]

    named = _named_order(sources, config.class_order)
    if is_permuted:
        return [Blueprint(0, list(range(len(sources[0].classes))), shuffle) for shuffle in range(MAX_TASKS)]
    plans = []
    for index, source in enumerate(sources):
        classes = _class_order(source, config.class_order, named, random_stream(seed, CLASS_STREAM, index))
        plans += [Blueprint(index, group.tolist()) for group in _class_groups(sources, index, classes, config)]
    return plans


def _named_order(sources: Sequence[Source], order: str) -> list[str]:
    """Return the classes that `--class-order` lists, as the sources spell them, or none if it names a rule."""
    if "," not in order:
        return []
    known = [name for source in sources for name in source.classes]
    named = [class_names([name], known)[name] for name in order.split(",")]
    for name in named:
        if name not in known:
            raise unknown("class", name, known)
    for name in known:
        if named.count(name) != 1:
            raise InputError(f"--class-order must name each class once, and has '{name}' {named.count(name)} times")
    return named


def _class_order(source: Source, rule: str, named: list[str], random: np.random.RandomState) -> np.ndarray:
    """Return the indices of a source's classes, in the order in which they are learned."""
    if rule == "random":
        # The draw starts from the order of first appearance, which no renaming of the labels changes.
        present, first_rows = np.unique(source.y_train, return_index=True)
        return random.permutation(present[np.argsort(first_rows)])
    if rule == "icarl":
        return np.random.RandomState(ICARL_SEED).permutation(len(source.classes))
    if named:
        return np.argsort([named.index(name) for name in source.classes])
    return np.arange(len(source.classes))


def _class_groups(sources: Sequence[Source], index: int, classes: np.ndarray, config: Config) -> list[np.ndarray]:
    """Cut the ordered classes of the source with this `index` into a group for each task."""
    name = sources[index].name
    if sizes := config.task_sizes:
        if len(sources) > 1:
            raise InputError("--task-sizes applies only where one data set is split by class")
        if sum(sizes) > len(classes):
            raise InputError(f"--task-sizes adds up to {sum(sizes)}, but {name} has {len(classes)} classes")
        listed = np.cumsum(sizes[:-1], dtype=int)
        repeated = range(sum(sizes), len(classes), sizes[-1])  # The last size holds for all further tasks.
        return np.split(classes, [*listed, *repeated])

    size = config.data.classes_per_task
    if not size and config.chosen_benchmark:
        size = list(config.chosen_benchmark.sources.values())[index]
    if size:
        return np.split(classes, range(size, len(classes), size))

    count = 1 if len(sources) > 1 else config.tasks
    if count > len(classes):
        raise InputError(f"{name} has {len(classes)} classes, too few for {count} tasks")
    return np.array_split(classes, count)


def _task_order(available: int, config: Config, seed: int) -> list[int]:
    """Return which of the `available` tasks are learned, in order."""
    order = list(config.task_order)
    if len(set(order)) < len(order) or max(order, default=0) >= available:
        raise InputError(f"--task-order takes numbers from 0 to {available - 1}, each at most once")
    count = config.tasks
    if config.task_sizes and count == MAX_TASKS:
        count = min(count, available)
    if order:
        if count > len(order):
            raise InputError(f"--tasks is {count}, but --task-order lists only {len(order)}")
        return order[:count]

    if count > available:
        raise InputError(f"--tasks is {count}, but the data makes only {available}")
    benchmark = config.chosen_benchmark
    if benchmark and not benchmark.permuted and config.class_order == "random" and not config.task_sizes:
        return random_stream(seed, ORDER_STREAM).permutation(available).tolist()[:count]
    return list(range(count))


def _class_names(source: Source, plan: Blueprint, scenario: str) -> tuple[str, ...]:
    # To choose among all classes is to tell the permutations apart too.
    prefix = f"p{plan.shuffle}/" if plan.shuffle is not None and scenario == "class" else ""
    return tuple(prefix + source.classes[index] for index in plan.classes)


def _assign_outputs(classes: list[tuple[str, ...]], scenario: str) -> list[tuple[int, ...]]:
    """Return the output unit of each class in each task.

    In a shared head a returning class keeps its unit. A new one adds a unit in the class scenario, and reuses one in
    the domain scenario.
    """
    units: dict[str, int] = {}
    outputs = []
    for names in classes:
        if scenario == "task":
            units = {}
        returning = [name for name in names if name in units]
        taken: dict[int, str] = {}
        for name in returning:
            other = taken.setdefault(units[name], name)
            if other != name:
                raise InputError(f"'{other}' and '{name}' share an output, yet meet in one task: use --scenario class")
        start = len(units) if scenario == "class" else 0
        free = (unit for unit in range(start, start + len(names)) if unit not in taken)
        units |= {name: next(free) for name in names if name not in units}
        outputs.append(tuple(units[name] for name in names))
    return outputs


# Which examples each task has.


def _split(source: Source, config: Config, seed: int) -> Split:
    order = random_stream(seed, SPLIT_STREAM).permutation(len(source.y_train))
    is_held = held_out(source.y_train, config.data.valid_share, order, source.groups)[order]
    # The test examples are shuffled so that a batch is a fair sample, in the same order for every seed.
    test = random_stream(config.data.split_seed).permutation(len(source.y_test))
    return Split(train=order[~is_held], valid=order[is_held], test=test)


def _make_task(
    corpus: Corpus,
    plan: Blueprint,
    split: Split,
    classes: tuple[str, ...],
    outputs: tuple[int, ...],
    config: Config,
    seed: int,
) -> Task:
    source = corpus.sources[plan.source]
    name, permutation = _name_and_permutation(corpus, plan, config, seed)
    if len(classes) < 2 and config.scenario != "class" and config.objective == "classification":
        raise InputError(
            f"task '{name}' has one class, so there is nothing to learn: use fewer tasks, or --scenario class"
        )

    units = np.full(len(source.classes), -1, np.int32)  # The classes of other tasks have no unit.
    units[plan.classes] = outputs
    train = _chosen(source.y_train, split.train, units, config.data.train_per_task)
    valid = _chosen(source.y_train, split.valid, units, config.data.test_per_task)
    test = _chosen(source.y_test, split.test, units, config.data.test_per_task)
    has_test = bool(len(source.y_test)) or not len(valid.rows)

    digest = hashlib.sha256(repr((corpus.fingerprints[plan.source], plan.classes, outputs)).encode())
    if permutation is not None:
        digest.update(permutation.astype("<i4").tobytes())
    for purpose, examples, is_needed in (
        ("training", train, True),
        ("validation", valid, config.data.valid_share > 0),
        ("test", test, has_test),
    ):
        if is_needed and not len(examples.rows):
            raise InputError(f"{source.name}: task '{name}' has too few examples; none is left for {purpose}")
        digest.update(examples.rows.astype("<i4").tobytes())

    train_start, test_start = corpus.starts[plan.source]
    valid = _in_pool(valid, train_start, source.kept_rows)
    return Task(
        name=name,
        classes=classes,
        outputs=outputs,
        train=_in_pool(train, train_start, source.kept_rows),
        valid=valid,
        test=_in_pool(test, test_start) if has_test else valid,
        permutation=permutation,
        has_training_data=source.kept_rows is None,
        fingerprint=digest.hexdigest(),
        source=plan.source,
    )


def _chosen(labels: np.ndarray, indices: np.ndarray, units: np.ndarray, limit: int) -> Examples:
    """Return up to `limit` of the examples whose classes have a unit. The rows still count within the source."""
    if labels.ndim == 1:
        labels = units[labels]
        indices = indices[labels[indices] >= 0]
    indices = indices[: limit or None]
    return Examples(indices, labels[indices])


def _in_pool(examples: Examples, start: int, kept_rows: np.ndarray | None = None) -> Examples:
    """Count the rows within the pool, which holds only the `kept_rows` of a source that is gone."""
    rows = examples.rows if kept_rows is None else np.searchsorted(kept_rows, examples.rows)
    return Examples((rows + start).astype(np.int32), examples.labels)


def _name_and_permutation(corpus: Corpus, plan: Blueprint, config: Config, seed: int) -> tuple[str, np.ndarray | None]:
    source = corpus.sources[plan.source]
    name = PurePath(source.name).name or source.name
    if plan.shuffle is None:
        return _name_with_classes(name, source, plan), None

    random = random_stream(seed, PIXEL_STREAM, plan.shuffle)
    is_first = plan.shuffle == 0  # The first task has the images as they are.
    if BENCHMARKS[config.benchmark].rotated:
        degrees = 0 if is_first else random.uniform(0, 180)
        return f"{source.name} {degrees:.0f}°", _rotation(corpus.pool.shape[1], degrees)
    pixels = corpus.pool[0].size
    return f"{name} p{plan.shuffle}", np.arange(pixels) if is_first else random.permutation(pixels)


def _name_with_classes(name: str, source: Source, plan: Blueprint) -> str:
    """Add a task's first classes to its source's name, unless it has them all."""
    if len(plan.classes) == len(source.classes):
        return name
    name += ": " + ", ".join(source.classes[index] for index in plan.classes[:2])
    if len(plan.classes) > 2:
        name += f" +{len(plan.classes) - 2}"
    return name


def _rotation(side: int, degrees: float) -> np.ndarray:
    """Return each rotated pixel's nearest in the original. One from outside the image gets the blank corner."""
    places = Image.fromarray(np.arange(side * side, dtype=np.int32).reshape(side, side))
    return np.asarray(places.rotate(degrees, Image.Resampling.NEAREST)).ravel()


def _with_target_scales(tasks: list[Task], scenario: str) -> list[Task]:
    """Give each task the scale of its targets. In a shared head all take the first one's, so that outputs agree."""
    scaled = []
    for task in tasks:
        targets = (task if scenario == "task" else tasks[0]).train.labels
        mean = targets.mean(axis=0, dtype=float)
        deviation = targets.std(axis=0, dtype=float)
        deviation = np.where(deviation > 1e-6 * abs(mean), deviation, 1)
        scaled.append(dataclasses.replace(task, target_scale=np.array([mean, deviation], np.float32)))
    return scaled


# Streams.


def streamed(curriculum: Curriculum, config: Config, seed: int) -> Curriculum:
    """Put all training examples in an order of arrival, and give each task one stretch of that stream."""
    tasks = curriculum.tasks
    rows = np.concatenate([task.train.rows for task in tasks])
    labels = np.concatenate([task.train.labels for task in tasks])
    stretches, times = _arrivals(tasks, config, random_stream(seed, ARRIVAL_STREAM))
    order = np.lexsort((times, stretches))
    stretch_ends = np.cumsum(np.bincount(stretches, minlength=len(tasks)))

    # Each fingerprint covers the whole stream, because no task can be added to it.
    stream = config.stream
    settings = [stream.kind, stream.visits, stream.disjoint, stream.blur, stream.spread]
    whole_stream = repr((settings, [task.fingerprint for task in tasks]))

    streamed_tasks = []
    for task, stretch in zip(tasks, np.split(order, stretch_ends[:-1]), strict=True):
        if not len(stretch):  # A tiny task may have lost all its examples to the others.
            stretch = np.flatnonzero(rows == task.train.rows[0])[:1]
        arriving = Examples(rows[stretch], labels[stretch])
        fingerprint = hashlib.sha256((task.fingerprint + whole_stream).encode()).hexdigest()
        streamed_tasks.append(dataclasses.replace(task, arriving=arriving, fingerprint=fingerprint))
    return dataclasses.replace(curriculum, tasks=streamed_tasks)


def _arrivals(tasks: list[Task], config: Config, random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
    """Return the stretch in which each training example arrives, and a time that orders those of one stretch."""
    stream = config.stream
    stretches = np.repeat(np.arange(len(tasks)), [len(task.train.rows) for task in tasks])
    times = random.random_sample(len(stretches))
    class_count = sum(len(task.outputs) for task in tasks)
    if stream.kind == "blurry" and len(tasks) > 1:
        # Some examples of the classes that are not disjoint move to the stretch of another task.
        is_blurry = random.permutation(class_count) >= round(stream.disjoint * class_count)
        strays = random.permutation(np.flatnonzero(is_blurry[_classes_by_arrival(tasks)]))
        strays = strays[: round(stream.blur * len(strays))]
        stretches[strays] = (stretches[strays] + random.randint(1, len(tasks), len(strays))) % len(tasks)
    elif stream.kind == "gaussian":
        # Each class's examples arrive around its own time, and the stretches keep their lengths.
        peaks = (_classes_by_arrival(tasks) + 0.5) * len(tasks) / class_count
        times = peaks + stream.spread * random.randn(len(stretches))
        stretches = stretches[np.argsort(np.argsort(times))]
    return stretches, times


def _classes_by_arrival(tasks: list[Task]) -> np.ndarray:
    """Return each training example's class, where the classes of all tasks are numbered in their order of arrival."""
    classes = []
    start = 0
    for task in tasks:
        places = np.argsort(task.outputs)[np.searchsorted(np.sort(task.outputs), task.train.labels)]
        classes.append(start + places)
        start += len(task.outputs)
    return np.concatenate(classes)
