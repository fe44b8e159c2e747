"""From tasks to batches. The examples stay on the device; the host sends only their row numbers."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.core.values import Batch
from cl_jax.data.contract import Contract
from cl_jax.data.tasks import Curriculum, Examples

ROW, LABEL, TASK, WEIGHT = range(4)


class Tables(NamedTuple):
    """All that turning raw inputs into predictions needs, beside the learner."""

    mean: jax.Array  # in the shape and dtype of one input; token ids are integers, and stay as they are
    deviation: jax.Array
    permutations: jax.Array | None  # [tasks, pixels]
    class_ids: jax.Array  # [tasks, outputs]: equal for equal class names, and -1 where the task has no such output

    def normalise(self, raw: jax.Array, task: jax.Array | None) -> jax.Array:
        """Works on flat examples: XLA does not vectorise over a last axis of one or three channels."""
        flat = raw.reshape(raw.shape[0], self.mean.size)
        if self.permutations is not None and task is not None:
            order = self.permutations[task]
            flat = flat[:, order] if order.ndim == 1 else jnp.take_along_axis(flat, order, axis=1)
        if self.mean.dtype == jnp.float32:
            flat = (flat.astype(jnp.float32) - self.mean.ravel()) / self.deviation.ravel()
        return flat.astype(self.mean.dtype).reshape(raw.shape[0], *self.mean.shape)

    def batch(self, pool: jax.Array, index: jax.Array, mixed: bool) -> Batch:
        """`index` is one batch of `index_batches`."""
        task = index[:, TASK] if mixed else index[0, TASK]
        inputs = self.normalise(pool[index[:, ROW]], task)
        return Batch(inputs, index[:, LABEL], task, index[:, WEIGHT].astype(jnp.float32))


def make_tables(curriculum: Curriculum, contract: Contract) -> Tables:
    tasks, ids = curriculum.tasks, dict[str, int]()
    class_ids = np.full((len(tasks), curriculum.outputs), -1, np.int32)
    for row, task in zip(class_ids, tasks, strict=True):
        row[list(task.outputs)] = [ids.setdefault(name, len(ids)) for name in task.classes]
    permutations = None if tasks[0].permutation is None else np.array([task.permutation for task in tasks], np.int32)
    return Tables(*jax.tree.map(jnp.asarray, (*contract.standardisation(), permutations, class_ids)))


def index_batches(
    examples: dict[int, Examples], batch_size: int, padded_size: int, shuffle: Sequence[int] | None = None
) -> np.ndarray:
    """`[batches, padded_size, 4]` for the examples of some tasks. Padding repeats a real example, with weight 0."""
    columns = [(e.rows, e.labels, np.full_like(e.rows, task), np.ones_like(e.rows)) for task, e in examples.items()]
    entries = np.concatenate([np.stack(task, axis=1) for task in columns])
    order = np.arange(len(entries)) if shuffle is None else np.random.RandomState(shuffle).permutation(len(entries))
    starts, offsets = np.arange(0, len(entries), batch_size)[:, None], np.arange(padded_size)
    real = (offsets < batch_size) & (starts + offsets < len(entries))
    batches = entries[order[np.where(real, starts + offsets, starts)]]
    batches[..., WEIGHT] = real
    return batches


def balanced_tail(batches: np.ndarray, batch_size: int) -> np.ndarray:
    """A last batch under a quarter full shares evenly with the one before: a full step on a handful undoes an epoch."""
    left = batches[-1, :, WEIGHT].sum()
    if len(batches) == 1 or 4 * left >= batch_size:
        return batches
    batches, moved = batches.copy(), (batch_size - left) // 2
    given = batches[-2, batch_size - moved : batch_size]
    batches[-1, left : left + moved] = given
    given[:, WEIGHT] = 0
    return batches


def filled(batches: np.ndarray, count: int) -> np.ndarray:
    """Padded to `count` batches, so that every dispatch has one shape."""
    padding = np.repeat(batches[:1], count - len(batches), axis=0)
    padding[..., WEIGHT] = 0
    return np.concatenate([batches, padding])
