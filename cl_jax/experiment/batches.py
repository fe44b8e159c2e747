"""Cutting tasks into batches of rows of the pool, and bringing those rows to the device."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from cl_jax.core.values import Batch
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.tasks.curriculum import Curriculum, Examples
from cl_jax.errors import InputError
from cl_jax.runtime.devices import Devices
from cl_jax.storage.disk import Joined
from cl_jax.training.device_data import ROW, WEIGHT, DeviceData, Pool

PART_BYTES = 2**25  # Data that stays on disk is read in parts of at most this size.


class Chunk(NamedTuple):
    """One dispatch's share of a pass over the data."""

    data: DeviceData
    pool: Any
    batches: Any  # These are indices into the pool. All chunks have as many, so that they compile once.
    length: Any  # Only the first so many batches run.

    def batch(self, number: int | jax.Array, mixed: bool) -> Batch:
        return self.data.batch(self.pool, self.data.devices.shard(self.batches[number]), mixed)


class Part(NamedTuple):
    """Some batches, with the pool that holds their examples."""

    pool: Pool
    batches: np.ndarray  # All parts of a pass have as many.
    length: int  # The batches after so many are padding.


def make_device_data(curriculum: Curriculum, spec: InputSpec, devices: Devices) -> DeviceData:
    """Return the tables of all tasks. They are NumPy arrays until a job puts them on the device."""
    tasks = curriculum.tasks
    ids_by_name: dict[str, int] = {}
    class_ids = np.full((len(tasks), curriculum.outputs), -1, np.int32)
    for number, task in enumerate(tasks):
        for output, name in zip(task.outputs, task.classes, strict=True):
            class_ids[number, output] = ids_by_name.setdefault(name, len(ids_by_name))

    permutations = None
    if tasks[0].permutation is not None:
        permutations = np.array([task.permutation for task in tasks], np.int32)
    scales = [task.target_scale for task in tasks if task.target_scale is not None]
    target_scale = np.stack(scales, axis=1) if scales else None
    mean, deviation = spec.standardisation()
    return DeviceData(mean, deviation, permutations, class_ids, target_scale, devices)  # type: ignore[arg-type]


def index_batches(
    examples: dict[int, Examples], batch_size: int, padded_size: int, shuffle: Sequence[int] | None = None
) -> np.ndarray:
    """Return the indices of the tasks' examples in batches, `[batches, padded_size, 4]`.

    `shuffle` is the seed of their order. Padding repeats a real example, with weight 0.
    """
    entries = np.concatenate([_index(task, of_task) for task, of_task in examples.items()])
    count = len(entries)
    order = np.arange(count) if shuffle is None else np.random.RandomState(shuffle).permutation(count)
    starts = np.arange(0, count, batch_size)[:, None]
    offsets = np.arange(padded_size)
    is_real = (offsets < batch_size) & (starts + offsets < count)
    batches = entries[order[np.where(is_real, starts + offsets, starts)]]
    batches[..., WEIGHT] = is_real
    return batches


def _index(task: int, examples: Examples) -> np.ndarray:
    rows = examples.rows
    return np.stack([rows, examples.units, np.full_like(rows, task), np.ones_like(rows)], axis=1)


def balanced_tail(batches: np.ndarray, batch_size: int) -> np.ndarray:
    """Even out the last two batches if the last is under a quarter full. A full step on a handful undoes an epoch."""
    left_over = batches[-1, :, WEIGHT].sum()
    if len(batches) == 1 or 4 * left_over >= batch_size:
        return batches
    batches = batches.copy()
    count = (batch_size - left_over) // 2
    moved = batches[-2, batch_size - count : batch_size]
    batches[-1, left_over : left_over + count] = moved
    moved[:, WEIGHT] = 0
    return batches


class Feed:
    """The examples of all tasks. An array goes to the device whole, and data on disk goes there part by part."""

    def __init__(self, inputs: np.ndarray | Joined, targets: np.ndarray | None, devices: Devices) -> None:
        self._inputs = inputs
        self._targets = targets
        self._devices = devices
        self.resident: Pool | None = None
        if isinstance(inputs, np.ndarray):
            if inputs.nbytes > devices.memory():
                raise InputError(
                    f"the data needs {inputs.nbytes / 1e9:.3g} GB, more than the device has: lower data.resident_gb"
                )
            self.resident = devices.put(Pool(inputs.reshape(len(inputs), -1), targets))  # type: ignore[arg-type]

    def parts(self, batches: np.ndarray, most: int) -> Iterator[Part]:
        """Yield the batches of `index_batches`, up to `most` at a time."""
        if self.resident is None:
            yield from self._parts_from_disk(batches, most)
            return
        for group in _groups(batches, most):
            yield Part(self.resident, _padded(group, most), len(group))

    def settled(self, result: Any) -> Any:
        """Wait for what a part gave, if parts would otherwise pile up in memory ahead of the device."""
        return jax.block_until_ready(result) if self.resident is None else result

    def _parts_from_disk(self, batches: np.ndarray, most: int) -> Iterator[Part]:
        """Read each part while the device works on the one before."""
        batch_bytes = batches.shape[1] * self._inputs[0].nbytes
        size = int(np.clip(PART_BYTES // batch_bytes, 1, most))
        groups = _groups(batches, size)
        with ThreadPoolExecutor(1) as reader:

            def prefetch() -> Future[Part] | None:
                group = next(groups, None)
                return None if group is None else reader.submit(self._fetch, group, size)

            ahead = prefetch()
            while ahead is not None:
                part = ahead.result()
                ahead = prefetch()
                yield part._replace(pool=self._devices.put(part.pool))

    def _fetch(self, group: np.ndarray, size: int) -> Part:
        """Read the examples of some batches into a pool of their own, and point the batches into it."""
        assert isinstance(self._inputs, Joined)
        batches = _padded(group, size)
        rows = batches[..., ROW].ravel().copy()
        count = group[..., ROW].size
        inputs = self._inputs.read(rows[:count], capacity=len(rows))
        targets = None if self._targets is None else self._targets[rows]
        batches[..., ROW] = np.arange(len(rows)).reshape(size, -1) % count
        return Part(Pool(inputs.reshape(len(rows), -1), targets), batches, len(group))  # type: ignore[arg-type]


def _groups(batches: np.ndarray, size: int) -> Iterator[np.ndarray]:
    for start in range(0, len(batches), size):
        yield batches[start : start + size]


def _padded(batches: np.ndarray, count: int) -> np.ndarray:
    """Pad to `count` batches, so that every dispatch has one shape."""
    padding = np.repeat(batches[:1], count - len(batches), axis=0)
    padding[..., WEIGHT] = 0
    return np.concatenate([batches, padding])
