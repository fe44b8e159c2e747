"""Cutting tasks into batches of rows of the pool, and bringing those rows to the device."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from cl_jax.core.values import Batch
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.tasks.curriculum import Curriculum, Examples
from cl_jax.errors import InputError
from cl_jax.runtime.devices import Devices
from cl_jax.storage.disk import Joined

ROW, LABEL, TASK, WEIGHT = range(4)


class Pool(NamedTuple):
    """Raw examples on the device."""

    inputs: jax.Array  # Each example is flat.
    targets: jax.Array | None  # They are here only where they are not classes.


class DeviceData(struct.PyTreeNode):
    """All that turning raw inputs into predictions needs, beside the learner.

    Attributes:
        mean: what is subtracted, in the shape and dtype of one input. Token ids are integers, and stay as they are.
        deviation: what the inputs are then divided by.
        permutations: each task's order of the pixels, `[tasks, pixels]`.
        class_ids: `[tasks, outputs]`, equal for equal class names, and -1 where the task has no such output.
        target_scale: the mean and the deviation of a regression's targets, `[2, tasks, outputs]`.
    """

    mean: jax.Array
    deviation: jax.Array
    permutations: jax.Array | None
    class_ids: jax.Array
    target_scale: jax.Array | None = None
    devices: Devices = struct.field(pytree_node=False, default=Devices())
    hides_task: bool = struct.field(pytree_node=False, default=False)

    def first(self, tasks: int) -> "DeviceData":
        permutations, class_ids = jax.tree.map(lambda table: table[:tasks], (self.permutations, self.class_ids))
        scale = None if self.target_scale is None else self.target_scale[:, :tasks]
        return self.replace(permutations=permutations, class_ids=class_ids, target_scale=scale)

    def in_own_units(self, values: jax.Array, task: jax.Array) -> jax.Array:
        if self.target_scale is None:
            return values
        return self.target_scale[0, task] + self.target_scale[1, task] * values

    def normalise(self, raw: jax.Array, task: jax.Array | None) -> jax.Array:
        """It works on flat examples, because XLA does not vectorise over a last axis of one or three channels."""
        flat = raw.reshape(raw.shape[0], self.mean.size)
        if self.permutations is not None and task is not None:
            order = self.permutations[task]
            flat = flat[:, order] if order.ndim == 1 else jnp.take_along_axis(flat, order, axis=1)
        if self.mean.dtype == jnp.float32:
            flat = (flat.astype(jnp.float32) - self.mean.ravel()) / self.deviation.ravel()
        return flat.astype(self.mean.dtype).reshape(raw.shape[0], *self.mean.shape)

    def batch(self, pool: Pool, index: jax.Array, mixed: bool) -> Batch:
        """`index` is one batch of `index_batches`."""
        task = index[:, TASK] if mixed else index[0, TASK]
        inputs = self.normalise(pool.inputs[index[:, ROW]], task)
        labels = index[:, LABEL] if pool.targets is None else pool.targets[index[:, ROW]]
        if self.target_scale is not None:
            labels = (labels - self.target_scale[0, task]) / self.target_scale[1, task]
        return Batch(inputs, labels, jnp.int32(0) if self.hides_task else task, index[:, WEIGHT].astype(jnp.float32))


class Chunk(NamedTuple):
    """One dispatch's share of a pass over the data."""

    data: DeviceData
    pool: Any
    batches: Any  # These are indices into the pool. All chunks have as many, so that they compile once.
    length: Any  # Only the first so many run.

    def batch(self, number: int | jax.Array, mixed: bool) -> Batch:
        return self.data.batch(self.pool, self.data.devices.shard(self.batches[number]), mixed)


