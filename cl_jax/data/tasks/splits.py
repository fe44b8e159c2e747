"""This module decides which classes make each task, and in what order the tasks come.

Draws use `RandomState`, whose streams NumPy never changes, so a stored run meets the same tasks in any later version.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cl_jax.config.schema import MAX_TASKS, Config
from cl_jax.data.names import class_names
from cl_jax.data.tasks.source import Source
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
