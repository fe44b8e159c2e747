"""Turning raw examples into a model's inputs, on the device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from cl_jax.core.values import Batch
from cl_jax.runtime.devices import Devices

# An index has a line for each example of a batch, with these columns. The row is the example's place in the pool.
ROW, LABEL, TASK, WEIGHT = range(4)


class Pool(NamedTuple):
    """Raw examples on the device."""

    inputs: jax.Array  # Each example is flat.
    targets: jax.Array | None  # Classes are in the index, so only other targets are here.


class DeviceData(struct.PyTreeNode):
    """All that turning raw inputs into predictions needs, beside the learner.

    Attributes:
        mean: what is subtracted, in the shape and dtype of one input. Token ids are integers, and stay as they are.
        deviation: what the inputs are then divided by.
        permutations: each task's order of the pixels, `[tasks, pixels]`.
        class_ids: `[tasks, outputs]`, equal for equal class names, and -1 where the task has no such output.
        target_scale: the mean and the deviation of a regression's targets, `[2, tasks, outputs]`.
        devices: where the batches go.
        hides_task: whether every batch claims to be of task 0, as a stream's do.
    """

    mean: jax.Array
    deviation: jax.Array
    permutations: jax.Array | None
    class_ids: jax.Array
    target_scale: jax.Array | None = None
    devices: Devices = struct.field(pytree_node=False, default=Devices())
    hides_task: bool = struct.field(pytree_node=False, default=False)

    def first(self, tasks: int) -> "DeviceData":
        """Return the tables of only the first so many tasks."""
        permutations = None if self.permutations is None else self.permutations[:tasks]
        target_scale = None if self.target_scale is None else self.target_scale[:, :tasks]
        return self.replace(permutations=permutations, class_ids=self.class_ids[:tasks], target_scale=target_scale)

    def in_own_units(self, values: jax.Array, task: jax.Array) -> jax.Array:
        """Undo the standardisation of a regression's targets."""
        if self.target_scale is None:
            return values
        return self.target_scale[0, task] + self.target_scale[1, task] * values

    def normalise(self, raw: jax.Array, task: jax.Array | None) -> jax.Array:
        """Permute and standardise raw examples, and return them in the shape that the model takes."""
        # The work is done on flat examples, because XLA does not vectorise over a last axis of one or three channels.
        flat = raw.reshape(raw.shape[0], self.mean.size)
        if self.permutations is not None and task is not None:
            order = self.permutations[task]
            flat = flat[:, order] if order.ndim == 1 else jnp.take_along_axis(flat, order, axis=1)
        if self.mean.dtype == jnp.float32:
            flat = (flat.astype(jnp.float32) - self.mean.ravel()) / self.deviation.ravel()
        return flat.astype(self.mean.dtype).reshape(raw.shape[0], *self.mean.shape)

    def batch(self, pool: Pool, index: jax.Array, mixed: bool) -> Batch:
        """Gather the batch that an index describes. In a `mixed` one, each example has a task of its own."""
        task = index[:, TASK] if mixed else index[0, TASK]
        inputs = self.normalise(pool.inputs[index[:, ROW]], task)
        labels = index[:, LABEL] if pool.targets is None else pool.targets[index[:, ROW]]
        if self.target_scale is not None:
            labels = (labels - self.target_scale[0, task]) / self.target_scale[1, task]
        shown_task = jnp.int32(0) if self.hides_task else task
        return Batch(inputs, labels, shown_task, index[:, WEIGHT].astype(jnp.float32))
