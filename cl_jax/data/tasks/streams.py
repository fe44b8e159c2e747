"""This module decides when each example of a stream arrives. It has a stretch per task only to report after each."""

import dataclasses
import hashlib

import numpy as np

from cl_jax.config.schema import Config
from cl_jax.data.tasks.curriculum import Curriculum, Examples
from cl_jax.data.tasks.splits import random_stream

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
