"""Where training stands, as arrays, so that no step depends on which task it is."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.training.keys import Words, key_at


class Clock(NamedTuple):
    seed: Words  # the run's own key, from which initial weights come
    key: Words
    task: Any
    classes: Any  # [tasks, outputs]
    progress: Any = np.float32(1)
    ended: Any = np.True_

    @classmethod
    def at(cls, pool: Words, classes: Any, task: Any, *position: Any) -> "Clock":
        xp = pool.__array_namespace__()
        return cls(key_at(pool, xp=xp), key_at(pool, task, *position, xp=xp), xp.asarray(task, np.int32), classes)

    def at_batch(self, position: Any, total: Any) -> "Clock":
        """Within a pass of `total` batches."""
        key = jax.random.key_data(jax.random.fold_in(wrap(self.key), position))
        return self._replace(key=key, progress=jnp.where(total > 1, position / jnp.maximum(total - 1, 1), 1))


def wrap(words: Words) -> jax.Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")