def make_device_data(curriculum: Curriculum, spec: InputSpec, devices: Devices) -> DeviceData:
    """The result holds NumPy arrays, until a job puts it on the device."""
    tasks, ids = curriculum.tasks, dict[str, int]()
    class_ids = np.full((len(tasks), curriculum.outputs), -1, np.int32)
    for row, task in zip(class_ids, tasks, strict=True):
        row[list(task.outputs)] = [ids.setdefault(name, len(ids)) for name in task.classes]
    permutations = None if tasks[0].permutation is None else np.array([task.permutation for task in tasks], np.int32)
    scales = [task.target_scale for task in tasks if task.target_scale is not None]
    target_scale = np.stack(scales, axis=1) if scales else None
    arrays: Any = (*spec.standardisation(), permutations, class_ids, target_scale)
    return DeviceData(*arrays, devices=devices)  # type: ignore[misc]


def index_batches(
    examples: dict[int, Examples], batch_size: int, padded_size: int, shuffle: Sequence[int] | None = None
) -> np.ndarray:
    """Return `[batches, padded_size, 4]` for the tasks' examples. Padding repeats a real example, with weight 0."""
    columns = [(e.rows, e.units, np.full_like(e.rows, task), np.ones_like(e.rows)) for task, e in examples.items()]
    entries = np.concatenate([np.stack(task, axis=1) for task in columns])
    order = np.arange(len(entries)) if shuffle is None else np.random.RandomState(shuffle).permutation(len(entries))
    starts, offsets = np.arange(0, len(entries), batch_size)[:, None], np.arange(padded_size)
    real = (offsets < batch_size) & (starts + offsets < len(entries))
    batches = entries[order[np.where(real, starts + offsets, starts)]]
    batches[..., WEIGHT] = real
    return batches


def balanced_tail(batches: np.ndarray, batch_size: int) -> np.ndarray:
    """Even out the last two batches if the last is under a quarter full. A full step on a handful undoes an epoch."""
    left = batches[-1, :, WEIGHT].sum()
    if len(batches) == 1 or 4 * left >= batch_size:
        return batches
    batches, moved = batches.copy(), (batch_size - left) // 2
    given = batches[-2, batch_size - moved : batch_size]
    batches[-1, left : left + moved] = given
    given[:, WEIGHT] = 0
    return batches


def filled(batches: np.ndarray, count: int) -> np.ndarray:
    """Pad to `count` batches, so that every dispatch has one shape."""
    padding = np.repeat(batches[:1], count - len(batches), axis=0)
    padding[..., WEIGHT] = 0
    return np.concatenate([batches, padding])


PART_BYTES = 2**25


class Part(NamedTuple):
    pool: Pool
    batches: np.ndarray  # They point into that pool, and all parts of a pass have as many.
    real: int  # The batches after so many are padding.


class Feed:
    def __init__(self, inputs: np.ndarray | Joined, targets: np.ndarray | None, devices: Devices) -> None:
        self._inputs, self._targets, self._devices = inputs, targets, devices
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
            most = int(np.clip(PART_BYTES // (batches.shape[1] * self._inputs[0].nbytes), 1, most))
        runs = (batches[start : start + most] for start in range(0, len(batches), most))
        if self.resident is not None:
            yield from (Part(self.resident, filled(run, most), len(run)) for run in runs)
            return
        with ThreadPoolExecutor(1) as reader:
            ahead = [reader.submit(self._fetch, run, most) for run in [next(runs, None)] if run is not None]
            while ahead:
                part = ahead.pop().result()
                ahead = [reader.submit(self._fetch, run, most) for run in [next(runs, None)] if run is not None]
                yield part._replace(pool=self._devices.put(part.pool))

    def settled(self, result: Any) -> Any:
        """Wait for what a part gave, if parts would otherwise pile up in memory ahead of the device."""
        return jax.block_until_ready(result) if self.resident is None else result

    def _fetch(self, run: np.ndarray, size: int) -> Part:
        assert isinstance(self._inputs, Joined)
        batches = filled(run, size)
        rows = batches[..., ROW].ravel().copy()
        inputs = self._inputs.read(rows[: run[..., ROW].size], capacity=len(rows))
        targets = None if self._targets is None else self._targets[rows]
        batches[..., ROW] = np.arange(len(rows)).reshape(size, -1) % run[..., ROW].size
        return Part(Pool(inputs.reshape(len(rows), -1), targets), batches, len(run))  # type: ignore[arg-type]
